"""The operators, in files by subject. Each is one block: its function, reference, bound, cases and rejected cases.

To keep start-up short, a file is imported when one of its operators is first used. `everything` imports them all.
"""

from importlib import import_module
from typing import Any

#: The public operators in each file.
FILES = {
    "activations": (
        "elu geglu gelu hardsigmoid hardswish heaviside leaky_relu reglu relu sigmoid silu softplus swiglu swiglu_oai "
        "xielu"
    ),
    "adaptive_pooling": (
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d "
        "adaptive_max_pool3d"
    ),
    "affine": "dequantize_linear dynamic_quantize_linear quantize_linear",
    "arithmetic": (
        "abs add copysign divide fdim floor_divide fma fmod multiply negative pow remainder sign square subtract "
        "trunc_divide"
    ),
    "arranging": "expand_dims flip repeat roll squeeze tile",
    "attention": "attention",
    "casting": "cast copy dequantize",
    "channel_norms": "batch_norm batch_statistics instance_norm",
    "contraction": "einsum tensordot",
    "convolution": "conv1d conv2d conv3d",
    "convolution_gradients": "conv_input_back conv_weight_back",
    "counting": "bincount searchsorted unique",
    "creation": "arange full full_like linspace ones ones_like zeros zeros_like",
    "deformable_convolution": "deform_conv",
    "determinants": "det slogdet",
    "embeddings": "add_id timestep_embedding",
    "experts": "mul_mat_id",
    "fourier": "fft ifft irfft rfft stft",
    "functions": (
        "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor hypot lgamma log "
        "log10 log1p log2 logaddexp reciprocal round rsqrt sin sinh sqrt tan tanh trunc"
    ),
    "gating": "route_experts",
    "gradients": "cross_entropy_loss cross_entropy_loss_back rms_norm_back silu_back softmax_back tile_back",
    "grids": "affine_grid grid_sample grid_sample_back",
    "indexing": "gather write_rows",
    "indexing_nd": "gather_nd scatter_nd",
    "integer_products": "conv_integer matmul_integer",
    "joining": "concatenate split stack",
    "linear_attention": "gated_delta_net gated_linear_attn rwkv_wkv6 rwkv_wkv7",
    "logic": (
        "bitwise_and bitwise_or bitwise_xor clip equal greater greater_equal invert isfinite isinf isnan left_shift "
        "less less_equal logical_and logical_not logical_or logical_xor maximum minimum not_equal right_shift where"
    ),
    "matrices": "diag diag_embed eye out_prod outer tril triu",
    "minifloats": "decode_float encode_float",
    "norms": "group_norm l2_norm layer_norm rms_norm",
    "optimizers": "opt_step_adamw opt_step_sgd",
    "padding": "pad pad_reflect_1d",
    "patches": "fold unfold",
    "pooling": "avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d max_pool_indices",
    "pooling_gradients": "avg_pool_back max_pool_back",
    "products": "linear matmul",
    "quantization": "quantize",
    "random_numbers": "random_bits random_normal random_uniform",
    "recurrent_layers": "gru lstm rnn",
    "reductions": "all any argmax argmin max mean min prod sum",
    "regions": "roi_align roi_pool",
    "reinterpreting": "bitcast",
    "resampling": "resample",
    "resize": "interpolate interpolate_back",
    "rope": "rope",
    "sampling": "sample",
    "scan": "cumprod cumsum logcumsumexp",
    "scatter": "gather_back put_along_axis take_along_axis",
    "scatter_reductions": "index_reduce scatter_reduce",
    "selection": "argwhere compress count_nonzero nonzero",
    "softmax": "log_softmax softmax",
    "solving": "solve_triangular",
    "sorting": "argsort sort top_k",
    "state_spaces": "ssm_conv ssm_conv_update ssm_scan",
    "statistics": "count_equal std var",
    "strided": "as_strided_scatter",
    "suppression": "nms",
    "transposed_convolution": "conv_transpose1d conv_transpose2d conv_transpose3d",
}
_HOMES = {name: f"{__name__}.{file}" for file, names in FILES.items() for name in names.split()}
NAMES = tuple(sorted(_HOMES))


def find(name: str) -> Any:
    """A public operator."""
    return getattr(import_module(_HOMES[name]), name)
