"""Starts the replicas of --data-parallel-size as child processes, each with its share of this host."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from octavo.config.server_settings import ServerSettings
from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.errors import StartupError
from octavo.core.platform import allowed_cpus
from octavo.distributed.devices import choose_device, count_gpus
from octavo.distributed.launcher import WorkerProcess, describe_exit
from octavo.distributed.placement import (
    BIND_VARIABLE,
    bound_cpus_from_env,
    partition_cpus,
    split,
    threads_per_rank,
)

logger = logging.getLogger(__name__)

_MAX_FOLDER_BYTES = 70  # a Unix socket's whole path may have only about 100


@dataclass(frozen=True)
class ReplicaSpec:
    """Everything that a replica starts from. It is pickled."""

    index: int
    engine: EngineSettings
    server: ServerSettings
    serve: Callable[[EngineSettings, ServerSettings], None]
    log_level: int

    def with_resources(self, threads: int | None, memory_fraction: float) -> "ReplicaSpec":
        threads, utilization = self.engine.threads or threads, self.engine.gpu_memory_utilization * memory_fraction
        return replace(self, engine=replace(self.engine, threads=threads, gpu_memory_utilization=utilization))

    def with_server(self, **changes: Any) -> "ReplicaSpec":
        return replace(self, server=replace(self.server, **changes))

    def run(self) -> None:
        """Called in the replica's process."""
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        line = f"%(asctime)s %(levelname)s Replica {self.index}: %(message)s"
        logging.basicConfig(format=line, datefmt="%Y-%m-%d %H:%M:%S", force=True)
        # Scripts wait for these lines, so only the front end may print them.
        logging.root.handlers[0].addFilter(lambda record: not str(record.msg).startswith(("Listening on", "Ready:")))
        logging.getLogger("octavo").setLevel(self.log_level)
        self.serve(self.engine, self.server)


class ReplicaHandle(Protocol):
    """A replica that has been started. No method blocks for long."""

    def url(self) -> str | None:
        """None until the replica has been placed."""

    def failure(self) -> str | None:
        """Why the replica has exited, if it has."""

    def kill(self) -> None: ...


class ReplicaLauncher(Protocol):
    def start(self, spec: ReplicaSpec) -> ReplicaHandle: ...

    def close(self) -> None: ...


class LocalLauncher:
    """Its replicas listen on Unix sockets, in a folder that only this user can enter."""

    def __init__(self, engine: EngineSettings, replicas: int) -> None:
        self._shares = partition_host(engine, replicas)
        self._folder = private_folder()

    def start(self, spec: ReplicaSpec) -> "LocalReplica":
        return LocalReplica(spec, self._shares[spec.index], Path(self._folder.name, f"{spec.index}.sock"))

    def close(self) -> None:
        self._folder.cleanup()


class LocalReplica:
    def __init__(self, spec: ReplicaSpec, share: "HostShare", socket: Path) -> None:
        spec = spec.with_resources(share.threads, share.memory_fraction).with_server(uds=str(socket))
        self._socket = socket
        self._process = WorkerProcess(
            f"replica-{spec.index}", spec.run, share.cpus, {"OPENBLAS_NUM_THREADS": "1"} | share.env, str(socket.parent)
        )

    def url(self) -> str:
        return f"unix:{self._socket}"

    def failure(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        return self._process.error or f"its process has exited ({describe_exit(status)})"

    def kill(self) -> None:
        self._process.kill()


def private_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        default = tempfile.gettempdir()
        parent = default if len(os.fsencode(default)) <= _MAX_FOLDER_BYTES else "/tmp"
        return tempfile.TemporaryDirectory(prefix="octavo-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(f"replicas need a folder for their sockets ({error}): name one in TMPDIR") from None


@dataclass(frozen=True, slots=True)
class HostShare:
    cpus: tuple[int, ...] = ()  # empty if the replica is not pinned
    threads: int | None = None  # for each rank, unless --threads is given
    memory_fraction: float = 1.0  # of what --gpu-memory-utilization allows
    env: dict[str, str] = field(default_factory=dict)


def partition_host(engine: EngineSettings, replicas: int) -> list[HostShare]:
    ranks = engine.world_size
    if choose_device(engine.device) == "cuda":
        return [HostShare(env={"CUDA_VISIBLE_DEVICES": ",".join(gpus)}) for gpus in _partition_gpus(replicas, ranks)]
    if bound := bound_cpus_from_env(replicas * ranks):
        return [_bound_share(cpus_by_rank, 1 / replicas) for cpus_by_rank in split(bound, replicas)]
    if (cores := platform.usable_cores()) < replicas * ranks:
        logger.warning("%d processes share %d cores, and will slow each other", replicas * ranks, cores)
    threads = threads_per_rank(replicas * ranks)
    return [
        HostShare(cpus, min(threads, max(len(cpus) // ranks, 1)) if cpus else threads, 1 / replicas)
        for cpus in partition_cpus(allowed_cpus(), replicas)
    ]


def _bound_share(cpus_by_rank: Sequence[list[int]], memory_fraction: float) -> HostShare:
    cpus = tuple(cpu for own in cpus_by_rank for cpu in own)
    if (allowed := allowed_cpus()) and (forbidden := set(cpus) - allowed):
        raise StartupError(
            f"{BIND_VARIABLE} names core {min(forbidden)}, which this process may not use: fix or unset it"
        )
    value = "|".join(",".join(map(str, own)) for own in cpus_by_rank)
    return HostShare(cpus, None, memory_fraction, {BIND_VARIABLE: value})


def _partition_gpus(replicas: int, ranks: int) -> list[Sequence[str]]:
    count, visible = count_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if count < replicas * ranks:
        hint = f"lower it to {count // ranks}, or" if count >= ranks else "check CUDA_VISIBLE_DEVICES, or"
        raise StartupError(
            f"--data-parallel-size {replicas} needs {replicas * ranks} GPUs, {ranks} for each replica, but {count} "
            f"can be seen: {hint} use more machines with --distributed-executor-backend ray"
        )
    names = [name.strip() for name in visible.split(",")] if visible else [str(index) for index in range(count)]
    return split(names[: replicas * ranks], replicas)


def check_nnodes(engine: EngineSettings, replicas: int) -> None:
    if replicas > 1 and engine.nnodes > 1:
        raise StartupError(
            "--data-parallel-size cannot span --nnodes: use --distributed-executor-backend ray, or start each "
            "replica by itself behind `octavo gateway`"
        )


def check_replicas(engine: EngineSettings, replicas: int) -> None:
    """Raise what would stop the replicas from starting. Ray's resources are not checked, since it may autoscale."""
    check_nnodes(engine, replicas)
    if replicas > 1 and engine.distributed_executor_backend != "ray":
        partition_host(engine, replicas)
