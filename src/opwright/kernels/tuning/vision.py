"""Sampling at points, pooling regions and non-maximum suppression."""

from opwright.kernels.tuning.family import ByFamily

#: The channels that share one computation of a point's taps.
POINTS_CHANNEL_BLOCK = ByFamily(cpu=16, gpu=8)
#: From this many channels, vectors run along those of a channels-last image, and not along the points.
POINTS_MIN_CHANNELS_LAST = 16
#: The vectors of channels that share one computation of a region's samples, and the fewest channels in each part.
REGION_PARTS = ByFamily(cpu=4, gpu=2)
REGION_MIN_PART = 16
#: The boxes that a workgroup settles at a time.
NMS_GPU_GROUP_SIZE = 256
