"""Small random models of transformers' architectures, and their comparison with eager mode.

As a script it tries every architecture that it can build, or those that it is given:

    python tests/frontends/architectures.py --device vulkan --shard 0/4 [bert llama ...]
"""

import argparse
import inspect
import time
import warnings
from contextlib import suppress

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

BATCH = 2
LENGTH = 13
_MOST_PARAMETERS = 30_000_000
#: A small value for each of these settings of a configuration.
_SMALL = {
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers depth num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k""",
    4: """num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads
        num_encoder_attention_heads num_decoder_attention_heads num_conv_pos_embedding_groups""",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    8: """sliding_window state_size mamba_d_state ssm_state_size rotary_dim qk_rope_head_dim qk_nope_head_dim
        chunk_size mamba_chunk_size mamba_n_heads num_queries""",
    16: """head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim
        mamba_d_head num_conv_pos_embeddings kv_channels attention_head_dim qk_head_dim""",
    64: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size projection_dim word_embed_proj_dim
        pooler_hidden_size attention_hidden_size output_hidden_size lru_width d_embed""",
    96: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner hidden_dim dff ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp mlp_dim""",
    300: "vocab_size entity_vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
}
_SETTINGS = {name: value for value, names in _SMALL.items() for name in names.split()}
#: What those rules get wrong.
_EXCEPTIONS = {
    "mamba": {"intermediate_size": 128},
    "falcon_mamba": {"intermediate_size": 128},
    "mamba2": {"num_heads": 8, "chunk_size": 8},
    "gpt_neo": {"attention_layers": ["global", "local"], "window_size": 8},
    "t5": {"decoder_start_token_id": 0},
    "whisper": {"max_source_positions": 20},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "deepseek_v2": {"num_key_value_heads": 4, "head_dim": 8, "num_experts_per_tok": 2},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "longformer": {"attention_window": 4},
    "led": {"attention_window": 4},
    "swin": {"embed_dim": 24},
    "swinv2": {"embed_dim": 24},
    "resnet": {"hidden_sizes": [32, 64, 64, 128], "embedding_size": 16},
}


def _shrink(config):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value)
        elif name in _SETTINGS and type(value) is int:
            vars(config)[name] = min(value, _SETTINGS[name])
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= 300:
            vars(config)[name] = 290 + value % 10
        elif name == "depths":
            vars(config)[name] = [min(depth, 2) for depth in value]
        elif name == "conv_dim":
            vars(config)[name] = [32] * len(value)
        elif name.endswith(("layer_types", "layers_block_type")) and value and len(value) == layers:
            vars(config)[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    vars(config).update(_EXCEPTIONS.get(config.model_type, {}))
    return config


def build(name, kind=transformers.AutoModel):
    torch.manual_seed(0)
    config = _shrink(transformers.AutoConfig.for_model(name))
    with torch.device("meta"):
        size = kind.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    model = kind.from_config(config).float().eval()
    with torch.no_grad():
        for weight in model.parameters():  # zero biases and unit scales would hide a fault
            if weight.is_floating_point():
                weight += 0.02 * torch.randn_like(weight)
    return model


def _pixels(config):
    config = getattr(config, "vision_config", config)
    size = getattr(config, "image_size", 64)
    size = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(BATCH, *frames, getattr(config, "num_channels", 3), *size)


def _candidates(model):
    """Sets of inputs that the model may take, the fullest first."""
    config = model.config
    ids = torch.randint(3, 30, (BATCH, LENGTH))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 4]])).long()
    bins = getattr(config, "num_mel_bins", 80)
    names = inspect.signature(model.forward).parameters
    text = {"input_ids": ids, "attention_mask": mask} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": ids[:, :7].clone()} if "decoder_input_ids" in names else {}
    if "pixel_values" in names:
        yield {"pixel_values": _pixels(config)} | text | decoder
    if "input_values" in names:
        for shape in ((4000,), (1, 4000), (getattr(config, "max_length", 40), bins)):
            yield {"input_values": torch.randn(BATCH, *shape)} | decoder
    if "input_features" in names:
        for shape in ((bins, 40), (40, bins), (40, 160)):
            yield {"input_features": torch.randn(BATCH, *shape)} | decoder
    if text:
        yield text | decoder


def inputs_of(model):
    for inputs in _candidates(model):
        with suppress(Exception), torch.no_grad():
            if all(x.isfinite().all() for x in tensors(model(**inputs))):
                return inputs
    raise ValueError("no inputs suit it")


def tensors(output):
    return [x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.numel()]


def difference(actual, expected):
    """The largest error in any output, as a part of that output's largest element."""
    pairs = [(a.double(), e.double()) for a, e in zip(tensors(actual), tensors(expected), strict=True)]
    assert pairs and all(a.shape == e.shape for a, e in pairs)
    return (
        torch.stack([(a - e).abs().max().cpu() / e.abs().max().clamp(min=1e-30).cpu() for a, e in pairs]).max().item()
    )


def _outputs(function, model, inputs, train):
    """With `train`, all the gradients of a sum over the outputs are one more output."""
    with torch.set_grad_enabled(train):
        outputs = tensors(function(**inputs))
    if not train:
        return outputs
    loss = sum(x.flatten().sin()[::3].sum() for x in outputs if x.requires_grad)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return [*outputs, torch.cat([each.flatten() for each in gradients])]


def compare(model, inputs, train=False, dynamic=None, **options):
    """The difference from eager mode, and the number of graphs that Dynamo made."""
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    function = torch.compile(model, backend="opwright", dynamic=dynamic, options={"fallback": False, **options})
    calls = [inputs]
    if dynamic:  # a larger batch, and shorter texts
        calls.append(
            {name: torch.cat([x, x[:1]])[:, : None if x.is_floating_point() else -2] for name, x in inputs.items()}
        )
    expected, actual = ([_outputs(each, model, given, train) for given in calls] for each in (model, function))
    return difference(actual, expected), counts["unique_graphs"] - before


def _verdict(name, device, train, dynamic):
    place = "cuda" if device == "cuda" else "cpu"
    try:
        model = build(name)
        inputs = {key: x.to(place) for key, x in inputs_of(model).items()}
        model.to(place)
        with torch.no_grad():
            if difference(model(**inputs), model(**inputs)) > 1e-5:
                raise ValueError("it draws random numbers")
    except Exception as error:
        return f"unbuilt {str(error)[:80]!r}"
    try:
        error, graphs = compare(model, inputs, train, dynamic, device=device)
    except Exception as error:
        return f"FAILED {type(error).__name__} {str(error)[:300]!r}"
    return f"{'agrees' if error <= 1e-3 and graphs else 'FAILED'} {error:.1e} in {graphs} graphs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODEL_MAPPING_NAMES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--shard", default="0/1")
    arguments = parser.parse_args()
    first, step = map(int, arguments.shard.split("/"))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.backends.cudnn.allow_tf32 = False
    for name in arguments.names[first::step]:
        start = time.perf_counter()
        verdict = _verdict(name, arguments.device, arguments.train, arguments.dynamic)
        print(name, arguments.device, verdict, f"{time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
