"""What a caller asks for, in a form that does not depend on the protocol. `InputProcessor` takes these."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

from octavo.core.errors import InvalidRequestError
from octavo.engine.pooling import PoolingParams
from octavo.engine.sampling_params import SamplingParams
from octavo.models.config import PoolingTask
from octavo.text.messages import Message, normalize_messages
from octavo.text.output_parser import ToolConfig
from octavo.text.prompts import Prompt


@dataclass(frozen=True, kw_only=True)
class ChatInput:
    """Messages and tools in the format of OpenAI's chat, which is what chat templates take."""

    messages: Sequence[Any]
    tools: list[Any] | None = None
    tool_config: ToolConfig | None = None  # None shows the tools to the model, but parses no tool calls
    template: str | None = None
    template_kwargs: dict[str, Any] | None = None
    content_format: str = "auto"
    documents: list[Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def last_message(self) -> Message:
        return normalize_messages(self.messages[-1:], True)[0]


class InfillInput(NamedTuple):
    """The text around the gap, for fill-in-the-middle."""

    prefix: str
    suffix: str


class ImagePrompt(NamedTuple):
    """A text or token ids with the model's marker for each image."""

    prompt: str | Prompt
    images: Sequence[object]


# A `Prompt` holds token ids that have not been validated yet.
PromptSource = str | Prompt | ChatInput | InfillInput | ImagePrompt


@dataclass(kw_only=True)
class GenerationInput:
    prompts: Sequence[PromptSource]  # only texts and token ids may come several at a time
    # Complete parameters, or only the keywords that the caller set. The model's defaults then fill in the rest.
    sampling: SamplingParams | Mapping[str, Any]
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None
    penalty_window: int = 0  # penalties look at only this many recent tokens; 0 is all
    prefix_token_ids: Sequence[int] = ()  # earlier turns, which go before the prompt

    truncate_prompt_tokens: int | None = None  # -1 keeps as much as leaves room for `max_tokens`
    truncation_side: Literal["left", "right"] | None = None
    fit_context: bool = False  # drop the oldest turns or tokens of a prompt that leaves no room for the output

    # The protocol's names for these fields, for error messages.
    format_field: str = "structured_outputs"
    logprobs_field: str = "logprobs"
    max_tokens_field: str | None = None  # if set, asking for more than the context is an error

    @property
    def num_choices(self) -> int:
        n: int = self.sampling.n if isinstance(self.sampling, SamplingParams) else self.sampling.get("n", 1)
        return n * len(self.prompts)


@dataclass(kw_only=True)
class EmbeddingInput:
    """Texts for any of the pooling tasks."""

    inputs: Sequence[Any]  # each is a text, a list of token ids or, for a classifier, a `TextPair`
    task: PoolingTask | None = "embed"  # None is the model's own
    params: PoolingParams = field(default_factory=PoolingParams)
    add_special_tokens: bool = True
    chunked: bool = False  # embed long inputs in chunks, whatever --pooler-config says
    priority: int = 0


@dataclass(kw_only=True)
class ScoreInput:
    queries: str | Sequence[str]  # one for all documents, or one for each
    documents: str | Sequence[str]
    params: PoolingParams = field(default_factory=PoolingParams)
    priority: int = 0


PoolingInput = EmbeddingInput | ScoreInput


class TextPrompt(TypedDict, total=False):
    prompt: str
    cache_salt: str
    multi_modal_data: dict[str, Any]


class TokensPrompt(TextPrompt, total=False):
    prompt_token_ids: list[int]


# A prompt in the Python API: text, token ids, or a dict with the keys of one of those classes.
PromptType = str | list[int] | TextPrompt | TokensPrompt | dict[str, Any]


def parse_prompt(prompt: PromptType, params: SamplingParams, priority: int = 0) -> GenerationInput:
    """The Python API's counterpart of a protocol's parser."""
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    fields: dict[str, Any] = {**prompt} if isinstance(prompt, dict) else {key: prompt}
    text, ids, cache_salt = (fields.pop(name, None) for name in ("prompt", "prompt_token_ids", "cache_salt"))
    images = _parse_multi_modal_data(fields.pop("multi_modal_data", None))
    reject_unsupported(**fields)
    source: str | Prompt
    if isinstance(ids, Iterable) and not isinstance(ids, bytes):  # bytes would pass for a list of token ids
        source = Prompt(tuple(ids), text)
    elif ids is None and isinstance(text, str):
        source = text
    else:
        raise InvalidRequestError('a prompt is a string, {"prompt": ...} or {"prompt_token_ids": [...]}', "prompt")
    prompts: list[PromptSource] = [ImagePrompt(source, images) if images else source]
    return GenerationInput(prompts=prompts, sampling=params, priority=priority, cache_salt=cache_salt)


def _parse_multi_modal_data(data: object) -> Sequence[object]:
    if data is None:
        return ()
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise InvalidRequestError('multi_modal_data must be {"image": one image or a list}', "multi_modal_data")
    images = data.get("image")
    return () if images is None else images if isinstance(images, list | tuple) else [images]


def parse_pooling_prompt(prompt: PromptType) -> Any:
    """The text or token ids of a prompt to embed."""
    if not isinstance(prompt, dict):
        return prompt
    fields: dict[str, Any] = {**prompt}
    text, ids = fields.pop("prompt", None), fields.pop("prompt_token_ids", None)
    reject_unsupported(**fields)
    return text if ids is None else ids


def reject_unsupported(**arguments: object) -> None:
    """For arguments of vLLM's that octavo lacks, and that would change the result."""
    for name, value in arguments.items():
        if value is not None:
            raise InvalidRequestError(f"{name} is not supported: leave it out", name)
