"""Which tokens Whisper may write next. The sampler has the one rule that depends on their probabilities."""

import numpy as np
from numpy.typing import NDArray

from octavo.core.request import TranscriptRules


def allowed_tokens(rules: TranscriptRules, output: list[int], size: int) -> NDArray[np.bool_]:
    """A flag for each of the first `size` token ids."""
    if len(output) < len(rules.opening):
        allowed = np.zeros(size, np.bool_)
        allowed[list(rules.opening[len(output)])] = True
        return allowed
    allowed, text, first = np.ones(size, np.bool_), output[len(rules.opening) :], rules.first_timestamp
    allowed[rules.suppressed if text else rules.suppressed_at_first] = False
    if not first:
        return allowed
    if not text:
        allowed[:first] = allowed[first + rules.max_first_timestamp + 1 :] = False
    elif text[-1] < first:  # inside a segment, whose end is later than its start
        allowed[first : 1 + max(text)] = False
    elif len(text) == 1 or text[-2] >= first:  # a segment has just opened
        allowed[first:] = False
    else:  # one has just closed, so the next opens or the transcript ends
        allowed[: rules.end_id] = allowed[first : text[-1]] = False
    return allowed
