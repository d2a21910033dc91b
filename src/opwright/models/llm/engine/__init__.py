"""Continuous batching: the one path by which every generation gets its tokens."""
