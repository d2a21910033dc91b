"""The verdict on each tokenizer key that llama.cpp or transformers reads."""

from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused

#: The keys of `Tokenizer.named_tokens`, with the word for each in a GGUF file.
TOKEN_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",  # GGUF's spelling
    "pad_token": "padding",
    "cls_token": "cls",
    "mask_token": "mask",
}
#: llama.cpp ends a generation at the token of each.
END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

#: Under "tokenizer.ggml.". The templates are `tokenizer.chat_template` and `tokenizer.chat_template.tool_use`.
GGUF_KEYS = KeyTable(
    followed("model pre tokens token_type scores merges add_bos_token add_eos_token add_space_prefix"),
    followed(" ".join(f"{role}_token_id" for role in (*TOKEN_ROLES.values(), *END_ROLES))),
    followed("remove_extra_whitespaces precompiled_charsmap"),
    followed("normalizer.nfc normalizer.lowercase normalizer.strip_accents"),
    harmless("token_type_count", "the embeddings of the segments give it too"),
    harmless("add_sep_token", "a pair has the separator if the vocabulary has one"),
    harmless(
        "fim_pre_token_id fim_suf_token_id fim_mid_token_id prefix_token_id suffix_token_id middle_token_id",
        "only infill requests use them",
    ),
    harmless("clean_spaces", "llama.cpp does not apply it to generated text"),
    harmless("dna_auto_tags", "only a kind of vocabulary that `model` refuses uses it"),
    followed("metaspace.prepend_scheme"),
    followed("suppress_tokens"),
)

#: tokenizer_config.json and special_tokens_map.json. Any other key that ends in "_token" names a token too.
FOLDER_KEYS = KeyTable(
    followed(" ".join(TOKEN_ROLES)),
    followed("added_tokens_decoder additional_special_tokens extra_special_tokens model_specific_special_tokens"),
    followed("add_bos_token add_eos_token chat_template chat_control_tokens"),
    followed("tokenizer_class legacy add_prefix_space fix_mistral_regex"),
    followed("do_lower_case strip_accents tokenize_chinese_chars"),
    harmless("sanitize_control_tokens", "messages always stay text"),
    harmless("auto_map", "transformers reads tokenizer.json too, unless it is told to trust a model's code"),
    harmless("clean_up_tokenization_spaces", "transformers ignores it for BPE"),
    harmless(
        "model_max_length max_len max_length stride truncation_side truncation_strategy padding_side "
        "pad_to_multiple_of pad_token_type_id model_input_names",
        "prompts are neither padded nor truncated",
    ),
    harmless("response_template response_schema", "they parse an answer, and do not change it"),
    harmless(
        "use_default_system_prompt spaces_between_special_tokens sp_model_kwargs errors init_inputs",
        "transformers does not use them with a tokenizer.json",
    ),
    harmless("name_or_path processor_class backend is_local local_files_only files_loaded verbose", "bookkeeping"),
    refused("split_special_tokens", "spelling a template's special tokens as text", unless=(False,)),
    refused("fast_tokenizer_files", "versioned copies of tokenizer.json", unless=([],)),
    refused(
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
        "removing spaces from answers",
        unless=(False,),
    ),
)
