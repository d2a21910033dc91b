"""The verdict on every key that transformers reads from a DINOv2 model's files."""

from opwright.models.formats.common_keys import ANY_CONFIG
from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused

#: config.json
CONFIG_KEYS = KeyTable(
    *ANY_CONFIG,
    followed("hidden_size num_hidden_layers num_attention_heads mlp_ratio use_swiglu_ffn qkv_bias layer_norm_eps"),
    followed("image_size patch_size num_register_tokens"),
    harmless(
        "hidden_dropout_prob attention_probs_dropout_prob drop_path_rate initializer_range layerscale_value "
        "use_mask_token",
        "they are for training",
    ),
    harmless(
        "out_features out_indices _out_features _out_indices stage_names apply_layernorm reshape_hidden_states",
        "they are for the feature maps of a backbone, and not for the last hidden state",
    ),
    harmless("head_dim", "any but hidden_size / num_attention_heads changes the weights' shapes, which are checked"),
    harmless("is_encoder_decoder", "it is for generation"),
    refused("hidden_act", "other activations", unless=("gelu",)),
    refused("num_channels", "images that are not RGB", unless=(3,)),
    refused("is_causal", "causal attention between patches", unless=(False,)),
)

#: preprocessor_config.json, or its section of processor_config.json
PREPROCESSOR_KEYS = KeyTable(
    followed("do_rescale rescale_factor do_normalize image_mean image_std resample"),
    harmless(
        "do_resize size default_to_square do_center_crop crop_size do_pad pad_size",
        "`embed` takes the whole photo at the caller's `size`, and `model(pixels)` takes any other framing",
    ),
    harmless("do_convert_rgb", "every photo is read as RGB"),
    harmless(
        "data_format input_data_format device return_tensors disable_grouping image_seq_length",
        "they say how transformers holds its arrays",
    ),
    harmless("image_processor_type processor_class", "they name classes of transformers"),
)

#: Prefixes of the tensors that the last hidden state does not depend on. Any other tensor is used or refused.
UNUSED_TENSORS = (
    "embeddings.mask_token",  # stands in for the patches that training hides
    "classifier.",  # reads the last hidden state
)
