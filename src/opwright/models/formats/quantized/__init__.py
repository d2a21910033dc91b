"""Safetensors checkpoints that other libraries have quantised: FP8, GPTQ, AWQ, compressed-tensors and MXFP4."""
