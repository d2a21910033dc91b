"""The tensor: its dtype, its layout and the memory that it owns."""
