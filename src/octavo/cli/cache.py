"""`octavo cache`: lists and removes the packed weights that the CPU backend keeps on disk."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from octavo.cli.command import Command, ParsedArgs
from octavo.config.settings import setting, validate
from octavo.core.errors import OctavoError
from octavo.core.io_utils import format_size

if TYPE_CHECKING:
    from octavo.backends.cpu.weight_cache import WeightCacheEntry


@dataclass(frozen=True, kw_only=True)
class PruneSettings:
    keep: int | None = setting(
        None,
        "keep only the most recently used entries that fit in this size",
        size=True,
        minimum=0,
        group="what to remove",
    )
    unused_days: float | None = setting(None, "remove entries that have not been used for this many days", minimum=0)
    matching: str | None = setting(None, "remove entries whose model name contains this text")
    all: bool = setting(False, "remove all entries")

    def __post_init__(self) -> None:
        validate(self)

    def removes(self, entry: "WeightCacheEntry") -> bool:
        stale = self.unused_days is not None and time.time() - entry.used >= self.unused_days * 86400
        named = bool(self.matching and self.matching.lower() in entry.model.lower())
        return self.all or not entry.usable or stale or named


def run_list(args: ParsedArgs) -> None:
    from octavo.backends.cpu.weight_cache import cache_folder, list_entries

    entries = list_entries(cache_folder())
    _print_entries(entries)
    print(f"{_total(entries)} in {cache_folder()}")


def run_prune(args: ParsedArgs) -> None:
    from octavo.backends.cpu.weight_cache import cache_folder, list_entries, shrink

    settings, folder = args[PruneSettings], cache_folder()
    removed = list(filter(settings.removes, list_entries(folder)))
    try:
        for entry in removed:
            entry.path.unlink(missing_ok=True)
        if settings.keep is not None:
            removed += shrink(folder, settings.keep)
    except OSError as error:
        raise OctavoError(f"{error.filename} cannot be removed ({error.strerror}): check its permissions") from None
    _print_entries(removed)
    print(f"Removed {_total(removed)}; left {_total(list_entries(folder))}")
    if settings == PruneSettings():
        print("By default, only unusable entries are removed; --keep, --unused-days, --matching and --all remove more.")


def _print_entries(entries: Sequence["WeightCacheEntry"]) -> None:
    rows = [("MODEL", "FORMAT", "SIZE", "LAST USED")] if entries else []
    for entry in entries:
        model = entry.model if entry.model.isprintable() else ascii(entry.model)
        format = entry.format if entry.usable else "unusable: incomplete, or from another version"
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        rows.append((model or "?", format or "?", format_size(entry.size), used))
    print_table(rows)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _total(entries: Sequence["WeightCacheEntry"]) -> str:
    size = format_size(sum(entry.size for entry in entries))
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size})"


LIST = Command("cache list", "[flags]", "list the cache of packed weights", (), run_list)
PRUNE = Command(
    "cache prune", "[flags]", "remove entries from the cache of packed weights", (PruneSettings,), run_prune
)
