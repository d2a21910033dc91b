"""FlashAttention on a GPU."""

#: From this many queries on, a GPU uses its tensor cores whatever the length of the cache.
FLASH_GPU_PREFILL_MIN_QUERIES = 16
#: The most splits of split-KV. Each one adds to the time of the launch that combines them.
FLASH_MAX_SPLITS = 16
#: For each head dimension that the kernel serves, the keys in a block.
FLASH_WGMMA_BLOCK_KEYS = {64: 128, 128: 64}
#: Split-KV aims at this many workgroups for each SM. With two, the wgmmas of one overlap the softmax of the other.
FLASH_WGMMA_GROUPS_PER_SM = 1.5
#: For split-KV, the fewest keys in a split and the most splits.
FLASH_WGMMA_PREFILL_SPLITS = (512, FLASH_MAX_SPLITS)
FLASH_WGMMA_DECODE_SPLITS = (128, 2 * FLASH_MAX_SPLITS)
#: In decode most of a wgmma's 64 rows are idle. From this many rows and keys on it still beats the SIMT kernel, since
#: async copies keep more bytes in flight.
FLASH_WGMMA_DECODE_MIN_ROWS = 4
FLASH_WGMMA_DECODE_MIN_KEYS = 1024
#: Keys in a block. The first size that fits shared memory is used.
FLASH_MMA_BLOCK_KEYS = (64, 32)
#: The SIMT kernel's threads in a workgroup, and the workgroups for each SM at which split-KV aims.
FLASH_SIMT_GROUP_SIZE = 256
FLASH_SIMT_GROUPS_PER_SM = 4
#: The most heads that share a workgroup's loads of K and V, and the most columns that they may have in all.
FLASH_SIMT_MAX_HEADS = 4
FLASH_SIMT_MAX_COLUMNS = 512
#: Up to this many keys, the second launch of split-KV costs more than splitting saves.
FLASH_SIMT_UNSPLIT_KEYS = 512
#: In estimating how many workgroups a problem could use, a row counts as one for each this many keys.
FLASH_SIMT_KEYS_PER_GROUP = 128
