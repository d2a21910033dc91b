"""Matrix multiplication: GEMM and GEMV, dense and with quantised weights. `dispatch.py` picks the kernel.

Every kernel computes `x[M, K] @ w[N, K].T`, which BLAS calls a TN GEMM, over any leading batch axes. M counts tokens
and N the rows of the weights. A *unit* is 32 consecutive quantised weights along K: see `quant/packing.py`.
"""
