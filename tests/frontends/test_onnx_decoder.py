"""A language model in the form that ONNX Runtime GenAI's builder writes, step by step with its KV cache."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from peer import assert_close, drawing, peer_session

import opwright as ow

TEXT = """
    <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
    decoder (
        int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
        float[batch, 2, past, 16] past_key, float[batch, 2, past, 16] past_value
    ) => (float[batch, tokens, 50] logits, float[batch, 2, total, 16] key, float[batch, 2, total, 16] value)
    <int64[1] one = {1}, int64 second = {1}> {
        count = ReduceSum(attention_mask, one)
        last = Sub(count, one)
        lengths = Cast <to = 6> (last)
        shape = Shape(attention_mask)
        width = Gather(shape, second)
        total = Cast <to = 6> (width)
        x = Gather(table, input_ids)
        normed = SimplifiedLayerNormalization <epsilon = 1e-5> (x, first_norm)
        qkv = com.microsoft.MatMulNBits <K = 64, N = 128, bits = 4, block_size = 32> (normed, codes, scales)
        heads, key, value = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1> (
            qkv, "", "", past_key, past_value, lengths, total, cos, sin
        )
        mixed = MatMul(heads, mixing)
        h, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, mixed, second_norm)
        gate = Sigmoid(h)
        gated = Mul(h, gate)
        y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (sum, gated, first_norm)
        logits = MatMul(y, head)
    }"""


def decoder():
    normal = drawing()
    angles = np.arange(64, dtype=np.float32)[:, None] * np.geomspace(1, 1e-3, 8, dtype=np.float32)
    weights = {"table": normal(50, 64), "first_norm": normal(64), "second_norm": normal(64), "head": normal(64, 50)}
    weights |= {"codes": np.random.default_rng(0).integers(0, 256, (128, 2, 16), np.uint8), "scales": normal(256) / 40}
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles), "mixing": normal(64, 64) / 8}
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model.SerializeToString()


def generate(device, batch):
    """Compares each step, and yields its length. Each side keeps its own cache."""
    sessions = ow.onnx.InferenceSession(decoder(), device=device), peer_session(decoder())
    ids = np.random.default_rng(0).integers(0, 50, (batch, 5))
    results = [[None, *np.zeros((2, batch, 2, 0, 16), np.float32)]] * 2
    for total in range(5, 12):
        feed = {"input_ids": ids, "attention_mask": np.ones((batch, total), np.int64)}
        results = [
            session.run(None, feed | {"past_key": key, "past_value": value})
            for session, (_, key, value) in zip(sessions, results)
        ]
        assert_close(*results, tolerance=1e-3)
        ids = results[1][0][:, -1:].argmax(-1)
        yield total


@pytest.mark.parametrize("batch", [1, 3])
def test_one_plan_serves_the_steps_after_the_prompt(batch, monkeypatch):
    traces, attention = [], ow.attention
    monkeypatch.setattr(ow, "attention", lambda *args, **options: traces.append(1) or attention(*args, **options))
    counts = [len(traces) for _ in generate("cpu", batch)]
    assert 0 < counts[0] < counts[1] == counts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 3])
def test_on_each_device(device, batch):
    assert list(generate(device, batch))[-1] == 11
