"""The verdicts on the keys that transformers or llama.cpp reads for language models.

config.json and generation_config.json mean what they mean to transformers, and GGUF what it means to llama.cpp.
A key that an architecture reads is followed, whatever stands here, and its own `keys` may give other verdicts.
GGUF's `tokenizer.*` keys are the tokenizer's.
"""

from opwright.models.formats.common_keys import ANY_CONFIG, ANY_GENERATION
from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused, suggested

#: config.json
CONFIG_KEYS = KeyTable(
    *ANY_CONFIG,
    followed("num_hidden_layers hidden_size intermediate_size vocab_size max_position_embeddings"),
    followed("num_attention_heads num_key_value_heads head_dim rms_norm_eps"),
    followed("tie_word_embeddings attention_bias mlp_bias"),
    followed("sliding_window use_sliding_window max_window_layers layer_types"),
    followed("rope_parameters rope_scaling rope_theta partial_rotary_factor original_max_position_embeddings"),
    followed("eos_token_id"),
    refused("hidden_act", "another activation", unless=("silu", "swish")),
    refused("is_causal", "bidirectional attention", unless=(True,)),
    refused("use_bidirectional_attention", "bidirectional attention", unless=(False,)),
    refused("is_encoder_decoder", "an encoder for this architecture", unless=(False,)),
    refused("attention_chunk_size", "chunked attention"),
    refused("kv_sharing_modes", "layers that share a KV cache"),
    refused("number_of_conv_states", "convolution layers"),
    harmless("attention_dropout initializer_range pad_token_id", "only training uses them"),
    harmless("router_aux_loss_coef router_jitter_noise output_router_logits", "only training uses them"),
    harmless("bos_token_id", "the tokenizer's own files say how a text starts"),
    harmless("use_cache pretraining_tp", "they choose between ways to compute the same result"),
    harmless(
        "num_local_experts num_experts draft_vocab_size",
        "experts or a draft model would come with tensors, which are refused",
    ),
    harmless("no_rope_layers", "llama.cpp's converter copies it, but neither program applies it to these families"),
)

#: `rope_parameters` in config.json, or `rope_scaling`, which is its older name.
ROPE_KEYS = KeyTable(
    followed("rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings"),
    followed("low_freq_factor high_freq_factor"),
    followed("attention_factor mscale mscale_all_dim beta_fast beta_slow truncate"),
    refused("full_attention sliding_attention", "RoPE that differs between layers"),
    followed("short_factor long_factor mrope_section mrope_interleaved llama_4_scaling_beta"),
    harmless("attn_factor extrapolation_factor", "llama.cpp's converter copies them, but neither program applies them"),
)

#: generation_config.json. Where there is none, transformers looks for these in config.json.
GENERATION_KEYS = KeyTable(
    *ANY_GENERATION,
    followed("eos_token_id"),
    suggested("do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff"),
    suggested("repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size"),
    suggested("num_beams num_beam_groups diversity_penalty length_penalty early_stopping penalty_alpha"),
    suggested("max_length max_new_tokens forced_eos_token_id max_time num_return_sequences"),
    followed("suppress_tokens stop_strings"),
    refused("begin_suppress_tokens", "tokens that are banned at the start", unless=([],)),
    harmless("bos_token_id pad_token_id decoder_start_token_id", "a prompt is never empty, padded or for an encoder"),
)

#: GGUF's keys that do not start with the architecture's name.
GGUF_FILE_KEYS = KeyTable(
    followed("general.architecture general.alignment split.no split.count split.tensors.count"),
    refused("general.type", "adapters and other files that are not a whole model", unless=("model",)),
    refused("prism.hadamard.version", "weights that are stored after a Hadamard transform"),
    suggested(
        "general.sampling.sequence general.sampling.temp general.sampling.top_k general.sampling.top_p "
        "general.sampling.min_p general.sampling.xtc_probability general.sampling.xtc_threshold "
        "general.sampling.penalty_last_n general.sampling.penalty_repeat general.sampling.mirostat "
        "general.sampling.mirostat_tau general.sampling.mirostat_eta"
    ),
    harmless(
        "prism.hadamard.tied_output prism.hadamard.block_size prism.hadamard.transform prism.hadamard.axis "
        "prism.hadamard.sign_mode prism.hadamard.sign_widths prism.hadamard.sign_values prism.hadamard.weight_names "
        "prism.hadamard.inverse_weight_names prism.hadamard.gdn_v_grouped",
        "they apply only with prism.hadamard.version",
    ),
    harmless("general.tensor_extra.name general.tensor_extra.prec_a4", "they only allow coarser activations"),
    harmless("general.name general.file_type general.quantization_version", "they describe the file"),
)

#: GGUF's keys that start with the architecture's name, as in `llama.block_count`.
GGUF_MODEL_KEYS = KeyTable(
    followed("block_count embedding_length feed_forward_length context_length"),
    followed("attention.head_count attention.head_count_kv attention.key_length attention.value_length"),
    followed("attention.layer_norm_rms_epsilon rope.freq_base rope.dimension_count"),
    followed("rope.scaling.type rope.scaling.factor rope.scale_linear"),
    followed("rope.scaling.original_context_length rope.scaling.attn_factor"),
    # llama.cpp neither writes nor reads this for these families. `convert` writes it, to keep Mistral's window.
    followed("attention.sliding_window"),
    refused("attention.causal", "bidirectional attention", unless=(True,)),
    refused(
        "expert_count expert_used_count expert_group_count", "a mixture of experts for this architecture", unless=(0,)
    ),
    refused("nextn_predict_layers", "layers for multi-token prediction", unless=(0,)),
    refused("classifier_free_guidance", "classifier-free guidance", unless=(False,)),
    refused("rope.section_order", "multimodal RoPE", unless=("tyxz",)),
    harmless(
        "rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow "
        "rope.scaling.yarn_ext_factor rope.scaling.yarn_log_multiplier rope.scaling.yarn_truncate "
        "rope.dimension_sections rope.freq_base_swa attention.rope_pattern attention.layer_norm_epsilon",
        "llama.cpp's converter may write them, but llama.cpp reads them only for other architectures",
    ),
    harmless(
        "rope.scaling.finetuned rope.scaling.alpha rope.dimension_count_swa attention.key_length_swa "
        "attention.value_length_swa expert_group_used_count",
        "llama.cpp reads them, but these architectures do not use them",
    ),
    harmless(
        "pooling_type embedding_length_out classifier.pooling_type classifier.activation classifier.output_labels "
        "decision.labels",
        "they shape embeddings and class scores, not logits",
    ),
    harmless("vocab_size", "the embedding's rows give it"),
)
