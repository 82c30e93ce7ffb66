"""Tenants and their API keys, from the flags and from the tenants file (--tenants)."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from octavo.admission.config_file import ApiKey, number_field, read_entries
from octavo.config.server_settings import FrontendSettings
from octavo.core.errors import StartupError

logger = logging.getLogger(__name__)

MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000
_UNGUESSABLE_KEY_LENGTH = 20
_MAX_MODELS_LENGTH = 4096  # characters; a gateway sends the list to its replicas in a header
_MAX_REVOKED_KEYS = 10_000


@dataclass(frozen=True, slots=True)
class Tenant:
    """One entry of the tenants file. The field names, except for the keyword-only ones, are the file's keys."""

    name: str
    keys: tuple[ApiKey, ...] = field(default=(), repr=False)
    tokens_per_minute: int | None = number_field()
    requests_per_minute: int | None = number_field()
    max_concurrent: int | None = number_field()
    tokens_per_day: int | None = number_field(maximum=10**15)
    tokens_per_month: int | None = number_field(maximum=10**15)
    max_tokens: int | None = number_field()
    models: tuple[str, ...] | None = None  # None allows all
    weight: float = number_field(1.0, MIN_WEIGHT, MAX_WEIGHT)
    cache_group: str | None = None
    role: Literal["client", "metrics", "admin"] = "client"
    # Keys given by flags share one tenant's name and rate limits, but not its data. This tells them apart.
    key_id: str = field(default="", repr=False, kw_only=True)
    # Stands for a listed tenant's first key, so that a later tenant of the same name does not get its cached prefixes.
    key_id_of_first: str = field(default="", repr=False, compare=False, kw_only=True)
    # The Unix time at which it took its name over from an earlier tenant, whose stored responses are the older ones.
    # It is not part of `owner`: a gateway that never saw the earlier tenant must find the same responses.
    since: float = field(default=0.0, compare=False, kw_only=True)
    # Of the key with which the caller came.
    key_name: str = field(default="", compare=False, kw_only=True)
    key_expires: datetime | None = field(default=None, compare=False, kw_only=True)

    def may_use(self, *names: str) -> bool:
        """Whether any of a model's names is allowed. Ollama's clients append a tag to a name that has none."""
        allowed = self.models
        return allowed is None or any(name in allowed or name.removesuffix(":latest") in allowed for name in names)

    @property
    def owner(self) -> str:
        """Identifies whose stored responses, files and batches the client may use."""
        return f"key {self.key_id}" if self.key_id else f"tenant {self.name}"

    def namespace(self, salt: str = "") -> str:
        """The prefix cache's namespace. It starts with a length, so no salt can imitate another owner."""
        owner = f"group {self.cache_group}" if self.cache_group else self.owner + self.key_id_of_first
        return f"{len(owner)} {owner} {salt}"


# For clients with an --api-key, or of a server that needs no key. The tenants file can set limits for this name.
DEFAULT_TENANT = Tenant("default")
_ADMIN_TENANT = Tenant("admin-key", role="admin")


_KeyTable = dict[bytes, tuple[bytes, Tenant]]  # from a keyed hash to the key's digest and its tenant


class TenantRegistry:
    """Maps API keys to tenants, and reloads the tenants file when it changes."""

    def __init__(self, settings: FrontendSettings) -> None:
        self._settings = settings
        self._secret = secrets.token_bytes(32)
        self.from_file = bool(settings.tenants)
        self.requires_key = bool(settings.tenants or settings.api_key)
        self.reload_error: str | None = None  # set while the file is invalid and the previous tenants stay in use
        self.on_reload: Callable[[], None] = lambda: None  # called on a thread, while new requests wait
        self.since: Mapping[str, float] = {}  # the `Tenant.since` of those that have one, by `owner`
        self._stamp = self._file_stamp()  # taken first, so that a save which is still under way causes a reload
        self._reload_lock = asyncio.Lock()
        self._by_key: _KeyTable = {}
        self._revoked: _KeyTable = {}  # the keys that have left the file since startup, so that logs can name them
        self._load(self._accept_final_key_at_startup)

    def find(self, key: bytes) -> Tenant | None:
        """The key may have expired."""
        return self._with_since(self._look_up(self._by_key, key))

    def find_revoked(self, key: bytes) -> Tenant | None:
        return self._look_up(self._revoked, key)

    def _look_up(self, table: _KeyTable, key: bytes) -> Tenant | None:
        """The table is indexed by a keyed hash, so the time that a lookup takes reveals nothing about any key."""
        digest = hashlib.sha256(key.strip()).digest()
        known, tenant = table.get(self._keyed_hash(digest), (bytes(32), None))
        return tenant if hmac.compare_digest(digest, known) and key.strip() else None

    def find_owner(self, owner: str, key_name: str | None, now: datetime) -> Tenant | None:
        """The tenant with this `owner`, if it has a valid key or needs none. The named key is preferred."""
        tenants = [tenant for _, tenant in self._by_key.values()] + [DEFAULT_TENANT] * (not self.requires_key)
        valid = [each for each in tenants if each.owner == owner and not (each.key_expires and each.key_expires <= now)]
        return self._with_since(max(valid, key=lambda each: each.key_name == key_name, default=None))

    def _with_since(self, tenant: Tenant | None) -> Tenant | None:
        return replace(tenant, since=since) if tenant and (since := self.since.get(tenant.owner)) else tenant

    def listed_keys(self) -> dict[str, set[str]]:
        """The ids of the keys of each tenant in the file, by `owner`."""
        keys = {tenant.owner: set[str]() for tenant in self.by_name.values()}
        for digest, tenant in self._by_key.values():
            if tenant.owner in keys:
                keys[tenant.owner].add(_key_id(digest))
        return keys

    async def refresh(self) -> None:
        """Reload the file if it has changed. New requests wait for that; a thread keeps running ones unaffected."""
        if self._file_stamp() != self._stamp:
            async with self._reload_lock:
                if (stamp := self._file_stamp()) != self._stamp:
                    await asyncio.to_thread(self._reload)
                    self._stamp = stamp

    def _accept_final_key_at_startup(self, key: str) -> bool:
        """Many editors write no final newline, and at startup there are no previous tenants to fall back on."""
        if len(key) < _UNGUESSABLE_KEY_LENGTH:
            path = self._settings.tenants
            logger.warning("%s ends in a short key with no newline: check that the key is whole, and add one", path)
        return True

    def _reload(self) -> None:
        try:
            # A reload often sees a half-written file, so a key at its very end is trusted only if it is already known.
            self._load(lambda key: self.find(key.encode()) is not None)
        except StartupError as error:
            self.reload_error = str(error)
            logger.error("The tenants file is invalid, so the previous tenants stay in use: %s", error)
        else:
            self.reload_error = None
            self.on_reload()
            logger.info("Reloaded %s", self._settings.tenants)

    def _load(self, accept_final_key: Callable[[str], bool]) -> None:
        settings = self._settings
        entries = read_entries(settings.tenants, "tenants", Tenant, accept_final_key) if settings.tenants else []
        by_name = {DEFAULT_TENANT.name: DEFAULT_TENANT} | {each.name: replace(each, keys=()) for _, each in entries}
        # A key in both flags is an admin key. That lets a replica require a key and also trust its gateway.
        admins = dict(_flag_keys("--admin-key", settings.admin_key, _ADMIN_TENANT))
        clients = dict(_flag_keys("--api-key", settings.api_key, by_name[DEFAULT_TENANT.name]))
        clients = {digest: tenant for digest, tenant in clients.items() if digest not in admins}
        by_key = {self._keyed_hash(digest): (digest, tenant) for digest, tenant in (clients | admins).items()}
        for location, tenant in entries:
            _check_entry(location, tenant)
            for digest, holder in _file_keys(location, tenant):
                other = by_key.setdefault(self._keyed_hash(digest), (digest, holder))[1]
                if other.owner != holder.owner:
                    message = f"a key here also belongs to {other.name!r}: give each tenant its own"
                    raise StartupError(f"{location}: {message}")
                if other.key_expires != holder.key_expires:
                    raise StartupError(f"{location}: a key is listed twice, with different expiry: remove one")
        revoked = [each for each in (self._revoked | self._by_key).items() if each[0] not in by_key]
        self._revoked = dict(revoked[-_MAX_REVOKED_KEYS:])
        self._by_key, self.by_name = by_key, by_name
        self.has_multiple_clients = self.from_file or len(clients) > 1  # whose data must be kept apart
        self.has_admin = any(tenant.role == "admin" for _, tenant in by_key.values())

    def _keyed_hash(self, digest: bytes) -> bytes:
        return hashlib.blake2s(digest, key=self._secret).digest()

    def _file_stamp(self) -> tuple[int, ...]:
        try:
            stat = os.stat(os.path.expanduser(self._settings.tenants)) if self._settings.tenants else None
        except OSError:
            return ()
        return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if stat else ()


def _check_entry(location: str, tenant: Tenant) -> None:
    if tenant.name == _ADMIN_TENANT.name or (tenant.name == DEFAULT_TENANT.name and tenant.role != "client"):
        raise StartupError(f"{location}: the name {tenant.name} is reserved for keys from flags: use another")
    if sum(map(len, tenant.models or ())) > _MAX_MODELS_LENGTH:
        raise StartupError(f"{location}: models takes at most {_MAX_MODELS_LENGTH} characters in all: list fewer")


def _flag_keys(flag: str, keys: Sequence[str], tenant: Tenant) -> Iterator[tuple[bytes, Tenant]]:
    """The id depends only on the key, so every gateway finds the key's data on a replica, also after a restart."""
    for number, key in enumerate(keys, 1):
        digest = _digest(key, flag)
        yield digest, replace(tenant, key_id=_key_id(digest), key_name=f"{flag[2:]}-{number}")


def _file_keys(location: str, tenant: Tenant) -> Iterator[tuple[bytes, Tenant]]:
    """A key with no name is named after its place. A hash in the log would let a weak key be guessed."""
    names = set()
    first = _key_id(_digest(tenant.keys[0].key, location)) if tenant.keys else ""
    holder = replace(tenant, keys=(), key_id_of_first=first)
    for number, key in enumerate(tenant.keys, 1):
        if (name := key.name or f"key-{number}") in names:
            raise StartupError(f"{location}: two keys are named {name!r}: rename one")
        names.add(name)
        yield _digest(key.key, location), replace(holder, key_name=name, key_expires=key.expires)


def _key_id(digest: bytes) -> str:
    return hashlib.sha256(digest).hexdigest()[:32]


def _digest(key: str, location: str) -> bytes:
    scheme, colon, rest = (part.strip() for part in key.partition(":"))
    if colon and scheme.lower() == "sha256":
        if not re.fullmatch(r"[0-9a-fA-F]{64}", rest):
            raise StartupError(f"{location}: sha256: must be followed by the key's digest, 64 hexadecimal digits")
        return bytes.fromhex(rest)
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
