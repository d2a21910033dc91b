"""Qwen3.5 beyond the table of architectures: recurrent state in the runner, and its files as they are saved."""

import json

import numpy as np
import pytest
from architectures import COMMON, QWEN3_5, write_variant
from safetensors.numpy import load_file, save_file
from test_architectures import PROMPT, assert_close, peer_logits

import opwright as ow
from opwright.errors import ModelError
from opwright.models.formats.derived import Derived, in_float32, reordered_columns
from opwright.models.llm.checkpoint import open_checkpoint
from opwright.models.llm.context import Span
from opwright.models.llm.feeds import Part
from opwright.models.llm.plans import Output

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The model as the text part of a multimodal checkpoint, with a tower and a layer for multi-token prediction."""
    folder = tmp_path_factory.mktemp("qwen3.5")
    peer = write_variant(folder, "qwen3.5")
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": {}, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model."): each for name, each in tensors.items()}
    tensors |= {name: np.ones((2, 2), "f4") for name in ("mtp.fc.weight", "model.visual.pos_embed.weight")}
    save_file(tensors, folder / "model.safetensors")
    return ow.models.load(folder, "cpu"), peer


def test_a_ragged_batch_keeps_each_sequence_apart(pair):
    """Three decode, two of them from one slot, and a fourth pads their group. A prompt is padded beside them."""
    model, peer = pair
    runner = model._runner
    first, other, prompt = (runner.context() for _ in range(3))
    for context, tokens in ((first, PROMPT[:9]), (other, PROMPT[20:31])):
        context.extend(tokens)
        runner.last(context, "logits")
    contexts = [first, prompt, first.fork(), other]
    for number in range(3):
        for at, context in enumerate(contexts):
            context.extend(PROMPT[at + number :][: 2 + 5 * number if context is prompt else 1])
        logits = runner.step([Part(context, context.pending) for context in contexts], Output("logits")).numpy()
        for found, context in zip(logits, contexts):
            assert_close(found, peer_logits(peer, context.tokens)[-1])


def test_a_chat_goes_on_from_a_snapshot_when_a_turn_is_rewritten(pair):
    model, _ = pair
    chat = model.chat()
    for question in ("What is JSON, and what is it for?", "And an object?", "Why?"):
        messages = [*chat.messages, {"role": "user", "content": question}]
        turn = chat.send(question, 20)
        cached = chat._context.cached
        assert "".join(turn) == "".join(model.generate(messages, 20))
        assert (cached > 0) == (len(messages) > 1)
        chat.messages[-1]["content"] = "Other words."


def test_the_sections_of_rope_follow_an_image(pair):
    model, peer = pair
    tokens = PROMPT[:14]
    embeddings = np.random.default_rng(0).normal(size=(6, COMMON["hidden_size"])).astype("f4")
    grid = np.indices((1, 2, 3)).reshape(3, -1)
    context = model._runner.context()
    context.become(tokens, [Span(4, ow.tensor(embeddings, device="cpu"), "image", grid)])
    positions = np.hstack([np.tile(np.arange(4), (3, 1)), 4 + grid, np.tile(np.arange(7, 11), (3, 1))])
    with torch.no_grad():
        x = peer.get_input_embeddings()(torch.tensor([tokens]))
        x[0, 4:10] = torch.from_numpy(embeddings)
        expected = peer(inputs_embeds=x, position_ids=torch.from_numpy(positions)[:, None], use_cache=False).logits
    assert_close(model._runner.last(context, "logits"), expected[0, -1].numpy())


@pytest.mark.parametrize(
    "change",
    [
        {"linear_num_key_heads": 4},
        {"linear_conv_kernel_dim": 17},
        {"layer_types": ["linear_attention"] * 2},
        {"layer_types": ["sliding_attention"] * 3},
        {"rope_parameters": {"mrope_section": [2, -1, 1]}},
        {"rope_parameters": {"mrope_section": "211"}},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(COMMON | QWEN3_5 | {"model_type": "qwen3_5_text"} | change))
    save_file({"x": np.ones(1, "f4")}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=next(iter(change))):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(("run", "dtype"), [(32, "q8_0"), (16, "float32")])
def test_columns_move_as_whole_blocks_where_they_can(run, dtype):
    blocks = ow.to_blocks(ow.tensor(np.random.default_rng(0).normal(size=(3, 96)), "float32", "cpu"), "q8_0")
    weight = Derived("q8_0", (3, 96), (), lambda start, stop: blocks.reshape(3, -1)[start:stop])
    order = np.arange(96).reshape(-1, run)[::-1].ravel()
    moved = reordered_columns(weight, order)
    assert moved.dtype == dtype
    np.testing.assert_array_equal(in_float32(moved).read(), in_float32(weight).read()[:, order])
