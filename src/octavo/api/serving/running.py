"""An admitted call's choices in the engine, tied to their ticket."""

import math
from functools import partial

from octavo.api.serving.call import Call
from octavo.api.serving.preparing import one_for_each_prompt
from octavo.api.web.errors import HttpError
from octavo.core.events import EXPIRED, TOO_LATE
from octavo.engine.choice import Choice
from octavo.engine.dispatch import Generation
from octavo.gateway.refusal import expired, too_late

_MOST_TOKENS_UNSEEN = 64  # of a choice, between two counts for the ticket


class Running:
    """On leaving its `with`, no choice runs any more, and the ticket has the final counts."""

    def __init__(self, call: Call, choices: list[Choice], *, streaming: bool) -> None:
        self._gate, self._ticket, self._dispatcher = call.service.gate, call.ticket, call.model.dispatcher
        self._choices = choices
        self._inherited = sum(len(choice.token_ids) for choice in choices)  # from another replica
        self.generation = Generation([choice for choice in choices if not choice.finish_reason], streaming=streaming)

    def __enter__(self) -> "Running":
        ticket, generation = self._ticket, self.generation
        ticket.check()
        generation.mark, generation.on_mark = 1, self._count
        ticket.on_interrupt = partial(self._dispatcher.abort, generation, "interrupted")
        ticket.cut = partial(self._dispatcher.end, generation, "length")
        self._dispatcher.start(generation)
        return self

    def __exit__(self, *_: object) -> None:
        ticket, choices = self._ticket, self._choices
        ticket.detach()
        self.generation.mark, self.generation.on_mark = math.inf, None
        self._dispatcher.abort(self.generation)
        ticket.output_tokens = self._produced()
        ticket.cached_tokens = sum(choice.cached_tokens for choice in one_for_each_prompt(choices))
        ticket.scheduled = min(filter(None, (choice.scheduled for choice in choices)), default=None)

    async def finished(self) -> None:
        await self.generation.changes()
        if self.generation.error:
            raise self.failure()

    def failure(self) -> Exception:
        error = self.generation.error
        if error in (EXPIRED.error, TOO_LATE.error):
            return expired() if error == EXPIRED.error else too_late()
        return self._ticket.interruption or HttpError(500, str(error))

    def _produced(self) -> int:
        return sum(len(choice.token_ids) for choice in self._choices) - self._inherited

    def _count(self, choice: Choice) -> None:
        """Called seldom: at the first token, and whenever the allowance may have run out."""
        produced = self._produced()
        self._gate.note_output(self._ticket, produced)
        each = (self._ticket.allowance - produced) / len(self._choices)
        self.generation.mark = len(choice.token_ids) + max(1, int(min(each, _MOST_TOKENS_UNSEEN)))
