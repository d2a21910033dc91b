"""A small random DINOv2 and a small random Whisper, in safetensors folders."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms
from safetensors.numpy import load_file, save_file
from tiny import END_ID, write_tokenizer

import opwright as ow
from opwright.models.media.audio import open_audio

WIDTH = 32
DINO = {"model_type": "dinov2", "hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 2}
DINO |= {"image_size": 70, "patch_size": 14}
#: A window is 1 s. After the bytes and the end come the start, two languages, the task, "no times" and the times.
PLACES, START, UNTIMED = 50, END_ID + 1, END_ID + 5
WHISPER = {"model_type": "whisper", "d_model": WIDTH, "num_mel_bins": 16, "vocab_size": UNTIMED + PLACES + 2}
WHISPER |= {"max_source_positions": PLACES, "max_target_positions": 24, "pad_token_id": END_ID}
WHISPER |= {f"{side}_layers": 1 for side in ("encoder", "decoder")}
WHISPER |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
WHISPER |= {f"{side}_ffn_dim": WIDTH for side in ("encoder", "decoder")}
# The last byte is never written, so its token stands for the second task.
TASKS = {"transcribe": START + 3, "translate": END_ID - 1}
GENERATION = {"decoder_start_token_id": START, "eos_token_id": END_ID, "pad_token_id": END_ID, "max_length": 24}
GENERATION |= {"lang_to_id": {"<|en|>": START + 1, "<|de|>": START + 2}, "task_to_id": TASKS}
GENERATION |= {"no_timestamps_token_id": UNTIMED, "max_initial_timestamp_index": 5, "is_multilingual": True}
GENERATION |= {"forced_decoder_ids": [[1, None], [2, START + 3]]}
# Only ASCII is left, so that each token is one character of the text.
GENERATION |= {"suppress_tokens": [*range(94, END_ID), *range(START, UNTIMED)], "begin_suppress_tokens": [END_ID]}


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def write(folder, settings, shapes, seed=0):
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        if len(shape) == 1 and not name.endswith("bias"):
            values = rng.uniform(0.5, 1.5, shape)
        elif len(shape) == 1:
            values = rng.normal(size=shape) / 10
        else:
            values = rng.normal(size=shape) * (1 if "position" in name else 2 / np.prod(shape[1:]) ** 0.5)
        weights[name] = values.astype(np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write_dinov2(folder, **changes):
    settings, name = DINO | changes, "encoder.layer.0"
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 26, WIDTH)}
    shapes |= {"embeddings.mask_token": (1, WIDTH)} | layer("embeddings.patch_embeddings.projection", WIDTH, 3, 14, 14)
    if "num_register_tokens" in settings:
        shapes["embeddings.register_tokens"] = (1, settings["num_register_tokens"], WIDTH)
    for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
        shapes |= layer(f"{name}.attention.{part}", WIDTH, WIDTH)
    for number in (1, 2):
        shapes |= layer(f"{name}.norm{number}", WIDTH) | {f"{name}.layer_scale{number}.lambda1": (WIDTH,)}
    if settings.get("use_swiglu_ffn"):
        shapes |= layer(f"{name}.mlp.weights_in", 96, WIDTH) | layer(f"{name}.mlp.weights_out", WIDTH, 48)
    else:
        shapes |= layer(f"{name}.mlp.fc1", 64, WIDTH) | layer(f"{name}.mlp.fc2", WIDTH, 64)
    return write(folder, settings, shapes | layer("layernorm", WIDTH))


def write_whisper(folder, seed=0, **generation):
    shapes = layer("encoder.conv1", WIDTH, 16, 3) | layer("encoder.conv2", WIDTH, WIDTH, 3)
    shapes["decoder.embed_tokens.weight"] = (WHISPER["vocab_size"], WIDTH)
    for side, places, attentions in (("encoder", PLACES, ["self"]), ("decoder", 24, ["self", "encoder"])):
        shapes |= {f"{side}.embed_positions.weight": (places, WIDTH)} | layer(f"{side}.layer_norm", WIDTH)
        name = f"{side}.layers.0"
        shapes |= layer(f"{name}.fc1", WIDTH, WIDTH) | layer(f"{name}.fc2", WIDTH, WIDTH)
        shapes |= layer(f"{name}.final_layer_norm", WIDTH)
        for kind in attentions:
            shapes |= layer(f"{name}.{kind}_attn_layer_norm", WIDTH)
            for part in ("q", "k", "v", "out"):
                shapes |= layer(f"{name}.{kind}_attn.{part}_proj", WIDTH, WIDTH)
            del shapes[f"{name}.{kind}_attn.k_proj.bias"]
    write_tokenizer(folder)
    settings = {key: value for key, value in (GENERATION | generation).items() if value is not None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return write(folder, WHISPER, {f"model.{name}": shape for name, shape in shapes.items()}, seed)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_weights(folder, edit):
    """`edit` changes the dictionary of tensors in place."""
    weights = {name: array.copy() for name, array in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def quickest_to_build():
    """A Vulkan device. The other drivers take several times as long to build a model's kernels."""
    found = [device for device in ow.devices() if device.backend == "vulkan"]
    return found[0] if found else pytest.skip("needs a Vulkan device")


def pixels(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def photo(height=60, width=90):
    """Smooth, and different under every turn and flip."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return np.rint(255 * np.stack([x, y * y, (1 + np.sin(7 * x + 3 * y)) / 2], -1)).astype(np.uint8)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def red_and_blue_swapped():
    """An ICC profile."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


def sound(seconds, rate=16_000):
    """A tone that glides and swells. It is the same at every rate."""
    t = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * 900 * t + 800 * np.sin(4.3 * t)) * np.sin(2.9 * t) ** 2).astype(np.float32)


def samples_of(audio):
    with open_audio(audio, 16_000) as blocks:
        first, second = (np.concatenate(list(blocks())) for _ in range(2))
    assert np.array_equal(first, second)
    return first


def reading(number, kind="librivox"):
    """Speech at 16 kHz, from Debian's pocketsphinx-testdata."""
    files = sorted(Path("/usr/share/pocketsphinx/test/data", kind).glob("*.wav"))
    if not files and os.environ.get("CI") != "true":
        pytest.skip("needs Debian's pocketsphinx-testdata")
    return soundfile.read(files[number], dtype="float32")[0]


def difference(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / np.abs(expected).max()
