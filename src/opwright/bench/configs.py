"""The settings of well-known language models, as their config.json has them."""

from typing import Any

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)


def _config(model_type: str, sizes: tuple[int, ...], tied: bool, **others: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), "tie_word_embeddings": tied, **others}


_LLAMA_3 = {"rms_norm_eps": 1e-5, "rope_theta": 5e5}
_LLAMA_3_2 = _LLAMA_3 | {
    "original_max_position_embeddings": 8192,
    "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4},
}
_LLAMA_3_1 = _LLAMA_3_2 | {
    "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
}
_GEMMA_3 = {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}}

#: For each mix, its name in `convert`, whose choice of types is llama.cpp's. In the last the experts are MXFP4.
MIXES = {"q4_0": "q4_0", "q4_k_m": "q4_k_m", "q8_0": "q8_0", "f16": "float16", "bf16": "bfloat16", "mxfp4": "q8_0"}
SHAPES = {
    "smollm2-135m": _config("llama", (30, 576, 9, 3, 1536, 49152, 8192), True, rms_norm_eps=1e-5, rope_theta=1e5),
    "llama-3.2-1b": _config("llama", (16, 2048, 32, 8, 8192, 128256, 131072), True, **_LLAMA_3_2),
    "llama-3.2-3b": _config("llama", (28, 3072, 24, 8, 8192, 128256, 131072), True, **_LLAMA_3_2),
    "llama-3-8b": _config("llama", (32, 4096, 32, 8, 14336, 128256, 8192), False, **_LLAMA_3),
    "llama-3.1-8b": _config("llama", (32, 4096, 32, 8, 14336, 128256, 131072), False, **_LLAMA_3_1),
    "mixtral-8x7b": _config("mixtral", (32, 4096, 32, 8, 14336, 32000, 32768), False),
    "gemma-2-9b": _config("gemma2", (42, 3584, 16, 8, 14336, 256000, 8192), True),
    "gemma-3-1b": _config("gemma3_text", (26, 1152, 4, 1, 6912, 262144, 32768), True, sliding_window=512),
    "gemma-3-4b": _config("gemma3_text", (34, 2560, 8, 4, 10240, 262208, 131072), True, **_GEMMA_3),
    "gemma-3-12b": _config("gemma3_text", (48, 3840, 16, 8, 15360, 262208, 131072), True, **_GEMMA_3),
    "gemma-4-e2b": _config(
        "gemma4_text",
        (35, 1536, 8, 1, 6144, 262144, 131072),
        True,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "gemma-4-26b-a4b": _config(
        "gemma4_text",
        (30, 2816, 16, 8, 2112, 262144, 262144),
        True,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
    ),
    "qwen3-30b-a3b": _config(
        "qwen3_moe",
        (48, 2048, 32, 4, 6144, 151936, 40960),
        False,
        head_dim=128,
        rope_theta=1e6,
        num_experts=128,
        norm_topk_prob=True,
    ),
    "gpt-oss-20b": _config("gpt_oss", (24, 2880, 64, 8, 2880, 201088, 131072), False, num_local_experts=32),
    "qwen3.5-4b": _config("qwen3_5_text", (32, 2560, 16, 4, 9216, 248320, 262144), True, rope_theta=1e7),
    "qwen3.5-9b": _config("qwen3_5_text", (32, 4096, 16, 4, 12288, 248320, 262144), False, rope_theta=1e7),
    "qwen3.5-35b-a3b": _config("qwen3_5_moe_text", (40, 2048, 16, 2, 512, 248320, 262144), False, rope_theta=1e7),
    "deepseek-v2-lite": _config(
        "deepseek_v2",
        (27, 2048, 16, 16, 10944, 102400, 163840),
        False,
        q_lora_rank=None,
        first_k_dense_replace=1,
        moe_intermediate_size=1408,
        n_routed_experts=64,
        num_experts_per_tok=6,
        original_max_position_embeddings=4096,
        rope_scaling={"rope_type": "yarn", "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "granite-3.1-1b-a400m": _config(
        "granitemoe",
        (24, 1024, 16, 8, 512, 49155, 131072),
        True,
        rope_theta=1.5e6,
        num_local_experts=32,
        num_experts_per_tok=8,
        attention_multiplier=1 / 64,
        embedding_multiplier=12,
        residual_multiplier=0.22,
        logits_scaling=6,
    ),
}
