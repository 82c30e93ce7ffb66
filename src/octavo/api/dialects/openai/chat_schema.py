"""The fields that only a chat request has."""

from typing import Any

from octavo.api.dialects.common.conversation import Conversation, Effort, ToolChoice, thinking_variables, tool_use
from octavo.api.dialects.openai.schema import Body


class ChatBody(Body, kw_only=True):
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
    reasoning_effort: Effort | None = None

    def conversation(self) -> Conversation:
        return Conversation(
            messages=self.messages,
            tools=self.tools,
            use=tool_use(self.tools, self.tool_choice, self.parallel_tool_calls),
            template=self.chat_template,
            template_kwargs=thinking_variables(self.reasoning_effort) | (self.chat_template_kwargs or {}),
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
        )
