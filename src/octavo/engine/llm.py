"""Batch generation from Python."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence, Sized
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from numbers import Integral
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn

from octavo.config.vllm_flags import engine_settings
from octavo.core.errors import EngineError, InvalidRequestError
from octavo.core.events import Event
from octavo.core.io_utils import progress
from octavo.engine.client import EngineClient
from octavo.engine.core import EngineCore
from octavo.engine.hf_tokenizer import HFCompatibleTokenizer
from octavo.engine.inputs import (
    ChatInput,
    EmbeddingInput,
    GenerationInput,
    PoolingInput,
    PromptType,
    ScoreInput,
    parse_pooling_prompt,
    parse_prompt,
)
from octavo.engine.lora import LoRARequest
from octavo.engine.output_processor import OutputProcessor, RequestGroup, RequestState
from octavo.engine.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    RequestOutputBuilder,
    ScoringOutput,
    ScoringRequestOutput,
)
from octavo.engine.pooling import PoolingJob, PoolingParams
from octavo.engine.sampling_params import SamplingParams, require_params
from octavo.engine.startup import load_model
from octavo.models.config import PoolingTask
from octavo.text.messages import Message

if TYPE_CHECKING:
    from octavo.metrics.engine import EngineMetrics
    from octavo.metrics.reader import Metric

# Each of these is given once for all prompts, or once for each.
Params = SamplingParams | Sequence[SamplingParams] | None
Priorities = int | Sequence[int] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Chats = Sequence[Message] | Sequence[Sequence[Message]]


class LLM:
    """A model in this process. Keywords are the engine's flags, with underscores.

    The engine runs on a thread of its own, so Ctrl-C cancels a call without interrupting a step, and the next call
    works as usual. The model's memory is freed with the last reference to this object.
    """

    def __init__(self, model: str | os.PathLike[str], *, disable_log_stats: bool = True, **keywords: Any) -> None:
        settings = engine_settings(model=os.fspath(model), **keywords)
        self._input_processor, executor = load_model(settings)
        engine = EngineCore(executor, settings)
        self._metrics: EngineMetrics | None = None
        if not disable_log_stats:
            from octavo.metrics import engine as metrics

            self._metrics = metrics.EngineMetrics(settings.model, settings, executor)
            engine.listeners.append(self._metrics)
        self._steps: SimpleQueue[list[Event]] = SimpleQueue()
        self._engine = client = EngineClient(engine, self._steps.put)
        weakref.finalize(self, client.close)
        self._output_processor = OutputProcessor(client)
        self._lock = threading.Lock()
        self._request_ids = count()
        self._enqueued: list[RequestOutputBuilder] = []

    def get_tokenizer(self) -> HFCompatibleTokenizer:
        return HFCompatibleTokenizer(self._input_processor)

    def get_metrics(self) -> "list[Metric]":
        """The server's metrics, as objects."""
        from octavo.metrics.reader import snapshot

        if self._metrics is None:
            raise EngineError("no statistics are being collected: make the LLM with disable_log_stats=False")
        return snapshot(self._metrics.collect())

    def reset_prefix_cache(self, *, reset_connector: bool = False) -> bool:
        """Forget all cached prefixes, once any running call has ended. `reset_connector` empties lower tiers too."""
        with self._lock:
            return self._engine.reset_prefix_cache(reset_connector).result()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the values of the model's generation_config.json."""
        return self._input_processor.default_params()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none is run."""
        builders = self._process(_as_batch(prompts), sampling_params, priority, lora_request)
        return self._generate(builders, use_tqdm)

    def chat(
        self,
        messages: Chats,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Priorities = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them. Tool calls and reasoning stay in the text."""
        builders = self._process_chats(
            messages,
            sampling_params,
            priority,
            lora_request,
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._generate(builders, use_tqdm)

    def enqueue(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        lora_request: Loras = None,
        priority: Priorities = None,
        use_tqdm: bool = True,
    ) -> list[str]:
        """Queue prompts for `wait_for_completion`, and return the ids of their results."""
        return self._enqueue(self._process(_as_batch(prompts), sampling_params, priority, lora_request))

    def enqueue_chat(
        self,
        messages: Chats,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Priorities = None,
        **options: Any,
    ) -> list[str]:
        """As `enqueue`, with the options of `chat`."""
        return self._enqueue(self._process_chats(messages, sampling_params, priority, lora_request, **options))

    def wait_for_completion(self, *, use_tqdm: bool = True) -> list[RequestOutput]:
        builders, self._enqueued = self._enqueued, []
        return self._generate(builders, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """One vector for each prompt, in order."""
        return [
            EmbeddingRequestOutput(each.request_id, EmbeddingOutput(each.outputs.data.tolist()), each.prompt_token_ids)
            for each in self._encode(prompts, "embed", pooling_params, truncate_prompt_tokens, use_tqdm)
        ]

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[ClassificationRequestOutput]:
        """For each prompt, the probability of each of the model's labels."""
        return [
            ClassificationRequestOutput(
                each.request_id, ClassificationOutput(each.outputs.data.tolist()), each.prompt_token_ids
            )
            for each in self._encode(prompts, "classify", pooling_params, truncate_prompt_tokens, use_tqdm)
        ]

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = True,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput]:
        """An array for each prompt, with a row for each token in the token tasks. The default task is the model's."""
        return self._encode(prompts, pooling_task, pooling_params, truncate_prompt_tokens, use_tqdm)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score each document in `data_2` against the single query in `data_1`, or against its own query."""
        params = _pooling_params(pooling_params, truncate_prompt_tokens)
        job = self._pool(ScoreInput(queries=data_1, documents=data_2, params=params), use_tqdm, "Scoring")
        return [
            ScoringRequestOutput(str(next(self._request_ids)), ScoringOutput(score), _token_ids(document))
            for document, score in zip(job.texts[job.num_queries :], job.scores(), strict=True)
        ]

    def beam_search(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InvalidRequestError("beam_search is not supported: sample with SamplingParams(n=...)", "beam_search")

    def _process_chats(
        self,
        messages: Chats,
        params: Params,
        priority: Priorities,
        loras: Loras,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        chat_template_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutputBuilder]:
        def parse(conversation: Any, params: SamplingParams, priority: int) -> GenerationInput:
            chat = ChatInput(
                messages=conversation,
                template=chat_template,
                template_kwargs=chat_template_kwargs,
                content_format=chat_template_content_format,
                **options,
            )
            return GenerationInput(prompts=[chat], sampling=params, priority=priority, add_special_tokens=False)

        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._process(messages if several else [messages], params, priority, loras, parse)

    def _process(
        self,
        batch: Sequence[Any],
        params: Params,
        priority: Priorities,
        loras: Loras,
        parse: Callable[[Any, SamplingParams, int], GenerationInput] = parse_prompt,
    ) -> list[RequestOutputBuilder]:
        processor, size = self._input_processor, len(batch)
        all_params = _broadcast(processor.default_params() if params is None else params, size, "sampling_params")
        priorities = _broadcast(0 if priority is None else priority, size, "priority")
        all_loras = _broadcast(loras, size, "lora_request")
        adapters = processor.adapters.resolve_all(all_loras)
        processed = [
            processor.process(parse(prompt, require_params(own_params), own_priority), adapter)
            for prompt, own_params, own_priority, adapter in zip(batch, all_params, priorities, adapters, strict=True)
        ]
        return [
            RequestOutputBuilder(str(next(self._request_ids)), each.states, processor.tokenizer, lora)
            for each, lora in zip(processed, all_loras, strict=True)
        ]

    def _enqueue(self, builders: list[RequestOutputBuilder]) -> list[str]:
        self._enqueued += builders
        return [builder.request_id for builder in builders]

    def _generate(self, builders: list[RequestOutputBuilder], use_tqdm: bool) -> list[RequestOutput]:
        self._run([state for builder in builders for state in builder.states], use_tqdm, "Generating", "answers")
        return [builder.build(builder.states, True) for builder in builders]

    def _encode(
        self, prompts: Any, task: PoolingTask | None, given: PoolingParams | None, keep: int | None, use_tqdm: bool
    ) -> list[PoolingRequestOutput]:
        params, inputs = _pooling_params(given, keep), [parse_pooling_prompt(each) for each in _as_batch(prompts)]
        if not inputs and self._input_processor.task != "generate":
            return []
        action = "Embedding" if task == "embed" else "Encoding"
        job = self._pool(EmbeddingInput(inputs=inputs, task=task, params=params), use_tqdm, action)
        return [
            PoolingRequestOutput(str(next(self._request_ids)), PoolingOutput(data), _token_ids(text))
            for text, data in zip(job.texts, job.outputs(), strict=True)
        ]

    def _pool(self, source: PoolingInput, use_tqdm: bool, action: str) -> PoolingJob:
        processed = self._input_processor.process(source)
        self._run(processed.states, use_tqdm, action, "texts")
        assert processed.pooling
        return processed.pooling

    def _run(self, states: list[RequestState], use_tqdm: bool, action: str, unit: str) -> None:
        group = RequestGroup(states, streaming=False)
        bar = progress(group.unfinished, action, unit) if use_tqdm and states else nullcontext()
        with self._lock, bar as advance:
            try:
                self._output_processor.submit(group, self._input_processor.build_requests(states))
                while left := group.unfinished:
                    self._output_processor.process_events(self._steps.get())
                    if advance and left > group.unfinished:
                        advance(left - group.unfinished)
            finally:
                self._output_processor.abort(group)
        if group.error:
            raise EngineError(group.error)


def _as_batch(prompts: Any) -> list[Any]:
    """A list of token ids is one prompt."""
    if isinstance(prompts, str | bytes | dict) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def _broadcast(value: Any, size: int, param: str) -> list[Any]:
    values: Any = value if isinstance(value, Sized) and not isinstance(value, str | dict) else [value] * size
    if len(values) != size:
        raise InvalidRequestError(f"{param} must be one for all, or one for each of the {size} prompts", param)
    return list(values)


def _token_ids(chunks: list[RequestState]) -> list[int]:
    return [token for chunk in chunks for token in chunk.prompt.token_ids]


def _pooling_params(given: PoolingParams | None, keep: int | None) -> PoolingParams:
    params = given or PoolingParams()
    if not isinstance(params, PoolingParams):
        raise InvalidRequestError("pooling_params must be one PoolingParams: make a call for each", "pooling_params")
    return params if keep is None else replace(params, truncate_prompt_tokens=keep)
