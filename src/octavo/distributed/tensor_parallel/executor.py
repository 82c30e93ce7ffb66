"""Rank 0: starts the other ranks, and is the executor that the engine sees."""

import logging
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from octavo.backends.capacity import Reserved
from octavo.config.settings import EngineSettings
from octavo.core.batch import ForwardBatch, SamplerOutput, SamplingMetadata
from octavo.core.errors import DeviceMemoryError, EngineError, StartupError
from octavo.core.executor import DeviceUsage, PendingSamplerOutput
from octavo.distributed.placement import host_ip_from_env
from octavo.distributed.tensor_parallel.communicator import HostCommunicator
from octavo.distributed.tensor_parallel.messages import BatchEncoder
from octavo.distributed.tensor_parallel.ray_workers import RayWorkerGroup
from octavo.distributed.tensor_parallel.worker import (
    LocalWorkerGroup,
    ModelShard,
    WorkerGroup,
    load_shard,
    local_ranks,
    pinned,
)
from octavo.loader import Checkpoint
from octavo.models.program import Program

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _CheckedOutput:
    """On a GPU, a step that has lost a rank still completes, with garbage, so its result is checked."""

    pending: PendingSamplerOutput
    executor: "ParallelExecutor"

    def result(self) -> SamplerOutput:
        samples = self.pending.result()
        self.executor.require_all_ranks()
        return samples


class ParallelExecutor:
    def __init__(self, shard: ModelShard, communicator: HostCommunicator, cleanup: ExitStack) -> None:
        self._executor, self._communicator, self._encoder = (
            shard.executor,
            communicator,
            BatchEncoder(shard.adapter),
        )
        self.capacity = shard.capacity
        self.device = replace(
            shard.executor.device, name=f"{communicator.shard.size} ranks, first {shard.executor.device.name}"
        )
        self._finalizer = weakref.finalize(self, _clean_up, cleanup, os.getpid())  # at the interpreter's exit too

    @property
    def failure(self) -> str | None:
        lost = self._communicator.transport.failure
        return lost and f"{lost}, so the engine must be restarted"

    def require_all_ranks(self) -> None:
        if lost := self._communicator.transport.failure:
            raise EngineError(lost)

    def submit(self, batch: ForwardBatch) -> object:
        message, batch = self._encoder.encode(batch)
        return self._run(batch, partial(self._communicator.broadcast, message))

    def _require_running(self) -> None:
        self.require_all_ranks()
        if not self._finalizer.alive:
            raise EngineError("the model has been unloaded: make a new engine")

    def _run(self, batch: ForwardBatch, broadcast: Callable[[], None]) -> object:
        """Run this rank's part of a step, once `broadcast` has given the step to the others."""
        self._require_running()
        try:
            broadcast()
            return self._executor.submit(batch)
        except BaseException as error:
            # The others are in the middle of this step, so no later one could be right.
            transport = self._communicator.transport
            if type(error) is RuntimeError:  # from torch, perhaps from a collective
                transport.diagnose()
            lost = transport.failure
            transport.failure = lost or f"rank 0 failed in a step ({type(error).__name__}: {error})"
            transport.close()
            # The engine would carry on after running out of memory, and torch's error does not say which rank was lost.
            if isinstance(error, DeviceMemoryError) or (lost and type(error) is RuntimeError):
                raise EngineError(transport.failure) from None
            raise

    def sample(self, step: object, metadata: SamplingMetadata) -> PendingSamplerOutput:
        return _CheckedOutput(self._executor.sample(step, metadata), self)

    def usage(self) -> DeviceUsage | None:
        return self._executor.usage()

    def close(self) -> None:
        self._executor.close()  # graphs must go before the communicator that they use
        self._finalizer()


class _PipelineStep(NamedTuple):
    batch: ForwardBatch
    broadcast: Callable[[], None]  # waits until it has been sent


class _DeferredOutput(NamedTuple):
    finish: Callable[[], SamplerOutput]

    def result(self) -> SamplerOutput:
        return self.finish()


class PipelineExecutor(ParallelExecutor):
    """Rank 0 is the last stage. `submit` only sends a step on its way, and reading its result runs this stage."""

    def __init__(self, shard: ModelShard, communicator: HostCommunicator, cleanup: ExitStack) -> None:
        super().__init__(shard, communicator, cleanup)
        stages, self._received_widths = communicator.shard.size, shard.received_widths
        self.capacity = replace(shard.capacity, overlaps=True, stages=stages)
        self.device = replace(self.device, name=f"{stages} stages, last {shard.executor.device.name}")

    def submit(self, batch: ForwardBatch) -> _PipelineStep:
        self._require_running()
        message, batch = self._encoder.encode(batch)
        for width in self._received_widths:
            self._communicator.expect(len(batch.tokens), width)
        return _PipelineStep(batch, self._communicator.post_broadcast(message))

    def sample(self, step: object, metadata: SamplingMetadata) -> PendingSamplerOutput:
        assert isinstance(step, _PipelineStep)
        return _DeferredOutput(lambda: self._executor.sample(self._run(*step), metadata).result())


def _clean_up(cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        cleanup.close()


def start_ranks(
    program: Program, checkpoint: Checkpoint, settings: EngineSettings, reserved: Reserved
) -> ParallelExecutor:
    if settings.node_rank:
        raise StartupError("only host 0 makes an engine: on the others, run `octavo serve` with their --node-rank")
    with ExitStack() as cleanup:
        workers: WorkerGroup
        if settings.distributed_executor_backend == "ray":
            workers = RayWorkerGroup(settings)
            cleanup.callback(workers.close)
            listener = cleanup.enter_context(_listen(workers.address, 0))
            config = workers.start(listener.getsockname()[:2])
        else:
            multi_host = settings.nnodes > 1
            host = host_ip_from_env() or settings.master_addr if multi_host else "127.0.0.1"
            listener = cleanup.enter_context(_listen(host, settings.master_port if multi_host else 0))
            master = listener.getsockname()[:2]
            config, *others = local_ranks(settings, master, master[0])
            workers = LocalWorkerGroup(others)
            cleanup.callback(workers.close)
            if multi_host:
                logger.info("Waiting for the other hosts at %s, port %d", *master)

        # Imported only now, so that all ranks import torch at the same time.
        from octavo.distributed.tensor_parallel.rendezvous import Rendezvous, fingerprint
        from octavo.distributed.tensor_parallel.transport import GlooTransport

        rendezvous = Rendezvous(0, settings.world_size, config.master, listener)
        rendezvous.wait_for_workers(fingerprint(program, checkpoint, settings), workers.failure)
        # Created before pinning, so that Gloo's socket thread can run on any idle core.
        transport = GlooTransport(rendezvous, config.address, config.heartbeat_timeout)
        cleanup.callback(transport.close)
        communicator = HostCommunicator(transport, config.gpu)
        try:
            with pinned(config.cpus):
                shard = load_shard(program, checkpoint, config.settings, communicator, reserved)
        except EngineError as error:
            raise StartupError(f"{error}; the model was not loaded") from None
        transport.mark_loaded()
        kind = PipelineExecutor if settings.pipeline_parallel_size > 1 else ParallelExecutor
        return kind(shard, communicator, cleanup.pop_all())


def _listen(host: str, port: int) -> socket.socket:
    """Listens on one address. torch by itself would listen on all of them."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"rank 0 cannot listen on {host}, port {port} ({error}): give a free --master-port, and an address of "
            "this host in --master-addr or VLLM_HOST_IP"
        ) from None
