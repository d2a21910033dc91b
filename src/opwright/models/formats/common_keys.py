"""The verdicts on the keys that transformers reads from every model's config.json."""

from opwright.models.formats.verdicts import followed, harmless, refused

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
    refused("quantization_config compression_config", "weights that another library has quantised"),
    refused("transformers_weights", "other files of weights", unless=("model.safetensors",)),
    refused("configuration_files", "settings in other files"),
    refused("per_layer_config", "layers with settings of their own", unless=({},)),
)
