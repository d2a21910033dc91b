"""A conversation that keeps its KV cache from turn to turn."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opwright.errors import ArgumentTypeError, require
from opwright.models.llm.context import Context
from opwright.models.llm.controls.request import Request
from opwright.models.llm.engine.scheduler import OPENING_TOKENS
from opwright.models.llm.engine.stream import Stream
from opwright.models.llm.generation import Generation, start
from opwright.models.llm.vision.pictures import is_image, picture_of
from opwright.models.llm.vision.prompt import Prompt, with_images_as
from opwright.models.tokenizers.control_text import Verbatim
from opwright.models.tokenizers.messages import join_parts, text_of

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
        self._answer: Generation | None = None
        #: The latest prompt, which keeps its images from being encoded again.
        self._prompt: Prompt | None = None

    def send(
        self,
        text: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        **controls: Any,
    ) -> Generation:
        """Add the user's message, and yield the answer as `generate` does, by default until the model ends it.

        In place of the user's text there may be a list of text and image parts, or a list of whole messages,
        such as the results of tool calls.
        `controls` are the other keywords of `generate`, such as `stop`, `json_schema` and `tools`. Those and
        `template_args` hold for this turn. `parse_special` holds for this message alone, in later turns too.
        An earlier answer that is still under way ends where it is. A message that is refused changes nothing.
        """
        model = self._model
        news = _messages(text, parse_special)
        most = model.context_length if max_tokens is None else max_tokens
        controls |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        request = Request.checked(model._vocabulary, most, **controls)
        news = with_images_as(news, self._picture, first=len(self.messages))
        prompt = model._chat_prompt([*self.messages, *news], request, template_args, parse_special=False)
        answer = model._answer(prompt.tokens, request, chat=True)
        if self._answer:
            self._answer.close()
        with model._runner.gate, model._runner.lock:
            model._engine.scheduler.tidy()
            # The cache is kept up to the first token that differs: an answer's text may encode otherwise than it was
            # generated, and a template may rewrite earlier turns.
            self._context.become(prompt.tokens, prompt.spans)
            self._context.mark(len(prompt.tokens) - OPENING_TOKENS)
        result = self._answer = start(model._engine, Stream(prompt, answer, is_turn=True, context=self._context))
        reply = result._message = {"role": "assistant", "content": ""}
        self._prompt = prompt
        self.messages += [*with_images_as(news, lambda part, _: part["image"].part()), reply]
        return result

    def _picture(self, part: Mapping[str, Any], name: str) -> dict[str, Any]:
        """An image is read once, so that the conversation does not change with its file."""
        self._model._images.files(name)
        return {"type": "image", "image": picture_of(part, name, self._model.local_images)}


def _messages(given: Any, parse_special: bool) -> list[dict[str, Any]]:
    items = [given] if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else []
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        require(not parse_special, "parse_special is for the user's text, and not for whole messages")
        return [dict(item) for item in items]
    if any(map(is_image, items)):
        parts = [part if is_image(part) else _text_part(part, place, parse_special) for place, part in enumerate(items)]
        return [{"role": "user", "content": parts}]
    content = _text("text", given)
    return [{"role": "user", "content": Verbatim(content) if parse_special else content}]


def _text_part(part: Any, place: int, parse_special: bool) -> dict[str, str]:
    words = text_of(part, f"text[{place}]")
    return {"type": "text", "text": Verbatim(words) if parse_special else words}


def _text(name: str, content: str | Sequence[Mapping[str, str]]) -> str:
    if isinstance(content, list | tuple):
        return join_parts(content, name)
    if not isinstance(content, str):
        raise ArgumentTypeError(f"{name} must be a string or a list of text parts, not {type(content).__name__}")
    return content
