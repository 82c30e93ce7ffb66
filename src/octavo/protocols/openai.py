"""Parses OpenAI's chat and completion requests, with vLLM's additional fields."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from octavo.config.server_settings import ServerSettings
from octavo.core.errors import InvalidRequestError
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.inputs import ChatInput, GenerationInput, InfillInput, PromptSource
from octavo.engine.sampling_params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from octavo.protocols import audio, pooling, tokenize
from octavo.protocols.base import (
    JSON,
    SSE,
    ApiCall,
    ApiProtocol,
    InferenceEndpoint,
    LengthFields,
    ParsedRequest,
    ResponseWriter,
)
from octavo.protocols.body import require_countable
from octavo.protocols.errors import HttpError, openai_error
from octavo.protocols.openai_writer import ChatWriter, CompletionWriter, ResponseOptions, stream_error
from octavo.protocols.parsing import (
    FORMAT_FIELDS,
    GRAMMAR_FIELDS,
    AllowedTools,
    StructuredOutputFields,
    ToolChoice,
    custom_as_function,
    non_null,
    num_logprobs,
    only_allowed,
    parse_nested,
    parse_tool_config,
    require_trusted_template,
    thinking_variables,
)
from octavo.text.messages import require_function
from octavo.text.prompts import Prompt
from octavo.text.template_profile import ReasoningEffort

MAX_PROMPTS = 1024
DEFAULT_MAX_TOKENS = 16  # of a completion

# Fields that would change the result, with the values that would not. Any other value is rejected, unless the route's
# body declares the field.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = FORMAT_FIELDS | {
    "audio": (),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "return_prompt_text": (False,),
    "stop_regex": ([],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}


_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


class JsonSchemaFormat(msgspec.Struct):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp takes it
    structures: list[dict[str, Any]] | None = None  # this and the next two belong to structural_tag
    triggers: list[str] | None = None
    format: dict[str, Any] | None = None

    def requested(self) -> dict[str, Any]:
        if self.type == "structural_tag":
            return {self.type: {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}}
        schema = self.json_schema.schema if self.json_schema else None
        if schema is not None and self.schema not in (None, schema):
            raise InvalidRequestError("response_format has two schemas: send only one", "response_format")
        schema = self.schema if schema is None else schema
        if schema is None and self.type == "json_schema":
            raise InvalidRequestError("response_format needs json_schema.schema for this type", "response_format")
        if schema is not None and self.type == "text":
            raise InvalidRequestError("response_format has a schema: set its type to json_schema", "response_format")
        return {"json": schema} if schema is not None else {"json_object": True} if self.type == "json_object" else {}


class FormatFields(StructuredOutputFields, kw_only=True):
    response_format: ResponseFormat | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def format_fields(self) -> list[tuple[str, str, Any]]:
        return [(f"guided_{key}", key, getattr(self, f"guided_{key}")) for key in _GUIDED] + super().format_fields()

    def output_format(self) -> StructuredOutputsParams | None:
        return self.merged_format(self.response_format.requested() if self.response_format else {})

    def format_param(self) -> str | None:
        is_own = self.response_format and self.response_format.type != "text"
        return "response_format" if is_own else super().format_param()


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class RepetitionDetection(msgspec.Struct):
    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class OpenAIBody(FormatFields, kw_only=True):
    """The fields of both chats and completions. For a sampling parameter, None means the model's default."""

    model: str | None = None
    user: Any = None
    request_id: str | None = None
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, msgspec.Meta(ge=1)] | None = None
    include_metrics: bool = False
    priority: int = 0
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    n: int = 1
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool = False
    max_tokens: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    repetition_detection: RepetitionDetection | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def to_input(
        self, prompts: Sequence[PromptSource], add_special_tokens: bool, length_field: str, **own: Any
    ) -> GenerationInput:
        """`own` are the sampling parameters that differ between the two routes."""
        sampling = non_null(self, *_SAMPLING_FIELDS) | own | {"structured_outputs": self.output_format()}
        if detection := self.repetition_detection:
            sampling["repetition_detection"] = RepetitionDetectionParams(**msgspec.structs.asdict(detection))
        if (length := getattr(self, length_field)) is not None:
            if length < (0 if self.echo else 1):
                raise InvalidRequestError(
                    f"{length_field} must be at least 1 (0 with echo), not {length}", length_field
                )
            sampling["max_tokens"] = length
        return GenerationInput(
            prompts=prompts,
            sampling=sampling,
            add_special_tokens=add_special_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            format_field=self.format_param() or "structured_outputs",
            max_tokens_field=None if length is None else length_field,
        )

    def response_options(self, settings: ServerSettings) -> ResponseOptions:
        """The server's flags apply to every response."""
        options = self.stream_options or StreamOptions()
        force_usage = settings.enable_force_include_usage and self.stream
        return ResponseOptions(
            request_id=self.request_id,
            stream=self.stream,
            stream_interval=self.stream_interval or settings.stream_interval,
            final_usage=bool(force_usage or options.include_usage),
            continuous_usage=bool(force_usage or (options.include_usage and options.continuous_usage_stats)),
            metrics=self.include_metrics or settings.enable_per_request_metrics,
            echo=self.echo,
            prompt_logprobs=self.prompt_logprobs is not None,
            token_ids=self.return_token_ids,
            tokens_as_ids=self.return_tokens_as_token_ids or settings.return_tokens_as_token_ids,
        )


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: Any
    suffix: str = ""
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[Any]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[Any] | None = None
    return_prompt_text: bool = False

    tools: list[Any] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: ReasoningEffort | None = None

    def chat(self) -> ChatInput:
        tools = [_as_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        choice = _as_function(self.tool_choice, "tool_choice")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = parse_nested(choice.get("allowed_tools"), AllowedTools, param := "tool_choice.allowed_tools")
            names = [require_function(_as_function(tool, param), param)["name"] for tool in allowed.tools]
            tools, choice = only_allowed(tools, names), allowed.mode
        return ChatInput(
            messages=self.messages,
            tools=tools,
            tool_config=parse_tool_config(tools, choice, self.parallel_tool_calls),
            template=self.chat_template,
            template_kwargs=thinking_variables(self.reasoning_effort) | (self.chat_template_kwargs or {}),
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def custom_tool_names(self) -> set[str]:
        """Call it after `chat`, which validates the tools."""
        return {tool["custom"]["name"] for tool in self.tools or () if tool.get("type") == "custom"}


def _as_function(tool: Any, param: str) -> Any:
    is_custom = isinstance(tool, dict) and tool.get("type") == "custom"
    return custom_as_function(tool.get("custom"), f"{param}.custom") if is_custom else tool


_SAMPLING_FIELDS = [
    field.name for field in dataclasses.fields(SamplingParams) if field.name in OpenAIBody.__struct_fields__
]
_Body = TypeVar("_Body", bound=OpenAIBody)


def parse_chat(call: ApiCall) -> ParsedRequest:
    body = _parse_body(call, ChatBody)
    require_trusted_template(call, body.chat_template)
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    chat, logprobs = body.chat(), num_logprobs(body.logprobs, body.top_logprobs)
    source = body.to_input([chat], body.add_special_tokens, length_field, logprobs=logprobs)
    source.logprobs_field = "top_logprobs"

    def make_writer(processed: ProcessedInput) -> ResponseWriter:
        last = chat.last_message() if body.echo else None
        return ChatWriter(
            call,
            body.response_options(call.server.settings),
            processed,
            echo=last["content"] if last and last["role"] == "assistant" else "",
            prompt_text=body.return_prompt_text,
            include_reasoning=body.include_reasoning,
            custom_tools=body.custom_tool_names(),
        )

    return ParsedRequest(source, make_writer)


def parse_completion(call: ApiCall) -> ParsedRequest:
    body = _parse_body(call, CompletionBody)
    prompts, prompt_logprobs = _completion_prompts(body), body.prompt_logprobs
    if body.echo and body.logprobs is not None:  # the echoed prompt has logprobs too
        counts = body.logprobs, prompt_logprobs or 0
        prompt_logprobs = min(counts) if min(counts) < 0 else max(counts)  # -1 is the whole vocabulary
    source = body.to_input(
        prompts,
        body.add_special_tokens,
        "max_tokens",
        max_tokens=DEFAULT_MAX_TOKENS,
        logprobs=body.logprobs,
        prompt_logprobs=prompt_logprobs,
    )
    return ParsedRequest(source, partial(CompletionWriter, call, body.response_options(call.server.settings)))


def _parse_body(call: ApiCall, schema: type[_Body]) -> _Body:
    body = call.parse_body(schema, _UNSUPPORTED)
    if body.truncate_prompt_tokens is not None:
        require_countable(call.body_size, call.ctx.fields)
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
    if body.prompt_logprobs and body.stream:
        raise InvalidRequestError("prompt_logprobs above 0 cannot be streamed: set stream to false", "prompt_logprobs")
    return body


def _completion_prompts(body: CompletionBody) -> list[PromptSource]:
    several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    prompts = body.prompt if several else [body.prompt]
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequestError(f"prompt lists {len(prompts)} prompts: send at most {MAX_PROMPTS} at once", "prompt")
    if body.suffix:
        if len(prompts) > 1 or body.echo or body.truncate_prompt_tokens is not None:
            raise InvalidRequestError("suffix takes one prompt, without echo or truncate_prompt_tokens", "suffix")
        return [InfillInput(prompts[0], body.suffix)]
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise InvalidRequestError("prompt must be a string, a list of token ids, or a list of either", "prompt")
    return [prompt if isinstance(prompt, str) else Prompt(tuple(prompt), None) for prompt in prompts]


def find_model_card(name: str, cards: list[dict[str, Any]]) -> dict[str, Any]:
    for card in cards:
        if card["id"] == name:
            return card
    raise HttpError(404, f"the model `{name[:200]}` does not exist: /v1/models lists those that do", "model")


PROTOCOL = ApiProtocol(
    endpoints=(
        InferenceEndpoint(
            path="/v1/completions",
            summary="Continue text or token ids",
            body=CompletionBody,
            response_types={JSON: dict, SSE: dict},
            parse=parse_completion,
            lengths=LengthFields(("max_tokens",)),
        ),
        InferenceEndpoint(
            path="/v1/chat/completions",
            summary="Answer a conversation",
            body=ChatBody,
            response_types={JSON: dict, SSE: dict},
            parse=parse_chat,
            lengths=LengthFields(("max_completion_tokens", "max_tokens")),
        ),
        *audio.ENDPOINTS,
        *pooling.ENDPOINTS,
        *tokenize.ENDPOINTS,
    ),
    error=openai_error,
    stream_error=stream_error,
    third_parties_serve_it=True,
    slow_fields=(
        *("tools", "response_format", *GRAMMAR_FIELDS, "chat_template", "bad_words"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    ),
)
