"""The actors of the Ray Data stages. Each holds a model, and adds its results to Arrow tables as columns."""

import json
import logging
import os
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import pyarrow as pa

from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, OutOfRangeError, require
from opwright.models import LanguageModel, TextEncoder, load
from opwright.ray.placement import Placement

log = logging.getLogger("opwright.ray")
#: What a model raises for an input that it will not take. Any other error, such as a device's, ends the job.
_REFUSALS = (ArgumentError, ArgumentTypeError, ModelError, OutOfRangeError)


class Job(NamedTuple):
    model: str | os.PathLike[str]
    column: str
    output: str
    load_options: dict[str, Any]
    #: The keyword arguments of each call to the model.
    options: dict[str, Any]


class Worker(ABC):
    def __init__(self, job: Job, placement: Placement, kind: type[Any]) -> None:
        self.job = job
        self.model = load(job.model, placement.claim(), kind=kind, **job.load_options)
        self.check("a")  # a wrong option must end the job, and not count as a fault of every row

    @abstractmethod
    def check(self, value: Any) -> None:
        """Raise if the model refuses this one input."""

    @abstractmethod
    def run(self, values: list[Any]) -> dict[str, pa.Array]:
        """The new columns, by the suffix that each adds to the output's name."""

    def __call__(self, batch: pa.Table) -> pa.Table:
        column = self.job.column
        require(column in batch.column_names, f"column is {column!r}, and the data set has {batch.column_names}")
        for suffix, array in self._columns(batch[column].to_pylist()).items():
            name = self.job.output + suffix
            require(name not in batch.column_names, f"the data set has a column {name!r} already: name another output")
            batch = batch.append_column(name, array)
        return batch

    def _columns(self, values: list[Any]) -> dict[str, pa.Array]:
        try:
            return self.run(values) | {"_error": pa.nulls(len(values), pa.string())}
        except _REFUSALS:
            return self._without_refused(values)

    def _without_refused(self, values: list[Any]) -> dict[str, pa.Array]:
        """Run the acceptable inputs, still as one batch. The other rows get nulls and a reason."""
        errors = [self._refusal(value) for value in values]
        results = self.run([value for value, error in zip(values, errors) if error is None])
        numbers = iter(range(len(values)))
        sources = pa.array([next(numbers) if error is None else None for error in errors], pa.int64())
        log.warning("%d of %d rows were refused: see %s_error", sources.null_count, len(values), self.job.output)
        spread = {suffix: array.take(sources) for suffix, array in results.items()}  # a null index takes a null
        return spread | {"_error": pa.array(errors, pa.string())}

    def _refusal(self, value: Any) -> str | None:
        try:
            self.check(value)
        except _REFUSALS as error:
            return str(error)
        return None


class Embedder(Worker):
    def __init__(self, job: Job, placement: Placement) -> None:
        super().__init__(job, placement, TextEncoder)

    def check(self, value: Any) -> None:
        self.model.embed([value], **self.job.options)

    def run(self, values: list[Any]) -> dict[str, pa.Array]:
        rows = self.model.embed(values, **self.job.options)
        return {"": pa.FixedSizeListArray.from_arrays(rows.reshape(-1), self.model.width)}


class Generator(Worker):
    def __init__(self, job: Job, placement: Placement) -> None:
        super().__init__(job, placement, LanguageModel)

    def check(self, value: Any) -> None:
        self.model.generate(value, **self.job.options).close()  # it is never read, so the model does not run

    def run(self, values: list[Any]) -> dict[str, pa.Array]:
        answers = self.model.generate_many(values, **self.job.options)
        return {
            "": pa.array([answer.text for answer in answers], pa.string()),
            "_reasoning": pa.array([answer.reasoning for answer in answers], pa.string()),
            "_tool_calls": pa.array([json.dumps(answer.tool_calls) for answer in answers], pa.string()),
            "_tokens": pa.array([len(answer.tokens) for answer in answers], pa.int64()),
            "_finish_reason": pa.array([answer.finish_reason for answer in answers], pa.string()),
        }
