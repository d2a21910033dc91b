"""A conversation that keeps its KV cache from turn to turn."""

from collections.abc import Generator, Iterator
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from opwright.errors import ArgumentTypeError
from opwright.models.llm.generation import Generation, Request
from opwright.models.llm.runner import Context
from opwright.models.pool import Loan

if TYPE_CHECKING:
    from opwright.models.llm.model import LanguageModel


class Chat:
    """Get one from `model.chat`. Each turn computes only the tokens that are not in its cache yet."""

    def __init__(self, model: "LanguageModel", context: Context, system: str | None) -> None:
        #: The conversation so far. It may be changed between turns.
        self.messages = [] if system is None else [_message("system", "system", system)]
        self._model = model
        self._context = context
        #: The latest turn. The cache holds the start of its prompt and its answer.
        self._prompt: list[int] = []
        self._answer: list[int] = []
        self._pieces: Generator[str, None, None] | None = None

    def send(
        self,
        text: str,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Generation:
        """Add the user's message, and yield the answer as `generate` does, by default until the model ends it.

        An earlier answer that is still under way ends where it is. A message that is refused changes nothing.
        """
        question = _message("user", "text", text)
        reply = {"role": "assistant", "content": ""}
        most = self._model.context_length if max_tokens is None else max_tokens
        request = Request.checked(most, temperature, top_k, top_p, seed, ignore_eos=False)
        prompt = self._model._prompt_tokens([*self.messages, question], chat=True)
        if self._pieces is not None:
            self._pieces.close()
        # The text of an answer may not give back its tokens, and a template may rewrite earlier turns.
        known = (self._prompt + self._answer)[: self._context.length]
        self._context.length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(known, prompt[:-1])))
        result = self._model._start(prompt, request, partial(Loan, self._context), continues=False)
        result.cached_tokens, self._prompt, self._answer = self._context.length, prompt, result.tokens
        result._pieces = self._pieces = _recorded(result._pieces, reply)
        self.messages += [question, reply]
        return result


def _message(role: str, name: str, content: str) -> dict[str, str]:
    if not isinstance(content, str):
        raise ArgumentTypeError(f"{name} must be a string, not {type(content).__name__}")
    return {"role": role, "content": content}


def _recorded(pieces: Iterator[str], message: dict[str, str]) -> Generator[str, None, None]:
    for piece in pieces:
        message["content"] += piece
        yield piece
