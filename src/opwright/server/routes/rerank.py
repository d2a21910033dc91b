"""/v1/rerank, in the form that Jina's and Cohere's APIs share."""

import sys
from typing import Any

from opwright.models import TextEncoder
from opwright.server.batching import TEXTS_AT_ONCE
from opwright.server.exchange import Exchange
from opwright.server.fields import Unsupported
from opwright.server.refusals import invalid
from opwright.server.texts import checked_text, checked_texts

_UNSUPPORTED: Unsupported = {
    "rank_fields": ("a document is its text", ([], ["text"])),
    "max_chunks_per_doc": ("a long document loses its end", (1,)),
}


async def answer(exchange: Exchange) -> None:
    body = await exchange.json()
    body.refuse(_UNSUPPORTED)
    query = checked_text("query", body.required("query", str))
    documents = checked_texts("documents", list(map(_text, body.required("documents", list))), exchange.limits)
    most = body.integer("top_n", 0, sys.maxsize) or len(documents)
    with_documents = body.get("return_documents", bool, True)
    truncate = body.get("truncate", bool, True)
    served = exchange.admit(body.get("model", str), "reranking")
    if served.model.width != 1:
        raise invalid("model", f"is a classifier with {served.model.width} labels, and gives no single score")
    scores: list[float] = []
    for start in range(0, len(documents), TEXTS_AT_ONCE):
        some, tokens = await served.call(
            _scored, served.model, query, documents[start : start + TEXTS_AT_ONCE], truncate
        )
        scores += some
        exchange.record.prompt_tokens += tokens
    results: list[dict[str, Any]] = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:most]:
        document = {"document": {"text": documents[index]}} if with_documents else {}
        results.append({"index": index, "relevance_score": scores[index], **document})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), exchange.record.prompt_tokens)
    await exchange.reply(
        {"id": f"rerank-{exchange.record.id}", "model": served.name, "results": results, "usage": usage}
    )


def _text(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


def _scored(model: TextEncoder, query: str, documents: list[str], truncate: bool) -> tuple[list[float], int]:
    """The scores, and the number of tokens that were read."""
    parts = model._parts
    assert parts.pairing
    pairs = parts.pairing(query, documents, parts.default_prompt, model.max_length)
    return model.rerank(query, documents, truncate=truncate).tolist(), sum(len(pair.ids) for pair in pairs)
