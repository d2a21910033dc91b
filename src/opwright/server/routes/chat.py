"""/v1/chat/completions"""

from functools import partial
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from opwright.models import LanguageModel
from opwright.models.llm.controls.readers import Piece
from opwright.server.exchange import Exchange
from opwright.server.fields import Fields, Unsupported
from opwright.server.generating import options
from opwright.server.generating.choices import Choice, Choices
from opwright.server.generating.chunks import HOLE, Chunks, envelope
from opwright.server.generating.logprobs import chat_entry
from opwright.server.generating.messages import MOST_ITEMS, Message, Reader
from opwright.server.limits import Limits
from opwright.server.refusals import invalid

_UNSUPPORTED: Unsupported = {
    "audio": ("answers are text", ()),
    "modalities": ("answers are text", ([], ["text"])),
    "functions": ("use tools", ([],)),
    "function_call": ("use tool_choice", ("none",)),
    "moderation": ("nothing is moderated", ()),
    "verbosity": ("ask for it in the prompt", ("medium",)),
    "web_search_options": ("the server fetches nothing", ()),
}
#: The field of a message for each kind of piece.
_KEYS = {"text": "content", "reasoning": "reasoning_content"}


async def answer(exchange: Exchange) -> None:
    body = await exchange.json()
    body.refuse(_UNSUPPORTED)
    n = body.integer("n", 1, exchange.limits.choices) or 1
    served = exchange.admit(body.get("model", str), "generation", n)
    messages, keywords = await served.call(_request, body, served.model, exchange.limits)
    choices = Choices(exchange, served, n, one_call=not body.get("parallel_tool_calls", bool, True))
    await choices.add(messages, keywords)
    if body.get("stream", bool):
        chunks = Chunks(body, envelope(exchange, "chatcmpl", "chat.completion.chunk"), choices)
        await chunks.send(exchange, partial(_stream, exchange, chunks, served.model))
    else:
        head = envelope(exchange, "chatcmpl", "chat.completion")
        items = await choices.each(partial(_whole, served.model, keywords["logprobs"] is not None))
        await exchange.reply(head | {"choices": items, "usage": choices.usage()})


def _request(body: Fields, model: LanguageModel, limits: Limits) -> tuple[list[Message], options.Options]:
    messages = list(map(Reader(limits).message, body.children("messages", MOST_ITEMS)))
    if not messages:
        raise invalid("messages", "must have a message")
    keywords = options.sampling(body, "max_completion_tokens", "max_tokens")
    keywords |= options.shape(body, body.child("response_format"), limits)
    keywords |= options.tools(body, limits)
    keywords |= options.strictness(body, keywords, model, limits)
    keywords |= options.template_arguments(body, body.get("reasoning_effort", str))
    return messages, keywords | {"logprobs": _alternatives(body)}


def _alternatives(body: Fields) -> int | None:
    count = body.integer("top_logprobs", 0, options.MOST_LOGPROBS) or 0
    if body.get("logprobs", bool):
        return count
    if count:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return None


async def _whole(model: LanguageModel, with_logprobs: bool, choice: Choice) -> dict[str, Any]:
    pieces: list[Piece] = []
    entries = []
    async for updates in choice.updates():
        for update in updates:
            pieces += update.pieces
            if update.logprob:
                entries.append(chat_entry(model, update.logprob))
    message = {"role": "assistant", "content": None if choice.tool_calls else "", "refusal": None, **_texts(pieces)}
    calls = {"tool_calls": choice.tool_calls} if choice.tool_calls else {}
    return {
        "index": choice.index,
        "message": message | calls,
        "logprobs": {"content": entries, "refusal": None} if with_logprobs else None,
        "finish_reason": choice.finish_reason,
    }


def _texts(pieces: list[Piece]) -> dict[str, str]:
    texts = {key: "".join(piece.text for piece in pieces if piece.kind == kind) for kind, key in _KEYS.items()}
    return {key: text for key, text in texts.items() if text}


async def _stream(exchange: Exchange, chunks: Chunks, model: LanguageModel, choice: Choice) -> None:
    """An event for each token, and one write for all that have come. The role waits for the first token."""
    item = partial(_item, choice.index)
    frames = {kind: chunks.around(item({key: HOLE})) for kind, key in _KEYS.items()}
    silent = chunks.opened(item({}))
    events = [chunks.opened(item({"role": "assistant", "content": ""})), chunks.ending(choice, 0)]
    tokens = calls = 0
    async for updates in choice.updates():
        for token, pieces, logprob, _, _, _ in updates:
            tokens += token is not None
            if len(pieces) == 1 and not logprob:
                before, after = frames[pieces[0].kind]
                events += before, quoted(pieces[0].text), after, chunks.ending(choice, tokens)
            elif pieces or logprob:
                logprobs = logprob and {"content": [chat_entry(model, logprob)], "refusal": None}
                events += chunks.opened(item(_texts(pieces), logprobs)), chunks.ending(choice, tokens)
            elif token is not None:
                events += silent, chunks.ending(choice, tokens)
        for call in choice.tool_calls[calls:]:
            events += chunks.opened(item({"tool_calls": [{"index": calls, **call}]})), chunks.ending(choice, tokens)
            calls += 1
        if choice.finish_reason:
            events += chunks.opened(item({}, None, choice.finish_reason)), chunks.ending(choice, tokens)
        await exchange.write("".join(events))
        events.clear()


def _item(index: int, delta: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
