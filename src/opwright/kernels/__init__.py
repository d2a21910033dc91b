"""Hand-scheduled kernel templates, in a folder for each family.

Each template has a planning half, which sees real sizes, and a building half, which emits the kernel. Planning is cheap
and yields `Launch` records. Building runs only when no kernel with the same key is cached, and sees nothing but what is
in the key. Templates read capabilities, never a back end's name.

The words are the portable ones. In CUDA's terms:

    workgroup (`group` in names)   a thread block; on a CPU, one task of the thread pool
    subgroup                       a warp
    warpgroup                      four warps that issue a wgmma together
    lane group                     a power of two of consecutive threads that share one item, within or across warps
    compute unit                   an SM; on a CPU, a core
    lanes of a value               the elements of one thread's vector, as in `float4`; on a CPU, SIMD lanes
    ramp                           a vector of consecutive indices, whose load or store is one wide access
"""
