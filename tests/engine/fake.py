"""A toy model on a simulated clock. Its logits depend on every KV slot read, so a wrong block changes the output."""

from collections import Counter
from dataclasses import asdict, replace
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np

from octavo.config.settings import EngineSettings
from octavo.core.batch import NO_STATE, NO_TOKEN, SamplingMetadata
from octavo.core.errors import DeviceMemoryError
from octavo.core.events import TokenLogprobs
from octavo.core.executor import CacheAccess, Capacity, DeviceInfo
from octavo.core.media import MediaItem
from octavo.core.request import Request, SamplingConfig
from octavo.distributed.composite import CompositeExecutor, LoadedDrafter
from octavo.engine.core import EngineCore
from tests.support import draw

VOCABULARY = 64
POISON = 63  # never drawn; in a prompt, it makes the logits NaN
PERIOD = 12  # the model leans towards the token this far back, so its output can be guessed


def _mix(values):
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))


def _attend(entries):
    """For each position, a hash of all entries up to it."""
    return np.cumsum(_mix(entries + (np.arange(1, len(entries) + 1, dtype=np.uint64) << np.uint64(20))))


def _salt(adapter):
    """What an adapter adds to every KV entry."""
    return np.uint64(sum(adapter.digest.encode()) if adapter else 0)


def _logits(tokens, state, position, habit):
    logits = (_mix(state[position] + np.arange(VOCABULARY, dtype=np.uint64)) % np.uint64(4096)) / 1024 - 2
    if position + 1 >= PERIOD:
        logits[int(tokens[position + 1 - PERIOD]) % VOCABULARY] += habit
    logits[POISON] = np.nan if (tokens[: position + 1] == POISON).any() else -50
    return logits.astype(np.float32)


def cpu_seconds(rows, logit_rows, pairs):
    """A knee near 20 rows."""
    return max(0.009, 0.00045 * rows) + 0.00005 * logit_rows + 2e-7 * pairs


def gpu_seconds(rows, logit_rows, pairs):
    return max(0.0025, 0.000022 * rows) + 2e-6 * logit_rows + 5e-10 * pairs


class FakeMemory:
    """The entries of an array of [layers, entries, values]."""

    def __init__(self, array, fault):
        self._array, self._fault, self.entry_bytes = array, fault, array[:, 0].nbytes

    def read(self, ids):
        self._fault("read")
        entries = [self._array[:, id].flatten().view(np.uint8) for id in ids]
        return lambda: entries

    def write(self, ids, entries):
        for id, entry in zip(ids, entries, strict=True):
            self._array[:, id] = entry.view(np.uint64).reshape(len(self._array), -1)
        self._fault("write")


class FakeExecutor:
    """`fault(call)` may raise in "submit", "sample" or "result". A step that raises leaves garbage in its slots."""

    device = DeviceInfo("cpu", "fake", "exact", batch_invariant=True)

    def __init__(self, *, habit=3.5, seconds=cpu_seconds, **capacity):
        blocks, size = capacity.setdefault("blocks", 1024), capacity.setdefault("block_size", 16)
        defaults = {
            "max_idle_blocks": blocks,
            "context": blocks * size,
            "sequences": 128,
            "rows": 2048,
            "logit_rows": 256,
        }
        self.capacity = Capacity(**{**defaults, "overlaps": False, **capacity})
        self.habit, self.seconds = habit, seconds
        self.now = 1.0
        self.plans, self.durations, self.calls = [], [], []
        self.fault = lambda call: None
        self.closed = False
        self._kv = np.random.default_rng(0).integers(100, 2**60, (2, blocks * size), np.uint64)
        self._states = np.random.default_rng(1).integers(100, 2**60, self.capacity.states, np.uint64)
        self._tables = self.capacity.block_tables()
        self._drawn = None
        self._awaits_sample = False

    def submit(self, plan, shares_blocks=False):
        capacity, size = self.capacity, self.capacity.block_size
        assert not self._awaits_sample
        assert len(plan.starts) <= capacity.sequences and len(plan.logit_rows) <= capacity.logit_rows
        assert plan.lengths.min() > 0 and plan.lengths.sum() == len(plan.tokens) <= capacity.rows
        assert (plan.starts + plan.lengths).max() <= capacity.context
        assert (capacity.overlaps and capacity.stages == 1) or plan.tokens.min() >= 0
        assert len(set(filter(None, plan.adapters))) <= capacity.adapters
        if plan.last_visible is not None:
            assert (plan.last_visible < (plan.starts + plan.lengths).repeat(plan.lengths)).all(), "an image is cut"
        self._tables.update(plan)
        spans, sliding = [], []
        for start, length, table in zip(plan.starts, plan.lengths, self._tables.gather(plan), strict=True):
            positions = np.arange(start + length)
            entries = positions // size * len(capacity.windows)
            full, *others = (table[entries + group] * size + positions % size for group in range(len(capacity.windows)))
            spans.append((start, full))
            sliding += [(start, own, full, window) for own, window in zip(others, capacity.windows[1:], strict=True)]
        written = np.concatenate([slots[start:] for start, slots, *_ in spans + sliding])
        assert shares_blocks or len(set(written.tolist())) == len(written), "two rows write one slot"
        stored = plan.state_writes[plan.state_writes != NO_STATE] if capacity.states else []
        self._call("submit", (written, stored))

        inputs = [max(self._drawn[~token], 0) if token < 0 else token for token in plan.tokens]
        for row, (value,) in zip(*plan.features or ((), ()), strict=True):
            inputs[row] = int(value)
        self._kv[0, written[: len(inputs)]] = inputs
        for (start, slots), adapter in zip_longest(spans, plan.adapters):
            self._kv[1, slots[start:]] = _attend(self._kv[0, slots])[start:] + _salt(adapter)
        for start, own, full, _ in sliding:  # the first cache group has full attention, and the others copy it
            self._kv[1, own[start:]] = self._kv[1, full[start:]]
        for start, own, full, window in sliding:
            seen = slice(max(start - window + 1, 0), None)
            assert (self._kv[1, own[seen]] == self._kv[1, full[seen]]).all(), "a sliding window has a wrong block"
        rows = []
        for start, slots in spans:
            tokens, state = self._kv[0, slots], _attend(self._kv[1, slots])
            rows += [(tokens, state, position) for position in range(start, len(slots))]
        if capacity.states:
            self._recur(plan, rows)
        logits = np.array([_logits(*rows[row], self.habit) for row in plan.logit_rows]).reshape(-1, VOCABULARY)
        self.plans.append(plan)
        self.durations.append(self.seconds(len(rows), len(logits), sum(row[2] + 1 for row in rows)))
        self._awaits_sample = True
        return logits, (written, stored), self.durations[-1]

    def sample(self, step, draws):
        logits, written, seconds = step
        self._awaits_sample = False
        self._call("sample", written)
        samples = draw(logits, draws)
        self._drawn = samples.tokens

        def result():
            self._call("result", written)
            self.now += seconds
            return samples

        return SimpleNamespace(result=result)

    def cache_access(self):
        def memory(array):
            return FakeMemory(array, lambda call: self.fault(call))

        states = memory(self._states.reshape(1, -1, 1)) if self.capacity.states else None
        return CacheAccess(memory(self._kv.reshape(2, self.capacity.blocks, -1)), states, "fake")

    def usage(self):
        return None

    def close(self):
        self.closed = True

    def _recur(self, plan, rows):
        """The recurrent state is the hash that attention finds too, so any other state changes the logits."""
        used = Counter()
        for read, start, length, end in zip(
            plan.state_reads, plan.starts, plan.lengths, plan.lengths.cumsum(), strict=True
        ):
            writes, state = plan.state_writes[end - length : end], rows[end - 1][1]
            assert (read == NO_STATE) == (start == 0)
            if start:
                state[start:] += self._states[read : read + 1] - state[start - 1 : start]
            self._states[writes[writes != NO_STATE]] = state[start:][writes != NO_STATE]
            used.update({*writes, read})
        assert all(used[slot] == 1 for slot in plan.state_writes if slot != NO_STATE), "two spans use a written slot"

    def _call(self, name, written):
        self.calls.append(name)
        try:
            self.fault(name)
        except DeviceMemoryError:
            self._kv[1, written[0]] += np.uint64(1)
            self._states[written[1]] += np.uint64(1)
            raise


class FakeEncoder:
    """An item's data is its output. Each takes `parts` parts of `seconds`."""

    cache_bytes = 256 << 20

    def __init__(self, fake, parts=3, seconds=0.004):
        self.fake, self.parts, self.seconds, self.encoded = fake, parts, seconds, 0

    def encode(self, data):
        for _ in range(self.parts):
            self.fake.fault("encode")
            self.fake.now += self.seconds
            yield
        self.encoded += 1
        return data[:, None].astype(np.float32)

    def close(self):
        pass


def image(start, length, seed=0, **fields):
    data = np.random.default_rng(seed).integers(0, POISON, length)
    return MediaItem(start, length, data.tobytes(), data, **fields)


class FakeDrafter(FakeExecutor):
    """The target's own model at a tenth of the cost. With the same `habit` and the right KV, it is always right."""

    def __init__(self, target, habit):
        shared = asdict(target.capacity) | {"windows": (None,), "states": min(target.capacity.states, 6)}
        super().__init__(habit=habit, seconds=lambda *load: target.seconds(*load) / 10, **shared)
        self._target = target

    def submit(self, plan):
        self.fault = self._target.fault
        logits, written, seconds = super().submit(plan, shares_blocks=True)
        self._target.now += seconds
        return logits, written, seconds


def start(settings=None, *, media=False, draft_habit=None, **executor):
    """An engine on a `FakeExecutor`'s clock, with the probes forgotten. `engine.stats` keeps every report."""
    whole = fake = FakeExecutor(**executor)
    if media or draft_habit is not None:
        model = SimpleNamespace(is_head=False, target_ids=None, program=SimpleNamespace(vocab_size=VOCABULARY))
        drafter = None if draft_habit is None else LoadedDrafter(model, FakeDrafter(fake, draft_habit), VOCABULARY)
        whole = CompositeExecutor(fake, FakeEncoder(fake) if media else None, drafter)
    engine = EngineCore(whole, EngineSettings(model="fake", **settings or {}), clock=lambda: fake.now)
    fake.plans, fake.durations, fake.calls = [], [], []
    engine.stats = []
    engine.listeners.append(engine.stats.append)
    return engine, fake


def fail_once(fake, call, error):
    def fault(name):
        if name == call:
            fake.fault = lambda name: None
            raise error

    fake.fault = fault


def prompt(length, seed=0):
    return tuple(np.random.default_rng(seed).integers(0, POISON, length).tolist())


def request(name, length, max_tokens, **fields):
    """A request with a prompt of its own."""
    return Request(str(name), prompt(length, list(str(name).encode())), max_tokens, **fields)


def outcome(events):
    """What a caller sees of a request, however it was grouped into events."""
    assert [bool(event.finish) for event in events] == [False] * (len(events) - 1) + [True]
    assert not any(event.prompt_logprobs for event in events[1:])
    return SimpleNamespace(
        tokens=[token for event in events for token in event.token_ids],
        logprobs=[score for event in events for score in event.logprobs or ()],
        prompt_logprobs=events[0].prompt_logprobs,
        reason=events[-1].finish.reason,
    )


def expected(request, habit=3.5):
    """The outcome by the definition: a token at a time, with no blocks, batches or sparse edits."""
    tokens, output, logprobs, reason = list(request.prompt_ids), [], [], "length"
    prompt_logprobs = None
    if request.prompt_logprobs is not None:
        scored = replace(request, logprobs=request.prompt_logprobs)
        prompt_logprobs = tuple(_score(scored, tokens[:end], tokens[end], habit) for end in range(1, len(tokens)))
    while len(output) < request.max_tokens and reason == "length":
        logits = _penalize(request, _next_logits(request, tokens, habit), output)
        token = int(draw(logits[None], _draws(request.sampling, len(tokens), NO_TOKEN, -1)).tokens[0])
        if request.logprobs is not None:
            logprobs.append(_score(request, tokens, token, habit))
        tokens.append(token)
        output.append(token)
        reason = "stop" if token in request.stop_ids else reason
    return SimpleNamespace(tokens=output, logprobs=logprobs, prompt_logprobs=prompt_logprobs, reason=reason)


def _next_logits(request, tokens, habit):
    tokens = np.array(tokens, np.uint64)
    for item in request.media:
        tokens[item.start : item.end] = item.data[: max(len(tokens) - item.start, 0)]
    return _logits(tokens, _attend(_attend(tokens) + _salt(request.adapter)), len(tokens) - 1, habit)


def _penalize(request, logits, output):
    sampling = request.sampling
    for token, bias in sampling.logit_bias:
        logits[token] += np.float32(bias)
    if len(output) < request.min_tokens:
        logits[list(request.stop_ids)] = -np.inf
    seen, repetition = list({*request.prompt_ids, *output}), np.float32(sampling.repetition_penalty)
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition)
    for token, count in Counter(output).items():
        logits[token] -= np.float32(sampling.presence_penalty + sampling.frequency_penalty * count)
    return logits


def _score(request, tokens, token, habit):
    scores = draw(
        _next_logits(request, tokens, habit)[None], _draws(SamplingConfig(), 0, token, request.logprobs)
    ).scores
    top = tuple(scores.top_ids[0].tolist()), tuple(scores.top_logprobs[0].tolist())
    return TokenLogprobs(float(scores.logprobs[0]), int(scores.ranks[0]), *top)


def _draws(sampling, position, given, logprobs):
    return SamplingMetadata(
        *(np.float32([value]) for value in (sampling.temperature, sampling.top_p)),
        np.int32([sampling.top_k]),
        np.float32([sampling.min_p]),
        np.uint64([sampling.seed]),
        *(np.int32([value]) for value in (position, given, logprobs)),
    )
