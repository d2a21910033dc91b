"""Records what a release's `convert` writes, but for the weights. With that release's source first on the path:

python tests/releases/converted.py COMMIT

Each entry has a file's header, and the results that the release got from it with weights that `rebuild` makes up.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np

import opwright as ow

HERE = Path(__file__).parent
TEXT = "It's 1234567 naïve 中文 🌍\n\n  json.dumps(obj)"
TOKENS = [7 * place % 250 for place in range(60)]
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 300}
#: Beside each family as it is: a family, and changes to its config.json.
VARIANTS = {
    "llama, YaRN": ("llama 2", {"rope_parameters": _YARN}),
    "llama, dynamic RoPE": ("llama 2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama, RoPE on half a head": ("llama 2", {"partial_rotary_factor": 0.5}),
    "mistral, short window": ("mistral", {"sliding_window": 9}),
    "qwen2, one windowed layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 90, "max_window_layers": 1}),
    "qwen3, linear RoPE": ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3, YaRN's attention_factor": ("qwen3", {"rope_parameters": _YARN | {"attention_factor": 0.878}}),
    "qwen3, YaRN's mscale": ("qwen3", {"rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
}


def rebuild(entry, path):
    """The recorded file, with made-up weights."""
    writer = gguf.GGUFWriter(path, entry["metadata"]["general.architecture"][0])
    for key, (value, *types) in entry["metadata"].items():
        if key != "general.architecture":
            writer.add_key_value(key, value, *(gguf.GGUFValueType[name] for name in types))
    for name, shape in entry["tensors"].items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)  # its stream never changes
        weight = noise * 1.5 / shape[-1] ** 0.5 if len(shape) == 2 else 1 + noise / 4
        writer.add_tensor(name, np.array(entry["rope_freqs"] if name == "rope_freqs.weight" else weight, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def results(entry, path):
    model = ow.models.load(rebuild(entry, path), "cpu")
    found = {"context": model.context_length, "logits": [round(x, 5) for x in model.logits(TOKENS)[-1, :24].tolist()]}
    return found | ({"ids": model.tokenize(TEXT)} if "tokenizer.ggml.tokens" in entry["metadata"] else {})


def _header(path, with_vocabulary):
    file = gguf.GGUFReader(path)
    left_out = ("GGUF.",) if with_vocabulary else ("GGUF.", "tokenizer.")
    fields = [field for field in file.fields.values() if not field.name.startswith(left_out)]
    return {
        "metadata": {field.name: [field.contents(), *(kind.name for kind in field.types)] for field in fields},
        "tensors": {tensor.name: tensor.data.shape for tensor in file.tensors},
        "rope_freqs": next((each.data.tolist() for each in file.tensors if each.name == "rope_freqs.weight"), None),
    }


def record(folder):
    from families import FAMILIES, write_family

    lines = []
    for name, (family, changes) in ({name: (name, {}) for name in FAMILIES} | VARIANTS).items():
        with tempfile.TemporaryDirectory() as scratch:
            source = write_family(Path(scratch), family, **changes)
            ow.models.convert(source, source / "model.gguf", "float32", "cpu")
            entry = _header(source / "model.gguf", with_vocabulary=name in ("llama 2", "llama 3", "qwen2"))
            entry["results"] = results(entry, source / "rebuilt.gguf")
        lines.append(f"{json.dumps(name)}: {json.dumps(entry, ensure_ascii=False)}")
    (folder / "converted.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent / "models"))
    record(HERE / sys.argv[1])
