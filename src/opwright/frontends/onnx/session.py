"""ONNX Runtime's `InferenceSession`."""

import os
from typing import Any

import numpy as np
import onnx

import opwright as ow
from opwright.frontends.onnx.graph import Model, label
from opwright.frontends.onnx.program import Program
from opwright.frontends.onnx.values import Value
from opwright.frontends.onnx.weights import Weights


class InferenceSession:
    def __init__(self, model: Any, sess_options: Any = None, providers: Any = None, *, device: Any = None) -> None:
        folder = ""
        if isinstance(model, bytes):
            model = onnx.load_model_from_string(model)
        elif not isinstance(model, onnx.ModelProto):
            folder = os.path.dirname(model)
            model = onnx.load(model, load_external_data=False)
        self.device = ow.device(device)
        self._model = Model(model, Weights(self.device, folder), self.device, "float32")
        self._program = Program(self._model, self._model.graph)

    def run(self, output_names: Any, input_feed: Any) -> list[Any]:
        graph = self._model.graph
        results = self._program.run({name: self._given(input_feed[label(name)]) for name in graph.inputs})
        found = dict(zip(map(label, graph.outputs), map(_read, results)))
        return [found[name] for name in output_names or map(label, graph.outputs)]

    def _given(self, data: Any) -> Any:
        if data is None or isinstance(data, list):
            return data and [self._given(each) for each in data]
        value = Value(np.asarray(data))
        if value.type != onnx.TensorProto.STRING:
            value.on(self.device)
        return value


def _read(item: Any) -> Any:
    return item.read() if isinstance(item, Value) else item and [_read(each) for each in item]
