"""The routes that tell about the server: /health, /metrics and /v1/models."""

from typing import Any

from prometheus_client.exposition import choose_encoder

from opwright.models import LanguageModel, TextEncoder
from opwright.server.catalog import Served, not_served
from opwright.server.exchange import Exchange
from opwright.server.refusals import Refusal


async def health(exchange: Exchange) -> None:
    await exchange.reply({"status": "ok"})


async def metrics(exchange: Exchange) -> None:
    encode, kind = choose_encoder("")
    await exchange.reply_with(encode(exchange.service.metrics.registry), kind)


async def models(exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": [_card(each) for each in exchange.service.catalog.served]})


async def model(exchange: Exchange) -> None:
    catalog = exchange.service.catalog
    name = exchange.scope["path_params"]["model"]
    if not (served := catalog.named(name)):
        raise not_served(name, catalog.served)
    await exchange.reply(_card(served))


async def not_found(exchange: Exchange) -> None:
    raise Refusal(404, "there is no such route; the API is under /v1, as in /v1/chat/completions", code="unknown_url")


def _card(served: Served[Any]) -> dict[str, Any]:
    """`max_model_len` is vLLM's name, which clients look for."""
    card = {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "opwright",
        "task": served.task,
    }
    if isinstance(served.model, LanguageModel):
        card["max_model_len"] = served.model.context_length
    elif isinstance(served.model, TextEncoder):
        card["max_model_len"] = served.model.max_length
    return card
