"""Replays what the compiler made, and caches plans and kernels."""
