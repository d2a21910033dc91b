"""Spatial transformers through `torch.compile`."""

import pytest

torch = pytest.importorskip("torch", reason="left out: PyTorch is not installed")

from frontends.torch_peer import compiled, fresh_dynamo  # noqa: E402, F401


@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("bicubic", "zeros")])
def test_a_spatial_transformer_has_eager_modes_gradients(mode, padding):
    def warp(x, theta):
        grid = torch.nn.functional.affine_grid(theta, (2, 3, 5, 6), align_corners=False)
        return torch.nn.functional.grid_sample(x, grid, mode, padding, align_corners=False)

    inputs = torch.randn(2, 3, 7, 9, requires_grad=True), torch.randn(2, 2, 3, requires_grad=True)
    results = [function(*inputs) for function in (compiled(warp, fullgraph=True), warp)]
    found, expected = ((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in results)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
