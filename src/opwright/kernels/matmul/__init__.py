"""Matmul: GEMM and GEMV, dense and quantised. `dispatch` picks among the algorithms, which have a file each."""
