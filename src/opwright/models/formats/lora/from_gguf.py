"""Reads llama.cpp's adapters. Their factors are named for the base's tensor, as `blk.0.attn_q.weight.lora_a`."""

from pathlib import Path

from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.lora.adapter import Adapter, factors, transposed, update
from opwright.models.formats.verdicts import KeyTable, followed, refused

_KEYS = KeyTable(
    followed("general.type general.architecture general.base_model.0.name adapter.type adapter.lora.alpha"),
    refused("adapter.alora.invocation_tokens", "activated LoRA"),
)


def adapter_from_gguf(path: Path) -> Adapter:
    file = read_gguf(path)
    fields = _KEYS.screen(Fields(file.metadata, path))
    for key, expected in (("general.type", "adapter"), ("adapter.type", "lora")):
        if fields.text(key, "") != expected:
            fields.refuse(key, f"{expected!r} in a LoRA adapter")
    alpha = fields.positive("adapter.lora.alpha") if fields.is_set("adapter.lora.alpha") else None
    tensors = dict(file.tensors)
    updates = {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.endswith((".lora_a", ".lora_b"))):
        a, b = factors(tensors, f"{name}.lora_a", f"{name}.lora_b")
        if name == "token_embd.weight":  # its `a` has a row for each token
            a, b = transposed(b), a
        updates[name] = update(a, b, alpha / b.shape[-1] if alpha else 1)
    return Adapter(
        path, updates, tensors, fields.text("general.architecture"), fields.text("general.base_model.0.name", "")
    )
