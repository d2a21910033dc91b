"""The Ray Serve deployment: each replica loads the models and runs the app of `opwright serve`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ray import serve
from starlette.applications import Starlette

from opwright.errors import require
from opwright.ray.placement import plan
from opwright.server import Limits, create_app, load_models
from opwright.server.guard import require_key

_SETTINGS = {
    "name": "opwright",
    # Serve's default of 5 would starve the batch. With no cap here, `Limits` decides when to answer 429.
    "max_ongoing_requests": 100_000,
    # A replica that is being replaced gets this long to finish its answers.
    "graceful_shutdown_timeout_s": 300,
}


def application(
    models: Sequence[str | os.PathLike[str]] | Mapping[str, str | os.PathLike[str]],
    *,
    replicas: int | None = None,
    device: str | None = None,
    api_key: str | None = None,
    limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    origins: Sequence[str] = (),
    load_options: Mapping[str, Any] | None = None,
    ray_options: Mapping[str, Any] | None = None,
) -> serve.Application:
    """An OpenAI-compatible server for `ray.serve.run`. `models` is a list, or a dict by the names to serve them under.

    There are `replicas`, by default one for each GPU or else for each node. `device` names a back end, such as "vulkan"
    or "cpu". `api_key`, `limits` and `origins` go to each replica's `create_app`, `load_options` to its `load_models`,
    and `ray_options` to `ray.serve.deployment`.
    """
    paths = _paths_by_name(models)
    require_key(api_key)
    options = dict(load_options or {})
    placement = plan("replicas", replicas, device, options.get("threads"), beside_tasks=False)

    def build() -> Starlette:
        loaded = load_models(list(paths.values()), placement.claim(), **options)
        return create_app(dict(zip(paths, loaded.values())), api_key=api_key, limits=limits, origins=origins)

    settings: dict[str, Any] = {**_SETTINGS, "num_replicas": placement.actors, **(ray_options or {})}
    settings["ray_actor_options"] = placement.resources | settings.get("ray_actor_options", {})
    return serve.deployment(**settings)(serve.ingress(build)()).bind()


def _paths_by_name(models: Any) -> dict[str, str]:
    listed = isinstance(models, Mapping | list | tuple) and models
    require(listed, f"models must be a list or a dict of at least one model, and is {models!r:.80}")
    if isinstance(models, Mapping):
        return {name: os.fspath(path) for name, path in models.items()}
    return {os.fspath(path): os.fspath(path) for path in models}
