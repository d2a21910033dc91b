"""The interface of `onnx.backend`, which onnx's test runner and some converters drive."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import defs, helper
from onnx.backend import base

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.session import InferenceSession
from opwright.frontends.onnx.values import type_of


class Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The inputs are in the model's order, or by name. The outputs can be had by position or by name."""
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self.session.get_inputs()]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            require(len(inputs) == len(names), f"the model has {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))  # type: ignore[no-any-return]


class Backend(base.Backend):  # type: ignore[misc]
    """A device is onnx's "CPU" or "CUDA", or any of opwright's."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> Prepared:
        """It passes on `dtype` and `precision`. onnx's runner sends its own options too."""
        settings = {name: options[name] for name in ("dtype", "precision") if name in options}
        return Prepared(InferenceSession(model, device=device.lower(), **settings))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """There is an array for each input that the node names. `opset_version` defaults to the newest."""
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        given = [helper.make_tensor_value_info(name, type_of(x.dtype), x.shape) for name, x in feed.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, options.get("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, given, results), opset_imports=[opset])
        return cls.run_model(model, feed, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            ow.device(device.lower())
        except ow.Error:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
#: ONNX Runtime's name.
run = run_model

__all__ = ["Backend", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]
