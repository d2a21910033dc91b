"""Tensors from and to NumPy, DLPack, model files and other devices."""
