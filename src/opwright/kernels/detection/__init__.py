"""Object detection: pooling regions of interest, and non-maximum suppression."""
