"""`EngineCore`, the step loop: schedule, run the model, sample, commit. It is synchronous and knows only tokens."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from octavo.config.settings import EngineSettings
from octavo.config.speculative import parse_speculative_config
from octavo.core.errors import DeviceMemoryError, EngineError
from octavo.core.events import Event, Finish, FinishReason, StatsListener, StepStats
from octavo.core.executor import Executor, PendingSamplerOutput
from octavo.core.request import Request
from octavo.distributed.composite import CompositeExecutor
from octavo.engine.draft_proposer import ModelProposer
from octavo.engine.drafter import Drafter
from octavo.engine.encoder import EncoderRunner
from octavo.engine.kv_offload import open_offloader
from octavo.engine.probes import probe
from octavo.sampling.bitmask import BitmaskBuilder
from octavo.sampling.metadata import SamplingMetadataBuilder
from octavo.sampling.spec_decode import SuffixProposer
from octavo.scheduler.batch import ScheduledBatch
from octavo.scheduler.cost_model import CostModel
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.speculation import DraftProposer

logger = logging.getLogger(__name__)


class _InFlightStep(NamedTuple):
    """A step that has been submitted, and is not committed yet."""

    batch: ScheduledBatch
    output: PendingSamplerOutput
    submitted: float | None  # None if the encoder has run since, so that its time says nothing of its cost


class EngineCore:
    """Every request that is added gets exactly one terminal event from `step`, whatever happens."""

    def __init__(
        self,
        executor: Executor,
        settings: EngineSettings,
        *,
        cost: CostModel | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Without a `cost` model, a few steps are run to fit one."""
        self.executor = executor
        self.listeners: list[StatsListener] = []
        self.failure: str | None = None  # why the engine has stopped permanently
        self._clock = clock
        self._overlaps = executor.capacity.overlaps
        self._stages = executor.capacity.stages
        self._cost = cost or probe(executor, clock)
        proposer = _make_proposer(executor, settings, clock)
        self._scheduler = Scheduler(executor.capacity, settings, self._cost, proposer)
        self._offloader = open_offloader(executor, settings, self._scheduler.kv_cache, clock)
        encoder = executor.encoder if isinstance(executor, CompositeExecutor) else None
        self._encoder = encoder and EncoderRunner(encoder, self._scheduler, clock)
        self._sampling_metadata = SamplingMetadataBuilder(executor.capacity.sequences)
        self._bitmasks = BitmaskBuilder(self._overlaps)
        self._in_flight: deque[_InFlightStep] = deque()  # oldest first; only a pipeline has several
        self._last_output_time = 0.0  # when the latest step's output arrived
        self._skipped = False  # whether the latest `step` ran nothing

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do or to report."""
        return self._scheduler.busy or bool(self._in_flight) or bool(self._offloader and self._offloader.busy)

    @property
    def only_background(self) -> bool:
        """Whether all its work can wait."""
        return self._scheduler.only_background

    def add(self, request: Request) -> None:
        self._scheduler.add(request, self._clock(), self._bitmasks.grammar_state(request))
        if self.failure:
            self._scheduler.fail_all(self.failure, self._clock())

    def abort(self, request_id: str, reason: FinishReason = "abort") -> None:
        """End a request, unless it has ended already. The reason "stop" reports a stop string."""
        self._scheduler.finish_request(request_id, Finish(reason), self._clock())

    def reset_prefix_cache(self, lower_tiers: bool = False) -> bool:
        """Empty the prefix cache. Returns False and changes nothing while requests are running."""
        if not self._scheduler.kv_cache.reset_cache():
            return False
        if self._encoder:
            self._encoder.cache.clear()
        return self._offloader.clear() if lower_tiers and self._offloader else True

    def step(self) -> list[Event]:
        began = self._clock()
        try:
            # Report rejections without waiting for a model step, but never skip two steps in a row.
            has_rejections = self._scheduler.expire(began)
            if has_rejections and not self._skipped:
                self._skipped = True
            else:
                self._skipped = False
                self._run_step(began)
        except Exception as error:
            logger.error("The engine has failed: %s", error, exc_info=not isinstance(error, EngineError))
            self.halt(failure_text(error))
        except BaseException:
            self.halt("the engine was interrupted inside a step and must be restarted")
            raise
        events, stats = self._scheduler.report()
        stats.began, stats.ended = began, self._clock()
        if self._offloader:
            stats.offload = self._offloader.stats
        self._notify_listeners(stats)
        return events

    def run(self, requests: Iterable[Request]) -> dict[str, list[Event]]:
        """Add the requests and step until the engine is idle."""
        events: dict[str, list[Event]] = {}
        for request in requests:
            self.add(request)
            events[request.id] = []
        while self.busy:
            for event in self.step():
                events.setdefault(event.request_id, []).append(event)
        return events

    def halt(self, reason: str) -> None:
        """Stop permanently. The next `step` reports an error for every unfinished request."""
        self.failure = self.failure or reason
        self._in_flight.clear()
        self._scheduler.fail_all(self.failure, self._clock())
        offloader, self._offloader = self._offloader, None
        if offloader:
            offloader.close()

    def close(self) -> None:
        if self._offloader:
            self._offloader.flush(self._in_flight[0].batch if self._in_flight else None)
        self.halt("the engine has been closed")
        self._bitmasks.close()
        self.executor.close()

    def _run_step(self, now: float) -> None:
        if self._offloader:
            self._offloader.transfer(self._in_flight[0].batch if self._in_flight else None)
        batch = self._scheduler.schedule(now)
        if self._offloader:
            self._offloader.on_schedule(batch)
        if batch:
            self._submit(batch)
        else:
            self._commit_in_flight()
        if self._encoder and self._encoder.run(
            self._scheduler.spare_seconds(batch), self._scheduler.background_seconds(batch)
        ):
            self._in_flight = deque(step._replace(submitted=None) for step in self._in_flight)

    def _submit(self, batch: ScheduledBatch) -> None:
        """Submit a step and then commit an earlier one, so that scheduling overlaps with the forward pass."""
        self._bitmasks.prepare(batch)
        submitted = self._clock()
        try:
            handle = self.executor.submit(batch.forward_batch)
            stage_is_idle = len(self._in_flight) + 1 < self._stages  # then first schedule a step for it too
            previous_ok = stage_is_idle or self._commit_in_flight(later=batch)
            # Needs the previous step's tokens.
            metadata = self._bitmasks.apply(batch, self._sampling_metadata.build(batch))
            output = self.executor.sample(handle, metadata)
        except DeviceMemoryError as error:
            self._bitmasks.discard()
            if self._commit_in_flight(later=batch):  # otherwise the previous step failed too, and took this one with it
                self._fail_batch(batch, None, error)
            return
        if previous_ok:
            self._in_flight.append(_InFlightStep(batch, output, submitted))
            if batch.needs_sync or not self._overlaps:
                self._commit_in_flight()

    def _commit_in_flight(self, later: ScheduledBatch | None = None) -> bool:
        """Wait for the oldest step in flight, if any, and commit it. False if it failed, which discards `later`."""
        if not self._in_flight:
            return True
        batch, pending, submitted = self._in_flight.popleft()
        try:
            output = pending.result()
        except DeviceMemoryError as error:
            self._fail_batch(batch, later, error)
            return False
        now = self._clock()
        if submitted is not None:
            # A device runs one step at a time. In a pipeline, a step's cost is its time through all stages.
            started = submitted if self._stages > 1 else max(submitted, self._last_output_time)
            self._cost.observe(batch.load, now - started)
        self._last_output_time = now
        self._scheduler.commit(batch, output, now)
        if self._offloader:
            self._offloader.on_commit(batch, later)
        return True

    def _fail_batch(self, batch: ScheduledBatch, later: ScheduledBatch | None, error: DeviceMemoryError) -> None:
        logger.error("A step of %d tokens ran out of device memory: %s", batch.load.rows, error)
        reason = f"the device ran out of memory in this request's step: {error}"
        self._scheduler.fail_batch(batch, later, reason, self._clock())

    def _notify_listeners(self, stats: StepStats) -> None:
        for listener in self.listeners:
            try:
                listener(stats)
            except Exception:
                logger.exception("A statistics listener raised an exception and has been removed")
                self.listeners = [other for other in self.listeners if other is not listener]


def _make_proposer(executor: Executor, settings: EngineSettings, clock: Callable[[], float]) -> DraftProposer | None:
    if not (config := parse_speculative_config(settings)):
        return None
    if not (isinstance(executor, CompositeExecutor) and executor.drafter):
        return SuffixProposer(config)
    drafter = Drafter(executor.drafter, executor.capacity, clock)
    return ModelProposer(drafter, SuffixProposer(config), config, executor.drafter.target_vocab_size)


def failure_text(error: BaseException) -> str:
    return f"the engine has failed and must be restarted: {type(error).__name__}: {error}"
