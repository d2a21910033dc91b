"""Schedules: how an operator's work is split into launches on a device, one algorithm to a file.

They are written on tensors and `compiler.primitives`, so their launches fuse with their neighbours. They take
arguments that an operator has already checked, read thresholds from `kernels/tuning/`, and call no operator.
"""
