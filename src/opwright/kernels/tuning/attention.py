"""FlashAttention on a GPU."""

#: From this many queries on, a GPU uses its tensor cores whatever the length of the cache.
FLASH_GPU_PREFILL_MIN_QUERIES = 16
#: The most splits of split-KV. Each one adds to the time of the launch that combines them.
FLASH_MAX_SPLITS = 16
#: Up to this many keys, that launch costs more than splitting saves, unless tensor cores would be mostly idle.
FLASH_UNSPLIT_KEYS = 512
#: From this head dimension on, decode takes larger SIMT workgroups, or warps that share a tile's columns.
FLASH_WIDE_HEAD = 256
#: A thread of a tensor core kernel takes many elements of Q. If they are computed, a wider Q is stored first.
FLASH_TILE_FUSED_QUERY_MAX_DIM = 256
#: (consumer warpgroups, keys in a block) of the wgmma kernel, and its relative speed where it fits.
FLASH_WGMMA_SPEEDS = {
    (3, 128): 1.1,
    (2, 128): 1.0,
    (2, 64): 0.9,
    (1, 64): 0.87,
    (2, 32): 0.7,
    (1, 32): 0.5,
    (1, 16): 0.3,
}
#: Starting and ending an item takes about as long as this many keys.
FLASH_WGMMA_ITEM_KEYS = 160
#: Workgroups stay on their SMs and take items in a fixed order. If those differ in length, that balances only with this
#: many for each workgroup. With fewer, each item is a workgroup, which the hardware hands out.
FLASH_WGMMA_BALANCED_ITEMS = 6
#: (warps, tiles of 16 rows in each, keys in a block, Q stays in registers, warps that share rows) of the MMA kernel, in
#: order of preference.
FLASH_MMA_REGISTER_TILINGS = (
    (4, 2, 64, False, 1),
    (8, 1, 64, True, 1),
    (4, 1, 64, True, 1),
    (4, 1, 32, True, 1),
    (4, 1, 32, False, 1),
    (8, 1, 16, True, 1),
    (4, 1, 16, True, 1),
    (8, 1, 32, True, 2),
    (8, 1, 32, True, 4),
    (8, 1, 16, True, 2),
    (8, 1, 16, True, 4),
    (4, 1, 16, False, 1),
    (2, 1, 16, False, 1),
    (1, 1, 16, False, 1),
)
#: Those that come first if there is only one tile of rows, as in decode.
FLASH_MMA_ONE_TILE_TILINGS = (
    (4, 1, 64, True, 4),
    (4, 1, 32, True, 4),
    (4, 1, 16, True, 4),
)
#: With several sequences, fewer warps of 64 columns each do better. These come first then, by the head's dimension.
FLASH_MMA_RAGGED_TILINGS = {64: ((1, 1, 64, True, 1),), 128: ((2, 1, 64, True, 2),)}
#: The columns of KV heads for each SM that one wave of the wgmma kernel takes in an accurate decode.
FLASH_WGMMA_DECODE_COLUMNS = 128
#: From this many rows on, it pays to split a cache that is not of 16 bits into bf16 parts.
FLASH_PARTS_MIN_ROWS = 32
#: Heads run in sections whose K and V take at most this many bytes, and so stay in the L2 cache.
FLASH_SECTION_BYTES = 24 << 20
#: For split-KV on tensor cores, the fewest keys in a split and the most splits.
FLASH_TILE_PREFILL_SPLITS = (512, FLASH_MAX_SPLITS)
FLASH_TILE_DECODE_SPLITS = (128, 2 * FLASH_MAX_SPLITS)
#: Sequences of different lengths are split into several waves of workgroups, so that the longest does not run on
#: alone. These are the most waves, and the fewest keys in a split.
FLASH_RAGGED_WAVES = 4
FLASH_RAGGED_SPLIT_KEYS = 256
#: In decode most of a tile's rows are idle. From this many rows and keys on it still beats the SIMT kernel, since async
#: copies keep more bytes in flight.
FLASH_TILE_DECODE_MIN_ROWS = 3
FLASH_TILE_DECODE_MIN_KEYS = 1024
#: It does so with fewer keys too, given wgmma or a full tile, from this many multiply-adds for each SM on.
FLASH_TILE_DECODE_MIN_WORK = 1 << 17
#: Keys in a block of the kernel for opaque layouts. The first size that fits shared memory is used.
FLASH_MMA_BLOCK_KEYS = (64, 32, 16)
#: The most columns of V that one workgroup of that kernel takes.
FLASH_MMA_MAX_COLUMNS = 128
#: The SIMT kernel's threads in a workgroup, and the workgroups for each SM at which split-KV aims.
FLASH_SIMT_GROUP_SIZE = 256
FLASH_SIMT_GROUPS_PER_SM = 4
#: The most heads that share a workgroup's loads of K and V, and the most columns that they may have in all.
FLASH_SIMT_MAX_HEADS = 4
FLASH_SIMT_MAX_COLUMNS = 512
#: In estimating how many workgroups a problem could use, a row counts as one for each this many keys.
FLASH_SIMT_KEYS_PER_GROUP = 128
#: Decode without split-KV prefetches this many of the first keys and values, while the kernel before still runs.
FLASH_SIMT_EARLY_KEYS = 128
