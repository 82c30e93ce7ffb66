"""The fields of a request for a response."""

from typing import Annotated, Any, Literal

import msgspec

from octavo.api.dialects.common.conversation import Effort, ToolChoice, as_function
from octavo.api.dialects.common.fields import given, type_of
from octavo.api.dialects.common.sampling import ONLY_IN_CHAT, SamplingFields
from octavo.core.errors import InvalidRequestError
from octavo.engine.sampling_params import SamplingParams
from octavo.text.tools import json_text

UNSUPPORTED = ONLY_IN_CHAT | {
    **dict.fromkeys(("conversation", "messages", "moderation", "prompt"), ()),
    "background": (False,),
    "context_management": ([],),
    "truncation": ("disabled",),
}

_Metadata = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=64)], Annotated[str, msgspec.Meta(max_length=512)]],
    msgspec.Meta(max_length=16),
]


class ResponsesFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # a schema is enforced either way

    def wanted(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else {}
        if self.schema is None:
            raise InvalidRequestError("text.format needs a schema for this type", "text.format")
        return {"json": self.schema}


class ResponsesText(msgspec.Struct):
    format: ResponsesFormat | None = None
    verbosity: str | None = None


class ResponsesReasoning(msgspec.Struct):
    effort: Effort | None = None
    context: str | None = None
    mode: str | None = None


class ResponsesBody(SamplingFields, kw_only=True):
    input: str | list[Any] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: _Metadata = msgspec.field(default_factory=dict)
    user: Any = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    tools: list[Any] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: ResponsesText = msgspec.field(default_factory=ResponsesText)
    reasoning: ResponsesReasoning = msgspec.field(default_factory=ResponsesReasoning)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: int = 0

    @property
    def format(self) -> ResponsesFormat:
        return self.text.format or ResponsesFormat()

    def chat_tools(self) -> list[dict[str, Any]]:
        return [_nested(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]

    def chat_tool_choice(self) -> ToolChoice:
        return self.tool_choice if isinstance(self.tool_choice, str) else _nested(self.tool_choice, "tool_choice")

    def echo(self, params: SamplingParams) -> dict[str, Any]:
        """The settings, as a response repeats them."""
        names = ("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "top_logprobs")
        settings = {name: getattr(self, name) for name in (*names, "tools", "tool_choice", "parallel_tool_calls")}
        settings["text"] = {"format": given(self.format, *self.format.__struct_fields__)}
        for name, value in settings.items():
            json_text(value, name)
        in_force = {"temperature": params.temperature, "top_p": params.top_p, "truncation": "disabled"}
        return settings | in_force | {"background": False, "reasoning": {"effort": self.reasoning.effort}}


def _nested(flat: Any, param: str) -> dict[str, Any]:
    type_of(flat, ("function",), param)
    return as_function(**{key: flat[key] for key in ("name", "description", "parameters", "strict") if key in flat})
