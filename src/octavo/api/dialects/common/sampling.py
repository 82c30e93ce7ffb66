"""vLLM's additions to the dialects that it took from others."""

from typing import Any

import msgspec

from octavo.api.dialects.common.fields import given
from octavo.core.errors import InvalidRequestError
from octavo.engine.constraints import StructuredOutputsParams
from octavo.engine.intake import Intake
from octavo.engine.sampling_params import SamplingParams

# Fields of OpenAI's chat that would change the result, with the values that would not.
ONLY_IN_CHAT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "response_format"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "repetition_detection", "thinking_token_budget"), ()),
    **dict.fromkeys(("chat_template", "documents", "truncate_prompt_tokens", "reasoning_effort", "stop"), ()),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "logits_processors", "prompt_logprobs"), ()),
    **dict.fromkeys(("echo", "logprobs", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("add_special_tokens", "continue_final_message"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("kv_transfer_params", "vllm_xargs"), ({},)),
    "logprob_token_ids": ([],),
    "n": (1,),
}


class StructuredOutputs(msgspec.Struct):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | dict[str, Any] | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None


class DrawFields(msgspec.Struct, kw_only=True):
    """Named as in `SamplingParams`. None leaves the choice to the model."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    logit_bias: dict[int, float] | None = None


class SamplingFields(DrawFields, kw_only=True):
    model: str | None = None
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None

    def sampling_params(self, intake: Intake, output_format: dict[str, Any], **resolved: Any) -> SamplingParams:
        """`output_format` is the dialect's own, as keywords of `StructuredOutputsParams`."""
        if extra := self.structured_outputs:
            if output_format:
                raise InvalidRequestError(
                    "structured_outputs gives the output a second format: send only one", "structured_outputs"
                )
            output_format = given(extra, *extra.__struct_fields__)
        wanted = StructuredOutputsParams(**output_format) if output_format or extra else None
        return intake.params(**given(self, *DrawFields.__struct_fields__), structured_outputs=wanted, **resolved)

    def terms(self) -> dict[str, Any]:
        """Keywords of `Intake.choices`."""
        return {"priority": self.priority, "cache_salt": self.cache_salt}
