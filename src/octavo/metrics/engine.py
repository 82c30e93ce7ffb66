"""The engine's Prometheus metrics, under vLLM's names wherever vLLM has them."""

import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Protocol, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo.config.settings import EngineSettings
from octavo.config.speculative import parse_speculative_config
from octavo.core.events import FinishReason, OffloadStats, RequestStats, StepStats
from octavo.core.executor import Capacity, DeviceUsage

# vLLM's buckets, so that a dashboard can sum histograms over vLLM and octavo servers.
_REQUEST_LATENCY_BUCKETS = (
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
)
_TTFT_BUCKETS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_ITL_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_STEP_TOKEN_BUCKETS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)

_MAX_UNFINISHED_PROMPTS = 65_536


class _BucketCounts:
    """A histogram that is cheaper to update than prometheus_client's, which takes a lock for each sample."""

    def __init__(self, edges: Iterable[float]) -> None:
        self.edges = tuple(map(float, edges))
        self.counts = [0] * (len(self.edges) + 1)
        self.sum = 0.0

    def observe(self, *values: float) -> None:
        counts, edges = self.counts, self.edges
        for value in values:
            counts[bisect_left(edges, value)] += 1
        self.sum += sum(values)


class _Totals:
    """Sums of the engine's statistics. They are updated between steps, so they are plain numbers."""

    def __init__(self, max_model_len: int) -> None:
        self.latest = StepStats()
        self.prompt_tokens = self.cached_tokens = self.queried_tokens = self.generated_tokens = 0
        self.preemptions = self.out_of_memory_steps = 0
        self.finished = dict.fromkeys(get_args(FinishReason), 0)
        self.offloads: list[OffloadStats] = []  # one for each time that the model was loaded
        self.drafted_tokens = 0
        self.drafts: Counter[int] = Counter()  # by the number of accepted tokens

        self.ttft = _BucketCounts(_TTFT_BUCKETS)
        self.itl, self.tpot = _BucketCounts(_ITL_BUCKETS), _BucketCounts(_ITL_BUCKETS)
        self.e2e, self.queue, self.prefill, self.decode, self.inference = (
            _BucketCounts(_REQUEST_LATENCY_BUCKETS) for _ in range(5)
        )
        lengths = [edge for power in range(9) for digit in (1, 2, 5) if (edge := digit * 10**power) <= max_model_len]
        self.prompt, self.output, self.computed, self.max_tokens, self.longest_choice = (
            _BucketCounts(lengths) for _ in range(5)
        )
        self.choices = _BucketCounts((1, 2, 5, 10, 20))
        self.request_preemptions = _BucketCounts((1, 2, 3, 4, 5, 10, 20))
        self.step_tokens = _BucketCounts(_STEP_TOKEN_BUCKETS)
        self._finished_choices: dict[tuple[float, int], list[int]] = {}  # output lengths, by prompt

    def add(self, stats: StepStats) -> None:
        if stats.offload and stats.offload is not self.latest.offload:
            self.offloads.append(stats.offload)
        self.latest = stats
        self.prompt_tokens += stats.prompt_tokens
        self.cached_tokens += stats.cached_tokens
        self.queried_tokens += stats.queried_tokens
        self.generated_tokens += stats.generated_tokens
        self.preemptions += stats.preemptions
        self.out_of_memory_steps += stats.out_of_memory_steps
        if tokens := stats.generated_tokens + stats.prompt_tokens - stats.cached_tokens:
            self.step_tokens.observe(tokens)
        self.itl.observe(*stats.inter_token_latencies)
        if stats.first_token_latencies:
            self.ttft.observe(*stats.first_token_latencies)
        for drafted, accepted in stats.drafts:
            self.drafted_tokens += drafted
            self.drafts[accepted] += 1
        for request in stats.finished:
            self._add_request(request)
            self._add_choice(request)

    def _add_request(self, request: RequestStats) -> None:
        self.finished[request.reason] += 1
        if request.background:  # it waits by design, and would set off alerts on latency
            return
        self.e2e.observe(request.ended - request.arrival)
        self.queue.observe((request.ended if request.scheduled is None else request.scheduled) - request.queued)
        self.prompt.observe(request.prompt_tokens)
        self.output.observe(request.generated_tokens)
        self.max_tokens.observe(request.max_tokens)
        self.request_preemptions.observe(request.preemptions)
        if request.scheduled is None or request.first_token is None or request.last_token is None:
            return
        self.computed.observe(request.prompt_tokens - request.cached_tokens)
        self.prefill.observe(request.first_token - request.scheduled)
        self.decode.observe(request.last_token - request.first_token)
        self.inference.observe(request.last_token - request.scheduled)
        if request.generated_tokens > 1:
            self.tpot.observe((request.last_token - request.first_token) / (request.generated_tokens - 1))

    def _add_choice(self, request: RequestStats) -> None:
        """A prompt's n choices are counted once, when the last one ends."""
        key = (request.arrival, request.prompt_id)
        lengths = self._finished_choices.pop(key, [])
        lengths.append(request.generated_tokens)
        if len(lengths) >= request.choices:
            self.choices.observe(request.choices)
            self.longest_choice.observe(max(lengths))
        elif len(self._finished_choices) < _MAX_UNFINISHED_PROMPTS:
            self._finished_choices[key] = lengths


_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]


class _MetricsSource(Protocol):
    """An executor, or a model that has an executor while it is loaded."""

    @property
    def capacity(self) -> Capacity: ...

    def usage(self) -> DeviceUsage | None: ...


class EngineMetrics(Collector):
    """A stats listener and Prometheus collector. A scrape reads the totals after the latest step, without waiting."""

    def __init__(
        self, model_name: str, settings: EngineSettings, executor: _MetricsSource, *, among_others: bool = False
    ) -> None:
        """With `among_others`, the two info metrics also get a model_name label, which they lack in vLLM."""
        self._info_labels = {"model_name": model_name} if among_others else {}
        self._labels = {"model_name": model_name, "engine": "0"}
        self._settings, self._executor = settings, executor
        self._speculation = parse_speculative_config(settings)
        self._totals = _Totals(executor.capacity.context)
        self._lock = threading.Lock()  # so that a scrape never sees half of a step
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def __call__(self, stats: StepStats) -> None:
        with self._lock:
            self._totals.add(stats)

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> list[Metric]:
        with self._lock:
            engine = [*self._gauges(), *self._counters(), *self._drafts(), *self._adapters(), *self._histograms()]
            engine += self._lower_tiers()
        return [*engine, *self._device(), self._cache_config()]

    def _gauges(self) -> Iterator[Metric]:
        now = self._totals.latest
        hit_rate = self._totals.cached_tokens / max(self._totals.queried_tokens, 1)
        for name, help, value in (
            ("vllm:num_requests_running", "Requests in prefill or decode.", now.running),
            ("vllm:num_requests_waiting", "Requests that are queued or preempted.", now.waiting),
            ("vllm:kv_cache_usage_perc", "Fraction of the KV cache in use, from 0 to 1.", now.kv_usage),
            ("vllm:gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", now.kv_usage),
            ("vllm:gpu_prefix_cache_hit_rate", "Prefix cache hit rate since startup.", hit_rate),
            ("vllm:num_requests_swapped", "Always 0: preempted requests are recomputed.", 0),
            ("vllm:cpu_cache_usage_perc", "Always 0: there is no swap space.", 0),
            ("octavo_kv_cache_waste_ratio", "Fraction of unfilled slots in allocated blocks.", now.kv_waste),
        ):
            yield self._family(GaugeMetricFamily, name, help, value)
        reasons = {"capacity": now.waiting, "deferred": 0}
        yield self._labelled_family(
            GaugeMetricFamily, "vllm:num_requests_waiting_by_reason", "Waiting requests.", "reason", reasons
        )
        states = {"awake": 1, "weights_offloaded": 0, "discard_all": 0}
        yield self._labelled_family(
            GaugeMetricFamily, "vllm:engine_sleep_state", "Always awake.", "sleep_state", states
        )

    def _counters(self) -> Iterator[Metric]:
        totals = self._totals
        for name, help, value in (
            ("vllm:prompt_tokens", "Prompt tokens, cached ones included.", totals.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens that came from the prefix cache.", totals.cached_tokens),
            ("vllm:generation_tokens", "Tokens generated.", totals.generated_tokens),
            ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", totals.queried_tokens),
            ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", totals.cached_tokens),
            ("vllm:gpu_prefix_cache_queries", "The older name of prefix_cache_queries.", totals.queried_tokens),
            ("vllm:gpu_prefix_cache_hits", "The older name of prefix_cache_hits.", totals.cached_tokens),
            ("vllm:num_preemptions", "Preemptions.", totals.preemptions),
            ("octavo_out_of_memory_steps", "Steps that ran out of device memory.", totals.out_of_memory_steps),
        ):
            yield self._family(CounterMetricFamily, name, help, value)
        sources = {
            "local_compute": totals.prompt_tokens - totals.cached_tokens,
            "local_cache_hit": totals.cached_tokens,
            "external_kv_transfer": 0,
        }
        tiers = {"device": totals.cached_tokens}
        yield self._labelled_family(
            CounterMetricFamily, "vllm:prompt_tokens_cached_by_source", "Cached tokens.", "source", tiers
        )
        yield self._labelled_family(
            CounterMetricFamily, "vllm:prompt_tokens_by_source", "Prompt tokens.", "source", sources
        )
        yield self._labelled_family(
            CounterMetricFamily, "vllm:request_success", "Requests that have ended.", "finished_reason", totals.finished
        )

    def _drafts(self) -> Iterator[Metric]:
        if not self._speculation:
            return
        drafts = self._totals.drafts
        by_position = {
            str(position): sum(count for accepted, count in drafts.items() if accepted > position)
            for position in range(self._speculation.most_tokens)
        }
        for name, help, value in (
            ("vllm:spec_decode_num_drafts", "Speculative drafts verified.", drafts.total()),
            ("vllm:spec_decode_num_draft_tokens", "Tokens in those drafts.", self._totals.drafted_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", sum(by_position.values())),
        ):
            yield self._family(CounterMetricFamily, name, help, value)
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._labelled_family(CounterMetricFamily, name, "Draft tokens accepted.", "position", by_position)

    def _lower_tiers(self) -> Iterator[Metric]:
        if not (self._settings.kv_cache_dir or self._settings.kv_offloading_size):
            return
        offloads = self._totals.offloads
        for name, help, field in (
            ("vllm:external_prefix_cache_queries", "Tokens looked up in the lower tiers.", "queried_tokens"),
            ("vllm:external_prefix_cache_hits", "Tokens restored from the lower tiers.", "restored_tokens"),
        ):
            yield self._family(CounterMetricFamily, name, help, sum(getattr(each, field) for each in offloads))
        tiers = [tier for each in offloads for tier in each.tiers]
        used = {tier.tier: tier.used_bytes for tier in tiers}  # the latest load's
        yield self._labelled_family(GaugeMetricFamily, "octavo_kv_tier_used_bytes", "Bytes in a tier.", "tier", used)
        for field, help in (
            ("written_bytes", "Bytes written to a tier."),
            ("read_bytes", "Bytes read from a tier."),
            ("write_errors", "Writes that failed, as on a full disk."),
            ("read_errors", "Entries that were damaged or unreadable."),
        ):
            sums = {name: sum(getattr(tier, field) for tier in tiers if tier.tier == name) for name in used}
            yield self._labelled_family(CounterMetricFamily, f"octavo_kv_tier_{field}", help, "tier", sums)

    def _adapters(self) -> Iterator[Metric]:
        if not self._settings.enable_lora:
            return
        now = self._totals.latest
        labels = {
            "max_lora": str(self._settings.max_loras),
            "running_lora_adapters": ",".join(sorted(set(now.running_adapters))),
            "waiting_lora_adapters": ",".join(sorted(set(now.waiting_adapters))),
            **self._info_labels,
        }
        family = GaugeMetricFamily("vllm:lora_requests_info", "The LoRA adapters in use.", labels=list(labels))
        family.add_metric(list(labels.values()), time.time())  # as in vLLM: routers use the newest series
        yield family

    def _histograms(self) -> Iterator[Metric]:
        totals = self._totals
        for name, help, histogram in (
            ("time_to_first_token_seconds", "From arrival to the first token.", totals.ttft),
            ("inter_token_latency_seconds", "Time between two outputs of a request.", totals.itl),
            ("time_per_output_token_seconds", "The older name of inter_token_latency_seconds.", totals.itl),
            ("time_in_queue_requests", "The older name of request_queue_time_seconds.", totals.queue),
            ("request_time_per_output_token_seconds", "A request's decode time per token.", totals.tpot),
            ("e2e_request_latency_seconds", "From arrival to the end.", totals.e2e),
            ("request_queue_time_seconds", "From being queued to first being scheduled.", totals.queue),
            ("request_prefill_time_seconds", "From first being scheduled to the first token.", totals.prefill),
            ("request_decode_time_seconds", "From the first token to the last.", totals.decode),
            ("request_inference_time_seconds", "From first being scheduled to the last token.", totals.inference),
            ("request_prompt_tokens", "Tokens in a request's prompt.", totals.prompt),
            ("request_generation_tokens", "Tokens in a request's output.", totals.output),
            ("request_prefill_kv_computed_tokens", "Prompt tokens that were not cached.", totals.computed),
            ("request_params_max_tokens", "The max_tokens in effect.", totals.max_tokens),
            ("request_max_num_generation_tokens", "The longest of a prompt's choices.", totals.longest_choice),
            ("request_params_n", "The n parameter.", totals.choices),
            ("request_num_preemptions", "Times that a request was preempted.", totals.request_preemptions),
            ("iteration_tokens_total", "Tokens generated, and prompt tokens completed, in a step.", totals.step_tokens),
        ):
            yield self._histogram(f"vllm:{name}", help, histogram)

    def _device(self) -> Iterator[Metric]:
        if (usage := self._executor.usage()) is None:
            return
        for name, help, value in (
            ("octavo_device_utilization_ratio", "How busy the device is, from 0 to 1.", usage.utilization),
            ("octavo_device_memory_used_bytes", "Device memory in use.", usage.memory_used),
            ("octavo_device_memory_total_bytes", "Total device memory.", usage.memory_total),
        ):
            yield self._family(GaugeMetricFamily, name, help, value)

    def _cache_config(self) -> Metric:
        settings, capacity = self._settings, self._executor.capacity
        config = {
            "block_size": capacity.block_size,
            "num_gpu_blocks": capacity.blocks,
            "gpu_memory_utilization": settings.gpu_memory_utilization,
            "enable_prefix_caching": settings.enable_prefix_caching,
            "cache_dtype": settings.kv_cache_dtype,
            "engine": 0,
            **self._info_labels,
        }
        family = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings.", labels=list(config))
        family.add_metric([str(value) for value in config.values()], 1)
        return family

    def _family(self, kind: _Family, name: str, help: str, value: float) -> Metric:
        family = kind(name, help, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _labelled_family(self, kind: _Family, name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
        family = kind(name, help, labels=[*self._labels, label])
        for key, value in values.items():
            family.add_metric([*self._labels.values(), key], value)
        return family

    def _histogram(self, name: str, help: str, histogram: _BucketCounts) -> Metric:
        family = HistogramMetricFamily(name, help, labels=list(self._labels))
        buckets = zip([*map(str, histogram.edges), "+Inf"], accumulate(histogram.counts), strict=True)
        family.add_metric(list(self._labels.values()), list(buckets), histogram.sum)
        return family
