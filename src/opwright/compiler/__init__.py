"""From a Python function on tensors to launches: trace, fuse, lower, and plan the memory."""
