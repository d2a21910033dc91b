"""ONNX Runtime's `InferenceSession`."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import opwright as ow
from opwright.compiler import precision as modes
from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, type_name
from opwright.frontends.onnx import files, options
from opwright.frontends.onnx.arguments import Declared, NodeArg, as_numpy, as_tensors
from opwright.frontends.onnx.carrying import Varying
from opwright.frontends.onnx.graph import Model, Settings
from opwright.frontends.onnx.program import Program
from opwright.frontends.onnx.scope import Watcher
from opwright.frontends.onnx.values import Item
from opwright.frontends.onnx.weights import Weights
from opwright.runtime.explain import Explanation
from opwright.runtime.faults import deferred_checks
from opwright.tensors.dtypes import DTypeLike, any_dtype
from opwright.tensors.locks import Guarded

_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
#: From this version of the format on, an initialiser that is listed as an input is only that input's default.
_IR_WITH_DEFAULTS = 4


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession(Guarded):
    """An ONNX model that is ready to run, from a path, its bytes or an `onnx.ModelProto`. Any thread may run it.

    `device` is one of opwright's. Without it, `providers` choose, and without those it is the default device.
    `dtype` may be "float16" or "bfloat16": a float32 model then runs in that, and keeps its inputs' and outputs' types.
    `precision` is a mode of `ow.precision`. By default it is "fast" with such a `dtype`, and else the caller's.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | Any,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: ow.Device | str | None = None,
        dtype: DTypeLike | None = None,
        precision: Literal["accurate", "fast"] | None = None,
    ) -> None:
        super().__init__()
        float_dtype = any_dtype("float32" if dtype is None else dtype).name
        if float_dtype not in ("float32", "float16", "bfloat16"):
            raise ArgumentError(f"dtype must be float32, float16 or bfloat16, not {float_dtype}")
        mode = modes.checked(precision) if precision is not None else None if float_dtype == "float32" else "fast"
        #: Where it runs.
        self.device = options.chosen_device(providers, provider_options) if device is None else ow.device(device)
        self._settings = Settings(self.device, float_dtype, mode)
        self._options = sess_options or options.SessionOptions()
        with files.opened(path_or_bytes) as source:
            self._load(source)
        if threads := getattr(self._options, "intra_op_num_threads", 0):
            ow.set_threads(threads)

    def _load(self, source: files.Source) -> None:
        proto = source.proto
        graph = proto.graph
        folder = None
        with suppress(AttributeError, RuntimeError, ArgumentError):  # ONNX Runtime's own options are taken too
            folder = self._options.get_session_config_entry(_FOLDER_ENTRY)
        weights = Weights(source, self.device, self._settings.float_dtype, folder)
        try:
            model = Model(proto, weights, self._settings)
        except (TypeError, UnicodeError) as error:  # protobuf gives bytes for a name that is not UTF-8
            raise error if isinstance(error, ow.Error) else ModelError(f"the model is damaged: {error}") from None
        declared = {each.name: Declared(each.name, each.type) for each in graph.input}
        self._inputs = {name: each for name, each in declared.items() if name not in model.stored}
        has_defaults = proto.ir_version >= _IR_WITH_DEFAULTS
        self._overridable = {name: each for name, each in declared.items() if name in model.stored and has_defaults}
        self._outputs = [Declared(each.name, each.type) for each in graph.output]
        self._metadata = ModelMetadata(
            proto.producer_name, graph.name, graph.doc_string, proto.domain, proto.doc_string, proto.model_version,
            {each.key: each.value for each in proto.metadata_props},
        )  # fmt: skip
        #: By the initialisers that a run overrides. Those that it does not are constants.
        self._models = {frozenset[str](): model}
        self._rebuilding = (proto, weights) if self._overridable else None
        self._programs: dict[object, tuple[Program, list[tuple[Declared, str]]]] = {}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all, as NumPy arrays. An input is an array, a nested list or an `ow.Tensor`."""
        return [as_numpy(item) for item in self._run(output_names, input_feed)]

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As `run`, but the outputs stay on the device, as `ow.Tensor`s."""
        return [as_tensors(item, self.device) for item in self._run(output_names, input_feed)]

    def explain(self, input_feed: Mapping[str, Any]) -> Explanation:
        """The kernels of each segment, and a loop's body once. It runs the model, since data may decide the cuts."""
        return self._report(input_feed, "explain")

    def profile(self, input_feed: Mapping[str, Any]) -> Explanation:
        """As `explain`, with the time of each kernel."""
        return self._report(input_feed, "profile")

    def get_inputs(self) -> list[NodeArg]:
        return [each.argument for each in self._inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [each.argument for each in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [each.argument for each in self._overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return options.providers_of(self.device)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._options

    def _run(self, names: Sequence[str] | None, feed: Mapping[str, Any], watcher: Watcher | None = None) -> list[Item]:
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"input_feed must be a dict from names to arrays, not {type_name(feed)}")
        listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        if names is not None and not listed:
            raise ArgumentTypeError(f"output_names must be a list of names or None, not {names!r}")
        key = (tuple(names or ()), frozenset(feed))
        program, inputs = self._programs.get(key) or self._programs.setdefault(key, self._program(*key))
        values = {name: each.taken(feed.get(each.name), self.device) for each, name in inputs}
        with self._lock, deferred_checks():  # a plan has one record of wrong indices, so runs take turns
            return program.run(values, watcher)

    def _program(self, outputs: Sequence[str], given: frozenset[str]) -> tuple[Program, list[tuple[Declared, str]]]:
        """What gives these outputs, and each of its inputs with the name that it has inside."""
        known = [each.name for each in self._outputs]
        for name in outputs:
            if name not in known:
                raise ArgumentError(f"the model has no output {name!r}: its outputs are {_listed(known)}")
        declared = self._inputs | self._overridable
        if unknown := sorted(given - declared.keys(), key=str):
            raise ArgumentError(f"the model has no input {_listed(unknown)}: its inputs are {_listed(self._inputs)}")
        if missing := [each for name, each in self._inputs.items() if name not in given and each.kind != "optional"]:
            wanted = ", ".join(f"{each.name!r}, a {each} of the shape {each.argument.shape}" for each in missing)
            raise ArgumentError(f"input_feed lacks {wanted}")
        model = self._model(given.intersection(self._overridable))
        inputs = [(declared[name], inner) for name, inner in model.inputs.items()]
        places = dict(zip(known, model.graph.outputs))
        axes = {inner: Varying(each.open_axes) for each, inner in inputs}
        return Program(weakref.proxy(model), model.graph, [places[name] for name in outputs or known], axes), inputs

    def _model(self, overridden: frozenset[str]) -> Model:
        if overridden not in self._models:
            assert self._rebuilding
            stored = {name: each for name, each in self._models[frozenset()].stored.items() if name not in overridden}
            self._models[overridden] = Model(*self._rebuilding, self._settings, stored)
        return self._models[overridden]

    def _report(self, feed: Mapping[str, Any], method: str) -> Explanation:
        reports: dict[object, Explanation] = {}

        def watch(compiled: Any, arguments: Sequence[Any]) -> None:
            if compiled not in reports:
                reports[compiled] = getattr(compiled, method)(*arguments)

        self._run(None, feed, watch)
        parts = [report for report in reports.values() if report.kernels]
        name = f"{self._metadata.graph_name or 'model'} in {len(parts)} segment{'s' * (len(parts) != 1)}"
        whole = Explanation(name, (), 0)
        for part in parts:
            added = ("kernels", "arena_bytes", "copies", "fallbacks", "folded_bytes")
            whole = replace(whole, **{field: getattr(whole, field) + getattr(part, field) for field in added})
        return whole


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names)) or "none"
