"""The verdicts on the keys that transformers reads from every model's files."""

from opwright.models.formats.verdicts import followed, harmless, refused

#: Ends the refusal of a key in generation_config.json, where the model itself can run.
REMOVE_THE_KEY = ". To go on without, remove the key in a copy of the model's folder"

#: config.json
ANY_CONFIG = (
    followed("model_type"),
    harmless(
        "architectures transformers_version _name_or_path name_or_path _commit_hash",
        "they say where the file came from",
    ),
    harmless("dtype torch_dtype", "the caller chooses the precision"),
    harmless("output_attentions output_hidden_states return_dict", "they say what else to return"),
    harmless(
        "_attn_implementation attn_implementation experts_implementation chunk_size_feed_forward fusion_config",
        "they change only the speed",
    ),
    harmless("gradient_checkpointing", "it is for training"),
    harmless("auto_map", "it names custom code, which transformers does not run for an architecture that it knows"),
    harmless("id2label label2id num_labels problem_type", "they are for a classifier"),
    refused("quantization_config compression_config quantization", "weights that another library has quantised"),
    refused("transformers_weights", "other files of weights", unless=("model.safetensors",)),
    refused("configuration_files", "settings in other files"),
    refused("per_layer_config", "layers with settings of their own", unless=({},)),
)

#: generation_config.json
ANY_GENERATION = (
    harmless("renormalize_logits remove_invalid_values", "they keep the order and the odds of finite logits"),
    harmless(
        "use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory "
        "prefill_chunk_size continuous_batching_config _mask_length",
        "they say how transformers stores and schedules its work",
    ),
    harmless(
        "use_mtp is_assistant speculation_type num_assistant_tokens num_assistant_tokens_schedule assistant_early_exit "
        "assistant_confidence_threshold assistant_ensemble_weight assistant_lookbehind target_lookbehind "
        "prompt_lookup_num_tokens max_matching_ngram_size",
        "they tune speculative decoding, which gives the same tokens sooner",
    ),
    harmless(
        "output_attentions output_hidden_states output_scores output_logits return_dict_in_generate",
        "they say what else to return",
    ),
    harmless("transformers_version _from_model_config", "they say where the file came from"),
    refused("bad_words_ids", "banned tokens", unless=([],)),
    refused("forced_bos_token_id force_words_ids constraints", "forced tokens", unless=([],)),
    refused("sequence_bias exponential_decay_length_penalty watermarking_config", "biased logits", unless=([], {})),
    refused("min_length", "a shortest answer", unless=(0, 1)),
    refused("min_new_tokens", "a shortest answer", unless=(0,)),
    refused("guidance_scale", "classifier-free guidance", unless=(1,)),
    refused("dola_layers", "decoding by contrasting layers"),
    refused("token_healing", "token healing", unless=(False,)),
)
