"""The three ways in which a request may ask for structured output."""

from typing import Any, Literal

import msgspec

from octavo.api.dialects.common.sampling import DrawFields, StructuredOutputs
from octavo.core.errors import InvalidRequestError
from octavo.engine.constraints import KINDS, StructuredOutputsParams

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


class JsonSchemaFormat(msgspec.Struct):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    structures: list[dict[str, Any]] | None = None  # this and the next two belong to structural_tag
    triggers: list[str] | None = None
    format: dict[str, Any] | None = None

    def wanted(self) -> dict[str, Any]:
        if self.type == "structural_tag":
            return {self.type: {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}}
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else {}
        if self.json_schema is None or self.json_schema.schema is None:
            raise InvalidRequestError("response_format needs json_schema.schema for this type", "response_format")
        return {"json": self.json_schema.schema}


class FormatFields(DrawFields, kw_only=True):
    """A struct can have only one base, so this one passes the `DrawFields` on to a body."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def output_format(self) -> StructuredOutputsParams | None:
        """One field may give the format and another its options, but two formats are refused."""
        wanted = self.response_format.wanted() if self.response_format else {}
        given = [(f"guided_{key}", key, getattr(self, f"guided_{key}")) for key in _GUIDED]
        if options := self.structured_outputs:
            given += [("structured_outputs", key, value) for key, value in msgspec.structs.asdict(options).items()]
        for param, key, value in given:
            if value is None or value is False:
                continue
            if key in wanted or (key in KINDS and wanted.keys() & KINDS):
                raise InvalidRequestError(f"{param} gives the output a second format: send only one", param)
            wanted[key] = value
        return StructuredOutputsParams(**wanted) if wanted or self.structured_outputs else None

    def format_param(self) -> str | None:
        """The field that gives the format, for errors to name."""
        if self.response_format and self.response_format.type != "text":
            return "response_format"
        names = (*(f"guided_{key}" for key in _GUIDED[:-1]), "structured_outputs")
        return next((name for name in names if getattr(self, name) is not None), None)
