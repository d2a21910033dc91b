"""/v1/embeddings"""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.models import TextEncoder
from opwright.server.exchange import Exchange, dumps
from opwright.server.refusals import Refusal, unsupported
from opwright.server.texts import checked_texts


async def answer(exchange: Exchange) -> None:
    body = await exchange.json()
    texts = checked_texts("input", _listed(body.raw("input")), exchange.limits)
    form = body.one_of("encoding_format", ("float", "base64"), "float")
    served = exchange.admit(body.get("model", str), "embedding")
    width = body.integer("dimensions", 1, served.model.width)
    tokens = await served.call(_count_tokens, served.model, texts, body.get("truncate", bool, False))
    exchange.record.prompt_tokens = tokens
    rows = await served.batcher.embed(texts)
    rest = {"object": "list", "model": served.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    await exchange.reply_with(await served.call(_written, _shortened(rows, width), form, rest))


def _listed(given: Any) -> Any:
    match given:
        case str():
            return [given]
        case [int(), *_] | [[int(), *_], *_]:
            # Clients that send ids make them with tiktoken, so they would give wrong embeddings in silence.
            raise unsupported("input", "send text, not token ids (in LangChain, check_embedding_ctx_length=False)")
    return given


def _count_tokens(model: TextEncoder, texts: list[str], truncate: bool) -> int:
    parts = model._parts
    framed = parts.framing.singles(texts, parts.default_prompt, model.max_length)
    for place, tokens in enumerate(framed):
        if tokens.full_length > model.max_length and not truncate:
            fault = f"input[{place}] has {tokens.full_length} tokens, over the model's {model.max_length}"
            raise Refusal(400, f'{fault}; shorten it, or send "truncate": true', "input", "context_length_exceeded")
    return sum(len(tokens.ids) for tokens in framed)


def _shortened(rows: NDArray[Any], width: int | None) -> NDArray[Any]:
    """The first dimensions, scaled to length 1."""
    if width in (None, rows.shape[1]):
        return rows
    rows = rows[:, :width]
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))


def _written(rows: NDArray[Any], form: str, rest: dict[str, Any]) -> bytes:
    """A row at a time, since the encoder holds the GIL and a million floats would stall every stream."""
    items = []
    for index, row in enumerate(rows):
        embedding = row.tolist() if form == "float" else base64.b64encode(row.astype("<f4").tobytes()).decode()
        items.append(dumps({"object": "embedding", "index": index, "embedding": embedding}))
    return f'{dumps(rest)[:-1]},"data":[{",".join(items)}]}}'.encode()
