"""Each family sees an image as transformers does: its pixels, its embeddings, and the answers about it."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from tiny_media import edit_weights
from tiny_vision import FAMILIES, noise, peer_of, photo_path, torch, transformers, user
from vocabularies import LLAMA_CPP_SOURCE, needs_llama_cpp_source

import opwright as ow
from opwright.models.formats.gguf import read_gguf
from opwright.models.llm.checkpoint import open_checkpoint
from opwright.models.llm.vision import resizing
from opwright.models.llm.vision.encoder import ImageEncoder
from opwright.models.llm.vision.files import TowerSource
from opwright.models.llm.vision.pictures import Picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
#: It lies beside the other programs of llama.cpp that scripts/setup installs.
MTMD = shutil.which("llama-mtmd-cli") or shutil.which("llama-mtmd-cli", path=f"{sys.prefix}/llama.cpp/bin")


@pytest.fixture(params=FAMILIES)
def peer(request, tmp_path_factory):
    return peer_of(request.param, tmp_path_factory.getbasetemp())


def embeddings(path, images, device="cpu", dtype="float32", mmproj=None):
    encoder = ImageEncoder(TowerSource(path, open_checkpoint(path), mmproj), ow.device(device), dtype, fallback=False)
    runs = [run for image in images for run in encoder.encode(Picture("image", np.asarray(image)), 1000).runs]
    return np.concatenate([run.embeddings.numpy() for run in runs])


def assert_embeddings_agree(peer, path, shapes=((45, 70),), bound=1e-4, **options):
    images = [noise(*shape) for shape in shapes]
    expected = np.concatenate([peer.embeddings(image) for image in images])
    np.testing.assert_allclose(embeddings(path, images, **options), expected, rtol=0, atol=bound)


def assert_answers_agree(peer, answer, messages):
    """If each token is the peer's likeliest after those before it, then the peer's greedy text is the same."""
    list(answer)
    expected = peer.logits(messages, answer.tokens[:-1])
    assert answer.prompt_tokens == peer.inputs(messages)["input_ids"].shape[1]
    assert answer.tokens == expected.argmax(1).tolist()
    expected -= np.logaddexp.reduce(expected, axis=1, keepdims=True)
    errors = [abs(value - row[n]) for step, row in zip(answer.logprobs, expected) for n, value in step.top.items()]
    assert len(errors) == expected.size and max(errors) < 1e-3


def converse(peer, model):
    """Three images in two turns. The second turn takes the first from the cache."""
    options = {"max_tokens": 6, "logprobs": len(peer.tokenizer)}
    messages = [user(noise(45, 70), "\n the one", noise(90, 20))]
    chat = model.chat()
    first = chat.send(messages[0]["content"], **options)
    assert_answers_agree(peer, first, messages)
    chat.messages[-1]["content"] = "the"  # a random answer need not be text
    messages += [chat.messages[-1], user("and\n", noise(5, 5))]
    second = chat.send(messages[-1]["content"], **options)
    assert_answers_agree(peer, second, messages)
    assert second.cached_tokens > first.prompt_tokens - 10


@pytest.mark.parametrize("resample", resizing.FILTERS)
def test_resizing_is_pillows(resample):
    resize = resizing.Resizer(resizing.FILTERS[resample])
    for source, size in [((97, 131), (201, 59)), ((311, 103), (67, 89)), ((150, 300), (150, 90))]:
        image = noise(*source)
        found = resize(np.asarray(image), *size).numpy().transpose(1, 2, 0)
        assert np.array_equal(found, image.resize(size[::-1], resample))


def test_embeddings(peer):
    assert_embeddings_agree(peer, peer.folder, [(45, 70), (131, 52), (1, 1), (3, 250), (32, 32)])


def test_a_conversation(peer):
    converse(peer, ow.models.load(peer.folder, "cpu"))


@pytest.mark.slow
def test_a_conversation_on_each_device(peer, device):
    converse(peer, ow.models.load(peer.folder, device, fallback=False))


def test_convert_writes_the_tower(peer, tmp_path):
    ow.models.convert(peer.folder, path := tmp_path / "model.gguf", "float32", "cpu")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["mmproj-model.gguf", "model.gguf"]
    converse(peer, ow.models.load(path, "cpu", "float32"))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_matmuls_in_16_bits(peer, dtype, bound):
    assert_embeddings_agree(peer, peer.folder, bound=bound, dtype=dtype)


@pytest.mark.slow
@needs_llama_cpp_source
def test_llama_cpps_mmproj(peer, tmp_path):
    """We run its converter's files, and write the same tensors. The image is within both sides' limits for Qwen."""

    def as_published(weights):
        for name in [name for name in weights if name.startswith("vision_tower.")]:
            weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weights.pop(name)

    edit_weights(folder := shutil.copytree(peer.folder, tmp_path / "model"), as_published)
    for kind, bound in (("f32", 1e-3), ("q8_0", 0.1)):
        command = [sys.executable, LLAMA_CPP_SOURCE / "convert_hf_to_gguf.py", folder, "--mmproj", "--outtype", kind]
        subprocess.run([*command, "--outfile", path := tmp_path / f"{kind}.gguf"], check=True)
        assert_embeddings_agree(peer, folder, [(30, 50)], bound, mmproj=path)
    ow.models.convert(folder, tmp_path / "ours.gguf", "float32", "cpu")
    ours, theirs = (read_gguf(tmp_path / name).tensors for name in ("mmproj-ours.gguf", "f32.gguf"))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert np.array_equal(ours[name].read().astype(tensor.dtype), tensor.read()), name


@pytest.mark.slow
@pytest.mark.skipif(not MTMD, reason="left out: llama-mtmd-cli is not installed")
def test_llama_cpp_runs_our_files(peer, tmp_path):
    ow.models.convert(peer.folder, model := tmp_path / "a.gguf", "float16", "cpu")
    noise(45, 70).save(image := tmp_path / "a.png")
    command = [MTMD, "-m", model, "--mmproj", tmp_path / "mmproj-a.gguf", "--image", image, "-p", "the", "-n", "2"]
    result = subprocess.run([*command, "--jinja", "-t", "1"], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.slow
def test_smolvlm_gives_transformers_text_about_a_photo():
    path = photo_path("chelsea.png")
    answer = ow.models.load(SMOLVLM, "cpu").generate([user(path, "What is in this photo?")], 48)
    found = "".join(answer)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    inputs = processor.apply_chat_template(
        [user(Image.open(path), "What is in this photo?")],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    peer = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    tokens = peer.generate(**inputs, max_new_tokens=48, do_sample=False)[0, answer.prompt_tokens :]
    assert found == processor.decode(tokens, skip_special_tokens=True) and "cat" in found
