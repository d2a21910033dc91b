"""The verdict on every key that transformers reads from a Whisper model's files."""

from opwright.models.formats.common_keys import ANY_CONFIG, ANY_GENERATION
from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused

#: config.json
CONFIG_KEYS = KeyTable(
    *ANY_CONFIG,
    followed("d_model vocab_size num_mel_bins max_source_positions max_target_positions tie_word_embeddings"),
    followed("encoder_layers encoder_attention_heads encoder_ffn_dim num_attention_heads num_key_value_heads"),
    followed("decoder_layers decoder_attention_heads decoder_ffn_dim forced_decoder_ids"),
    harmless("hidden_size num_hidden_layers", "they repeat d_model and encoder_layers, which the weights must fit"),
    harmless("scale_embedding", "transformers computes the scale and never applies it"),
    harmless(
        "decoder_start_token_id bos_token_id eos_token_id pad_token_id suppress_tokens begin_suppress_tokens",
        "decoding takes them from generation_config.json",
    ),
    harmless(
        "dropout attention_dropout activation_dropout encoder_layerdrop decoder_layerdrop init_std apply_spec_augment "
        "mask_time_prob mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length "
        "mask_feature_min_masks",
        "they are for training",
    ),
    harmless("use_weighted_layer_sum classifier_proj_size", "they are for a classifier, whose tensors are refused"),
    harmless("median_filter_width", "it is for the times of single words"),
    harmless("use_cache", "it changes only the speed"),
    refused("activation_function", "other activations", unless=("gelu",)),
    refused("is_encoder_decoder", "a decoder on its own", unless=(True,)),
    refused("is_causal", "other attention masks"),
)

#: generation_config.json
GENERATION_KEYS = KeyTable(
    *ANY_GENERATION,
    followed("decoder_start_token_id eos_token_id no_timestamps_token_id lang_to_id task_to_id is_multilingual"),
    followed("language task forced_decoder_ids return_timestamps max_initial_timestamp_index"),
    followed("suppress_tokens begin_suppress_tokens max_length max_new_tokens no_speech_threshold logprob_threshold"),
    harmless(
        "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff compression_ratio_threshold",
        "transformers samples or retries a window only if its caller passes a temperature",
    ),
    harmless("early_stopping length_penalty num_beam_groups diversity_penalty", "they are for beam search"),
    harmless("bos_token_id pad_token_id", "the prompt has its own start token, and nothing is padded"),
    harmless("prev_sot_token_id prompt_condition_type", "no earlier text is put in the prompt"),
    harmless("alignment_heads return_token_timestamps num_frames", "they are for the times of single words"),
    refused("num_beams num_return_sequences", "beam search", unless=(1,)),
    refused("condition_on_prev_tokens", "prompting with the text of the window before", unless=(False,)),
    refused("repetition_penalty encoder_repetition_penalty", "penalties on repetition", unless=(1,)),
    refused("no_repeat_ngram_size encoder_no_repeat_ngram_size", "bans on repetition", unless=(0,)),
    refused("stop_strings", "stop strings", unless=([],)),
    refused("max_time forced_eos_token_id", "other ways to stop"),
    refused("penalty_alpha", "contrastive search", unless=(0,)),
    refused("force_unique_generate_call", "stopping after one window", unless=(False,)),
    refused("_detect_timestamp_from_logprob", "other rules for timestamps", unless=(True,)),
)

#: preprocessor_config.json, or its section of processor_config.json
PREPROCESSOR_KEYS = KeyTable(
    harmless("feature_size chunk_length", "the encoder takes only the sizes in config.json"),
    harmless("n_samples nb_max_frames mel_filters", "transformers computes them again from the other keys"),
    harmless("return_attention_mask", "the encoder uses no mask"),
    harmless("feature_extractor_type processor_class", "they name classes of transformers"),
    refused("sampling_rate", "other rates", unless=(16_000,)),
    refused("hop_length", "other frame rates", unless=(160,)),
    refused("n_fft", "other frame lengths", unless=(400,)),
    refused("padding_value", "padding with anything but silence", unless=(0,)),
    refused("padding_side", "padding before the sound", unless=("right",)),
    refused("dither", "dither", unless=(0,)),
)
