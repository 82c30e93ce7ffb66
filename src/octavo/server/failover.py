"""A replica's side of `wire`: writing a response as frames, and resuming one that another replica began."""

import time
from array import array
from typing import cast, get_args

import msgspec
from xxhash import xxh3_64

from octavo.admission.context import RequestContext
from octavo.core.errors import InvalidRequestError
from octavo.core.events import Event, Finish, FinishReason, TokenLogprobs
from octavo.engine.output_processor import RequestState
from octavo.protocols.base import CAP_HEADER, ResponseWriter
from octavo.protocols.errors import HttpError
from octavo.router import wire
from octavo.text.prompts import require_token_ids

# The gateway also limits and records responses that are not streamed. Their progress is sent at whichever comes first.
_TOKENS_PER_REPORT, _SECONDS_PER_REPORT = 16, 0.25
_PLACEHOLDER_LOGPROBS = TokenLogprobs(0.0, 1, (), ())


class FrameWriter:
    """Wraps a writer's output in frames that tell the gateway which tokens are behind it."""

    def __init__(self, writer: ResponseWriter, states: list[RequestState]) -> None:
        self._writer, self._states = writer, states
        self._sent = {state: len(state.token_ids) for state in states}
        self._report_due: dict[RequestState, float] = {}

    def open(self, ctx: RequestContext) -> bytes:
        seeds, cap = [state.seed for state in self._states], ctx.headers.get(CAP_HEADER)
        fingerprint = _fingerprint(self._states)
        model = (ctx.served_model or "").encode(errors="replace").decode()
        streaming, media_type = self._writer.streaming, self._writer.media_type
        opening = wire.OpenFrame(
            streaming, ctx.prompt_tokens, fingerprint, seeds, int(cap) if cap else None, model, media_type
        )
        return wire.frame(wire.OPEN, 0, opening)

    def chunk(self, state: RequestState) -> bytes:
        sent, streaming = self._sent[state], self._writer.streaming
        count = len(state.token_ids) - sent
        if not streaming:
            now = time.monotonic()
            if count < _TOKENS_PER_REPORT and now < self._report_due.get(state, now) and not state.finish_reason:
                return b""
            self._report_due[state] = now + _SECONDS_PER_REPORT
        self._sent[state] += count
        if not streaming:
            return wire.frame(wire.STEP, count, None)
        step = wire.StepFrame(state.index, state.token_ids[sent:], state.cached_tokens, state.finish_reason)
        return wire.frame(wire.STEP, count, step, self._writer.chunk(state))

    def end(self, ctx: RequestContext, failure: HttpError | None, retryable: bool, payload: bytes) -> bytes:
        queued = ctx.scheduled and ctx.scheduled - ctx.arrival
        message = str(failure).encode(errors="replace").decode() if failure else None
        ending = wire.EndFrame(ctx.status, ctx.outcome, message, retryable, ctx.cached_tokens, queued)
        return wire.frame(wire.END, 0, ending, payload)


def replay(writer: ResponseWriter, states: list[RequestState], history: bytes, vocabulary: int) -> None:
    """Feed the tokens that another replica generated through the states and the writer, so that both can continue."""
    try:
        opening, steps = msgspec.msgpack.decode(history, type=tuple[wire.OpenFrame, list[wire.StepFrame]])
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the history of a resumed request cannot be read: {error}") from None
    if not writer.streaming or len(opening.seeds) != len(states) or opening.fingerprint != _fingerprint(states):
        raise HttpError(
            409,
            "cannot resume the stream: this replica tokenizes the prompt differently; check that all replicas have "
            "the same model and chat template, and that no image has changed",
        )
    for step in steps:
        if step.choice >= len(states) or step.finish not in (None, *get_args(FinishReason)):
            raise InvalidRequestError("the history of a resumed request has a step that does not fit it")
        state, tokens = states[step.choice], require_token_ids(step.tokens, vocabulary, "history")
        if state.finish_reason or len(state.token_ids) + len(tokens) >= state.max_tokens + bool(step.finish):
            raise HttpError(409, "cannot resume the stream: the output is already longer than this replica allows")
        # The chunks that are written here are discarded, so the logprobs only need to exist.
        logprobs = None if state.params.logprobs is None else (_PLACEHOLDER_LOGPROBS,) * len(tokens)
        prompt_logprobs = None
        if state.params.prompt_logprobs is not None and not state.token_ids:
            prompt_logprobs = (_PLACEHOLDER_LOGPROBS,) * (len(state.prompt.token_ids) - 1)
        finish = Finish(cast(FinishReason, step.finish)) if step.finish else None
        state.add_event(Event(state.request_id, tokens, step.cached_tokens, logprobs, prompt_logprobs, finish))
        writer.chunk(state)
    for state, seed in zip(states, opening.seeds, strict=True):
        state.seed, state.num_resumed_tokens = seed, len(state.token_ids)


def _fingerprint(states: list[RequestState]) -> int:
    digest = xxh3_64()
    for prompt in {id(state.prompt): state.prompt for state in states}.values():
        digest.update(array("i", prompt.token_ids))
        for item in prompt.media:  # a URL may give another image by now
            digest.update(item.digest)
    return digest.intdigest()
