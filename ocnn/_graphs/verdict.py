"""What comes of the calls in which nothing is replayed: a warning, and a rest from tracing."""

import warnings

from ocnn._graphs.operands import TOO_FEW_ROWS

# A model that makes new calls for so long will hardly settle.
_MAX_LEARNING_CALLS = 12
# Tracing costs time. So after some calls in vain, twice as many are left out after each.
_CALLS_BEFORE_REST = 4
_LONGEST_REST = 64


class Verdict:
    """For the calls of one model in one pair of training mode and gradient mode."""

    def __init__(self, name: str, reported: set[str]) -> None:
        self._name, self._reported = name, reported
        self._eager_calls = self._rest = 0

    def is_resting(self) -> bool:
        """Whether this call is to run without a trace."""
        self._rest -= 1
        return self._rest >= 0

    def note_replay(self) -> None:
        self._eager_calls = 0

    def note_eager_call(self, reason: str | None, has_learnt: bool) -> None:
        """With no reason, or one that lies in the batch, it is not held against the model."""
        if reason is None or reason == TOO_FEW_ROWS:
            return
        self._eager_calls += 1
        if has_learnt and self._eager_calls <= _MAX_LEARNING_CALLS:
            return
        self._rest = min(int(2 ** min(self._eager_calls - _CALLS_BEFORE_REST, 30)), _LONGEST_REST)
        self.report("it keeps making new calls" if has_learnt else reason)

    def report(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            message = f"{self._name} runs eagerly and not as a CUDA graph, because {reason}."
            warnings.warn(message, stacklevel=2)
