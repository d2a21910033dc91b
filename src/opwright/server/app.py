"""The table of routes."""

from collections.abc import Mapping, Sequence

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from opwright.errors import require
from opwright.models import LanguageModel
from opwright.server.catalog import Catalog, Model
from opwright.server.endpoint import Endpoint, Handler
from opwright.server.exchange import Service
from opwright.server.guard import Guard
from opwright.server.limits import Limits
from opwright.server.metrics import Metrics
from opwright.server.routes import chat, completions, embeddings, rerank, responses, status, transcriptions

_ROUTES: dict[str, tuple[str, Handler]] = {
    "/v1/chat/completions": ("POST", chat.answer),
    "/v1/completions": ("POST", completions.answer),
    "/v1/responses": ("POST", responses.answer),
    "/v1/embeddings": ("POST", embeddings.answer),
    "/v1/rerank": ("POST", rerank.answer),
    "/v1/audio/transcriptions": ("POST", transcriptions.answer),
    "/v1/models": ("GET", status.models),
    "/v1/models/{model:path}": ("GET", status.model),
    "/metrics": ("GET", status.metrics),
}


def create_app(
    models: Mapping[str, Model],
    *,
    api_key: str | None = None,
    limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    origins: Sequence[str] = (),
) -> Starlette:
    """An ASGI app that serves loaded models under these names. It needs no lifespan events.

    `api_key` guards every route but /health. Web pages of the `origins` may call it, and "*" is any.
    The language models' `local_images` is switched off.
    """
    require(not isinstance(origins, str), f"origins must be a list, not the one string {origins!r}")
    catalog = Catalog(models, limits)
    service = Service(catalog, limits, Guard(api_key, origins), Metrics(catalog))
    for model in models.values():
        if isinstance(model, LanguageModel):
            model.local_images = False
    routes = [Route(path, Endpoint(service, path, method, handler)) for path, (method, handler) in _ROUTES.items()]
    routes.append(Route("/health", Endpoint(service, "/health", "GET", status.health, guarded=False)))
    app = Starlette(routes=routes)
    app.router.redirect_slashes = False
    app.router.default = Endpoint(service, "other", None, status.not_found)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=("GET", "POST"), allow_headers=("*",))
    return app
