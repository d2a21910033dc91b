"""Turns a model's stored tensors into values."""

from typing import Any

from onnx import TensorProto, numpy_helper

import opwright as ow
from opwright.frontends.onnx.values import SMALL, Value, upload


class Weights:
    def __init__(self, device: ow.Device, folder: str = "") -> None:
        self._device = device
        self._folder = folder

    def dense(self, proto: Any) -> Value:
        value = Value(numpy_helper.to_array(proto, self._folder), proto.data_type)
        if value.host.size <= SMALL or value.type == TensorProto.STRING:
            return value
        return Value(upload(value.host, self._device), value.type)
