"""`octavo quantize`: writes a 4-bit checkpoint, and compares it with the original."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from octavo.cli.command import Command, ParsedArgs, UsageError
from octavo.config.settings import EngineSettings, setting, validate
from octavo.core.errors import StartupError

_PASSAGES, _PASSAGE_TOKENS = 4, 512
_SCORED_CHARACTERS = 16_000  # the start of the built-in text is used for scoring, and never for calibration


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings:
    model: str | None = setting(None, "a Hugging Face name or a folder", group="quantization")
    out: str | None = setting(None, "the folder to create")
    method: Literal["rtn", "awq"] = setting("awq", "rtn rounds to nearest; awq is slower but more accurate")
    calibration: str | None = setting(
        None, "a text file of typical inputs, to calibrate awq (default: built-in English text)"
    )
    group_size: int | None = setting(
        None, "number of weights that share a scale: 128, 64 or 32 (default: the largest that fits)"
    )

    def __post_init__(self) -> None:
        validate(self)
        if self.calibration and self.method == "rtn":
            raise StartupError("--method rtn uses no calibration text: leave --calibration out, or pass --method awq")


def run(args: ParsedArgs) -> None:
    settings = args[QuantizeSettings]
    if not settings.model or not settings.out:
        raise UsageError("a model and a new folder are required: octavo quantize MODEL OUT")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the partial output is removed

    from octavo.bench.files import read_text
    from octavo.bench.quality import measure_quality
    from octavo.bench.text import default_text
    from octavo.loader import open_checkpoint
    from octavo.loader.safetensors import shard_names
    from octavo.quantize import quantize

    out = Path(os.path.abspath(os.path.expanduser(settings.out)))
    text, calibration = default_text(), None
    if settings.method == "awq":
        calibration = read_text(settings.calibration) if settings.calibration else text[_SCORED_CHARACTERS:]
    checkpoint = open_checkpoint(EngineSettings(model=settings.model, speculation=False))
    group = quantize(checkpoint, out, settings.group_size, calibration)
    before, after = (
        sum((each / name).stat().st_size for name in shard_names(each, os.listdir(each)))
        for each in (checkpoint.folder, out)
    )
    print(f"Wrote {out}: 4 bits in groups of {group}, {after / 1e9:.2f} GB (was {before / 1e9:.2f} GB)", flush=True)
    tested = EngineSettings(model=str(out), dtype="float32")
    tokens = min(_PASSAGE_TOKENS, checkpoint.config.context)
    try:
        print(measure_quality(tested, text, passages=_PASSAGES, passage_tokens=tokens, reference=settings.model))
    except StartupError as error:
        raise StartupError(f"{out} is complete, but could not be compared with the original: {error}") from None


QUANTIZE = Command(
    "quantize",
    "MODEL OUT [flags]",
    "write a 4-bit checkpoint, and measure the accuracy that it loses",
    (QuantizeSettings,),
    run,
)
