"""The verdict on every key that transformers, sentence-transformers or llama.cpp reads from a text encoder's files."""

from opwright.models.formats.common_keys import ANY_CONFIG
from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused

#: config.json, for BERT and its relatives
CONFIG_KEYS = KeyTable(
    *ANY_CONFIG,
    followed("hidden_size num_hidden_layers num_attention_heads head_dim intermediate_size hidden_act layer_norm_eps"),
    followed("vocab_size type_vocab_size max_position_embeddings pad_token_id"),
    followed("rope_parameters rope_scaling rope_theta relative_attention_num_buckets"),
    followed("dim n_layers n_heads hidden_dim activation"),  # DistilBERT's names
    followed("n_embd n_layer n_head n_inner activation_function layer_norm_epsilon"),  # those of Nomic's own code
    followed("rotary_emb_base rotary_scaling_factor max_trained_positions"),
    harmless(
        "hidden_dropout_prob attention_probs_dropout_prob classifier_dropout dropout attention_dropout qa_dropout "
        "seq_classif_dropout initializer_range",
        "they are for training",
    ),
    harmless("bos_token_id eos_token_id", "the tokenizer's own files say how a text starts and ends"),
    harmless("use_cache is_encoder_decoder tie_word_embeddings", "they are for predicting tokens"),
    harmless("sinusoidal_pos_embds", "those embeddings are stored with the weights"),
    harmless("qkv_proj_bias mlp_fc1_bias mlp_fc2_bias", "a bias is added if it is stored"),
    refused("position_embedding_type", "other position embeddings", unless=("absolute",)),
    refused("is_decoder is_causal causal", "causal attention in this architecture", unless=(False,)),
    refused("add_cross_attention", "cross-attention", unless=(False,)),
    refused("prenorm parallel_block use_rms_norm", "other norms, or other places for them", unless=(False,)),
    refused("moe_every_n_layers", "a mixture of experts in an encoder", unless=(0,)),
    refused("rotary_emb_fraction partial_rotary_factor", "RoPE on a part of each head", unless=(1,)),
    refused("rotary_emb_interleaved rotary_emb_scale_base", "other forms of RoPE", unless=(False,)),
)

#: GGUF's keys that start with the architecture's name, as in `bert.block_count`
GGUF_KEYS = KeyTable(
    followed("block_count embedding_length feed_forward_length context_length"),
    followed("attention.head_count attention.head_count_kv attention.key_length attention.layer_norm_epsilon"),
    followed("rope.freq_base rope.dimension_count classifier.activation pooling_type"),
    harmless("attention.value_length embedding_length_out vocab_size", "the weights' shapes give them"),
    harmless("attention.layer_norm_rms_epsilon", "llama.cpp does not read it for these architectures"),
    harmless("classifier.output_labels", "they name the columns of the scores"),
    refused("attention.causal", "causal attention in this architecture", unless=(False,)),
    refused("moe_every_n_layers expert_count", "a mixture of experts in an encoder", unless=(0,)),
    refused("rope.scaling.type", "scaled RoPE in this architecture", unless=("none",)),
    refused("rope.scaling.factor rope.scale_linear rope.scaling.attn_factor", "scaled RoPE here", unless=(0, 1)),
    refused("classifier.pooling_type", "a classifier on another token than the first", unless=(2,)),
)

#: config_sentence_transformers.json
MODEL_KEYS = KeyTable(
    followed("model_type prompts default_prompt_name truncate_dim activation_fn"),
    harmless("similarity_fn_name", "the caller compares the embeddings"),
    harmless("__version__", "it says where the file came from"),
    harmless("keep_in_fp32_modules", "the caller chooses the precision"),
)

#: sentence_bert_config.json
TRANSFORMER_KEYS = KeyTable(
    followed("max_seq_length do_lower_case modality_config"),
    harmless("unpad_inputs", "it changes only the speed"),
    harmless("module_output_name", "the task gives it"),
    followed("transformer_task"),
    refused("query_length document_length query_expansion", "queries that are framed unlike documents"),
    refused("tokenizer_name_or_path", "a tokenizer in another folder"),
    refused(
        "processing_kwargs model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs",
        "arguments for the classes of transformers",
        unless=({},),
    ),
)

#: The older way to choose pooling modes. Several are joined in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_THE_POOLED_VECTOR = (
    refused("module_input_name", "a module on other features", unless=("sentence_embedding",)),
    refused("module_output_name", "a module that gives other features", unless=("sentence_embedding", "scores")),
)
#: The config.json in the folder of each module that may follow the transformer
MODULE_KEYS = {
    "Pooling": KeyTable(
        followed(f"pooling_mode include_prompt {' '.join(POOLING_FLAGS)}"),
        harmless("embedding_dimension word_embedding_dimension", "the transformer's width gives it"),
    ),
    "Dense": KeyTable(
        followed("in_features out_features bias activation_function use_residual"), *_ON_THE_POOLED_VECTOR
    ),
    "LayerNorm": KeyTable(harmless("dimension", "the weights' shapes give it")),
    "Normalize": KeyTable(*_ON_THE_POOLED_VECTOR),
    "LogitScore": KeyTable(
        followed("true_token_id false_token_id"),
        refused("module_input_name", "scores from other features", unless=("causal_logits",)),
    ),
    "Dropout": KeyTable(harmless("dropout", "it is for training")),
}

#: Prefixes of the tensors that neither an embedding nor a score depends on. Any other tensor is used or refused.
UNUSED_TENSORS = (
    *("embeddings.position_ids", "embeddings.token_type_ids"),  # constants that old versions saved
    *("pooler.", "classifier.", "pre_classifier.", "qa_outputs."),  # a head that the model's modules do not use
    *("cls.predictions.", "cls.seq_relationship.", "lm_head.", "vocab_"),  # the heads of pre-training
)
