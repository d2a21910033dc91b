"""Runs ONNX models, with the interface of ONNX Runtime: `import opwright.onnx as ort`. See docs/onnx.md."""

from opwright.frontends.onnx.arguments import NodeArg
from opwright.frontends.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from opwright.frontends.onnx.session import InferenceSession, ModelMetadata
from opwright.onnx import backend

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "backend",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
