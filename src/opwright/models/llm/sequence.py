"""A sequence of tokens for those who write their own loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from opwright.errors import OutOfRangeError, require
from opwright.models.llm.context import Context
from opwright.models.llm.controls.request import whole

if TYPE_CHECKING:
    from opwright.models.llm.model import LanguageModel


class TokenSequence:
    """Get one from `model.sequence`. It keeps its tokens' state in the model's cache for as long as it lives."""

    def __init__(self, model: "LanguageModel", context: Context) -> None:
        self._model = model
        self._context = context

    def __len__(self) -> int:
        return len(self._context.tokens)

    @property
    def tokens(self) -> list[int]:
        """A copy of the ids so far."""
        return self._context.tokens.copy()

    def feed(self, token_ids: Sequence[int]) -> NDArray[Any]:
        """Append tokens, and return the float32 logits of the one after them. If it fails, none are appended."""
        tokens = self._model._checked(token_ids)
        length = len(self)
        limit = self._model.context_length
        require(length or tokens, "token_ids is empty, and so is the sequence")
        require(
            length + len(tokens) <= limit, f"{length} and {len(tokens)} more tokens do not fit the context of {limit}"
        )
        try:
            if not tokens:
                self._context.forget(length - 1)
            self._context.extend(tokens)
            return self._model._runner.last(self._context, "logits")
        except BaseException:
            self._context.rewind(length)
            raise

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. State that a window or a recurrence has lost is computed again."""
        if not 0 <= whole("length", length) <= len(self):
            raise OutOfRangeError(f"length is {length}, and must be from 0 to the sequence's {len(self)}")
        self._context.rewind(int(length))

    def fork(self) -> "TokenSequence":
        """A sequence with the same tokens that goes its own way. The two share their common part of the cache."""
        return TokenSequence(self._model, self._context.fork())
