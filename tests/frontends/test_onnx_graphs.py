"""Control flow, functions, run-time sizes, segments and half precision, with ONNX Runtime as the reference."""

import io

import numpy as np
import pytest
from graphs import agreeing, model_of, session_of
from onnx import helper
from peer import drawing

import opwright as ow
from opwright.frontends.onnx import program
from opwright.frontends.onnx.values import type_of
from opwright.runtime.faults import Faults

normal = drawing()


@pytest.fixture
def traces(monkeypatch):
    """A list that grows whenever a segment is traced."""
    found, finish = [], program._Walk.finish
    monkeypatch.setattr(program._Walk, "finish", lambda walk: found.append(walk) or finish(walk))
    return found


def ints(*values):
    return np.array(values, np.int64)


BRANCH = """g (float[n, 4] x) => (float[?, 4] y) {
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value_float = 0.0>()
    positive = Greater(total, zero)
    h = Tanh(x)
    y = If(positive) <
        then_branch = a () => (float[?, 4] t) { t = Concat<axis = 0>(h, x) },
        else_branch = b () => (float[?, 4] e) <float[1] k = {3.0}> { e = Mul(h, k) }>
}"""
WHILE = """g (float[n] x, int64 most, float limit) => (float[n] last, float[?, n] all) {
    go = Constant<value = bool {1}>()
    last, all = Loop(most, go, x) <body = b (int64 i, bool c, float[n] h) => (bool on, float[n] next, float[n] seen) {
        step = Cast<to = 1>(i)
        seen = Add(h, step)
        next = Add(seen, x)
        top = ReduceMax<keepdims = 0>(next)
        on = Less(top, limit)
    }>
}"""
NESTED_LOOPS = """g (float[n, 4] x) => (float[?, 4] y) {
    shape = Shape(x)
    zero = Constant<value_int = 0>()
    rows = Gather(shape, zero)
    empty = SequenceEmpty()
    parts = Loop(rows, , empty) <body = b (int64 i, bool c, seq(float[4]) s) => (bool on, seq(float[4]) t) {
        on = Identity(c)
        row = Gather(x, i)
        sum = Loop(i, , row) <body = d (int64 j, bool e, float[4] h) => (bool f, float[4] next) {
            f = Identity(e)
            earlier = Gather(x, j)
            next = Add(h, earlier)
        }>
        t = SequenceInsert(s, sum)
    }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(parts)
}"""
SCAN = """g (float[2] start, float[2, n] x) => (float[2] last, float[2, n] all) {
    last, all = Scan(start, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
        body = b (float[2] h, float[2] item) => (float[2] next, float[2] seen) { next = Add(h, item) seen = Neg(next) }>
}"""
SELECTED = """g (float[n] x) => (float[?] y, int64[1] count) {
    zero = Constant<value_float = 0.0>()
    positive = Greater(x, zero)
    places = NonZero(positive)
    picked = Gather(x, places)
    flat = Constant<value_ints = [-1]>()
    row = Reshape(picked, flat)
    count = Shape(row)
    y = Concat<axis = 0>(row, x)
}"""
#: As a speech model makes as many frames as its durations add up to.
FRAMES = """g (int64[n] durations) => (int64[n, ?] y) {
    total = ReduceSum<keepdims = 0>(durations)
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    frames = Range(zero, total, one)
    last = Constant<value_ints = [1]>()
    column = Unsqueeze(durations, last)
    y = Mul(column, frames)
}"""
RESHAPED = """g (float[b, n, 8] x) => (float[b, 2, n, 4] y) {
    front = Shape<end = 2>(x)
    width = Shape<start = 2>(x)
    two = Constant<value_ints = [2]>()
    half = Div(width, two)
    shape = Concat<axis = 0>(front, two, half)
    heads = Reshape(x, shape)
    turned = Transpose<perm = [0, 2, 1, 3]>(heads)
    y = Neg(turned)
}"""


def test_a_branch_on_data(device):
    agreeing(model_of(BRANCH), [{"x": sign * np.abs(normal(3, 4))} for sign in (1, -1, 1)], device)


def test_a_loop_ends_by_its_count_or_its_condition(device):
    ends = [(3, 1e9), (50, 20), (1, 1e9)] + [(20, 1e9)] * (device.kind == "cpu")
    feeds = [{"x": np.ones(3, "f"), "most": np.array(most), "limit": np.array(limit, "f")} for most, limit in ends]
    agreeing(model_of(WHILE), feeds, device)


def test_a_loop_of_no_steps():
    last, steps = session_of(WHILE).run(None, {"x": [1, 2], "most": 0, "limit": 9})
    assert (last.tolist(), steps.shape[0], steps.dtype) == ([1, 2], 0, np.float32)


def test_a_loop_that_cannot_end_is_refused():
    body = "b (int64 i, bool c, float h) => (bool on, float next) { on = Identity(c) next = Neg(h) }"
    with pytest.raises(ow.Error, match="never end"):
        session_of(f'g (float x) => (float y) {{ y = Loop("", "", x) <body = {body}> }}').run(None, {"x": 1})


def test_nested_loops_build_a_sequence():
    agreeing(model_of(NESTED_LOOPS), [{"x": normal(n, 4)} for n in (3, 1, 18)])


def test_a_scan_backward_along_an_inner_axis():
    agreeing(model_of(SCAN), [{"start": normal(2), "x": normal(2, n)} for n in (5, 1, 19)])


def test_functions_with_attributes_defaults_and_calls():
    text = """g (float[n] x) => (float[n] y, float[n] z) { y = local.Outer<slope = 0.25>(x) z = local.Inner(y) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Outer <slope> (x) => (y) { h = local.Inner<alpha: float = @slope>(x) y = Add(h, x) }
    <domain: "local", opset_import: ["" : 18]>
    Inner <alpha: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""
    assert [each.tolist() for each in session_of(text).run(None, {"x": [-4, 4]})] == [[-5, 8], [-2.5, 8]]


def test_sizes_that_depend_on_data(device):
    agreeing(model_of(SELECTED), [{"x": np.array(x, "f")} for x in ([1, -1, 2], [1, 2, 3], [-1, -1, -1])], device)


def test_shape_arithmetic_needs_no_kernel_and_no_new_trace(traces):
    session = agreeing(model_of(RESHAPED), [{"x": normal(b, n, 8)} for b, n in ((2, 5), (3, 7), (5, 6))])
    assert len(traces) == 1
    assert len(session.explain({"x": normal(2, 5, 8)}).kernels) == 1


def test_a_size_from_data_is_open_from_the_first_run(traces):
    session = agreeing(model_of(FRAMES), [{"durations": each} for each in (ints(9, 9, 3), ints(9, 9, 4, 1))])
    assert len(traces) == 2
    assert "2 segments" in session.explain({"durations": ints(9, 9, 3)}).name


def test_a_shape_that_is_an_input_may_change():
    text = "g (float[24] x, int64[2] shape) => (float[?, ?] y) { r = Reshape(x, shape) y = Softmax(r) }"
    shapes = [(2, 12), (3, 8), (4, 6), (1, 24), (-1, 2), (0, 1), (2, 12)]
    agreeing(model_of(text), [{"x": normal(24), "shape": ints(*shape)} for shape in shapes])


def test_indices_are_checked_once_at_the_end(monkeypatch):
    text = """g (int64[n] ids, int64 steps) => (int64[n] y) {
        y = Loop(steps, , ids) <body = b (int64 i, bool c, int64[n] h) => (bool on, int64[n] next) {
            on = Identity(c)
            next = Gather(table, h)
        }>
    }"""
    session = session_of(text, table=np.arange(1, 101))
    waits, wait = [], Faults.raise_any
    monkeypatch.setattr(Faults, "raise_any", lambda faults: waits.append(faults) or wait(faults))
    assert session.run(None, {"ids": [0, 5], "steps": 9})[0].tolist() == [9, 14]
    assert len(waits) == 1
    with pytest.raises(IndexError, match="100"):
        session.run(None, {"ids": [0, 95], "steps": 9})


@pytest.mark.parametrize(
    ("node", "inputs", "opset"),
    [
        ("Squeeze(a, b)", [normal(1, 3, 1), ints()], 18),
        ("Slice(a, b, c, d, e)", [normal(7), ints(3), ints(2**63 - 1), ints(0), ints(-1)], 18),
        ("Slice(a, b, c, d, e)", [normal(7), ints(-99), ints(-200), ints(0), ints(-1)], 18),
        ("Div(a, b)", [ints(-7, 7, -7), ints(2, -2, -2)], 18),
        ("Clip<min = 0.0>(a)", [np.array([np.inf, -1], "f")], 10),
        ("Where(a, b, c)", [np.array([True, False]), np.array(["a"], object), np.array(["é"], object)], 18),
        ("Cast<to = 8>(a)", [np.array([1, 0.1, 1e20, np.nan], "f")], 18),
        ("Range(a, b, c)", [np.array(each, "f") for each in (0, 0.3, 0.1)], 18),
        ("Concat<axis = 1>(a, b)", [normal(2, 0), normal(2, 3)], 18),
    ],
)
def test_corners_on_the_host_and_on_the_device(node, inputs, opset):
    for count in (0, 1, len(inputs)):  # the other inputs are constants
        feed = dict(zip("abcde", inputs[:count]))
        model = model_of(f"g () => () {{ y = {node} }}", opset, **dict(zip("abcde"[count:], inputs[count:])))
        model.graph.input.extend(helper.make_tensor_value_info(k, type_of(x.dtype), x.shape) for k, x in feed.items())
        model.graph.output.append(helper.make_empty_tensor_value_info("y"))
        agreeing(model, [feed])


def test_a_long_chain_of_constants():
    nodes = " ".join(f"c{at + 1} = Add(c{at}, c0)" for at in range(1500))
    session = session_of(f"g (int64 x) => (int64 y) {{ c0 = Constant<value_int = 1>() {nodes} y = Add(x, c1500) }}")
    assert session.run(None, {"x": 1})[0] == 1502


#: Its squares pass float16's range, its mask is float32's least number, and its epsilon is below float16's.
NORM_AND_MASK = """g (float[n, 32] x, float[n, 32] hidden) => (float[n, 32] y) {
    big = MatMul(x, large)
    two = Constant<value_float = 2.0>()
    squares = Pow(big, two)
    last = Constant<value_ints = [-1]>()
    mean = ReduceMean(squares, last)
    epsilon = Constant<value_float = 1e-12>()
    lifted = Add(mean, epsilon)
    root = Sqrt(lifted)
    normed = Div(big, root)
    logits = MatMul(normed, small)
    least = Constant<value_float = -3.4e38>()
    mask = Mul(hidden, least)
    masked = Add(logits, mask)
    y = Softmax(masked)
}"""


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_half_precision_keeps_range_and_types(dtype, tolerance):
    model = model_of(NORM_AND_MASK, large=300 * normal(32, 32), small=normal(32, 32) / 6)
    feed = {"x": normal(4, 32) * [[1], [1], [1], [0]], "hidden": normal(4, 32) > 0}
    feed = {name: x.astype(np.float32) for name, x in feed.items()}
    half = agreeing(model, [feed], tolerance=tolerance, dtype=dtype).run(None, feed)[0]
    assert np.array_equal(half, ow.tensor(half, dtype, device="cpu").numpy())  # it was computed in that dtype


@pytest.mark.parametrize(
    "nodes",
    [
        "big = Mul(h, thousand) small = Div(big, huge) y = Mul(small, thousand)",
        "small = Div(h, thousand) y = Mul(small, huge)",
        "power = Relu(h) floored = Max(power, tiny) y = Log(floored)",
        "like = CastLike(huge, h) big = Mul(h, thousand) small = Div(big, like) y = Mul(small, thousand)",
        "big = Mul(h, thousand) y = BatchNormalization(big, ones, ones, ones, variance)",
    ],
)
def test_half_precision_keeps_numbers_that_it_cannot_hold(nodes):
    numbers = {"thousand": 1e3, "huge": 2e5, "tiny": 1e-10, "ones": [1] * 16, "variance": [1e6] * 16}
    weights = {name: np.array(each, np.float32) for name, each in numbers.items()}
    text = f"g (float[1, 16] x) => (float[1, 16] y) {{ h = MatMul(x, w) {nodes} }}"
    model = model_of(text, w=np.eye(16, dtype=np.float32), **weights)
    agreeing(model, [{"x": np.linspace(-2, 2, 16, dtype=np.float32)[None]}], tolerance=5e-3, dtype="float16")


def test_half_precision_divides_by_any_length():
    text = """g (float[1, 16] x, float[n] z) => (float[1, 16] y) {
        h = MatMul(x, w) size = Size(z) length = Cast<to = 1>(size) y = Div(h, length) }"""
    feeds = [{"x": np.full((1, 16), 3e4, np.float32), "z": np.zeros(n, np.float32)} for n in (3, 200_000)]
    agreeing(model_of(text, w=np.eye(16, dtype=np.float32)), feeds, tolerance=2e-3, dtype="float16")


def exported(module, inputs, axes):
    import torch

    names = [f"x{at}" for at in range(len(inputs))]
    file = io.BytesIO()
    with pytest.warns(Warning):  # this exporter is deprecated, and the newer needs one more package
        torch.onnx.export(module, inputs, file, input_names=names, dynamic_axes=dict(zip(names, axes)), dynamo=False)
    return file.getvalue()


def test_an_exported_decoder_with_a_cache(traces):
    torch = pytest.importorskip("torch", reason="left out: PyTorch is not installed")
    transformers = pytest.importorskip("transformers", reason="left out: transformers is not installed")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes))

        def forward(self, ids, mask, keys, values):
            cache = transformers.DynamicCache()
            cache.update(keys, values, 0)
            positions = mask.cumsum(1)[:, keys.shape[2] :] - 1
            hidden = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)[0]
            return hidden, cache.layers[0].keys, cache.layers[0].values

    def feed(new, past):
        ids = np.arange(new)[None] * 7 + past
        return {
            "x0": ids,
            "x1": np.ones((1, new + past), np.int64),
            "x2": normal(1, 2, past, 8),
            "x3": normal(1, 2, past, 8),
        }

    axes = [{1: "new"}, {1: "all"}, {2: "past"}, {2: "past"}]
    model = exported(Decoder().eval(), tuple(map(torch.from_numpy, feed(3, 4).values())), axes)
    agreeing(model, [feed(6, 0), *(feed(1, past) for past in range(6, 12))])
    assert len(traces) == 2  # the prompt, and all steps


def test_an_exported_network_of_convolutions_and_recurrence():
    torch = pytest.importorskip("torch", reason="left out: PyTorch is not installed")
    torch.manual_seed(0)

    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), torch.nn.GroupNorm(2, 4)
            self.image = torch.nn.Sequential(*layers, torch.nn.MaxPool2d(2), torch.nn.Upsample(scale_factor=1.5))
            self.line = torch.nn.LSTM(4, 8, bidirectional=True)

        def forward(self, x):
            return self.line(self.image(x).mean(2).permute(2, 0, 1))[0].log_softmax(-1)

    model = exported(Reader().eval(), (torch.ones(1, 3, 8, 12),), [{2: "height", 3: "width"}])
    agreeing(model, [{"x0": normal(1, 3, *size)} for size in ((8, 12), (10, 18), (14, 22))])
