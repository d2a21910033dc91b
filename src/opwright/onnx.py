"""Runs ONNX models, with the interface of ONNX Runtime. See docs/onnx.md."""

from opwright.frontends.onnx.session import InferenceSession

__all__ = ["InferenceSession"]
