"""Element types that are held as codes: floats of 8, 6 and 4 bits, and integers of 4 and 2."""

from onnx import TensorProto

import opwright as ow
from opwright.errors import ArgumentTypeError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.values import CODED, PLAIN, Value, numpy_dtype, type_name

#: The name of each small float's format.
MINIFLOATS = {code: numpy_dtype(code).name for code in CODED if type_name(code).startswith("float")}
#: The least and the greatest of each small integer type.
NARROW_RANGES = {
    code: (0, 2**bits - 1) if type_name(code).startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for code, bits in CODED.items()
    if "int" in type_name(code)
}


def decoded(node: Node, at: int) -> ow.Tensor:
    """An input's numbers. Those of a small float are float32, and those of a small integer int8."""
    x = node.tensor(at)
    type = node.type(at)
    if type in MINIFLOATS:
        return ow.decode_float(x, MINIFLOATS[type])
    if type in NARROW_RANGES:
        least = NARROW_RANGES[type][0]
        return (x.astype("int8") ^ -least) + least if least else x.astype("int8")
    if type not in PLAIN:
        raise ArgumentTypeError(f"input {at} is a tensor({type_name(type)}), which is not real")
    return x


def encoded(node: Node, x: ow.Tensor, type: int) -> Value:
    """Numbers as codes, by the node's `saturate` and `round_mode`. An integer keeps its low bits.

    The standard leaves open what a float outside an integer type's range becomes. It is 0, as in onnx's own cases.
    """
    if type in NARROW_RANGES:
        least, greatest = NARROW_RANGES[type]
        x = ow.where((x > least - 1) & (x < greatest + 1), x, 0) if "float" in x.dtype.name else x
        return Value(x.astype("int32").astype("uint8") & (2 ** CODED[type] - 1), type)
    if type not in MINIFLOATS:
        raise ArgumentTypeError(f"numbers cannot be converted to a tensor({type_name(type)})")
    rounding = node.get("round_mode", "up") if type == TensorProto.FLOAT8E8M0 else "nearest"
    x = x if "float" in x.dtype.name else x.astype("float32")
    return Value(ow.encode_float(x, MINIFLOATS[type], bool(node.get("saturate", 1)), rounding), type)


def cast_coded(node: Node, target: int) -> Value | ow.Tensor:
    x = decoded(node, 0)
    return encoded(node, x, target) if target in CODED else x.astype(node.dtype(target))
