"""Streaming generation from asyncio."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Iterable

from octavo.config.settings import EngineSettings
from octavo.core.cancellation import run_in_thread
from octavo.core.errors import EngineError
from octavo.engine.arg_utils import checked
from octavo.engine.async_images import AsyncImages
from octavo.engine.client import AsyncEngineClient
from octavo.engine.core import EngineCore
from octavo.engine.hf_tokenizer import HFCompatibleTokenizer
from octavo.engine.inputs import PromptType, parse_prompt, reject_unsupported
from octavo.engine.lora import LoRARequest
from octavo.engine.output_processor import OutputProcessor, RequestGroup, RequestState
from octavo.engine.outputs import RequestOutput, RequestOutputBuilder
from octavo.engine.sampling_params import RequestOutputKind, SamplingParams, require_params
from octavo.engine.startup import load_model

_MAX_INLINE_CHARACTERS = 16 << 10  # longer prompts are tokenized on another thread


class AsyncLLM:
    """A model in this process, for one event loop at a time."""

    def __init__(self, settings: EngineSettings) -> None:
        self._input_processor, executor = load_model(settings)
        self._client = AsyncEngineClient(EngineCore(executor, settings))
        self._close = weakref.finalize(self, self._client.close)
        self._groups: dict[str, set[RequestGroup]] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineSettings) -> "AsyncLLM":
        return cls(checked(engine_args))

    def get_tokenizer(self) -> HFCompatibleTokenizer:
        return HFCompatibleTokenizer(self._input_processor)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        trace_headers: object = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as `sampling_params.output_kind` asks. Closing or cancelling this aborts the request.

        `request_id` is a label for `abort` and the results. It need not be unique.
        """
        reject_unsupported(trace_headers=trace_headers or None)
        kind = require_params(sampling_params).output_kind
        text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
        long = isinstance(text, str) and len(text) > _MAX_INLINE_CHARACTERS
        may_block = long or sampling_params.structured_outputs or lora_request
        processor, source = self._input_processor, parse_prompt(prompt, sampling_params, priority)
        images = AsyncImages(processor, source.cache_salt or "")

        def process() -> list[RequestState]:
            return processor.process(source, processor.adapters.resolve(lora_request), None, images.get).states

        async def run() -> list[RequestState]:
            return await run_in_thread(process) if may_block else process()

        states = await images.supply(run)
        deltas = kind is RequestOutputKind.DELTA
        builder = RequestOutputBuilder(request_id, states, processor.tokenizer, lora_request, deltas=deltas)
        group = RequestGroup(states, streaming=kind is not RequestOutputKind.FINAL_ONLY)
        output_processor = self._bind_to_running_loop()
        output_processor.submit(group, processor.build_requests(states))
        self._groups.setdefault(request_id, set()).add(group)
        try:
            finished = False
            while not finished:
                changed = await group.changes()
                if group.error:
                    raise EngineError(group.error)
                finished = not group.unfinished
                yield builder.build(changed, finished)
        finally:
            output_processor.abort(group)
            self._groups[request_id].remove(group)
            if not self._groups[request_id]:
                del self._groups[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the running requests with these labels. Their last result has the finish reason "abort"."""
        for label in [request_id] if isinstance(request_id, str) else request_id:
            for group in self._groups.get(label, ()):
                self._client.output_processor.abort(group)

    async def reset_prefix_cache(self, *, reset_connector: bool = False) -> bool:
        """Like `LLM.reset_prefix_cache`, but False, with nothing done, while requests are running."""
        return await asyncio.wrap_future(self._client.reset_prefix_cache(reset_connector))

    async def check_health(self) -> None:
        """Raise `EngineError` if the engine has failed or was shut down."""
        self._client.check_health()

    def shutdown(self) -> None:
        """Free the model. Running requests raise `EngineError`."""
        self._close()

    def _bind_to_running_loop(self) -> OutputProcessor:
        client, loop = self._client, asyncio.get_running_loop()
        if client.loop and client.loop is not loop and client.loop.is_running():
            raise EngineError("this AsyncLLM is in use on another event loop: call it from that one")
        client.loop = loop
        return client.output_processor
