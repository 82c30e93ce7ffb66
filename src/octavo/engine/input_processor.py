"""Turns a caller's input into engine requests, for `LLM`, `AsyncLLM` and every HTTP protocol alike.

`process` validates, applies the model's defaults and tokenizes, so that the cost of the input is known. Once the input
has been admitted, `build_requests` builds each frozen `Request`.
"""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from octavo.config.settings import EngineSettings
from octavo.core.batch import Floats
from octavo.core.errors import InvalidRequestError, UnsuitableModelError
from octavo.core.lora import LoRAAdapter
from octavo.core.media import ProcessedImage
from octavo.core.request import Request, SamplingConfig
from octavo.engine.inputs import (
    ChatInput,
    EmbeddingInput,
    GenerationInput,
    ImagePrompt,
    InfillInput,
    PoolingInput,
    PromptSource,
)
from octavo.engine.lora import LoRARegistry
from octavo.engine.output_constraints import ConstraintsBuilder, with_tool_grammar
from octavo.engine.output_processor import RequestState, ResolvedParams
from octavo.engine.params_resolver import ParamsResolver
from octavo.engine.pooling import Pooler, PoolingJob
from octavo.engine.sampling_params import MAX_CHOICES, MAX_PROMPT_TOKENS, GenerationDefaults, SamplingParams
from octavo.engine.transcription import Transcriber, Transcription, TranscriptionInput
from octavo.models.config import PoolingTask
from octavo.text.images import ImageTokens
from octavo.text.output_parser import ParserConfig, ToolConfig
from octavo.text.prompts import InfillFormat, LoadImages, Prompt, PromptEncoder, require_token_ids
from octavo.text.template_profile import chat_options
from octavo.text.tokenizer import Tokenizer, require_text

if TYPE_CHECKING:
    from octavo.media.image_loader import ImageLoader

MAX_PROMPT_LOGPROBS = 1 << 22  # over all the choices of one input
MAX_COUNTED_TOKENS = 1 << 20  # of a text that is only tokenized

_POOLING_PARAMS = SamplingParams(detokenize=False, max_tokens=0)

Task = Literal["generate", "score", "transcribe", PoolingTask]


@dataclass(frozen=True)
class ProcessedInput:
    """An input that is ready to run. `states` has `params.n` choices for each prompt in turn."""

    states: list[RequestState] = field(default_factory=list)
    params: SamplingParams = field(default_factory=lambda: _POOLING_PARAMS)  # with the model's defaults filled in
    max_tokens: int | None = None  # `params.max_tokens`, lowered to the cap
    capped: bool = False  # whether the cap lowered the length of the output
    parser_config: ParserConfig | None = None  # of a chat
    pooling: PoolingJob | None = None
    transcription: Transcription | None = None  # it makes its states one by one, so `states` is empty

    @property
    def prompt_states(self) -> list[RequestState]:
        """The first choice of each prompt."""
        return self.states[:: self.params.n]

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(state.prompt.token_ids) for state in self.prompt_states)

    def embeddings(self) -> Iterator[Floats]:
        return self.pooling.outputs() if self.pooling else iter(())

    def scores(self) -> list[float]:
        return self.pooling.scores() if self.pooling else []


class InputProcessor:
    """Thread-safe. Tokenizing and compiling a grammar can be slow, so keep large inputs off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        defaults: GenerationDefaults,
        settings: EngineSettings,
        *,
        vocabulary: int,
        context: int,
        adapters: LoRARegistry | None = None,
        pooler: Pooler | None = None,
        transcriber: Transcriber | None = None,
        recurrent: bool = False,  # whether the engine needs to be told where to save the model's state
        images: "ImageLoader | None" = None,
    ) -> None:
        self.images = images
        self.adapters = adapters or LoRARegistry()
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.context = context
        self.template = template
        self.vocabulary = vocabulary
        self.prompts = PromptEncoder(
            tokenizer,
            template,
            vocabulary=vocabulary,
            context=context,
            parse_control_tokens=settings.parse_control_tokens,
            options=chat_options(settings),
            image_tokens=ImageTokens(tokenizer, images.encoder.marker, images.encoder.placeholder_id)
            if images
            else None,
        )
        self._text_only_by_flag = not settings.max_images
        self._pooler = pooler
        self._transcriber = transcriber
        self._recurrent = recurrent
        self._constraints = ConstraintsBuilder(tokenizer, vocabulary, settings)
        self._params = ParamsResolver(defaults, settings, vocabulary, tokenizer.eos_token_id)
        self._seeds = random.Random(settings.seed)
        self._request_ids = map(str, itertools.count())

    @property
    def task(self) -> Task:
        if self._transcriber:
            return "transcribe"
        return "generate" if self._pooler is None else "score" if self._pooler.reranks else self._pooler.config.task

    @cached_property
    def long_prompts(self) -> PromptEncoder:
        """For prompts that are only tokenized, and so need not fit the context."""
        return self.prompts.for_counting(max(MAX_COUNTED_TOKENS, self.context))

    @cached_property
    def infill(self) -> InfillFormat | None:
        return InfillFormat.of(self.tokenizer)

    def process(
        self,
        source: GenerationInput | PoolingInput | TranscriptionInput,
        adapter: LoRAAdapter | None = None,
        max_tokens_cap: int | None = None,
        load_images: LoadImages | None = None,
    ) -> ProcessedInput:
        """By default, images are fetched and decoded here, which blocks."""
        if isinstance(source, TranscriptionInput):
            return self._process_transcription(source)
        if self._transcriber:
            raise UnsuitableModelError("this model turns speech into text: use /v1/audio/transcriptions", "model")
        if isinstance(source, GenerationInput):
            return self._process_generation(source, adapter, max_tokens_cap, load_images)
        return self._process_pooling(source)

    @staticmethod
    def build_requests(
        states: Sequence[RequestState],
        *,
        arrival: float | None = None,
        tenant: str = "",
        weight: float = 1.0,
        cache_namespace: Callable[[str], str] = str,  # from the caller's cache salt
        priority: int | None = None,  # overrides the caller's
        queue_deadline: float = math.inf,
        ttft_deadline: float = math.inf,
        background: bool = False,
    ) -> list[Request]:
        """The engine's request for each state. A state that already has tokens resumes after them."""
        arrival = time.monotonic() if arrival is None else arrival
        return [
            Request(
                id=state.request_id,
                prompt_ids=state.prompt.token_ids,
                max_tokens=state.max_tokens,
                sampling=SamplingConfig(seed=state.seed, **state.params.sampling),
                min_tokens=state.min_tokens,
                stop_ids=state.params.stop_ids,
                logprobs=state.params.logprobs,
                prompt_logprobs=state.params.prompt_logprobs,
                cache_namespace=cache_namespace(state.params.cache_salt),
                arrival=arrival,
                choices=state.params.n,
                priority=state.params.priority if priority is None else priority,
                rules=state.params.rules,
                adapter=state.params.adapter,
                second_segment=state.second_segment,
                tenant=tenant,
                weight=weight,
                queue_deadline=queue_deadline,
                ttft_deadline=ttft_deadline,
                background=background,
                output_ids=tuple(state.token_ids),
                snapshot_positions=state.prompt.snapshot_positions,
                media=state.prompt.media,
            )
            for state in states
        ]

    def default_params(self) -> SamplingParams:
        self._require_generation()
        max_tokens: dict[str, Any] = (
            {} if self.defaults.max_tokens is None else {"max_tokens": self.defaults.max_tokens}
        )
        return SamplingParams(**self.defaults.sampling, **max_tokens)

    def tokenize_chat(
        self, chat: ChatInput, add_special_tokens: bool = False, load_images: LoadImages | None = None
    ) -> Prompt:
        """For counting tokens: the prompt need not fit the context."""
        return _encode_chat(
            self.long_prompts, chat, add_special_tokens, partial(self._load_images, load_images, None, "messages")
        )

    def _process_generation(
        self, source: GenerationInput, adapter: LoRAAdapter | None, cap: int | None, load_images: LoadImages | None
    ) -> ProcessedInput:
        # The cheap checks come first, so that a bad request is rejected before it is tokenized.
        self._require_generation()
        params = self._params.with_defaults(source)
        max_tokens = None if params.max_tokens is None else _min_limit(params.max_tokens, cap)
        if source.max_tokens_field and (max_tokens or 0) > self.context:
            name = source.max_tokens_field
            message = f"{name} must be at most the maximum context length, {self.context}, not {max_tokens}"
            raise InvalidRequestError(message, name)
        infill = self.infill if isinstance(source.prompts[0], InfillInput) else None
        resolved = self._params.resolve(source, params, adapter, infill.stop_ids if infill else ())

        param = "messages" if isinstance(source.prompts[0], ChatInput) else "multi_modal_data"
        load_images = partial(self._load_images, load_images, resolved, param)
        prompts, parser_config = self._tokenize(source, params.n, max_tokens, load_images)
        _check_totals(prompts, params.n, resolved.prompt_logprobs)
        format_field = source.format_field if params.structured_outputs else "tools"
        if parser_config:
            params = with_tool_grammar(params, parser_config, format_field)
            if not params.ignore_eos:
                turn_ends = {id for id in parser_config.stop_ids if id < self.vocabulary}
                resolved = resolved._replace(stop_ids=resolved.stop_ids | turn_ends)
        resolved = resolved._replace(rules=self._constraints.build(params, parser_config, format_field))

        states: list[RequestState] = []
        capped = max_tokens != params.max_tokens
        for prompt in prompts:
            uncapped = _min_limit(self.context - len(prompt.token_ids), max_tokens, self.defaults.max_tokens_cap)
            limit = _min_limit(uncapped, cap)
            capped |= limit < uncapped
            seed = self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else int(params.seed)
            for sample in range(params.n):
                state = RequestState(
                    next(self._request_ids), len(states), prompt, resolved, limit, (seed + sample) % 2**64
                )
                state.init_detokenizer(self.tokenizer, params, parser_config)
                states.append(state)
        return ProcessedInput(states, params, max_tokens, capped, parser_config)

    def _process_pooling(self, source: PoolingInput) -> ProcessedInput:
        if (pooler := self._pooler) is None:
            raise UnsuitableModelError(
                "this model generates text: name or serve an embedding model, or add --runner pooling", "model"
            )
        resolved, num_queries = ResolvedParams(priority=self._params.priority(source.priority)), 0
        if isinstance(source, EmbeddingInput):
            pooler.require_task(source.task)
            texts = pooler.tokenize_inputs(source.inputs, source.params, source.add_special_tokens, source.chunked)
        else:
            texts, num_queries = pooler.tokenize_pairs(source.queries, source.documents, source.params)
        indices = itertools.count()
        grouped = [
            [
                RequestState(next(self._request_ids), next(indices), Prompt(ids, None), resolved, second_segment=second)
                for ids, second in chunks
            ]
            for chunks in texts
        ]
        job = PoolingJob(pooler.config, pooler.head, grouped, source.params, num_queries)
        return ProcessedInput([state for text in grouped for state in text], pooling=job)

    def _process_transcription(self, source: TranscriptionInput) -> ProcessedInput:
        if self._transcriber is None:
            raise UnsuitableModelError("this model does not take audio: name or serve a Whisper model", "model")
        source.priority = self._params.priority(source.priority)
        return ProcessedInput(transcription=Transcription(self._transcriber, source))

    def _require_generation(self) -> None:
        if self._pooler:
            raise UnsuitableModelError("this is a pooling model: use it to embed, classify, score or rerank", "model")

    def _load_images(
        self, load: LoadImages | None, resolved: ResolvedParams | None, param: str, sources: Sequence[object]
    ) -> Sequence[ProcessedImage]:
        if self.images is None:
            flags = "--language-model-only or --limit-mm-per-prompt turns them off"
            cause = flags if self._text_only_by_flag else "it has no vision encoder that octavo supports"
            raise UnsuitableModelError(f"this model does not take images ({cause}): leave them out", param)
        if resolved and resolved.adapter and resolved.adapter.adapts_vision:
            problem = "this adapter changes the vision tower, which is not supported"
            raise InvalidRequestError(f"{problem}: leave the images out, or merge the adapter into the model", param)
        if len(sources) > (limit := self.images.max_images):
            problem = f"there are {len(sources)} images, but the limit is {limit} (see --limit-mm-per-prompt)"
            raise InvalidRequestError(f"{problem}: send fewer", param)
        try:
            return (
                load(sources) if load else self.images.load_blocking(sources, resolved.cache_salt if resolved else "")
            )
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), param) from None

    def _tokenize(
        self, source: GenerationInput, n: int, max_tokens: int | None, load_images: LoadImages
    ) -> tuple[list[Prompt], ParserConfig | None]:
        keep, side, encoder = source.truncate_prompt_tokens, source.truncation_side, self.prompts
        limit = encoder.truncation_limit(max_tokens) if source.fit_context else None
        if limit and isinstance(source.prompts[0], ChatInput):
            encoder = encoder.for_dropping_turns(max_tokens)
        elif limit and isinstance(source.prompts[0], str):
            keep, side = limit, "left"
        keep_end = (side or self.tokenizer.config.get("truncation_side")) != "right"  # the output continues the end
        if keep is not None:
            encoder = encoder.for_truncation(self._tokens_to_keep(keep, None), keep_end)
            keep = self._tokens_to_keep(keep, max_tokens)

        prompts, parser_config, total = [], None, 0
        for each in source.prompts:
            prompt = self._encode(encoder, each, source.add_special_tokens, load_images)
            if isinstance(each, ChatInput):
                parser_config = _parser_config(encoder, each, prompt)
            if keep is not None and len(prompt.token_ids) > keep:
                prompt = prompt.truncated(keep, keep_end)
            if source.prefix_token_ids:
                prompt = self._prepend(source.prefix_token_ids, prompt, limit)
            prompts.append(prompt)
            if (total := total + n * len(prompt.token_ids)) > MAX_PROMPT_TOKENS:
                break  # `_check_totals` will reject the input, so the rest need not be tokenized
        return prompts, parser_config

    def _encode(
        self, encoder: PromptEncoder, source: PromptSource, add_special_tokens: bool, load_images: LoadImages
    ) -> Prompt:
        if isinstance(source, ImagePrompt):
            return encoder.with_images(source.prompt, load_images(source.images), add_special_tokens)
        if isinstance(source, Prompt):
            return encoder.from_ids(source.token_ids)._replace(text=source.text)
        if isinstance(source, ChatInput):
            return _encode_chat(encoder, source, add_special_tokens, load_images, self._recurrent)
        if isinstance(source, InfillInput):
            if self.infill is None:
                message = "suffix needs a model with fill-in-the-middle tokens, and this one has none: leave it out"
                raise UnsuitableModelError(message, "suffix")
            source = self.infill.prompt(require_text(source.prefix, "prompt"), require_text(source.suffix, "suffix"))
        return encoder.from_text(source, add_special_tokens)

    def _tokens_to_keep(self, keep: int, max_tokens: int | None) -> int:
        if keep == -1:
            keep = max(1, self.context - (max_tokens or 1))
        if not 0 < keep <= self.context:
            raise InvalidRequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to {self.context}, not {keep}", "truncate_prompt_tokens"
            )
        return min(keep, self.context - 1)

    def _prepend(self, prefix_ids: Sequence[int], prompt: Prompt, limit: int | None) -> Prompt:
        """The prefix already has the BOS token, if any. It loses its oldest other tokens to keep within `limit`."""
        prefix, ids = require_token_ids(prefix_ids, self.vocabulary, "context"), prompt.token_ids
        if self.images:  # an earlier turn's images are gone
            prefix = tuple(id for id in prefix if id != self.images.encoder.placeholder_id)
        adds_bos = self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]
        if adds_bos and ids[0] == self.tokenizer.bos_token_id:
            ids = ids[1:]
        if limit and (excess := len(prefix) + len(ids) - limit) > 0:
            prefix = prefix[:adds_bos] + prefix[adds_bos + excess :]
        images = tuple(image.moved(len(prefix) + len(ids) - len(prompt.token_ids)) for image in prompt.images)
        return Prompt(self.prompts.from_ids(prefix + ids).token_ids, prompt.text, images=images)


def _encode_chat(
    encoder: PromptEncoder,
    chat: ChatInput,
    add_special_tokens: bool,
    load_images: LoadImages,
    find_snapshots: bool = False,
) -> Prompt:
    hide_tools = chat.tool_config and chat.tool_config.choice == "none" and encoder.options.exclude_unused_tools
    return encoder.from_chat(
        chat.messages,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        add_special_tokens=add_special_tokens,
        template=chat.template,
        template_kwargs=chat.template_kwargs,
        tools=None if hide_tools else chat.tools,
        documents=chat.documents,
        content_format=chat.content_format,
        find_snapshots=find_snapshots,
        load_images=load_images,
    )


def _parser_config(encoder: PromptEncoder, chat: ChatInput, prompt: Prompt) -> ParserConfig:
    continued = chat.last_message()["content"] if chat.continue_final_message else None
    profile = encoder.profile(chat.template, chat.content_format)
    return ParserConfig(profile, chat.tool_config or ToolConfig(), prompt.text or "", continued)


def _check_totals(prompts: Sequence[Prompt], n: int, prompt_logprobs: int | None) -> None:
    choices = n * len(prompts)
    tokens = n * sum(len(prompt.token_ids) for prompt in prompts)
    logprobs = 0 if prompt_logprobs is None or choices == 1 else tokens * (1 + prompt_logprobs)
    for amount, limit, what in (
        (choices, MAX_CHOICES, "choices"),
        (tokens, MAX_PROMPT_TOKENS, "prompt tokens"),
        (logprobs, MAX_PROMPT_LOGPROBS, "prompt log-probabilities"),
    ):
        if amount > limit:
            raise InvalidRequestError(
                f"n times the prompts makes at least {amount} {what}, but the limit is {limit}: split the request", "n"
            )


def _min_limit(*limits: int | None) -> int:
    return int(min(limit for limit in limits if limit is not None))
