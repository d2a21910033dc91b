"""The Ray Data stages: each maps a data set's batches over a pool of actors."""

import os
from collections.abc import Mapping
from typing import Any

from ray.data import ActorPoolStrategy, Dataset

from opwright.errors import ArgumentTypeError, require, type_name
from opwright.ray.placement import plan
from opwright.ray.workers import Embedder, Generator, Job, Worker


def embed(
    dataset: Dataset,
    model: str | os.PathLike[str],
    *,
    column: str = "text",
    output: str = "embedding",
    batch_size: int = 256,
    workers: int | None = None,
    device: str | None = None,
    load_options: Mapping[str, Any] | None = None,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The data set with the embedding of each row's `column` as `output`. `options` are those of `TextEncoder.embed`.

    A row that the model refuses is kept, with a null `output` and the reason in `{output}_error`.

    There are `workers` actors, by default one for each GPU or else for each node. `device` names a back end, such as
    "vulkan" or "cpu". `load_options` go to `ow.models.load`, and `ray_options` to `Dataset.map_batches`.
    """
    job = Job(model, column, output, dict(load_options or {}), options)
    return _stage(dataset, Embedder, job, batch_size, workers, device, ray_options)


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str],
    *,
    column: str = "prompt",
    output: str = "answer",
    batch_size: int = 256,
    workers: int | None = None,
    device: str | None = None,
    load_options: Mapping[str, Any] | None = None,
    ray_options: Mapping[str, Any] | None = None,
    **controls: Any,
) -> Dataset:
    """The data set with the answer to each row's `column` as `output`. `controls` are those of `generate`.

    A prompt is text, a list of messages or token ids. Beside `output` come `{output}_reasoning`, `_tool_calls`,
    `_tokens`, `_finish_reason` and `_error`. Refused rows and the other arguments are as for `embed`.
    """
    require(controls.get("logprobs") is None, f"logprobs is {controls.get('logprobs')!r}, but no column holds them")
    job = Job(model, column, output, dict(load_options or {}), controls)
    return _stage(dataset, Generator, job, batch_size, workers, device, ray_options)


def _stage(
    dataset: Dataset,
    worker: type[Worker],
    job: Job,
    batch_size: int,
    workers: int | None,
    device: str | None,
    ray_options: Mapping[str, Any] | None,
) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise ArgumentTypeError(f"dataset must be a ray.data.Dataset, not {type_name(dataset)}")
    require(type(batch_size) is int and batch_size > 0, f"batch_size must be a positive integer, and is {batch_size!r}")
    placement = plan("workers", workers, device, job.load_options.get("threads"), beside_tasks=True)
    settings = {"compute": ActorPoolStrategy(size=placement.actors), **placement.resources, **(ray_options or {})}
    return dataset.map_batches(
        worker, fn_constructor_args=(job, placement), batch_size=batch_size, batch_format="pyarrow", **settings
    )
