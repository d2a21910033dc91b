"""Imports every public operator at once, for the checker and for type checkers. It must agree with `ops.FILES`."""

from opwright.ops.activations import (
    elu,
    geglu,
    gelu,
    hardsigmoid,
    hardswish,
    heaviside,
    leaky_relu,
    reglu,
    relu,
    sigmoid,
    silu,
    softplus,
    swiglu,
    swiglu_oai,
    xielu,
)
from opwright.ops.arithmetic import (
    abs,
    add,
    divide,
    fdim,
    floor_divide,
    fma,
    multiply,
    negative,
    pow,
    remainder,
    sign,
    square,
    subtract,
)
from opwright.ops.arranging import expand_dims, flip, repeat, roll, squeeze, tile
from opwright.ops.attention import attention
from opwright.ops.casting import cast, copy, dequantize
from opwright.ops.channel_norms import batch_norm, batch_statistics, instance_norm
from opwright.ops.convolution import conv1d, conv2d, conv3d
from opwright.ops.creation import arange, full, full_like, linspace, ones, ones_like, zeros, zeros_like
from opwright.ops.embeddings import add_id, timestep_embedding
from opwright.ops.experts import mul_mat_id
from opwright.ops.functions import (
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    log2,
    reciprocal,
    round,
    rsqrt,
    sin,
    sqrt,
    tan,
    tanh,
    trunc,
)
from opwright.ops.gradients import (
    cross_entropy_loss,
    cross_entropy_loss_back,
    rms_norm_back,
    silu_back,
    softmax_back,
    tile_back,
)
from opwright.ops.indexing import gather, write_rows
from opwright.ops.joining import concatenate, split, stack
from opwright.ops.linear_attention import gated_delta_net, gated_linear_attn, rwkv_wkv6, rwkv_wkv7
from opwright.ops.logic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    clip,
    equal,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    not_equal,
    where,
)
from opwright.ops.matrices import diag, diag_embed, eye, out_prod, outer, tril, triu
from opwright.ops.norms import group_norm, l2_norm, layer_norm, rms_norm
from opwright.ops.optimizers import opt_step_adamw, opt_step_sgd
from opwright.ops.padding import pad, pad_reflect_1d
from opwright.ops.patches import fold, unfold
from opwright.ops.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_pool_indices,
)
from opwright.ops.pooling_gradients import avg_pool_back, max_pool_back
from opwright.ops.products import linear, matmul
from opwright.ops.quantization import quantize
from opwright.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, sum
from opwright.ops.resize import interpolate
from opwright.ops.rope import rope
from opwright.ops.sampling import sample
from opwright.ops.scan import cumprod, cumsum, logcumsumexp
from opwright.ops.scatter import gather_back, put_along_axis, take_along_axis
from opwright.ops.softmax import log_softmax, softmax
from opwright.ops.solving import solve_triangular
from opwright.ops.sorting import argsort, sort, top_k
from opwright.ops.state_spaces import ssm_conv, ssm_scan
from opwright.ops.statistics import count_equal, std, var
from opwright.ops.strided import as_strided_scatter
from opwright.ops.transposed_convolution import conv_transpose1d, conv_transpose2d, conv_transpose3d

__all__ = [
    "abs", "add", "add_id", "all", "any", "arange", "argmax", "argmin", "argsort", "as_strided_scatter", "attention",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "avg_pool_back", "batch_norm", "batch_statistics", "bitwise_and",
    "bitwise_or", "bitwise_xor", "cast", "ceil", "clip", "concatenate", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "copy", "cos", "count_equal", "cross_entropy_loss",
    "cross_entropy_loss_back", "cumprod", "cumsum", "dequantize", "diag", "diag_embed", "divide", "elu", "equal", "erf",
    "exp", "expand_dims", "expm1", "eye", "fdim", "flip", "floor", "floor_divide", "fma", "fold", "full", "full_like",
    "gated_delta_net", "gated_linear_attn", "gather", "gather_back", "geglu", "gelu", "greater", "greater_equal",
    "group_norm", "hardsigmoid", "hardswish", "heaviside", "instance_norm", "interpolate", "invert", "isfinite",
    "isinf", "isnan", "l2_norm", "layer_norm", "leaky_relu", "less", "less_equal", "linear", "linspace", "log", "log1p",
    "log2", "log_softmax", "logcumsumexp", "logical_and", "logical_not", "logical_or", "matmul", "max", "max_pool1d",
    "max_pool2d", "max_pool3d", "max_pool_back", "max_pool_indices", "maximum", "mean", "min", "minimum", "mul_mat_id",
    "multiply", "negative", "not_equal", "ones", "ones_like", "opt_step_adamw", "opt_step_sgd", "out_prod", "outer",
    "pad", "pad_reflect_1d", "pow", "prod", "put_along_axis", "quantize", "reciprocal", "reglu", "relu", "remainder",
    "repeat", "rms_norm", "rms_norm_back", "roll", "rope", "round", "rsqrt", "rwkv_wkv6", "rwkv_wkv7", "sample",
    "sigmoid", "sign", "silu", "silu_back", "sin", "softmax", "softmax_back", "softplus", "solve_triangular", "sort",
    "split", "sqrt", "square", "squeeze", "ssm_conv", "ssm_scan", "stack", "std", "subtract", "sum", "swiglu",
    "swiglu_oai", "take_along_axis", "tan", "tanh", "tile", "tile_back", "timestep_embedding", "top_k", "tril", "triu",
    "trunc", "unfold", "var", "where", "write_rows", "xielu", "zeros", "zeros_like",
]  # fmt: skip
