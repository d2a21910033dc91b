"""FlashAttention: attention by blocks of keys with an online softmax. `dispatch.py` picks the kernel."""
