"""Logits and greedy tokens, against those of `transformers` in float32."""

import numpy as np
import pytest
from tiny import (
    LLAMA3,
    SETTINGS,
    SMOL_PROMPT,
    SMOL_TEXT,
    SMOL_TOKENS,
    YARN,
    finished,
    prose,
    random_weight,
    write_tokenizer,
)

import opwright as ow

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

YARN_OPTIONS = {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
VARIANTS = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "llama 3 RoPE": ("llama", {"rope_parameters": LLAMA3}),
    "mistral, window": ("mistral", {"sliding_window": 21, "head_dim": 24}),
    "qwen2, one windowed layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2, YaRN": ("qwen2", {"rope_parameters": YARN}),
    "qwen2, YaRN with options": ("qwen2", {"rope_parameters": YARN | YARN_OPTIONS}),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
}


def peer_logits(peer, tokens):
    with torch.no_grad():
        return peer(torch.tensor([tokens])).logits[0].float().numpy()


def assert_agree(model, peer, prompt, count, bound):
    """If each token is the peer's likeliest after those before it, then the peer's greedy text is the same."""
    tokens = model.tokenize(prompt)
    answer = finished(model.generate(prompt, count, chat=False, ignore_eos=True))
    expected = peer_logits(peer, tokens + answer)
    difference = abs(model.logits(tokens + answer) - expected).max() / abs(expected).max()
    print(f"largest difference over largest logit: {difference:.1e}")
    assert difference < bound
    assert len(answer) == count and answer == expected[len(tokens) - 1 : -1].argmax(-1).tolist()


def test_smollm2(smol):
    peer = transformers.AutoModelForCausalLM.from_pretrained(smol.path, dtype=torch.float32)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(smol.path), ow.models.load(smol.path, "cpu")
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert model.tokenize(prompt) == tokenizer.encode(prompt)
    assert_agree(model, peer, prompt, 32, 1e-3)
    assert finished(model.generate(messages, 4)) == finished(model.generate(prompt, 4, chat=False))
    known = tokenizer.encode(SMOL_PROMPT + SMOL_TEXT)
    assert tokenizer.decode(peer_logits(peer, known[:-1])[-SMOL_TOKENS:].argmax(-1)) == SMOL_TEXT


def test_smollm2_in_bfloat16_is_no_less_accurate_than_transformers(smol):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = ow.models.load(smol.path, "cpu", dtype="bfloat16")
    tokens = model.tokenize(SMOL_PROMPT + SMOL_TEXT)
    exact, theirs = (peer_logits(load(smol.path, dtype=dtype), tokens) for dtype in (torch.float32, torch.bfloat16))
    errors = [np.linalg.norm(found - exact) / np.linalg.norm(exact) for found in (model.logits(tokens), theirs)]
    print("errors in norm, ours and theirs:", *errors)
    assert errors[0] <= errors[1]


@pytest.mark.slow
def test_granite_moe():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model, tokenizer = ow.models.load(name, "cpu"), transformers.AutoTokenizer.from_pretrained(name)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert model.tokenize(prompt) == tokenizer.encode(prompt)
    assert_agree(model, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt, 48, 1e-3)
    assert finished(model.generate(messages, 4)) == finished(model.generate(prompt, 4, chat=False))


@pytest.mark.parametrize("name", VARIANTS)
def test_small_random_models(name, tmp_path):
    kind, changes = VARIANTS[name]
    config = transformers.AutoConfig.for_model(**(SETTINGS | changes | {"model_type": kind}))
    peer, rng = transformers.AutoModelForCausalLM.from_config(config).eval(), np.random.default_rng(0)
    for parameter in peer.parameters():  # its own start has biases of 0 and norms of 1, which would hide faults
        parameter.data = torch.from_numpy(random_weight(rng, tuple(parameter.shape)))
    peer.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert_agree(ow.models.load(tmp_path, "cpu"), peer, prose(600 if "window" in name else 100), 12, 1e-4)
