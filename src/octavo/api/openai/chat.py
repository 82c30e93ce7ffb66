"""/v1/chat/completions."""

import json
from typing import Any

from octavo.api.call import Call
from octavo.api.openai.chat_reply import ChatReply, ParsedChatReply
from octavo.api.openai.chat_schema import ChatBody
from octavo.api.openai.schema import parse
from octavo.core.errors import InvalidRequestError
from octavo.engine.constraints import StructuredOutputsParams
from octavo.text.messages import normalize_messages
from octavo.text.parsers.plan import AnswerPlan


def prepare(call: Call) -> ChatReply:
    body, intake = parse(call, ChatBody), call.intake
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens: int | None = getattr(body, length_field)
    body.check_length(max_tokens, length_field, intake.context)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    call.require_trust(body.chat_template)
    params = body.sampling_params(
        intake,
        max_tokens=intake.defaults.max_tokens if max_tokens is None else max_tokens,
        logprobs=intake.alternatives(body.top_logprobs, "top_logprobs") if body.logprobs else None,
    )
    call.require_room(params.n)

    encoder, use = body.encoder(intake), body.tool_use()
    prompt = encoder.from_chat(
        body.messages,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
        template=body.chat_template,
        template_kwargs=body.template_kwargs(),
        tools=None if use.choice == "none" and encoder.options.exclude_unused_tools else body.tools,
        documents=body.documents,
    )
    last = normalize_messages(body.messages[-1:], True)[0] if body.echo or body.continue_final_message else {}
    style = encoder.style(body.chat_template)
    plan = AnswerPlan(style, use, prompt.text or "", last["content"] if body.continue_final_message else None)
    if plan.calls:
        params.structured_outputs = _with_calls(plan, params.structured_outputs, body.format_param())
    if style.reasoning and not plan.reasoning:
        params.thinking_token_budget = None  # reasoning is switched off, which meets any budget
    choices = body.choices(call, [prompt], params, intake.steering.reasoning(plan))

    echo = last["content"] if body.echo and last["role"] == "assistant" else ""
    opening = {"role": encoder.options.response_role, "content": echo}
    if plan.calls or plan.reasoning:
        return ParsedChatReply(call, body, choices, opening, plan)
    return ChatReply(call, body, choices, opening)


def _with_calls(
    plan: AnswerPlan, wanted: StructuredOutputsParams | None, param: str | None
) -> StructuredOutputsParams | None:
    """The caller's format is for an answer that is not a call, so a forced call has no use for it."""
    grammar = plan.grammar(_json_schema(wanted, param) if wanted and not plan.use.forced else None)
    return StructuredOutputsParams(grammar=grammar) if grammar else None


def _json_schema(wanted: StructuredOutputsParams, param: str | None) -> dict[str, Any]:
    try:
        schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
    except (ValueError, RecursionError):
        schema = None
    if wanted.json_object:
        return {"type": "object"}
    if not isinstance(schema, dict):
        raise InvalidRequestError(
            f"beside tools, {param} must be a valid JSON schema or json_object: use one, or set tool_choice to none",
            param,
        )
    return schema
