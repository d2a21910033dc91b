"""com.microsoft's float operators have no cases in onnx, so ONNX Runtime is their reference."""

import math

import numpy as np
import pytest
from peer import agree, assert_close, drawing, one_node, ours, peer_session

import opwright as ow

GROUPED = {"num_heads": 4, "kv_num_heads": 2}
DIM = 16


def ints(*values):
    return np.array(values, np.int32)


def grouped_inputs(queries, lengths, capacity, packed=False, rotary=0):
    """Sequences of these `lengths`, new tokens included. Unused rows of the cache hold zeros, as they do in use."""
    normal, batch = drawing(), len(lengths)
    q, k, v = (normal(batch, queries, count * DIM) for count in (4, 2, 2))
    used = np.arange(capacity)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - queries
    pasts = [normal(batch, 2, capacity, DIM) * used for _ in range(2)]
    angles = normal(32, rotary // 2)
    tables = [np.cos(angles), np.sin(angles)] if rotary else [None, None]
    given = [np.concatenate([q, k, v], 2), None, None] if packed else [q, k, v]
    return [*given, *pasts, ints(*lengths) - 1, np.int32(max(lengths)), *tables]


@pytest.mark.parametrize(
    ("queries", "lengths", "capacity"),
    [(6, [6], 0), (6, [6, 4], 0), (6, [6], 12), (1, [9], 8), (1, [9], 12), (1, [9, 5], 8), (3, [9], 6)],
    ids=["prompt", "padded prompts", "prompt in a buffer", "token", "token in a buffer", "ragged tokens", "chunk"],
)
@pytest.mark.parametrize("options", [{}, {"local_window_size": 3, "softcap": 2.0, "scale": 0.4, "do_rotary": 1}])
def test_group_query_attention(queries, lengths, capacity, options):
    inputs = grouped_inputs(queries, lengths, capacity, packed=bool(options), rotary=DIM * bool(options))
    model, feed = one_node("GroupQueryAttention", inputs, 3, **GROUPED, **options)
    results = [
        session.run(None, feed) for session in (ow.onnx.InferenceSession(model, device="cpu"), peer_session(model))
    ]
    for y, *present in results:  # what stands for padding is not specified
        for at, length in enumerate(lengths):
            y[at, length:] = present[0][at, :, length:] = present[1][at, :, length:] = 0
    assert_close(*results)


def test_group_query_attention_with_positions_a_bias_and_sinks(device):
    normal = drawing()
    inputs = [*grouped_inputs(1, [9, 9], 8, rotary=DIM), np.array([[3], [20]]), normal(2, 4, 1, 9), normal(4)]
    agree("GroupQueryAttention", inputs, 3, device=device, do_rotary=1, rotary_interleaved=1, **GROUPED)


@pytest.mark.parametrize("options", [{"smooth_softmax": 1}, {"causal": 0}, {"qk_output": 1}, {"qk_output": 2}])
def test_group_query_attention_options(options):
    agree("GroupQueryAttention", grouped_inputs(3, [7], 4), 3 + ("qk_output" in options), **GROUPED, **options)


def test_group_query_attention_decodes_with_its_own_cache():
    model, feed = one_node(
        "GroupQueryAttention", grouped_inputs(5, [5], 0, rotary=DIM), 3, fixed=False, do_rotary=1, **GROUPED
    )
    session, peer = ow.onnx.InferenceSession(model, device="cpu"), peer_session(model)
    normal = drawing()
    for total in range(6, 11):
        results = session.run(None, feed)
        assert_close(results, peer.run(None, feed))
        feed |= {f"x{at}": normal(1, 1, count * DIM) for at, count in enumerate((4, 2, 2))}
        feed |= {"x3": results[1], "x4": results[2], "x5": ints(total - 1), "x6": np.array(total, np.int32)}


def test_an_option_that_would_change_the_result_is_refused():
    with pytest.raises(ow.Error, match=r"GroupQueryAttention.*sliding_window_cache"):
        ours("GroupQueryAttention", grouped_inputs(1, [9], 8), 3, sliding_window_cache=1, **GROUPED)


def cases():
    """By name: an operator, its inputs, its outputs and its attributes."""
    n = drawing()
    q, k, v = n(2, 3, 32), n(2, 5, 32), n(2, 5, 16)
    heads = {"num_heads": 2}
    padding = ints([1, 1, 1, 0, 0], [0, 1, 1, 1, 1])
    past = [n(2, 2, 2, 16), n(2, 2, 2, 16)]
    yield "cross", "MultiHeadAttention", [q, k, v, n(80), padding, n(1, 2, 3, 5)], 1, heads | {"scale": 0.3}
    yield "lengths", "MultiHeadAttention", [q, k, v, None, ints(5, 2)], 1, heads
    yield "cached", "MultiHeadAttention", [q, n(2, 2, 5, 16), n(2, 2, 5, 16), n(96)], 1, heads
    yield "past", "MultiHeadAttention", [q, q * 2, q + 1, n(96), None, None, *past], 3, heads | {"unidirectional": 1}
    projected = [k, n(32, 96) / 4, n(96)]
    yield "mask", "Attention", [*projected, padding], 1, heads
    yield "ends and starts", "Attention", [*projected, ints(5, 4, 2, 0), None, n(2, 2, 5, 5)], 1, heads
    yield "all padding", "Attention", [*projected, ints(0, 3)], 1, heads | {"mask_filter_value": -8.0}
    yield "past", "Attention", [*projected, None, np.stack(past)], 2, heads | {"unidirectional": 1}
    yield "widths", "Attention", [k, n(32, 80) / 4, n(80)], 1, heads | {"qkv_hidden_sizes": [32, 32, 16]}
    positions = np.array([[0, 4, 2], [7, 1, 3]])
    yield "halves", "RotaryEmbedding", [q, positions, n(9, 8), n(9, 8)], 1, {}
    partly = heads | {"interleaved": 1, "rotary_embedding_dim": 8}
    yield "offset", "RotaryEmbedding", [n(2, 2, 3, 16), np.array([4]), n(9, 4), n(9, 4)], 1, partly
    streams = [q, np.stack([positions, positions // 2, 8 - positions]), n(9, 8), n(9, 8)]
    yield "sections", "MRotaryEmbedding", streams, 1, heads | {"mrope_section": [2, 3, 3], "scale": 0.5}
    yield "interleaved", "MRotaryEmbedding", streams, 1, heads | {"mrope_section": [5, 2, 1], "mrope_layout": 1}
    yield "", "GatedAdd", [q, n(2, 3, 32), n(2, 3, 1)], 1, {}
    yield "", "GatedRMSNorm", [q, n(8), n(2, 3, 32)], 1, {}
    yield "", "LinearAttentionGate", [q, n(32), n(32), n(2, 3, 32)], 2, {}
    yield "", "ScaledSiLU", [q], 1, {"alpha": 0.3}
    yield "", "CDist", [q[0], k[0]], 1, {"metric": "euclidean"}
    packed = np.arange(80, dtype=np.uint8) * 37
    for kind in (0, 1):
        yield str(kind), "MatMulBnb4", [q, packed, n(3)], 1, {"K": 32, "N": 5, "block_size": 64, "quant_type": kind}
    yield "", "SkipLayerNormalization", [q, n(2, 3, 32), n(32), n(32), n(32)], [1, 0, 0, 1], {"epsilon": 0.1}
    yield "broadcast", "SkipLayerNormalization", [q, n(3, 32), n(32)], 1, {}
    yield "", "SkipSimplifiedLayerNormalization", [q, n(2, 3, 32), n(32), n(32)], [1, 0, 0, 1], {"epsilon": 0.1}
    yield "", "SimplifiedLayerNormalization", [q, n(3, 32)], 1, {"domain": "", "axis": 1, "epsilon": 0.1}
    tables = [n(9, 32), n(7, 32), n(2, 32), n(32), n(32)]
    yield "", "EmbedLayerNormalization", [padding * 8, 1 - padding, *tables, ints([1] * 5, [1, 1, 0, 0, 0])], 3, {}
    yield "", "Gelu", [q], 1, {}
    yield "", "BiasGelu", [q, n(32)], 1, {}
    yield "", "FastGelu", [q, n(32)], 1, {}
    yield "", "QuickGelu", [q], 1, {}
    yield "silu", "QuickGelu", [q], 1, {"alpha": 1.0}
    yield "", "FusedMatMul", [q, k], 1, {"transB": 1, "alpha": 0.5}
    yield "batch", "FusedMatMul", [n(4, 2, 3), n(4, 2, 5)], 1, {"transA": 1, "transBatchA": 1, "transBatchB": 1}
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1}
    yield "", "FusedGemm", [n(3, 4), n(5, 4), n(5)], 1, leaky
    filtered = [n(1, 3, 6, 6), n(4, 3, 3, 3), n(4)]
    yield "sum", "FusedConv", [*filtered, n(1, 4, 6, 6)], 1, {"activation": "Relu", "pads": [1] * 4}
    yield "clip", "FusedConv", filtered, 1, {"activation": "Clip", "activation_params": [0.0, 6.0]}
    routed = [q, n(6, 4)]
    for name in ("relu", "gelu", "silu"):
        yield name, "MoE", [*routed, n(4, 8, 32), n(4, 8), n(4, 32, 8), n(4, 32)], 1, {"k": 2, "activation_type": name}
    gated = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 3.0, "normalize_routing_weights": 1}
    gated |= {"k": 2, "activation_alpha": 1.702, "activation_beta": 1.0}
    yield "swiglu", "MoE", [*routed, n(4, 16, 32), n(4, 16), n(4, 32, 8)], 1, gated


@pytest.mark.parametrize("case", [pytest.param(case, id=f"{case[0]} {name}".strip()) for name, *case in cases()])
def test_an_operator_agrees_with_onnx_runtime(case):
    op_type, inputs, outputs, attributes = case
    agree(op_type, inputs, outputs, **attributes)


def test_the_operators_of_diffusion_models():
    """ONNX Runtime has these only for GPUs, so their formulas are the reference."""
    normal = drawing()
    x, skip, weight, bias = normal(2, 3, 3, 8), normal(2, 8), normal(8), normal(8)
    total = x + bias + skip[:, None, None]
    groups = total.reshape(2, 9, 2, 4)
    normed = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = normed.reshape(x.shape) * weight + bias
    assert_close(ours("GroupNorm", [total, weight, bias], groups=2, activation=0), [y])
    got = ours("SkipGroupNorm", [x, weight, bias, skip, bias], 2, groups=2, activation=1)
    assert_close(got, [y / (1 + np.exp(-y)), total])
    assert_close(ours("BiasAdd", [x[0], bias, x[1]]), [x[0] + bias + x[1]])
    left, right = np.split(x[0] + bias, 2, -1)
    gate = right * (1 + np.vectorize(math.erf, otypes="f")(right / 2**0.5)) / 2
    assert_close(ours("BiasSplitGelu", [x[0], bias]), [left * gate])


@pytest.mark.parametrize(("bits", "block", "has_zeros"), [(4, 0, False), (4, 32, True), (8, 16, False), (8, 0, True)])
def test_quantized_experts(bits, block, has_zeros):
    """Both sides may round the activations to 8 bits."""
    normal, rng = drawing(), np.random.default_rng(0)
    inputs, zeros = [normal(2, 3, 64), normal(6, 4)], []
    for outputs in (128, 64):
        scales = normal(4, outputs, *([64 // block] if block else [])) / 2**bits / 4
        inputs += [rng.integers(0, 256, (4, outputs, 8 * bits), np.uint8), scales, normal(4, outputs)]
        zeros.append(rng.integers(0, 256, (*scales.shape[:-1], scales.shape[-1] * bits // 8), np.uint8))
    inputs += [None] * 3 + zeros * has_zeros
    options = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": bits}
    options["normalize_routing_weights"] = 1  # ONNX Runtime's CPU kernel does so whatever this says
    options |= {"block_size": block} if block else {}
    agree("QMoE", inputs, constants=range(2, 13), tolerance=2e-2, **options)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Affine", {"alpha": 2.0, "beta": 0.5}),
        ("Scale", {"scale": 3.0}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
        ("Crop", {"border": [1, 2, 0, 1]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 3]}),
    ],
)
def test_an_experimental_operator_of_old_files(op_type, attributes):
    agree(op_type, [drawing()(2, 3, 6, 5)], domain="", opset=8, **attributes)
