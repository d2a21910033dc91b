"""/v1/completions"""

from functools import partial
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

from opwright.models import LanguageModel
from opwright.server.exchange import Exchange
from opwright.server.fields import Fields, Unsupported
from opwright.server.generating import options
from opwright.server.generating.choices import Choice, Choices
from opwright.server.generating.chunks import HOLE, Chunks, envelope
from opwright.server.generating.logprobs import Columns, score
from opwright.server.limits import Limits
from opwright.server.refusals import invalid, require_at_most, unsupported

Prompt = str | list[int]
#: OpenAI's default for this route alone. A base model would else run on to the end of its context.
_DEFAULT_TOKENS = 16
_UNSUPPORTED: Unsupported = {"suffix": ("write the model's fill-in-the-middle tokens in the prompt", ("",))}


class _Start(NamedTuple):
    """What a choice holds before its first token: the prompt if that is echoed, and logprobs if they are asked for."""

    text: str
    columns: Columns | None


async def answer(exchange: Exchange) -> None:
    body = await exchange.json()
    body.refuse(_UNSUPPORTED)
    limits = exchange.limits
    n = body.integer("n", 1, limits.choices) or 1
    if body.get("best_of", int, n) not in (1, n):
        raise unsupported("best_of", "ask for n answers with logprobs, and choose among them")
    prompts = _prompts(body.raw("prompt"))
    require_at_most("prompt", n * len(prompts), limits.choices, "answers")
    served = exchange.admit(body.get("model", str), "generation", n * len(prompts))
    keywords = _keywords(body, limits)
    choices = Choices(exchange, served, n)
    for prompt in prompts:
        await choices.add(prompt, keywords)
    starts: list[_Start] = []
    for prompt in prompts:
        if body.get("echo", bool):
            starts += await served.call(_echoes, served.model, prompt, keywords["logprobs"], n, limits)
        else:
            starts += [_Start("", None if keywords["logprobs"] is None else Columns(served.model)) for _ in range(n)]
    head = envelope(exchange, "cmpl", "text_completion")
    if body.get("stream", bool):
        chunks = Chunks(body, head, choices)
        await chunks.send(exchange, partial(_stream, exchange, chunks, starts))
    else:
        items = await choices.each(partial(_whole, starts))
        await exchange.reply(head | {"choices": items, "usage": choices.usage()})


def _prompts(given: Any) -> list[Prompt]:
    prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) == {int})):
            raise invalid("prompt", "must be a string, an array of token ids, or an array of either")
    return prompts


def _keywords(body: Fields, limits: Limits) -> options.Options:
    keywords = options.sampling(body, "max_tokens", "max_completion_tokens", default_length=_DEFAULT_TOKENS)
    keywords |= options.shape(body, body.child("response_format"), limits)
    alternatives = None if body.raw("logprobs") is False else body.integer("logprobs", 0, options.MOST_LOGPROBS)
    return keywords | {"logprobs": alternatives, "chat": False}


def _echoes(model: LanguageModel, prompt: Prompt, alternatives: int | None, n: int, limits: Limits) -> list[_Start]:
    text = prompt if isinstance(prompt, str) else model.detokenize(prompt, special=True)
    if alternatives is None:
        return [_Start(text, None)] * n
    tokens = model.tokenize(prompt) if isinstance(prompt, str) else prompt
    require_at_most("prompt", len(tokens), limits.scored_tokens, "tokens to echo with logprobs")
    columns = Columns(model)
    for token, logprob in zip(tokens, [None, *score(model, tokens, alternatives)]):
        columns.add(token, logprob)
    return [_Start(text, columns.copy()) for _ in range(n)]


async def _whole(starts: list[_Start], choice: Choice) -> dict[str, Any]:
    echo, columns = starts[choice.index]
    texts = [echo]
    async for updates in choice.updates():
        for _, pieces, logprob, _, _, _ in updates:
            texts += [piece.text for piece in pieces]
            if columns and logprob:
                columns.add(logprob.token, logprob)
    return _item(choice.index, "".join(texts), columns, choice.finish_reason)


async def _stream(exchange: Exchange, chunks: Chunks, starts: list[_Start], choice: Choice) -> None:
    """An event for each token, and one write for all that have come."""
    item = partial(_item, choice.index)
    echo, columns = starts[choice.index]
    before, after = chunks.around(item(HOLE))
    events = [chunks.opened(item(echo, columns)), chunks.ending(choice, 0)] if echo else []
    tokens = 0
    async for updates in choice.updates():
        for token, pieces, logprob, _, _, _ in updates:
            tokens += token is not None
            text = pieces[0].text if len(pieces) == 1 else "".join(piece.text for piece in pieces)
            if columns and logprob:
                columns.add(logprob.token, logprob)
                events += chunks.opened(item(text, columns)), chunks.ending(choice, tokens)
            elif text or token is not None:
                events += before, quoted(text), after, chunks.ending(choice, tokens)
        if choice.finish_reason:
            events += chunks.opened(item("", None, choice.finish_reason)), chunks.ending(choice, tokens)
        await exchange.write("".join(events))
        events.clear()


def _item(index: int, text: str, columns: Columns | None = None, finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": columns and columns.take(), "finish_reason": finish_reason}
