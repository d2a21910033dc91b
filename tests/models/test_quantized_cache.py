"""A KV cache in q8_0: its rows move without loss, a step never copies it, and each kind of layer can use it."""

import numpy as np
import pytest
from architectures import VARIANTS, write_variant
from numpy.testing import assert_array_equal
from tiny import SMOL_PROMPT, SMOL_TEXT, SMOL_TOKENS, write_model

import opwright as ow
from opwright import backends
from opwright.models.llm import storage
from opwright.models.llm.state import BLOCK, NOWHERE, Paged, Recurrent, Shared
from opwright.models.llm.step import SEQUENCE_FIELDS, Layout, Step

TOKENS = np.random.default_rng(0).integers(3, 250, 140).tolist()
#: A variant with each kind of state, and the settings that give it heads of whole blocks. None has experts, whose
#: choice a small error could change.
LAYERS = {
    "windows": ("gemma2", {}),
    "shared KV": ("gemma4, layer inputs and shared KV", {"head_dim": 32, "global_head_dim": 64}),
    "latent": ("deepseek v3", {"qk_rope_head_dim": 32, "first_k_dense_replace": 2}),
    "recurrent": ("qwen3.5", {}),
}


def filled(rows, dtype, device):
    state = storage.new_state(rows.shape, dtype, device)
    ow.write_rows(state, ow.tensor(rows, "float32", device), np.arange(rows.shape[1], dtype=np.int32), axis=1)
    return state


def bits(state):
    return state.value.numpy().view(np.uint32)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_growing_keeps_blocks_of_every_scale(device, monkeypatch):
    monkeypatch.setattr(storage, "_PIECE", 3000)
    rng = np.random.default_rng(0)
    scales = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)[:, None]
    blocks = rng.uniform(-1, 1, (len(scales), 32))
    blocks *= 127 * scales / abs(blocks).max(-1, keepdims=True)
    old = filled(blocks.reshape(2, -1, 64), "q8_0", device)
    count = old.shape[1]
    new = storage.new_state((2, count + BLOCK, 64), "q8_0", device)
    storage.keep_rows(new, old, count, axis=1)
    assert relative_error(old.value.numpy().reshape(blocks.shape), blocks) < 0.01
    assert_array_equal(bits(new)[:, :count], bits(old))
    assert not bits(new)[:, count:].any()


@pytest.mark.parametrize("dtype", ["q8_0", "float16"])
def test_a_compiled_copy_moves_rows_exactly_and_touches_no_others(device, one_driver, dtype):
    states = [filled(rows, dtype, device) for rows in np.random.default_rng(0).normal(size=(2, 3, 2 * BLOCK, 96))]
    expected = np.stack([bits(state) for state in states])
    expected[:, :, 20:59] = expected[:, :, 3:42].copy()

    @ow.compile
    def copy(sources, places):
        for state in states:
            storage.copy_rows(state, sources, places)

    copy(*(ow.tensor(rows, "int32", device) for rows in ([*range(3, 43)], [*range(20, 59), NOWHERE])))
    assert_array_equal([bits(state) for state in states], expected)


@pytest.mark.parametrize("dim", [64, 128, 576])
def test_the_memory_is_about_half_of_float16(device, dim):
    small, large = (storage.new_state((2, BLOCK, dim), dtype, device).value for dtype in ("q8_0", "float16"))
    assert 0 <= small.nbytes - storage.element_bytes("q8_0") * small.size < 16 * 2 * BLOCK
    assert small.nbytes <= 0.625 * large.nbytes


def assert_no_copy(device, groups):
    """The temporary memory of a layer's write and attention is a fraction of one byte for each key's element."""
    layout = Layout(groups, (None,))
    sequences, blocks, dim = sum(count for count, _ in groups), 512, 64
    states = [storage.new_state((1, blocks * BLOCK, dim), "q8_0", backends.find_device("cpu")) for _ in range(2)]
    states = [ow.State(state.value.to(device)) for state in states]

    def layer(q, k, v, feed, tables):
        step = Step(layout, feed, tables, "float32", False, None)
        return step.attend(q, *step.write(states, (k, v), None), None)

    floats = [np.zeros((layout.rows, heads, dim), np.float32) for heads in (2, 1, 1)]
    feed = np.zeros(layout.row_fields * layout.rows + SEQUENCE_FIELDS * sequences, np.int32)
    arrays = (*floats, feed, np.zeros((1, sequences, blocks), np.int32))
    explanation = ow.compile(layer).explain(*(ow.tensor(x, device=device) for x in arrays))
    assert explanation.arena_bytes < blocks * BLOCK * dim // 4
    assert sum("attention" in kernel.template for kernel in explanation.kernels) == len(groups)
    return explanation


@pytest.mark.parametrize("groups", [((1, 1),), ((4, 1), (1, 32))], ids=["decode", "decode and a prompt"])
def test_a_step_does_not_copy_the_cache(device, groups):
    assert_no_copy(device, groups)


@pytest.mark.parametrize("limits", [{}, {"wgmma": False}, {"wgmma": False, "mma_sync": False, "mma_registers": False}])
def test_tensor_cores_do_not_copy_the_cache(limits):
    pytest.importorskip("cuda.bindings")
    from backends.simulator import simulated

    explanation = assert_no_copy(simulated(90, **limits), ((4, 1), (1, 32)))
    assert "tile attention" in [kernel.template for kernel in explanation.kernels]


def prefill_then_decode(model):
    """The logits after a prompt and after each further token, on a fork that shares a partly filled block."""
    trunk = model.sequence()
    logits = [trunk.feed(TOKENS[:122])]
    branch = trunk.fork()
    return np.stack(logits + [branch.feed([token]) for token in TOKENS[122:]])


def assert_as_rounded_floats(folder, device, monkeypatch):
    """Against a float32 cache that is given rounded rows. Tensor cores round further, which changes some codes."""
    found = prefill_then_decode(ow.models.load(folder, device, cache_dtype="q8_0"))
    write = Step.write

    def write_rounded(step, states, parts, window):
        return write(step, states, [ow.dequantize(ow.quantize(part, "q8_0")) for part in parts], window)

    monkeypatch.setattr(Step, "write", write_rounded)
    expected = prefill_then_decode(ow.models.load(folder, "cpu", cache_dtype="float32"))
    assert relative_error(found, expected) < (0.03 if device.kind == "gpu" else 0.003)


def test_a_model_computes_with_the_rounded_rows(tmp_path, monkeypatch, device, one_driver):
    assert_as_rounded_floats(write_model(tmp_path, head_dim=32), device, monkeypatch)


@pytest.mark.parametrize("kind", LAYERS)
def test_each_kind_of_layer(tmp_path, monkeypatch, kind):
    pytest.importorskip("transformers")
    name, changes = LAYERS[kind]
    monkeypatch.setitem(VARIANTS, name, VARIANTS[name]._replace(settings=VARIANTS[name].settings | changes))
    write_variant(tmp_path, name)
    assert_as_rounded_floats(tmp_path, ow.device("cpu"), monkeypatch)


def test_a_real_model_says_the_same(smol):
    model = ow.models.load(smol.path, "cpu", cache_dtype="q8_0")
    assert "".join(model.generate(SMOL_PROMPT, SMOL_TOKENS, chat=False)) == SMOL_TEXT


def test_only_paged_rows_must_be_whole_blocks():
    storage.check_cache_dtype([Recurrent(((3, 7),)), Paged(2, (96, 32)), Shared(1)], "q8_0")
    storage.check_cache_dtype([Paged(2, (80, 80))], "bfloat16")
    with pytest.raises(ValueError, match=r"cache_dtype is 'q8_0'.* multiple of 32.* is 80"):
        storage.check_cache_dtype([Paged(2, (64, 64)), Paged(2, (64, 80))], "q8_0")


@pytest.mark.parametrize(("dtype", "words"), [("q8_0", "multiple of 32.* is 16"), ("q4_0", "q8_0")])
def test_load_refuses_a_dtype_that_cannot_serve(tmp_path, dtype, words):
    with pytest.raises(ValueError, match=f"cache_dtype.*{words}"):
        ow.models.load(write_model(tmp_path), "cpu", cache_dtype=dtype)
