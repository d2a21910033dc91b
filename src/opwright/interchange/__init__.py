"""Tensors from and to NumPy, DLPack, model files and other devices."""

from opwright.interchange.dlpack import device_of as dlpack_device
from opwright.interchange.dlpack import to_capsule
from opwright.interchange.transfer import assign, copy, peek, to_device, to_numpy, to_numpy_later

#: What the methods of `Tensor` and `State` call.
__all__ = ["assign", "copy", "dlpack_device", "peek", "to_capsule", "to_device", "to_numpy", "to_numpy_later"]
