"""A conversation that keeps its KV cache from turn to turn."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from opwright.errors import ArgumentTypeError
from opwright.models.llm.generation import Generation, Request
from opwright.models.llm.runner import Context
from opwright.models.pool import Loan
from opwright.models.tokenizers.control_text import Verbatim
from opwright.models.tokenizers.messages import join_parts

if TYPE_CHECKING:
    from opwright.models.llm.model import LanguageModel


class Chat:
    """Get one from `model.chat`. Each turn computes only the tokens that are not in its cache yet."""

    def __init__(self, model: "LanguageModel", context: Context, system: str | None) -> None:
        #: The conversation so far. It may be changed between turns.
        self.messages: list[dict[str, Any]] = []
        if system is not None:
            self.messages.append({"role": "system", "content": _text("system", system)})
        self._model = model
        self._context = context
        #: The latest turn. The cache holds the start of its prompt and its answer.
        self._prompt: list[int] = []
        self._answer: list[int] = []
        self._pieces: Generator[str, None, None] | None = None

    def send(
        self,
        text: str | Sequence[Mapping[str, str]],
        max_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> Generation:
        """Add the user's message, and yield the answer as `generate` does, by default until the model ends it.

        `template_args` hold for this turn. `parse_special` holds for this message alone, in later turns too.
        An earlier answer that is still under way ends where it is. A message that is refused changes nothing.
        """
        content = _text("text", text)
        question = {"role": "user", "content": Verbatim(content) if parse_special else content}
        reply = {"role": "assistant", "content": ""}
        most = self._model.context_length if max_tokens is None else max_tokens
        request = Request.checked(most, temperature, top_k, top_p, seed, ignore_eos=False)
        prompt = self._model._prompt_tokens([*self.messages, question], True, template_args, parse_special=False)
        if self._pieces is not None:
            self._pieces.close()
        # Keep the cache up to the first token that differs: an answer's text may encode otherwise than it was
        # generated, and a template may rewrite earlier turns.
        known = (self._prompt + self._answer)[: self._context.length]
        self._context.length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(known, prompt[:-1])))
        result = self._model._start(prompt, request, partial(Loan, self._context), continues=False)
        result.cached_tokens = self._context.length
        self._prompt = prompt
        self._answer = result.tokens
        result._pieces = self._pieces = _recorded(result._pieces, reply)
        self.messages += [question, reply]
        return result


def _text(name: str, content: str | Sequence[Mapping[str, str]]) -> str:
    if isinstance(content, list | tuple):
        return join_parts(content, name)
    if not isinstance(content, str):
        raise ArgumentTypeError(f"{name} must be a string or a list of text parts, not {type(content).__name__}")
    return content


def _recorded(pieces: Iterator[str], message: dict[str, str]) -> Generator[str, None, None]:
    for piece in pieces:
        message["content"] += piece
        yield piece
