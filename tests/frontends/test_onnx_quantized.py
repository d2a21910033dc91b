"""Quantised operators that the standard has no cases for, and whole quantised models, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, load_from_string, numpy_helper, parser, save
from peer import agree, assert_close, drawing, one_node, ours, peer_session

import opwright as ow

F32 = np.float32
INT4, UINT4 = (helper.tensor_dtype_to_np_dtype(each) for each in (TensorProto.INT4, TensorProto.UINT4))


def codes(*shape, dtype=np.uint8, low=0, high=256):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


def n_bits(bits, block, k, zeros, rows=1, n=37):
    draw, blocks = drawing(), -(-k // block)
    points = {"packed": codes(n, -(-blocks * bits // 8)), "float": np.abs(draw(n, blocks)) * 4, None: None}[zeros]
    inputs = [draw(rows, k), codes(n, blocks, block * bits // 8), draw(n, blocks) / 50, points]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block}


@pytest.mark.parametrize(
    "case",
    [
        (2, 64, 192, "packed", 3),
        (4, 16, 40, "packed"),
        (4, 32, 96, "float", 70),
        (8, 16, 64, None, 3),
        (8, 256, 300, "packed"),
    ],
)
def test_matmul_n_bits_does_not_round_its_activations_unless_it_may(case):
    inputs, options = n_bits(*case)
    agree("MatMulNBits", [*inputs, None, drawing()(37)], constants=(1, 2, 3), tolerance=1e-4, **options)


@pytest.mark.parametrize("case", [(4, 128, 256, "packed", 1), (4, 16, 64, None, 40)])
@pytest.mark.usefixtures("one_driver")
def test_matmul_n_bits_on_each_device(device, case):
    inputs, options = n_bits(*case)
    exact = peer_session(one_node("MatMulNBits", inputs, constants=(1, 2, 3), **options)[0]).run(
        None, {"x0": inputs[0]}
    )
    got = ours("MatMulNBits", inputs, device=device, constants=(1, 2, 3), accuracy_level=4, **options)
    assert_close(got, exact, 1e-2)


def test_matmul_n_bits_of_weights_that_are_inputs_or_name_their_blocks():
    inputs, options = n_bits(4, 16, 64, "packed", 2)
    agree("MatMulNBits", inputs, **options)
    order = np.random.default_rng(0).permutation(np.arange(64, dtype=np.int32) // 16)
    x, packed, scales, zeros = inputs
    q, zeros = (np.stack([each & 15, each >> 4], -1).reshape(37, -1).astype(F32) for each in (packed, zeros))
    got = ours("MatMulNBits", [*inputs, order], constants=(1, 2, 3, 4), **options)
    assert_close(got, [x @ ((q - zeros[:, order]) * scales[:, order]).T])


def test_matmul_n_bits_says_which_input_does_not_fit():
    inputs, options = n_bits(4, 32, 64, None)
    with pytest.raises(ow.Error, match=r"input 2 has shape \(37, 1\), and must have 37 x 2"):
        ours("MatMulNBits", [*inputs[:2], inputs[2][:, :1]], **options)


def built(text, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def test_packed_weights_that_another_node_reads_are_kept():
    (x, b, s, _), _ = n_bits(4, 32, 64, None)
    text = """g (float[1, 64] x) => (float[1, 37] y, int32[37, 2, 16] z) {
        y = com.microsoft.MatMulNBits <K = 64, N = 37, block_size = 32> (x, b, s)
        z = Cast <to = 6> (b) }"""
    session = ow.onnx.InferenceSession(built(text, b=b, s=s).SerializeToString(), device="cpu")
    session.run(["y"], {"x": x})
    np.testing.assert_array_equal(session.run(["z"], {"x": x})[0], b)


@pytest.mark.parametrize(("dtype", "low", "high"), [(INT4, -8, 8), (np.uint8, 0, 256)])
def test_blocks_in_qdq_form_reach_the_quantised_kernel(dtype, low, high):
    draw = drawing()
    q, s, z = codes(80, 20, dtype=dtype, low=low, high=high), draw(3, 20), codes(3, 20, dtype=dtype, low=low, high=high)
    text = """g (float[n, 80] x) => (float[n, 20] y) {
        w = DequantizeLinear <axis = 0, block_size = 32> (q, s, z)
        y = MatMul (x, w) }"""
    session = ow.onnx.InferenceSession(built(text, q=q, s=s, z=z).SerializeToString(), device="cpu")
    w = (q.astype(F32) - z.astype(F32).repeat(32, 0)[:80]) * s.repeat(32, 0)[:80]
    for x in (draw(3, 80), draw(1, 80)):
        assert_close(session.run(None, {"x": x}), [x @ w], 1e-4)
    assert "quantise rows" in str(session.explain({"x": x}))


@pytest.mark.parametrize(
    ("data", "scales", "zeros", "options"),
    [
        (codes(9, 24), (9, 3), codes(9, 2), {"bits": 4}),
        (codes(9, 32), (9, 2), None, {"bits": 8}),
        (codes(9, 40, dtype=INT4, low=-8, high=8), (9, 3), codes(9, 3, dtype=INT4, low=-8, high=8), {}),
        (codes(20, 6, dtype=UINT4, high=16), (2, 6), None, {"quantize_axis": 0}),
        (codes(32, 9, dtype=UINT4, high=16), (2, 9), None, {"quantize_axis": 0, "gather_axis": 1}),
    ],
)
def test_gather_block_quantized(data, scales, zeros, options):
    inputs = [data, np.int64([[0, 8, -1], [3, 3, -9]]), drawing()(*scales), zeros]
    agree("GatherBlockQuantized", inputs, constants=(0, 2, 3), block_size=16, **options)


def operand(*shape, scale=0.02, zero=120):
    return [codes(*shape), F32(scale), np.uint8(zero)]


RESULT = [F32(0.03), np.uint8(100)]
WEIGHT = [codes(24, 9, dtype=np.int8, low=-64, high=64), np.linspace(0.001, 0.002, 9, dtype=F32), np.zeros(9, np.int8)]
REQUANTIZING = {
    "QLinearAdd": ([*operand(2, 3, 20), *operand(3, 1), *RESULT], {}),
    "QLinearMul": ([*operand(2, 20), *operand(20), *RESULT], {}),
    "QLinearSigmoid": ([*operand(40), F32(1 / 256), np.uint8(0)], {}),
    "QLinearLeakyRelu": ([*operand(40), *RESULT], {"alpha": 0.2}),
    "QLinearWhere": ([codes(20) > 99, *operand(2, 20), *operand(20, zero=3), *RESULT], {}),
    "QLinearSoftmax": ([*operand(2, 3, 4), F32(1 / 256), np.uint8(0)], {"axis": 1, "opset": 11}),
    "QLinearConcat": ([*RESULT, *operand(2, 3), *operand(2, 5, zero=9)], {"axis": -1}),
    "QLinearGlobalAveragePool": ([*operand(2, 3, 4, 5), *RESULT], {"channels_last": 1}),
    "QLinearAveragePool": ([*operand(1, 3, 6, 7), *RESULT], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    "QGemm": ([*operand(24, 5), *WEIGHT, codes(9, dtype=np.int32), *RESULT], {"transA": 1, "alpha": 0.5}),
}


@pytest.mark.parametrize("op_type", REQUANTIZING)
def test_codes_are_within_a_step_of_the_peers(op_type):
    inputs, options = REQUANTIZING[op_type]
    model, feed = one_node(op_type, inputs)
    proto = load_from_string(model)  # one attribute is named as an argument of `one_node` is
    proto.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in options.items())
    model = proto.SerializeToString()
    [got] = ow.onnx.InferenceSession(model, device="cpu").run(None, feed)
    [expected] = peer_session(model).run(None, feed)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(got.astype(int), expected, atol=1)
    assert np.mean(got == expected) > 0.9


def test_products_with_float_results():
    draw = drawing()
    agree("DynamicQuantizeMatMul", [draw(2, 5, 24), *WEIGHT, draw(9)])
    a, scale, zero = operand(2, 5, 24)
    agree("MatMulIntegerToFloat", [a, WEIGHT[0], scale, WEIGHT[1], zero, WEIGHT[2], draw(9)])
    weight = codes(24, 72, dtype=np.int8, low=-64, high=64)
    agree("QAttention", [a, weight, draw(72), scale, F32(0.002), np.int32([5, 3]), zero, np.int8(0)], num_heads=2)


def test_quantised_embeddings():
    ids = [codes(2, 5, dtype=np.int32, high=high) for high in (11, 2)]
    tables = [codes(11, 8), codes(6, 8), codes(2, 8), codes(8), codes(8)[::-1]]
    mask = np.int32([[1] * 5, [1, 1, 0, 0, 0]])
    agree("QEmbedLayerNormalization", [*ids, *tables, mask, *F32([0.1, 0.2, 0.3, 0.01, 0.02]), *codes(5)], 2)


def test_dynamic_quantize_lstm_is_within_the_peers_rounding():
    weights = [codes(2, k, 32, dtype=np.int8, low=-64, high=64) for k in (6, 8)]
    factors = [np.full((2, 32), 0.004, F32), np.zeros((2, 32), np.int8), F32([0.003, 0.005]), np.int8([0, 0])]
    inputs = [drawing()(5, 2, 6), *weights, *[None] * 5, *factors]
    agree("DynamicQuantizeLSTM", inputs, 3, tolerance=2e-2, hidden_size=8, direction="bidirectional")


NETWORK = """g (float[n, 3, 12, 12] x) => (float[n, 4, 10] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    b = Relu (a)
    c = Conv <pads = [1, 1, 1, 1], group = 32> (b, w2)
    d = Conv (c, w3, b1)
    e = Add (d, b)
    f = MaxPool <kernel_shape = [3, 3], strides = [3, 3]> (e)
    rows = Reshape (f, shape)
    columns = Transpose <perm = [0, 2, 1]> (rows)
    scores = MatMul (rows, columns)
    mixed = MatMul (scores, rows)
    y = MatMul (mixed, w4) }"""


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_model_from_the_peers_quantiser(form, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    draw = drawing()
    weights = {"w1": draw(32, 3, 3, 3), "w2": draw(32, 1, 3, 3), "w3": draw(32, 32, 1, 1) / 9, "w4": draw(128, 10)}
    paths = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
    save(built(NETWORK, **weights, b1=draw(32), shape=[0, 4, 128]), paths[0])
    feeds = [{"x": draw(n, 3, 12, 12)} for n in (2, 3)]
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    else:
        pending = iter(feeds)
        reader = type("Reader", (), {"get_next": lambda self: next(pending, None)})()
        options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(*paths, reader, quantization.QuantFormat[form], **options)
    session = ow.onnx.InferenceSession(paths[1], device="cpu")
    for feed in feeds:
        assert_close(session.run(None, feed), peer_session(paths[1]).run(None, feed), 1.5e-2)
    if form == "QDQ":
        report = str(session.explain(feeds[0]))
        assert "conv_integer" in report and "matmul_integer" in report and "conv2d" not in report


def test_weights_alone_in_qdq_form_are_dequantised_once():
    draw = drawing()
    q, s, x = codes(300, 400, dtype=np.int8, low=-128, high=128), draw(400), draw(2, 300)
    text = "g (float[2, 300] x) => (float[2, 400] y) { w = DequantizeLinear (q, s) y = MatMul (x, w) }"
    session = ow.onnx.InferenceSession(built(text, q=q, s=s).SerializeToString(), device="cpu")
    assert_close(session.run(None, {"x": x}), [x @ (q * s)])
    assert "dequantize_linear" not in str(session.explain({"x": x}))
