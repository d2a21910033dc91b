"""A small random model of each family that sees images, made and judged by transformers."""

import base64
import functools
import importlib.util
import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import test_family_vocabularies as vocabularies
import tokenizers
from PIL import Image

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FAMILIES = ("idefics3", "gemma3", "qwen3_5")
WIDTH = 64
TEXT = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 1024}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
TILES = " ".join(f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4))
TOKENS = {
    "idefics3": f"<fake_token_around_image> <global-img> {TILES}",
    "gemma3": "<start_of_turn> <start_of_image> <end_of_image> <image_soft_token>",
    "qwen3_5": "<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
}
IMAGE_TOKENS = {"idefics3": "<image>", "gemma3": "<image_soft_token>", "qwen3_5": "<|image_pad|>"}


def template(start, image, end, takes_strings=True):
    parts = "{% for p in m.content %}{{ '" + image + "' if p.type == 'image' else p.text }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    turn = start + "{{ m.role + '\\n' }}" + (content if takes_strings else parts) + end + "{{ '\\n' }}"
    return "{{ bos_token or '' }}{% for m in messages %}" + turn + "{% endfor %}" + start + "{{ 'assistant\\n' }}"


TEMPLATES = {
    "idefics3": template("", "<image>", "<end_of_utterance>", takes_strings=False),
    "gemma3": template("<start_of_turn>", "<start_of_image>", "<end_of_turn>"),
    "qwen3_5": template("<|im_start|>", "<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>"),
}


class Peer(NamedTuple):
    family: str
    folder: Path
    model: Any
    tokenizer: Any
    images: Any

    def inputs(self, messages):
        """What the family's processor makes of messages whose images are Pillow's."""
        listed = [
            {**message, "content": [text(message["content"])]} if isinstance(message["content"], str) else message
            for message in messages
        ]
        images = [part["image"] for message in listed for part in message["content"] if part["type"] == "image"]
        prompt = self.tokenizer.apply_chat_template(listed, tokenize=False)
        options = {"text": prompt, "images": [images], "return_tensors": "pt", "add_special_tokens": False}
        if self.family == "idefics3":
            return transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=4)(**options)
        if self.family == "gemma3":
            return transformers.Gemma3Processor(self.images, self.tokenizer, image_seq_length=16)(**options)
        # This family's processor needs torchvision, for videos. All it adds is a token for every four patches.
        inputs = dict(self.images(images, return_tensors="pt"))
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        pad = IMAGE_TOKENS[self.family]
        prompt = "".join(piece + pad * count for piece, count in zip(prompt.split(pad), [*counts, 0]))
        ids = self.tokenizer(prompt, return_tensors="pt", add_special_tokens=False).input_ids
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == self.model.config.image_token_id).long()}

    def embeddings(self, image):
        inputs = self.inputs([user(image)])
        wanted = {key: inputs[key] for key in ("pixel_values", "image_grid_thw") if key in inputs}
        with torch.no_grad():
            found = self.model.model.get_image_features(**wanted, return_dict=True).pooler_output
        return torch.cat(list(found)).reshape(-1, WIDTH).numpy()

    def logits(self, messages, answer=()):
        """After the prompt, and after each token of the answer."""
        inputs = dict(self.inputs(messages))
        inputs.pop("attention_mask", None)
        more = torch.tensor([list(answer)], dtype=torch.long)
        for key in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[key] = torch.cat([inputs[key], more * (key == "input_ids")], 1)
        with torch.no_grad():
            return self.model(**inputs).logits[0, -1 - len(answer) :].numpy()


def _idefics3(text, ids):
    vision = VISION | {"image_size": 32, "patch_size": 8}
    config = transformers.Idefics3Config(
        text_config=text | {"model_type": "llama"}, vision_config=vision, image_token_id=ids("<image>"), scale_factor=2
    )
    sizes = {"size": {"longest_edge": 90}, "max_image_size": {"longest_edge": 32}}
    return config, transformers.Idefics3ImageProcessorPil(**sizes, **COLOURS)


def _gemma3(text, ids):
    text |= {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=VISION | {"image_size": 56, "patch_size": 7, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=ids("<start_of_image>"),
        eoi_token_index=ids("<end_of_image>"),
        image_token_index=ids("<image_soft_token>"),
    )
    return config, transformers.Gemma3ImageProcessorPil(
        size={"height": 56, "width": 56}, image_seq_length=16, **COLOURS
    )


def _qwen3_5(text, ids):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    text |= {"rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "patch_size": 4}
    config = transformers.Qwen3_5Config(
        text_config=text,
        vision_config=vision | {"out_hidden_size": WIDTH, "num_position_embeddings": 25},
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
    )
    size = {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}
    return config, transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, **COLOURS)


def _write_tokenizer(folder, family):
    vocabularies.write_folder(folder, "smolvlm" if family == "idefics3" else family)
    engine = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    engine.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in TOKENS[family].split()])
    engine.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": TEMPLATES[family]}
    if family == "gemma3":
        settings |= dict(zip(("boi_token", "eoi_token", "image_token"), TOKENS[family].split()[1:]))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@functools.cache
def peer_of(family, base):
    """`base` is the session's temporary folder."""
    (folder := base / f"{family} with images").mkdir()
    tokenizer = _write_tokenizer(folder, family)
    text = TEXT | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    make = {"idefics3": _idefics3, "gemma3": _gemma3, "qwen3_5": _qwen3_5}[family]
    config, images = make(text, tokenizer.convert_tokens_to_ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).float().eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
        else:
            weight.data = torch.randn_like(weight) * (0.5 if "pos" in name else weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    images.save_pretrained(folder)
    return Peer(family, folder, model, tokenizer, images)


def photo_path(name):
    """One of scikit-image's photos."""
    if not (package := importlib.util.find_spec("skimage")):
        pytest.skip("needs scikit-image's photos")
    return Path(package.origin).with_name("data") / name


def noise(height, width):
    return Image.fromarray(np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def text(words):
    return {"type": "text", "text": words}


def user(*contents):
    """A string is text, a dictionary a part, and anything else an image."""

    def part(each):
        return (
            text(each)
            if isinstance(each, str)
            else each
            if isinstance(each, dict)
            else {"type": "image", "image": each}
        )

    return {"role": "user", "content": [part(each) for each in contents]}


def url(address, **more):
    return {"type": "image_url", "image_url": {"url": address, **more}}
