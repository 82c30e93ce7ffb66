"""How ranks find each other and check that they match, through a TCPStore that rank 0 hosts."""

import contextlib
import hashlib
import logging
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from importlib.metadata import version
from typing import Any

import msgspec
from torch import distributed

from octavo.config.settings import EngineSettings, flag_of
from octavo.core.errors import StartupError
from octavo.loader import Checkpoint
from octavo.models.program import Program

logger = logging.getLogger(__name__)

C10D: Any = distributed  # much of it lacks annotations
_JOIN_TIMEOUT = 1800.0  # another host may have to download the model first
_LOG_INTERVAL = 30.0
_POLL_INTERVAL = 0.05
_STORE_TIMEOUT = timedelta(seconds=60)
_SHARED_SETTINGS = (
    *("tensor_parallel_size", "nnodes", "device", "dtype", "quantization", "kv_cache_dtype", "hf_overrides"),
    *("block_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill"),
    *("pipeline_parallel_size", "enforce_eager", "batch_invariant", "enable_lora", "max_loras", "max_lora_rank"),
)


def fingerprint(program: Program, checkpoint: Checkpoint, settings: EngineSettings) -> dict[str, str]:
    """What must be the same on all ranks. Hosts are started by hand, so one may have other flags or other files."""
    model = hashlib.sha256(
        repr((program.weights, program.pooling, len(program.body), checkpoint.config.context)).encode()
    )
    for weight in [weight for weight in program.weights if len(weight.shape) == 1][-4:]:  # tells fine-tunes apart
        model.update(checkpoint.weights.read(weight.name, weight.shape).data.tobytes())
    flags = {flag_of(name): str(getattr(settings, name)) for name in _SHARED_SETTINGS}
    return {"octavo": version("octavo"), "the model": model.hexdigest()[:8], **flags}


class Rendezvous:
    def __init__(self, rank: int, size: int, master: tuple[str, int], listener: socket.socket | None = None) -> None:
        """Rank 0 passes its `listener`, which the store takes over. The other ranks wait until it listens."""
        self.rank, self.size, self._master = rank, size, f"{master[0]}, port {master[1]}"
        if listener:
            options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
            self.store = C10D.TCPStore(*master, timeout=_STORE_TIMEOUT, **options)
        else:
            self._wait_for_master(master)
            self.store = C10D.TCPStore(*master, timeout=_STORE_TIMEOUT)

    def wait_for_workers(self, own: dict[str, str], worker_failure: Callable[[], str | None]) -> None:
        """For rank 0, with its fingerprint. If it gives up, it tells the ranks that have joined why."""
        self.store.set("fingerprint", msgspec.json.encode(own).decode())
        try:
            self._poll_workers(worker_failure)
        except BaseException as error:
            self.store.set("outcome", str(error) or "it was interrupted")
            raise
        self.store.set("outcome", "")

    def _poll_workers(self, worker_failure: Callable[[], str | None]) -> None:
        started = logged = time.monotonic()
        missing = list(range(1, self.size))
        while missing := [rank for rank in missing if not self.store.check([f"joined/{rank}"])]:
            failure = worker_failure()  # read first, so that an error reported just before the exit is seen below
            if problem := self.reported_error() or failure:
                raise StartupError(problem)
            if (now := time.monotonic()) - logged > _LOG_INTERVAL:
                logged, status = now, f"the ranks {missing} have not connected to {self._master}"
                if now - started > _JOIN_TIMEOUT:
                    raise StartupError(f"{status}: start every host, with this --master-addr and --master-port")
                logger.info("Waiting: %s", status)
            time.sleep(_POLL_INTERVAL)

    def claim_rank(self) -> bool:
        """False if another process has this rank already."""
        return bool(self.store.add(f"claims/{self.rank}", 1) == 1)

    def join(self, own: dict[str, str]) -> None:
        """For the other ranks, with their fingerprint. Waits until all have joined."""
        expected = msgspec.json.decode(self.store.get("fingerprint"), type=dict[str, str])
        if wrong := [
            f"{name} {own.get(name)}, not {value}" for name, value in expected.items() if own.get(name) != value
        ]:
            raise StartupError(f"it has {'; '.join(wrong)}: start all hosts alike, except for --node-rank")
        self.store.set(f"joined/{self.rank}", "")
        self.store.wait(["outcome"], timedelta(seconds=_JOIN_TIMEOUT + 2 * _LOG_INTERVAL))
        if error := self.store.get("outcome").decode():
            raise StartupError(f"rank 0 has given up: {error}")

    def report_error(self, problem: str) -> None:
        """Tell rank 0, if it is still there, why this rank is about to exit. Only the first report is kept."""
        with contextlib.suppress(RuntimeError):
            self.store.compare_set("error", "", problem)

    def reported_error(self) -> str | None:
        return self.store.get("error").decode() if self.store.check(["error"]) else None

    def _wait_for_master(self, master: tuple[str, int]) -> None:
        """torch would wait too, but with growing pauses and a page of warnings for each attempt."""
        deadline = time.monotonic() + _JOIN_TIMEOUT
        while True:
            try:
                return socket.create_connection(master, timeout=5).close()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise StartupError(f"rank 0 is not at {self._master} ({error}): start host 0 there") from None
                time.sleep(0.5)
