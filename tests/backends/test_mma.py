"""The kernels that use warp-level MMA, on small exact cases: a software driver takes long to build each."""

import numpy as np
import pytest

import opwright as ow


@pytest.fixture
def mma_device(device):
    if device.capabilities.mma_shape is None:
        pytest.skip("left out: the device has no MMA instruction")
    return ow.backends.limited(device, wgmma=False)


def test_gemm_with_quantized_weights(mma_device):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, (rows, 96)).astype(np.float16) for rows in (21, 72))
    w[:, ::32] = 127  # so that q8_0's scales are 1
    product, ours = ow.compile(ow.linear), (ow.tensor(x, device=mma_device), ow.tensor(w, "q8_0", mma_device))
    assert [kernel.template for kernel in product.explain(*ours).kernels] == ["tile matmul"]
    np.testing.assert_array_equal(product(*ours).numpy(), x.astype(np.float32) @ w.T)


def test_flash_attention(mma_device):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 70, 16)).astype(np.float16)
    attention, ours = ow.compile(ow.attention), [ow.tensor(x, device=mma_device) for x in (q.astype(np.float32), k, v)]
    assert [kernel.template for kernel in attention.explain(*ours).kernels] == ["tile attention"]
    weights = np.exp(q[0].astype(np.float64) @ k[0].T / 4)
    np.testing.assert_allclose(attention(*ours).numpy()[0], weights @ v[0] / weights.sum(1)[:, None], atol=3e-6)
