"""FlashAttention, with a file for each kind of hardware."""
