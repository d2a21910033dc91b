"""Translations of ONNX operators. The registry imports every module in this folder."""
