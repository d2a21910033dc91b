"""The speeds by which a launch's time is estimated: bytes a second, and multiply-adds a second by template.

A calibration measures a device's own. A template that is not listed has the rate of "matmul".
"""

#: For a device that is not measured: about those of the weakest integrated GPU.
WEAK_RATES = {"bytes": 1e10, "matmul": 5e10, "matvec": 1e10, "attention": 1e10, "tile attention": 1e10}
#: For the cards that are on record. They are rounded down from an H100's, through Vulkan.
HOPPER_RATES = {
    "bytes": 2e12,
    "matmul": 1e13,
    "matvec": 2e12,
    "attention": 1e12,
    "tile matmul": 5e13,
    "tile attention": 1e13,
}
