"""Complex numbers and Fourier transforms. A complex operand arrives as `Pairs`, and a result is the plain tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten import creation, elementwise, indexing, movement  # noqa: F401 (used by name)
from opwright.frontends.torch.aten.table import COMPLEX_TRANSLATIONS, TRANSLATIONS, Pairs, Translation, along, cast
from opwright.frontends.torch.aten.table import translates as _translates

translates = partial(_translates, table=COMPLEX_TRANSLATIONS)
#: Operators that do the same to the real parts as to the imaginary ones.
_PART_BY_PART = """
    view.default _unsafe_view permute transpose expand unsqueeze squeeze slice.Tensor select.int flip repeat roll
    index.Tensor index_select gather slice_scatter select_scatter neg zeros zeros_like new_zeros sum mean
"""
#: By ATen's number for it, the `norm` that scales a forward transform and an inverse one by 1, 1 / sqrt(n) and 1 / n.
_FORWARD: Any = ("backward", "ortho", "forward")
_INVERSE: Any = _FORWARD[::-1]


def _parts(z: Any) -> tuple[Any, Any]:
    if isinstance(z, Pairs):
        return z.floats[..., 0], z.floats[..., 1]
    return (z.real, z.imag) if isinstance(z, complex) else (z, 0.0)


@translates("complex")
def _joined(real: Tensor, imaginary: Any) -> Tensor:
    is_real = ow.arange(2, device=real.device) == 0
    return ow.where(is_real, real[..., None], imaginary[..., None] if isinstance(imaginary, Tensor) else imaginary)


def _part_by_part(real: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def translation(*args: Any, **kwargs: Any) -> Tensor:
        if isinstance(args[0], Tensor):  # a real operand, of a result that is asked to be complex
            return _joined(real(*args, **kwargs), 0.0)
        halves = [[_parts(x)[part] if isinstance(x, Pairs) else x for x in args] for part in (0, 1)]
        return _joined(*(real(*half, **kwargs) for half in halves))

    return translation


for _name in _PART_BY_PART.split():
    COMPLEX_TRANSLATIONS[_name] = Translation(_part_by_part(TRANSLATIONS[_name].function), TRANSLATIONS[_name].keywords)

translates("view_as_complex")(lambda x: x)
translates("view_as_real clone alias detach lift_fresh lift_fresh_copy")(lambda z: z.floats)
translates("abs")(lambda z: ow.hypot(*_parts(z)))
translates("angle")(lambda z: ow.atan2(*_parts(z)[::-1]))
translates("_conj _conj_physical conj_physical")(lambda z: _joined(_parts(z)[0], -_parts(z)[1]))
translates("polar")(lambda length, angle: _joined(length * ow.cos(angle), length * ow.sin(angle)))


@translates("_to_copy prims.convert_element_type")
def _converted(z: Any, *_: object, dtype: str, is_complex: bool) -> Any:
    real, imaginary = _parts(z)
    if is_complex:
        return z.floats if isinstance(z, Pairs) else _joined(cast(real, dtype), 0.0)
    return (real != 0) | (imaginary != 0) if dtype == "bool" else real


@translates("copy")
def _copy(target: Any, source: Any, *_: object, dtype: str, is_complex: bool) -> Tensor:
    shape = (target.floats if isinstance(target, Pairs) else target).shape
    return ow.broadcast_to(_converted(source, dtype=dtype, is_complex=is_complex), shape)


@translates("scalar_tensor")
def _scalar(value: Any, *, dtype: str, device: ow.Device) -> Tensor:
    return _joined(ow.full((), value.real, dtype=dtype, device=device), float(value.imag))


@translates("where.self")
def _where(condition: Tensor, a: Any, b: Any, *, dtype: str) -> Tensor:
    return ow.where(condition[..., None], *(_converted(z, dtype=dtype, is_complex=True) for z in (a, b)))


@translates("constant_pad_nd")
def _pad(z: Pairs, pad: Sequence[int], value: Any = 0, *, dtype: str) -> Tensor:
    padded = TRANSLATIONS["constant_pad_nd"].function
    return _joined(*(padded(part, pad, fill, dtype=dtype) for part, fill in zip(_parts(z), (value.real, value.imag))))


@translates("cat.default")
def _concatenate(tensors: Sequence[Any], axis: int = 0, *, dtype: str) -> Tensor:
    floats = [_converted(z, dtype=dtype, is_complex=True) for z in tensors]
    return ow.concatenate([x for x in floats if x.size] or floats[:1], axis - (axis < 0))


@translates("mul")
def _multiply(a: Any, b: Any) -> Tensor:
    if not isinstance(a, Pairs | complex):
        a, b = b, a
    (p, q), (r, s) = _parts(a), _parts(b)
    return _joined(p * r - q * s, p * s + q * r) if isinstance(b, Pairs | complex) else _joined(p * r, q * r)


@translates("mm.default bmm.default mv dot matmul")
def _matmul(a: Pairs, b: Pairs) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    return _joined(p @ r - q @ s, p @ s + q @ r)


@translates("div.Tensor div.Scalar")
def _divide(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    if not isinstance(b, Pairs | complex):
        return _joined(p / r, q / r)
    length = ow.hypot(r, s) if isinstance(b, Pairs) else abs(b)
    r, s = r / length, s / length
    return _joined((p * r + q * s) / length, (q * r - p * s) / length)


@translates("add")
def _add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b if alpha == 1 else _scaled(b, alpha))
    return _joined(p + r, q + s)


def _scaled(z: Any, factor: Any) -> Any:
    if isinstance(z, Pairs) or (isinstance(z, Tensor) and isinstance(factor, complex)):
        return Pairs(_multiply(z, factor))
    return z * factor


translates("sub")(lambda a, b, alpha=1: _add(a, b, -alpha))


@translates("exp")
def _exp(z: Pairs) -> Tensor:
    real, imaginary = _parts(z)
    return _joined(ow.exp(real) * ow.cos(imaginary), ow.exp(real) * ow.sin(imaginary))


@translates("_fft_c2c")
def _transform(z: Pairs, axes: Sequence[int], scaling: int, forward: bool) -> Tensor:
    x = z.floats
    for axis in axes:
        x = ow.fft(x, axis=axis, norm=_FORWARD[scaling]) if forward else ow.ifft(x, axis=axis, norm=_INVERSE[scaling])
    return x


@translates("_fft_r2c")
def _transform_of_real(x: Tensor, axes: Sequence[int], scaling: int, onesided: bool) -> Tensor:
    if not onesided:
        return _transform(Pairs(_joined(x, 0.0)), axes, scaling, True)
    return _transform(Pairs(ow.rfft(x, axis=axes[-1], norm=_FORWARD[scaling])), axes[:-1], scaling, True)


@translates("_fft_c2r")
def _transform_to_real(z: Pairs, axes: Sequence[int], scaling: int, length: int) -> Tensor:
    half = along(_transform(z, axes[:-1], scaling, False), axes[-1], slice(length // 2 + 1))
    return ow.irfft(half, length, axes[-1], _INVERSE[scaling])
