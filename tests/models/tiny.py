"""A small random Llama in a safetensors folder, with one token for each byte."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

#: A prompt and SmolLM2's greedy continuation, which is checked against `transformers`.
SMOL_PROMPT, SMOL_TEXT, SMOL_TOKENS = "The capital of France is", " Paris. Paris is the largest", 6
END, END_ID = "<end>", 256
TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"
SETTINGS = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": END_ID + 1,
    "max_position_embeddings": 1200,
    "eos_token_id": END_ID,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 300}


def write_tokenizer(folder):
    vocabulary = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))


def shapes(settings):
    width, ffn, vocabulary = (settings[key] for key in ("hidden_size", "intermediate_size", "vocab_size"))
    head = settings.get("head_dim", width // settings["num_attention_heads"])
    queries, keys = head * settings["num_attention_heads"], head * settings["num_key_value_heads"]
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {f"self_attn.{part}_proj": (queries if part == "q" else keys, width) for part in "qkv"}
    layer["self_attn.o_proj"] = (width, queries)
    if settings["model_type"] == "qwen3":
        layer |= {f"self_attn.{part}_norm": (head,) for part in "qk"}
    layer |= {"mlp.gate_proj": (ffn, width), "mlp.up_proj": (ffn, width), "mlp.down_proj": (width, ffn)}
    if experts := settings.get("num_local_experts") if settings["model_type"] == "mixtral" else None:
        for part in ("gate", "up", "down"):
            shape = layer.pop(f"mlp.{part}_proj")
            layer |= {f"mlp.experts.{number}.{part}_proj": shape for number in range(experts)}
        layer["mlp.gate"] = (experts, width)
    found = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width), "model.norm": (width,)}
    for number in range(settings["num_hidden_layers"]):
        found |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    if settings.get("tie_word_embeddings"):
        del found["lm_head"]
    biased = "qkvo" if settings.get("attention_bias") else "qkv" if settings["model_type"] == "qwen2" else ""
    biased = [f".{part}_proj" for part in biased]
    biases = {f"{name}.bias": shape[:1] for name, shape in found.items() if name.endswith(tuple(biased))}
    return {f"{name}.weight": shape for name, shape in found.items()} | biases


def random_weight(rng, shape):
    """Large enough that attention is sharp and the likeliest token stands out, so that a fault changes the text."""
    values = rng.standard_normal(shape) * 1.5 / shape[-1] ** 0.5 if len(shape) == 2 else rng.uniform(0.5, 1.5, shape)
    return values.astype(np.float32)


def write_model(folder, **changes):
    settings, rng = SETTINGS | changes, np.random.default_rng(0)
    (folder / "config.json").write_text(json.dumps(settings))
    weights = {name: random_weight(rng, shape) for name, shape in shapes(settings).items()}
    for name in weights:
        weights[name] *= 3 if "q_proj" in name else 1  # else a long context averages out, and one token repeats
    save_file(weights, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def write_experts(folder, **changes):
    return write_model(folder, **{"model_type": "mixtral", "num_local_experts": 4} | changes)


def prose(length):
    """Text of this many tokens."""
    return "".join(np.random.default_rng(length).choice(list("abcdefghij klmnop."), length))


def finished(generation):
    """The tokens of a generation that has run to its end."""
    for _ in generation:
        pass
    return generation.tokens
