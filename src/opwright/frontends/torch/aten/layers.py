"""Matrix products, attention, softmax and norms."""

from collections.abc import Sequence
from math import prod
from string import ascii_lowercase
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.elementwise import number
from opwright.frontends.torch.aten.table import Unsupported, cast, is_float, positions, translates, wide

_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23}


@translates("mm.default bmm.default mv dot matmul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return ow.matmul(a, b)


@translates("linear.default")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_float(x.dtype) and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return ow.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@translates("addmm.default baddbmm.default addmv")
def _add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    beta, alpha = (number(factor, a.dtype.name) for factor in (beta, alpha))
    if beta == 1 and alpha == 1 and b.ndim == 2:
        return _linear(a, b.T, bias)
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _groups(x: Tensor, ends: Tensor) -> Tensor:
    """The group of each row of `x`. A row past the last group gets one more than that."""
    return ow.searchsorted(ends, ow.arange(x.shape[0], dtype=ends.dtype, device=x.device), "right")


@translates("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_matmul(a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, *_: object) -> Tensor:
    """The experts of a mixture: runs of the rows of `a` each have a matrix in `b`, or runs of the terms a result."""
    if bias is not None or (a.ndim, b.ndim) == (3, 2):
        raise Unsupported("with a bias, or with groups of columns")
    if ends is None:
        return a @ b
    count = ends.shape[0]
    if b.ndim == 2:
        return ow.where(_groups(b, ends) == positions(count, 0, 3, a.device), a, 0) @ b
    groups = _groups(a, ends)
    product = ow.mul_mat_id(a, b.transpose(0, 2, 1), ow.minimum(groups, count - 1))
    return ow.where((groups < count)[:, None], product, 0)


@translates("addbmm.default")
def _add_products(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    terms = b.shape[0] * b.shape[1]
    rows = a.transpose(1, 0, 2).reshape(a.shape[1], terms)
    return _add_product(bias, rows, b.reshape(terms, b.shape[2]), beta=beta, alpha=alpha)


@translates("transformers.grouped_mm_fallback_backward")
def _grouped_matmul_back(x: Tensor, weights: Tensor, ends: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return _grouped_matmul(grad, weights.transpose(0, 2, 1), ends), _grouped_matmul(x.T, grad, ends)


@translates("linalg_solve_triangular")
def _solve(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    return ow.solve_triangular(a, b, upper=upper, left=left, unitriangular=unitriangular)


def _for_the_gradient() -> Tensor:
    """A result that only PyTorch's own kernel for the gradient could read."""
    raise Unsupported("in training")


translates("_linalg_det.default")(lambda a: (ow.det(a), _for_the_gradient, _for_the_gradient))
translates("_linalg_slogdet.default")(lambda a: (*ow.slogdet(a), _for_the_gradient, _for_the_gradient))


@translates("_trilinear")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """For each operand come the axes that it lacks, and then those of the product that are summed."""
    letters = ascii_lowercase[: a.ndim + len(axes[0])]
    *terms, result = ("".join(name for at, name in enumerate(letters) if at not in absent) for absent in axes[:4])
    return ow.einsum(f"{','.join(terms)}->{result}", a, b, c)


@translates("opwright.attention")
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    if q.ndim == 2 and k.ndim == 2 and v.ndim == 2:
        return _attention(q[None], k[None], v[None], mask, causal, scale)[0]
    queries, keys = q.shape[-2], k.shape[-2]
    # PyTorch's causal mask starts at the first key, and ours ends at the last.
    if causal and queries < keys:
        k, v = k[..., :queries, :], v[..., :queries, :]
        mask = None if mask is None else mask[..., :queries]
    elif causal and queries > keys:
        seen = positions(queries, 0, 2, q.device) >= positions(keys, 1, 2, q.device)
        mask = seen if mask is None else ow.where(seen, mask, False if mask.dtype == "bool" else float("-inf"))
        causal = False
    return ow.attention(q, k, v, mask=mask, causal=causal, scale=scale)


def _without_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, scale: Any) -> list[Any]:
    """The results of one of PyTorch's attention kernels. All but the first serve that kernel's own gradient."""
    if dropout:
        raise Unsupported("with dropout")
    return [_attention(q, k, v, mask, causal, scale), *[_for_the_gradient] * 8]


@translates("scaled_dot_product_attention")
def _any_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0, causal: bool = False, *, scale: Any = None
) -> Any:
    return _without_dropout(q, k, v, mask, dropout, causal, scale)[0]


@translates("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *_: Any,
    attn_mask: Any = None,
    scale: Any = None,
) -> list[Any]:
    return _without_dropout(q, k, v, attn_mask, dropout, causal, scale)


@translates("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    _: bool,
    dropout: float = 0,
    causal: bool = False,
    *__: Any,
    scale: Any = None,
) -> list[Any]:
    return _without_dropout(q, k, v, mask, dropout, causal, scale)


@translates("_safe_softmax _softmax")
def _softmax(x: Tensor, axis: int, *_: object, dtype: str) -> Tensor:
    x = cast(x, dtype)
    return ow.softmax(x, axis) if x.ndim else ow.softmax(x[None])[0]


@translates("_log_softmax")
def _log_softmax(x: Tensor, axis: int, *_: object, dtype: str) -> Tensor:
    x = cast(x, dtype)
    return ow.log_softmax(x, axis) if x.ndim else ow.log_softmax(x[None])[0]


@translates("_softmax_backward_data")
def _softmax_back(grad: Tensor, y: Tensor, axis: int, _: object) -> Tensor:
    return ow.softmax_back(grad, y, axis) if y.ndim else grad * 0


def _rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    """With the axes that a norm covers as one."""
    return x.reshape(*x.shape[: x.ndim - len(shape)], prod(shape))


def _flat(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.reshape(-1)


def _statistics(x: Tensor, axes: tuple[int, ...], eps: float, keepdims: bool) -> tuple[Any, Any]:
    """The mean and the reciprocal deviation, which only a gradient reads."""
    return (
        lambda: ow.mean(wide(x), axes, keepdims=keepdims),
        lambda: ow.rsqrt(ow.var(wide(x), axes, keepdims=keepdims) + eps),
    )


@translates("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    y = ow.layer_norm(_rows(x, shape), _flat(weight), _flat(bias), eps)
    return y.reshape(x.shape), *_statistics(x, tuple(range(-len(shape), 0)), eps, True)


@translates("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    small = _EPSILON.get(x.dtype.name, _EPSILON["float32"]) if eps is None else eps
    y = ow.rms_norm(_rows(x, shape), _flat(weight), small).reshape(x.shape)
    return y, lambda: ow.rsqrt(ow.mean(ow.square(wide(x)), tuple(range(-len(shape), 0)), keepdims=True) + small)


translates("rms_norm")(lambda *args: _rms_norm(*args)[0])


@translates("native_group_norm")
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    def statistic(which: int) -> Any:
        return lambda: _statistics(x.reshape(batch, groups, channels // groups * area), (2,), eps, False)[which]()

    return ow.group_norm(x, groups, weight, bias, eps), statistic(0), statistic(1)


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float, *, place: str
) -> Any:
    """PyTorch gives the statistics on a GPU, and empty tensors on a CPU."""
    y = ow.batch_norm(x, mean, variance, weight, bias, eps)
    saved = slice(None if place == "cuda" else 0)
    return y, lambda: mean[saved], lambda: ow.rsqrt(wide(variance) + eps)[saved]


@translates("_native_batch_norm_legit.no_stats")
def _batch_norm_of_batch(x: Tensor, weight: Any, bias: Any, _: bool, momentum: float, eps: float) -> Any:
    mean, variance = ow.batch_statistics(x)
    return ow.batch_norm(x, mean, variance, weight, bias, eps), mean, lambda: ow.rsqrt(variance + eps)


@translates("_native_batch_norm_legit_functional")
def _batch_norm_with_update(
    x: Tensor,
    weight: Any,
    bias: Any,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    *,
    place: str,
) -> Any:
    if not training:
        return *_batch_norm(x, weight, bias, old_mean, old_variance, momentum, eps, place=place), old_mean, old_variance
    mean, variance = ow.batch_statistics(x)
    count = x.size // x.shape[1]
    return (
        *_batch_norm_of_batch(x, weight, bias, training, momentum, eps),
        wide(old_mean) * (1 - momentum) + mean * momentum,
        wide(old_variance) * (1 - momentum) + variance * (momentum * count / (count - 1)),
    )
