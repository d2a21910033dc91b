"""Convolution, and the sliding window that pooling shares. `schedules/convolution.py` picks the algorithm."""
