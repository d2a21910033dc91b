"""Translations of ATen's operators against eager mode. Each test is one graph, since a graph costs more than a node."""

import pytest

torch = pytest.importorskip("torch")

from frontends.torch_peer import agrees, compiled, fresh_dynamo  # noqa: E402, F401
from torch.nn import functional as F  # noqa: E402

from opwright.frontends.torch import host, interpreter  # noqa: E402
from opwright.frontends.torch.aten.table import find  # noqa: E402
from opwright.frontends.torch.decompositions import decompositions  # noqa: E402

aten = torch.ops.aten
NAN, INF = float("nan"), float("inf")


def core_operators():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    parts = [name.partition(".") for name in names]
    operators = [getattr(getattr(aten, name), overload or "default") for name, _, overload in parts]
    return [operator for operator in operators if torch.Tag.core in operator.tags]


def is_handled(operator):
    if operator._schema.is_mutable:  # functionalisation replaces it by its twin
        name = operator.overloadpacket.__name__.rstrip("_")
        return any(find(getattr(aten, twin).default) for twin in (name, f"{name}_functional") if hasattr(aten, twin))
    node = torch.fx.Graph().call_function(operator)
    tables = operator in decompositions() or operator in interpreter._ARITHMETIC
    return bool(find(operator) or find(operator, is_complex=True) or tables or host.step(node))


def test_every_core_operator_is_translated_or_decomposed():
    core = core_operators()
    assert len(core) > 180
    assert [operator for operator in core if not is_handled(operator)] == []
    assert not is_handled(aten.linalg_qr.default)


def test_promotion():
    def function(flag, byte, small, long, half, brain, single, double):
        scalar = double[0]
        return (
            (flag + flag, flag * flag, flag + 1, flag * 2.5, byte + small, byte - 3, byte + 300, -byte, small * 100),
            (long + half, long / long, long * 0.5, long * single, half + brain, half * scalar, long + scalar),
            (long // -3, long % -3, long.fmod(-3), long.div(-3, rounding_mode="trunc"), long**2, 2**byte),
            (long > 2.5, byte == small, long == single, half < brain, small.sqrt(), flag.exp(), single + double),
            (torch.where(flag, long, half), torch.where(flag, 1, 2.0), torch.cat([long, half]), small.clamp(0.5, 2)),
            (flag.sum(), byte.sum(), small.prod(), flag.cumsum(0), half.sum(dtype=torch.float64), byte.any()),
            (single.long(), single.bool(), long.to(torch.int8), (long << 40) + 1, long >> 1, ~flag, flag ^ True),
            (torch.addmv(long, long.outer(long), long, beta=0.5, alpha=2.5), F.linear(long, long[None], long[:1])),
            (torch.maximum(byte, small), flag.max(), flag.min(), long * (1 << 60) // 7, small > long[0] * 50),
        )

    numbers = torch.tensor([5.0, -7.5, 1.25, 3.0])
    dtypes = (torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
    agrees(function, numbers > 2, numbers.abs().byte(), *map(numbers.to, dtypes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_special_values(dtype):
    def function(x):
        y = x.flip(0)
        return (
            (x.sign(), x.relu(), x.clamp(-1, 1), x.round(), x.isnan(), x.signbit(), x.nan_to_num(), x.sqrt(), x**-1),
            (x.maximum(y), x.fmin(y), x.fmax(y), x.remainder(2), x.tanh(), x.sigmoid(), x.log1p(), x.atan2(y)),
            (x.max(), x.argmin(), x.sort(descending=True, stable=True), x.topk(3).values, x.cummax(0), x.median()),
            (x.softmax(0), x[:4].log_softmax(0), aten._safe_softmax(x.new_full((2, 3), -INF), -1)),
        )

    agrees(function, torch.tensor([0.0, -0.0, 2.5, -INF, NAN, INF, -3.5, 0.5, 2.5], dtype=dtype))


def test_tensors_without_axes():
    def function(x, at):
        return (
            (x.sum(0), x.amax(-1), x.argmax(), x.cumsum(0), x.softmax(0), x.sort(), x.max(0), x.topk(1), x.flip(0)),
            (x.squeeze(0), x.t(), x.expand(2, 3), x.repeat(2), x.view(1, 1), x.var(correction=0), x.roll(1)),
            (x.gather(0, at), x.index_select(0, at), x.scatter(0, at, 3.0), x.index_add(0, at, x), x[None][at[None]]),
        )

    agrees(function, torch.tensor(1.5), torch.tensor(0))


def test_empty_tensors():
    def function(x, y, none):
        return (
            (x + 1, x.sum(0), x.mean(0), x.prod(0), x.amax(1), x.any(0), x.all(), x.cumsum(0), x.softmax(1), x.sort(0)),
            (
                x.T @ x,
                x @ y.T,
                torch.cat([x, y]),
                torch.cat([none.float(), y]),
                x.reshape(3, 0, 2),
                F.pad(x, (0, 0, 1, 1)),
            ),
            (
                y[none],
                y.index_select(1, none),
                y.index_put((none,), x),
                y[5:],
                F.embedding(none, y),
                F.layer_norm(x, (3,)),
            ),
        )

    agrees(function, torch.empty(0, 3), torch.randn(2, 3), torch.empty(0, dtype=torch.int64))


def test_views_of_strided_tensors():
    def function(x, dense):
        views = (
            (x[-1], x[:, -3:-1], x[..., ::2], x[:, 9:], x.narrow(-1, -2, 2), x.diagonal(-1, 2, 0), x.unfold(-1, 3, 2)),
            (*x.split([1, 3], -2), *x.chunk(2, -1), *x.unbind(), x.movedim(0, -1).flatten(1), x[:1].expand(2, -1, -1)),
            (x.roll((1, -2), (0, 2)), x.flip(0, -1), x.tril(-1), x.repeat(2, 1, 1, 2), x.repeat_interleave(2, 1)),
            (F.pad(x, (2, -1, -1, 1), value=7), F.pad(x, (2, 1), "reflect"), F.pad(x, (1, 2, 2, 0), "replicate")),
            (
                x.slice_scatter(x[..., :2], -1, -4, None, 2),
                x.select_scatter(x[0], 0, -1),
                x.diagonal_scatter(x[0].T[:, :3], 1),
            ),
            (dense.as_strided((2, 2), (1, 3), 2), (dense.T + 1).as_strided((3,), (2,)), dense.view(torch.int32)),
        )
        return [view * 2 for group in views for view in group]

    agrees(function, torch.randn(11, 5, 3)[1::2, 1:].permute(2, 1, 0), torch.randn(3, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_indexing(dtype):
    def function(x, signed, rows, mask):
        spread = rows[:, None, None].expand(3, 2, 5)
        return (
            (x[signed], x[:, signed], x[signed, :, rows], x[:, signed[:, None], rows], x[..., signed.int()]),
            (
                x.index_put((signed,), x[0], True),
                x.index_put((rows[:2], signed[:2]), x[0, 0]),
                x.index_fill(2, signed, 3),
            ),
            (x.gather(1, spread), x.scatter_add(0, spread, x), x.scatter(2, spread[:1], 9), x.take(signed)),
            [x.scatter_reduce(0, spread, x, how, include_self=False) for how in ("prod", "mean", "amax")],
            (x.index_add(1, rows, x[:, :3], alpha=2), x.masked_fill(mask, -1), x.masked_scatter(mask, x + 1)),
            (x.permute(1, 2, 0).index_put((mask,), x[:, 0, 0]), F.one_hot(rows, 4)),
            (torch.bucketize(x, rows.sort().values), x.kthvalue(2, 1).values, x.median(-1).values),
        )

    x = (torch.randn(3, 4, 5) * 4).to(dtype)
    agrees(function, x, torch.tensor([-1, 0, -3]), torch.tensor([2, 0, 2]), torch.rand(4, 5) < 0.5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_layers(dtype, tolerance):
    def function(x, kernel, bias, q, mask):
        k = q[:, :1, :3]
        return (
            (F.conv2d(x, kernel, bias, 2, (1, 0), groups=2), F.conv_transpose2d(x, kernel, None, 2, 1, 1)),
            (F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.avg_pool2d(x, 2, 2, 1, False, False)),
            (F.adaptive_avg_pool2d(x, (3, 2)), F.interpolate(x, scale_factor=1.5, mode="bilinear")),
            (F.group_norm(x, 2, bias, bias), F.layer_norm(x, (7, 6)), F.batch_norm(x, bias, bias.abs() + 1)),
            (F.scaled_dot_product_attention(q, k, k, is_causal=True), F.scaled_dot_product_attention(q, q, q, mask)),
            (torch.baddbmm(bias[:1], q[0], q[1].mT, beta=0.5, alpha=2), F.rms_norm(q, (8,), eps=1e-5), q.std(-1)),
        )

    x = torch.randn(2, 4, 7, 6).to(dtype, memory_format=torch.channels_last)
    others = (torch.randn(shape).to(dtype) for shape in ((4, 2, 3, 3), (4,), (2, 2, 5, 8)))
    agrees(function, x, *others, torch.ones(5, 5).tril(-1).bool(), tolerance=tolerance)


def test_the_fast_path_of_encoder_layers():
    def function(x, padding, causal):
        return (
            (plain(x), plain(x, src_key_padding_mask=padding), other(x, causal), other(x, causal, padding)),
            plain.self_attn(x, x, x, padding),
        )

    plain = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    other = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        agrees(function, torch.randn(2, 5, 16), padding, torch.ones(5, 5).triu(1).bool(), tolerance=1e-5)


def test_gradients():
    def function(x, table, ids):
        parts = (
            F.avg_pool2d(x, 3, 2, 1),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.group_norm(x, 2),
            F.conv_transpose2d(x, table.view(4, 2, 2, 2), stride=2),
            F.interpolate(x, (9, 4), mode="bilinear"),
            F.pad(x, (1, 2, 2, 1), "reflect"),
            F.embedding(ids, table, padding_idx=1),
            *(F.embedding_bag(ids.view(2, 2), table, mode=mode, padding_idx=0) for mode in ("mean", "max")),
            F.embedding_bag(ids, table, ids[[3, 1, 1]], mode="sum", per_sample_weights=table[0, :4]),
            F.max_pool2d(x, 2, ceil_mode=True),
            x[:, ids].amax(2),
            x.topk(2).values.cumsum(1),
            x.unfold(2, 3, 2),
            F.pad(x, (2, -1, 0, 3), "replicate"),
            x.masked_scatter(x > 1.5, table),
            torch.cdist(x[0], x[1], 3),
            torch.fft.rfft(x).abs(),
        )
        return sum(part.sin().sum() for part in parts)

    args = (
        torch.randn(2, 4, 7, 6, requires_grad=True),
        torch.randn(4, 8, requires_grad=True),
        torch.tensor([3, 1, 3, 0]),
    )
    actual, expected = (
        torch.autograd.grad(each(*args), args[:2]) for each in (compiled(function, fullgraph=True), function)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_complex_numbers_and_recurrent_layers():
    def function(x):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(spectrum * spectrum.flip(0).conj(), 6), torch.fft.fft2(x).real, spectrum.abs(), lstm(x)

    lstm = torch.nn.LSTM(6, 4, 2, bidirectional=True)
    with torch.no_grad(), torch._dynamo.config.patch(allow_rnn=True):
        agrees(function, torch.randn(2, 3, 6), tolerance=1e-4)


def test_complex_products_and_sums():
    def function(z, x):
        return z @ z.mH, torch.einsum("bij,bkj->bik", z, z), z[0] @ z[1, 0], x.sum(0, dtype=z.dtype)

    agrees(function, torch.randn(2, 3, 4, dtype=torch.complex64), torch.randn(3, 4), tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_pytorchs_own_samples(dtype):
    pytest.importorskip("expecttest")
    from frontends.operator_samples import OPERATORS, faults

    found = {name: faults(name, dtype, 4) for name in OPERATORS}
    failed = {name: lines for name, lines in found.items() if any("FAILED" in line for line in lines)}
    # A softmax of a row that is all masked is zeros here, and NaN in PyTorch.
    known = {"masked.softmax", "masked.softmin", "masked.log_softmax"}
    if dtype is not torch.float32:  # PyTorch does not say which of equal elements these pick
        known |= {"kthvalue", "topk"}
    assert failed.keys() <= known, failed
