"""The ranks on one host: where each runs, how it loads its shard, and the loop of a rank above 0."""

import contextlib
import io
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol

from octavo.backends.capacity import NOTHING_RESERVED, Reserved
from octavo.backends.pipeline import split_stages, stage_of_rank
from octavo.backends.sharding import Communicator, shard_model
from octavo.config.settings import EngineSettings
from octavo.core.errors import EngineError, OctavoError, StartupError
from octavo.core.executor import Capacity, Executor
from octavo.core.lora import LoRAAdapter
from octavo.core.platform import allowed_cpus
from octavo.distributed.composite import Part
from octavo.distributed.devices import choose_device, count_gpus
from octavo.distributed.launcher import POLL_INTERVAL, WorkerProcess, describe_exit
from octavo.distributed.loading import load_backend, prepare_program
from octavo.distributed.placement import (
    BIND_VARIABLE,
    bound_cpus_from_env,
    host_ip_from_env,
    partition_cpus,
    threads_per_rank,
)
from octavo.distributed.tensor_parallel.communicator import HostCommunicator
from octavo.distributed.tensor_parallel.messages import BatchDecoder
from octavo.loader import Checkpoint, open_checkpoint
from octavo.models.program import Program, Receive

if TYPE_CHECKING:
    from octavo.distributed.tensor_parallel.rendezvous import Rendezvous

logger = logging.getLogger(__name__)

_CAPACITY_FIELDS = (
    "blocks",
    "max_idle_blocks",
    "context",
    "sequences",
    "rows",
    "logit_rows",
    "states",
    "max_idle_states",
)
_DIAGNOSE_TIMEOUT = 2.0
_REMOTE_HEARTBEAT_TIMEOUT = 8.0


@dataclass(frozen=True, slots=True)
class RankConfig:
    rank: int
    settings: EngineSettings  # with this rank's threads and share of the memory
    master: tuple[str, int]  # where rank 0 listens
    address: str  # where the other ranks reach this one
    cpus: tuple[int, ...] = ()  # empty if the rank is not pinned
    gpu: int = 0
    # The rank exits when rank 0 has been silent for this long. None for a child of rank 0, which sees it exit.
    heartbeat_timeout: float | None = None


def local_ranks(settings: EngineSettings, master: tuple[str, int], address: str) -> list[RankConfig]:
    """This host's ranks. They divide its GPUs, or its cores and memory."""
    count = settings.world_size // settings.nnodes
    ranks = [RankConfig(settings.node_rank * count + i, settings, master, address, gpu=i) for i in range(count)]
    if settings.device == "cuda":
        if 0 < (gpus := count_gpus()) < count:
            raise StartupError(
                f"{count} ranks on this host need a GPU each, but it has {gpus}: lower --tensor-parallel-size, add "
                "hosts with --nnodes, or check CUDA_VISIBLE_DEVICES"
            )
        return ranks
    if (bound := bound_cpus_from_env(count)) and not settings.threads:
        shares = [(tuple(cpus), len(cpus)) for cpus in bound]
    else:
        threads, allowed = settings.threads or threads_per_rank(count), allowed_cpus()
        # Ranks wait for each other, so they are pinned only if each gets a CPU for every thread.
        parts = partition_cpus(allowed, count)
        fits = count <= len(allowed) and min(map(len, parts)) >= threads
        shares = [(cpus if fits else (), threads) for cpus in parts]
    return [
        replace(rank, cpus=cpus, settings=with_host_share(settings, count, threads))
        for rank, (cpus, threads) in zip(ranks, shares, strict=True)
    ]


def with_host_share(settings: EngineSettings, ranks_on_host: int, threads: int) -> EngineSettings:
    return replace(settings, threads=threads, gpu_memory_utilization=settings.gpu_memory_utilization / ranks_on_host)


class ModelShard(NamedTuple):
    executor: Executor
    adapter: Callable[[LoRAAdapter], LoRAAdapter]  # returns this rank's part of one
    capacity: Capacity  # the smallest of all ranks
    received_widths: tuple[int, ...]  # of the values that each step takes from the previous pipeline stage


def load_shard(
    program: Program,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    communicator: Communicator,
    reserved: Reserved = NOTHING_RESERVED,
) -> ModelShard:
    part = Part(program, checkpoint.weights, settings, checkpoint.config.context)
    adapter: Callable[[LoRAAdapter], LoRAAdapter]
    if (stages := settings.pipeline_parallel_size) > 1:
        own = split_stages(program, stages)[stage_of_rank(*communicator.shard)]
        adapter = partial(_stage_adapter, {weight.name for weight in own.lora_targets})
        executor = load_backend(part, communicator, reserved)  # it plans with all stages in view
    else:
        own, weights = shard_model(program, checkpoint.weights, communicator.shard)
        adapter = weights.adapter
        executor = load_backend(part._replace(program=own, weights=weights), communicator, reserved)
    smallest = communicator.all_reduce_min(*(getattr(executor.capacity, name) for name in _CAPACITY_FIELDS))
    capacity = replace(executor.capacity, **dict(zip(_CAPACITY_FIELDS, smallest, strict=True)))  # type: ignore[arg-type]
    return ModelShard(executor, adapter, capacity, tuple(op.out.width for op in own.body if isinstance(op, Receive)))


def _stage_adapter(names: set[str], adapter: LoRAAdapter) -> LoRAAdapter:
    return replace(adapter, matrices={name: each for name, each in adapter.matrices.items() if name in names})


def run_batches(shard: ModelShard, communicator: HostCommunicator, pipelined: bool) -> NoReturn:
    """The loop of a rank above 0."""
    decoder = BatchDecoder(shard.adapter)
    while True:
        shard.executor.submit(decoder.decode(communicator.receive_broadcast(expect_next=pipelined)))


@contextlib.contextmanager
def pinned(cpus: tuple[int, ...]) -> Iterator[None]:
    """Pins this thread for the duration. The threads that it starts meanwhile stay pinned."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cpus)
    except OSError:
        raise StartupError(f"the cores {list(cpus)} cannot be used: fix {BIND_VARIABLE}") from None
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class WorkerGroup(Protocol):
    """The ranks that this process has started."""

    def failure(self) -> str | None:
        """Which rank has failed, and how."""

    def close(self) -> None: ...


class LocalWorkerGroup:
    def __init__(self, ranks: Iterable[RankConfig]) -> None:
        self._processes = {each.rank: WorkerProcess(f"rank-{each.rank}", partial(_run_worker, each)) for each in ranks}

    def wait(self) -> str | None:
        """Wait until all have exited or one has failed, and return the `failure`."""
        with contextlib.closing(self):
            while not self.failure() and any(process.poll() is None for process in self._processes.values()):
                time.sleep(POLL_INTERVAL)
            return self.failure()

    def failure(self) -> str | None:
        for rank, process in self._processes.items():
            if status := process.poll():
                return f"rank {rank} has exited ({describe_exit(status)})"
        return None

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()


def _run_worker(config: RankConfig) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals all processes, but rank 0 needs this one to drain
    logging.basicConfig(level=logging.ERROR, format="%(levelname)s %(message)s")  # rank 0 logs the same warnings
    rendezvous = None
    try:
        from octavo.distributed.tensor_parallel.rendezvous import Rendezvous

        connected = Rendezvous(config.rank, config.settings.world_size, config.master)
        if not connected.claim_rank():
            logger.error("Another process has rank %d already: give each host its own --node-rank", config.rank)
            os._exit(1)
        rendezvous = connected  # only now, because an error reported by a duplicate would stop the real ranks
        _worker_loop(config, rendezvous)
    except Exception as error:
        expected = isinstance(error, OctavoError)
        problem = f"rank {config.rank} failed: {error if expected else repr(error)}"
        if rendezvous:
            rendezvous.report_error(problem)
        if config.heartbeat_timeout or not (rendezvous and expected):  # otherwise rank 0 prints it in the same log
            logger.error("%s", problem, exc_info=not expected)
    os._exit(1)  # without waiting for torch's threads


def _worker_loop(config: RankConfig, rendezvous: "Rendezvous") -> NoReturn:
    """The transport's heartbeat thread exits the process when rank 0 stops."""
    from octavo.distributed.tensor_parallel.rendezvous import fingerprint
    from octavo.distributed.tensor_parallel.transport import GlooTransport

    checkpoint = open_checkpoint(config.settings)
    program, settings = prepare_program(checkpoint, config.settings)
    rendezvous.join(fingerprint(program, checkpoint, settings))
    communicator = HostCommunicator(GlooTransport(rendezvous, config.address, config.heartbeat_timeout), config.gpu)
    with pinned(config.cpus):
        with contextlib.redirect_stderr(io.StringIO()):  # rank 0 shows the progress
            shard = load_shard(program, checkpoint, settings, communicator)
        try:
            run_batches(shard, communicator, pipelined=settings.pipeline_parallel_size > 1)
        except RuntimeError:
            communicator.transport.diagnose(_DIAGNOSE_TIMEOUT)  # the cause may be that another rank has exited
            raise


def run_headless(settings: EngineSettings) -> None:
    """Run the ranks of a host whose --node-rank is above 0. Raises `EngineError` unless host 0 shuts down cleanly."""
    if not settings.node_rank:
        raise StartupError("host 0 serves the requests: only a host with a --node-rank above 0 can be headless")
    settings = replace(settings, device=choose_device(settings.device))
    prepare_program(open_checkpoint(settings), settings)  # downloads once for all ranks, and fails before they start
    master = settings.master_addr, settings.master_port
    ranks = local_ranks(settings, master, host_ip_from_env() or _address_towards(*master))
    logger.info("Running the ranks %s for host 0 at %s, port %d", [each.rank for each in ranks], *master)
    if failure := LocalWorkerGroup(replace(each, heartbeat_timeout=_REMOTE_HEARTBEAT_TIMEOUT) for each in ranks).wait():
        raise EngineError(f"{failure}: start all hosts again")
    logger.info("Host 0 has shut down")


def _address_towards(host: str, port: int) -> str:
    """The address of the interface that routes to `host`. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--master-addr {host} cannot be reached ({error}): give an address of host 0") from None
