"""A small random model of each architecture, as transformers builds and saves it."""

from typing import NamedTuple

import numpy as np
from families import write_vocabulary
from tiny import SETTINGS, random_weight

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.5}
QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 32}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32, "head_dim": 32}
QWEN3_5 |= {"linear_value_head_dim": 32, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN3_5 |= {"mtp_num_hidden_layers": 1}
QWEN3_5_MOE = QWEN3_5 | QWEN3_MOE | {"shared_expert_intermediate_size": 64}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.4, 1.5, 2.0], "long_factor": [1.0, 1.5, 3.0, 5.0, 9.0, 20.0]}
GPT_OSS = EXPERTS | {"head_dim": 32, "sliding_window": 21}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
UNUSUAL_GPT_OSS = {"layer_types": ["full_attention", "sliding_attention"], "swiglu_limit": 1.0, "swiglu_alpha": 1.2}
#: A local layer, then a global one. llama.cpp's converter cuts Gemma's embedding to the tokenizer's size.
GEMMA = {"vocab_size": 424, "head_dim": 32, "sliding_window": 21}
GEMMA["layer_types"] = ["sliding_attention", "full_attention"]
GEMMA2 = GEMMA | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 9.0}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 900, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA3 |= {"num_hidden_layers": 6, "layer_types": None}  # the converter keeps only the usual pattern
GEMMA3["final_logit_softcapping"] = 7.0  # llama-perplexity saves no logit that is 16 below the largest
GEMMA4 = GEMMA | {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 424}
GEMMA4_SMALL = GEMMA4 | {"num_hidden_layers": 4, "layer_types": GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True, "final_logit_softcapping": 9.0}
GEMMA4_MOE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE |= {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
DEEPSEEK = {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
DEEPSEEK |= {"v_head_dim": 24, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "n_shared_experts": 2}
DEEPSEEK |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
DEEPSEEK |= {"routed_scaling_factor": 2.5, "rms_norm_eps": 1e-6}
MSCALE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 10.0, "original_max_position_embeddings": 120}
MSCALE |= {"mscale": 0.707, "mscale_all_dim": 0.707}
MISTRAL3 = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 24.0, "original_max_position_embeddings": 50}
MISTRAL3 |= {"beta_fast": 4.0, "beta_slow": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}


class Variant(NamedTuple):
    model_type: str
    settings: dict
    #: Words of the refusal, if `convert` must refuse it.
    unconvertible: str | None = None
    #: False if llama.cpp does not compute what transformers does, as where it ignores a window.
    in_llama_cpp: bool = True
    #: True if the converter writes tensors that the llama.cpp of the tests is too old for. It then runs our file.
    converter_is_newer: bool = False


VARIANTS = {
    "llama": Variant("llama", {"attention_bias": True}),
    "mistral": Variant("mistral", {"sliding_window": 21}, in_llama_cpp=False),
    "mixtral": Variant("mixtral", EXPERTS),
    "qwen3 moe": Variant("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3 moe, a dense layer": Variant("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}, "no dense layers"),
    "qwen3.5": Variant("qwen3_5_text", QWEN3_5, converter_is_newer=True),
    "qwen3.5 moe": Variant("qwen3_5_moe_text", QWEN3_5_MOE, converter_is_newer=True),
    "granite": Variant("granite", GRANITE | {"tie_word_embeddings": True}),
    "granite moe": Variant("granitemoe", GRANITE | EXPERTS),
    "granite moe, shared": Variant("granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 32}),
    "phi3": Variant("phi3", {"sliding_window": 21}, in_llama_cpp=False),
    "phi4, LongRoPE": Variant("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 140}),
    "gpt-oss": Variant("gpt_oss", GPT_OSS, in_llama_cpp=False),
    "gpt-oss, truncated YaRN": Variant("gpt_oss", GPT_OSS | {"rope_parameters": YARN}),
    "gpt-oss, other settings": Variant("gpt_oss", GPT_OSS | UNUSUAL_GPT_OSS, "layer_types"),
    "gemma2": Variant("gemma2", GEMMA2),
    "gemma3": Variant("gemma3_text", GEMMA3),
    "gemma4, layer inputs and shared KV": Variant("gemma4_text", GEMMA4_SMALL),
    "gemma4 moe": Variant("gemma4_text", GEMMA4_MOE),
    "deepseek v3": Variant(
        "deepseek_v3", DEEPSEEK | {"q_lora_rank": 32, "scoring_func": "sigmoid", "rope_parameters": MSCALE}
    ),
    "deepseek v2": Variant(
        "deepseek_v2",
        DEEPSEEK
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "attention_bias": True}
        | {"rope_parameters": MSCALE | {"mscale": 1.3}},
        "llama.cpp reads no RoPE scaling but",
    ),
    "smollm3": Variant("smollm3", {"num_hidden_layers": 4}),
    "mistral3": Variant("ministral3", {"head_dim": 32, "rope_parameters": MISTRAL3}),
}
COMMON = SETTINGS | {"vocab_size": 448, "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}


def write_variant(folder, name):
    """Returns transformers' model. Its own start has biases of 0 and norms of 1, which would hide faults."""
    import torch
    import transformers

    variant = VARIANTS[name]
    config = transformers.AutoConfig.for_model(**(COMMON | variant.settings | {"model_type": variant.model_type}))
    peer = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    rng = np.random.default_rng(0)
    scalars = [(key, buffer) for key, buffer in peer.named_buffers() if key.endswith("layer_scalar")]
    for key, parameter in [*peer.named_parameters(), *scalars]:
        shape = tuple(parameter.shape)
        flat = shape if len(shape) < 3 else (int(np.prod(shape[:-1])), shape[-1])
        is_centred = "norm.weight" in key and not parameter.any()  # it is stored less 1
        parameter.data = torch.from_numpy(random_weight(rng, flat).reshape(shape) - is_centred)
        if key.endswith("A_log"):  # so that a recurrence remembers from a few tokens to hundreds
            parameter.data *= -4
    for buffer_name, buffer in peer.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.from_numpy(rng.normal(0, 0.2, buffer.shape)))
    peer.save_pretrained(folder)
    write_vocabulary(folder, "llama-bpe")
    return peer
