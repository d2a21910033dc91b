"""The kernel language, and the primitives that turn a formula written in it into an operator."""

from opwright.compiler.primitives import each, elementwise, indexed, number, rows, write
from opwright.ir import (
    DType,
    Value,
    Variable,
    all_lanes,
    any_lane,
    bf16,
    bitcast,
    boolean,
    cast,
    choose,
    clamp,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    loop,
    mad,
    math,
    maximum,
    minimum,
    otherwise,
    private,
    sum_over,
    table,
    u8,
    u16,
    u32,
    u64,
    when,
    where,
    wide_product,
)  # fmt: skip
from opwright.kernels.core.sources import At, Source
from opwright.kernels.reduce.row import Row

__all__ = [
    "At", "DType", "Row", "Source", "Value", "Variable", "all_lanes", "any_lane", "bf16", "bitcast", "boolean", "cast",
    "choose", "clamp", "each", "elementwise", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "indexed", "loop", "mad",
    "math", "maximum", "minimum", "number", "otherwise", "private", "rows", "sum_over", "table", "u8", "u16", "u32",
    "u64", "when", "where", "wide_product", "write",
]  # fmt: skip
