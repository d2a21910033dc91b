"""What test_architectures.py leaves out of Gemma: its files as they are published, its range, and its shared cache."""

import copy
import json

import numpy as np
import pytest
from architectures import write_variant
from safetensors.numpy import load_file, save_file
from test_architectures import PROMPT, assert_close, peer_logits

import opwright as ow
from opwright.bench.configs import SHAPES
from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.llm.checkpoint import open_checkpoint
from opwright.models.llm.feeds import Part
from opwright.models.llm.plans import Output
from opwright.models.llm.reading import from_config

SMALL = "gemma4, layer inputs and shared KV"


def layers(**settings):
    return from_config(Fields(settings, "config.json"))[0].layers


@pytest.mark.parametrize("name", [name for name in SHAPES if name.startswith("gemma")])
def test_the_older_keys_mean_what_they_mean_to_transformers(name):
    """It fills in the defaults, and saves them in today's form."""
    import transformers

    older = SHAPES[name] | ({"rope_local_base_freq": 2e4} if name.startswith("gemma-3") else {})
    config = transformers.AutoConfig.for_model(**copy.deepcopy(older))
    assert layers(**older) == layers(**json.loads(config.to_json_string(use_diff=False)))


@pytest.mark.parametrize(
    ("name", "wrapper", "prefix", "others"),
    [
        ("gemma3", "gemma3", "language_model.model.", ["vision_tower.a", "multi_modal_projector.b"]),
        (SMALL, "gemma4", "model.language_model.", ["model.audio_tower.a", "model.embed_vision.b"]),
        (SMALL, "gemma4", "model.language_model.", ["model.language_model.layers.2.self_attn.k_proj.weight"]),
    ],
)
def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path, name, wrapper, prefix, others):
    write_variant(tmp_path, name)
    alone = open_checkpoint(tmp_path)
    expected = {key: weight.read().tobytes() for key, weight in alone.weights.items()}
    tensors = {prefix + key.removeprefix("model."): x for key, x in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {key: np.ones(3, np.float32) for key in others}, tmp_path / "model.safetensors")
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text}))
    whole = open_checkpoint(tmp_path)
    assert whole.architecture.layers == alone.architecture.layers
    assert {key: weight.read().tobytes() for key, weight in whole.weights.items()} == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "another activation"),
        ({"use_bidirectional_attention": "all"}, "bidirectional"),
        ({"num_kv_shared_layers": 26}, "num_kv_shared_layers is 26"),
        ({"per_layer_config": {"05": {"head_dim": 512}}}, "per_layer_config is"),
        ({"layer_types": ["full_attention"]}, "layer_types is"),
        ({"num_key_value_heads": 3}, "a divisor of the 8 heads"),
        ({"enable_moe_block": True}, "num_experts is missing"),
    ],
)
def test_settings_that_cannot_be_followed(settings, message):
    with pytest.raises(ModelError, match=message):
        layers(**{"model_type": "gemma4_text"} | settings)


def assert_nothing_overflows(folder, device, **options):
    """The residual stream, a norm's output, and all within the feed-forward network are far above 65,504."""
    peer = write_variant(folder, "gemma3")
    for layer in peer.model.layers:
        for norm in (layer.post_attention_layernorm, layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm):
            norm.weight.data *= 1e6
    peer.save_pretrained(folder)
    sequence = ow.models.load(folder, device, **options).sequence()
    found = np.stack([sequence.feed(PROMPT[:60]), sequence.feed(PROMPT[60:61])])
    assert_close(found, peer_logits(peer, PROMPT[:61])[-2:], 0.1 if options.get("quantize") else 0.01)


def test_float16_weights_leave_the_activations_their_range(tmp_path):
    assert_nothing_overflows(tmp_path, "cpu", dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "q8_0"}], ids=str)
def test_nothing_overflows_on_any_device(tmp_path, device, options):
    assert_nothing_overflows(tmp_path, device, **options)


@pytest.mark.parametrize("devices", [["cpu"], pytest.param(["opencl", "cpu"], marks=pytest.mark.slow)], ids=str)
def test_layers_that_share_a_cache_take_the_last_tokens_of_a_batch(tmp_path, devices):
    """The step has its sequences in order of size, and its output in the order given."""
    peer = write_variant(tmp_path, SMALL)
    runner = ow.models.load(tmp_path, devices, split=[1] * len(devices))._runner
    texts = [PROMPT[:30], PROMPT[30:31], PROMPT[40:57], PROMPT[60:85]]
    contexts = [runner.context() for _ in texts]
    for context, tokens in zip(contexts, texts):
        context.extend(tokens)
    found = runner.step([Part(context, context.pending) for context in contexts], Output("logits")).numpy()
    assert_close(found[: len(texts)], np.stack([peer_logits(peer, tokens)[-1] for tokens in texts]))
