"""A graph's declared inputs and outputs, and the conversion of what a caller gives and gets."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from onnx import TensorProto

import opwright as ow
from opwright import errors
from opwright.errors import ArgumentError, ArgumentTypeError, ModelError
from opwright.frontends.onnx.values import INTEGERS, Array, Item, Map, Value, holder, numpy_dtype, type_name


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the model declares it."""

    name: str
    #: Such as "tensor(float)" or "seq(tensor(int64))".
    type: str
    #: Each extent is an int, a name or None.
    shape: list[int | str | None] = field(default_factory=list)


class Declared:
    """A TypeProto, in a form that is quick to check a value against."""

    def __init__(self, name: str, proto: Any) -> None:
        self.name = name
        self.kind: str = (proto.WhichOneof("value") or "tensor_type").removesuffix("_type")
        #: An element type of 0 and a shape of None allow any.
        self.element = 0
        self.shape: list[int | str | None] | None = None
        self.inner: Declared | None = None
        if self.kind in ("sequence", "optional"):
            self.inner = Declared(name, getattr(proto, f"{self.kind}_type").elem_type)
        elif self.kind == "map":
            self.element = proto.map_type.key_type
            self.inner = Declared(name, proto.map_type.value_type)
        elif self.kind == "tensor":
            self.element = proto.tensor_type.elem_type
            if proto.tensor_type.HasField("shape"):
                self.shape = [_extent(dim) for dim in proto.tensor_type.shape.dim]
        else:
            raise ModelError(f"{name!r} is of the kind {self.kind}, which opwright does not support")
        self._fixed = [(at, each) for at, each in enumerate(self.shape or ()) if isinstance(each, int)]
        self._last_shape: tuple[int, ...] | None = None

    def __str__(self) -> str:
        if self.kind == "map":
            return f"map({type_name(self.element)},{self.inner})"
        return f"{'seq' if self.kind == 'sequence' else self.kind}({self.inner or type_name(self.element)})"

    @property
    def argument(self) -> NodeArg:
        shape = self.inner.shape if self.inner and self.kind == "optional" else self.shape
        return NodeArg(self.name, str(self), list(shape or ()))

    @property
    def open_axes(self) -> list[str | None]:
        """The variable axes of a sequence or a KV cache. An image has none: it is faster while its size is fixed."""
        shape = enumerate(self.shape or ())
        names = [None if isinstance(each, int) else each or f"{self.name} {at}" for at, each in shape]
        return names if len(names) <= 3 or sum(map(bool, names[1:])) == 1 else []

    def taken(self, data: Any, device: ow.Device) -> Item:
        if self.inner is None:
            return self._tensor(data, device)
        if self.kind == "optional":
            return None if data is None else self.inner.taken(data, device)
        if not isinstance(data, dict if self.kind == "map" else list | tuple):
            raise self._wrong_type(errors.type_name(data))
        if isinstance(data, dict):
            return self._map(data, self.inner.element)
        return [self.inner.taken(each, device) for each in data]

    def _map(self, data: dict[Any, Any], type: int) -> Map:
        for items, element in ((data.keys(), self.element), (data.values(), type)):
            wanted = str if element == TensorProto.STRING else Integral if element in INTEGERS else Real
            if wrong := [each for each in items if not isinstance(each, wanted)]:
                raise self._wrong_type(f"a dict that holds {wrong[0]!r}")
        return Map(data, type)

    def _tensor(self, data: Any, device: ow.Device) -> Value:
        if isinstance(data, (np.ndarray, np.generic)):
            value = Value(np.asarray(data))
        elif isinstance(data, ow.Tensor):
            value = Value(data.to(holder(Value(data).type, device)))
        else:
            value = Value(self._converted(data))
        if self.element and value.type != self.element:
            raise self._wrong_type(f"tensor({type_name(value.type)})")
        shape = value.shape
        if shape != self._last_shape:
            self._check(shape)
        if value.is_text:
            return Value(_text(self.name, value.read()))
        value.on(device)
        return value

    def _check(self, shape: tuple[int, ...]) -> None:
        if self.shape is not None and (len(shape) != len(self.shape) or any(shape[at] != n for at, n in self._fixed)):
            raise ArgumentError(f"input {self.name!r} must have the shape {self.shape}, not {list(shape)}")
        self._last_shape = shape

    def _converted(self, data: Any) -> Array:
        """Python's lists and numbers take the declared type. Another library's array keeps its own."""
        if data is None or isinstance(data, dict):
            raise self._wrong_type(errors.type_name(data))
        try:
            array = np.asarray(data)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentTypeError(f"input {self.name!r} must be a {self}, and is no array: {error}") from None
        if hasattr(data, "dtype") or self.element in (0, TensorProto.STRING) or array.dtype.kind not in "biuf":
            return array
        with np.errstate(all="ignore"):
            converted = array.astype(numpy_dtype(self.element))
        return array if converted.dtype.kind in "biu" and not np.array_equal(converted, array) else converted

    def _wrong_type(self, found: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"input {self.name!r} must be a {self}, not {found}")


def _extent(dim: Any) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


def _text(name: str, array: Array) -> Array:
    if not all(isinstance(each, str | bytes) for each in array.flat):
        raise ArgumentTypeError(f"input {name!r} is an array of objects, which must all be strings")
    texts = [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in array.flat]
    return np.array(texts, object).reshape(array.shape)


def as_numpy(item: Item) -> Any:
    if isinstance(item, Map):
        return item.items
    if not isinstance(item, Value):
        return [as_numpy(each) for each in item] if isinstance(item, list) else item
    return item.read() if item.host is None else item.host.copy()


def as_tensors(item: Item, device: ow.Device) -> Any:
    if not isinstance(item, Value):
        return [as_tensors(each, device) for each in item] if isinstance(item, list) else as_numpy(item)
    return as_numpy(item) if item.is_text else item.on(device)
