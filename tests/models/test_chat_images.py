"""Images in `generate`, in a chat and in the command: their forms, their files, and what is refused."""

import base64
import io
import json
import shutil
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tiny import write_model
from tiny_media import edit_json, oriented, photo
from tiny_vision import TOKENS, data_url, noise, peer_of, saved, text, torch, url, user

import opwright as ow
from opwright.cli import main
from opwright.errors import ArgumentError, ArgumentTypeError, ModelError
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.llm.controls.request import Request
from opwright.models.llm.vision import encoder
from opwright.models.llm.vision.families import Idefics3
from opwright.models.llm.vision.pictures import picture_of
from opwright.models.media import images

CLEAN = photo(40, 60)
IMAGE = Image.fromarray(CLEAN)
PNG = saved(IMAGE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return peer_of("idefics3", tmp_path_factory.getbasetemp()).folder


@pytest.fixture(scope="module")
def model(folder):
    return ow.models.load(folder, "cpu")


@pytest.fixture(scope="module")
def converted(folder, tmp_path_factory):
    ow.models.convert(folder, path := tmp_path_factory.mktemp("gguf") / "small-F32.gguf", "float32", "cpu")
    return path, path.with_name("mmproj-small-F32.gguf")


@pytest.fixture
def encodings(monkeypatch):
    """The layout of each image that the tower is run on."""
    layouts, embed = [], Idefics3.embed
    monkeypatch.setattr(Idefics3, "embed", lambda *args: layouts.append(args[2]) or embed(*args))
    return layouts


def seen(part):
    return picture_of(user(part)["content"][0], "it", local_files=True).decoded()[0].astype(int)


def prompt_of(model, *messages, parse_special=False):
    return model._chat_prompt(messages, Request.checked(model._vocabulary, 1), None, parse_special)


def embeddings(model):
    return np.concatenate([span.embeddings.numpy() for span in prompt_of(model, user(PNG)).spans])


def test_the_forms_of_an_image(tmp_path):
    (path := tmp_path / "a photo.png").write_bytes(PNG)
    forms = [PNG, bytearray(PNG), path, IMAGE, Image.open(path), CLEAN, CLEAN / 255, CLEAN.astype(np.uint16) * 257]
    forms += [torch.tensor(CLEAN).permute(2, 0, 1), np.dstack([CLEAN, np.full((40, 60), 255, np.uint8)])]
    forms += [url(data_url(PNG)), url(str(path)), url(path.as_uri()), {"type": "image_url", "image_url": data_url(PNG)}]
    forms += [{"type": "image", "path": str(path)}, {"type": "image", "url": data_url(PNG)}]
    digits = [base64.encodebytes(PNG), base64.urlsafe_b64encode(PNG).rstrip(b"=")]
    forms += [url(f"DATA:image/jpeg;base64,{each.decode()}") for each in digits]
    for form in forms:
        assert np.array_equal(seen(form), CLEAN)


def test_photos_as_people_save_them(monkeypatch):
    turned = saved(IMAGE.transpose(Image.Transpose.ROTATE_90), exif=oriented(6))
    assert np.array_equal(seen(turned), CLEAN) and np.array_equal(seen(Image.open(io.BytesIO(turned))), CLEAN)
    assert np.abs(seen(saved(IMAGE.convert("CMYK"), "JPEG", quality=100)) - CLEAN).max() <= 3
    grey = CLEAN[..., 0]
    for form in (saved(Image.fromarray(grey.astype(np.uint16) * 257)), grey, grey[..., None]):
        assert np.array_equal(seen(form), np.dstack([grey] * 3))
    assert (seen(saved(Image.new("RGBA", (1, 1)))) == 255).all()
    monkeypatch.setattr(images, "_LARGE_PIXELS", 1000)
    levels, shape = picture_of({"image": saved(Image.new("L", (20_000, 9)))}, "it", False).decoded()
    assert (levels.shape, shape) == ((3, 6667, 3), (9, 20_000))


@pytest.mark.parametrize(
    ("part", "kind", "words"),
    [
        (url("https://example.invalid/a.png"), ArgumentError, r"\[0\]\['content'\]\[1\] is the URL .* data URL"),
        (url("file://server/a.png"), ArgumentError, "is the URL"),
        (url("absent.png"), ArgumentError, "cannot read absent.png"),
        (url("A" * 5000), ArgumentError, "no 'data:'"),
        (url("data:image/png;base64"), ArgumentError, "must be like"),
        (url("data:image/png;base64,*"), ArgumentError, "does not decode"),
        (url("data:image/png;base64,"), ArgumentError, "is damaged, or is none of JPEG"),
        (url(data_url(PNG), detail="best"), ArgumentError, "'best'"),
        (PNG[:200], ArgumentError, r"\[1\] is damaged"),
        ({"type": "image"}, ArgumentTypeError, "holds no image"),
        (7, ArgumentTypeError, "not int"),
        (CLEAN * 1.0, ArgumentError, "floats from 0.0 to 255.0"),
        (CLEAN.astype(np.int64), ArgumentTypeError, "int64"),
        (CLEAN[None], ArgumentError, r"shape \(1, 40, 60, 3\)"),
        (Image.new("RGB", (0, 3)), ArgumentError, "no pixels"),
        ({"type": "input_audio"}, ArgumentError, "only text and images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_is_refused_and_changes_nothing(model, part, kind, words):
    chat = model.chat()
    with pytest.raises(kind, match=words):
        model.generate([user("a", part)])
    with pytest.raises(kind):
        chat.send(user("a", part)["content"])
    assert chat.messages == []


def test_local_files_can_be_switched_off(model, tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(PNG)
    monkeypatch.setattr(model, "local_images", False)
    for part in (path, url(str(path)), url(path.as_uri()), url("absent.png"), {"type": "image", "path": str(path)}):
        for call in (model.generate, model.chat().send):
            with pytest.raises(ArgumentError, match="local files are switched off"):
                call([user(part)])
    assert prompt_of(model, user(url(data_url(PNG)))).spans


def test_a_text_model_refuses_an_image(tmp_path):
    model = ow.models.load(write_model(tmp_path), "cpu")
    for call in (model.generate, model.chat().send):
        with pytest.raises(ArgumentError, match=r"\[0\] is an image, but .* has no vision tower"):
            call([user(url("absent.png"), "a")])


def test_text_that_spells_an_image_token_stays_text(model, monkeypatch):
    """Even if the vocabulary does not flag the tokens as special."""
    tokenizer = model._checkpoint.tokenizer
    framing = {tokenizer.added[token] for token in ["<image>", *TOKENS["idefics3"].split()]}
    monkeypatch.setitem(vars(model._checkpoint), "tokenizer", replace(tokenizer, control_ids=frozenset()))
    words = "<image><fake_token_around_image><row_1_col_1>"
    plain = prompt_of(model, user("a", PNG), {"role": "assistant", "content": "a"}, user("a"))
    spelled = prompt_of(model, user(words, PNG), {"role": "assistant", "content": words}, user("<im", "age>"))
    assert [token for token in spelled.tokens if token in framing] == [n for n in plain.tokens if n in framing]
    assert model.detokenize(spelled.tokens).count("<row_1_col_1>") == 3
    assert framing.isdisjoint(prompt_of(model, user(words)).tokens)
    with pytest.raises(ArgumentError, match="spells '<image>' where it has no image"):
        prompt_of(model, user(words, PNG), parse_special=True)


def test_a_chat_reads_and_encodes_an_image_once(model, encodings, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "_KEPT_BYTES", 0)
    noise(20, 21).save(path := tmp_path / "frame.png")
    chat = model.chat()
    list(chat.send([url(str(path)), text("a")], 2))
    noise(21, 20).save(path)
    list(chat.send([url(str(path))], 2))
    path.unlink()
    stored = json.loads(json.dumps([*chat.messages, user("b")]))
    list(answer := chat.send("b", 4))
    list(again := model.generate(stored, 4))
    assert len(encodings) == 2 and answer.tokens == again.tokens


def test_another_image_in_the_same_place_voids_the_cache(model):
    chat = model.chat()
    list(chat.send(user(noise(20, 22), "a")["content"], 1))
    chat.messages.clear()
    answers = [call([user(Image.new("RGB", (22, 20)), "a")], 1, logprobs=0) for call in (chat.send, model.generate)]
    assert list(answers[0]) == list(answers[1])
    assert answers[0].logprobs[0].logprob == pytest.approx(answers[1].logprobs[0].logprob, abs=1e-5)


def test_generate_remembers_the_latest_images(model, encodings):
    data = data_url(saved(noise(23, 20)))
    counts = [len(prompt_of(model, user(url(data, detail=detail))).spans) for detail in ("auto", "high", "low")]
    assert counts == [10, 10, 1] and len(encodings) == 2


def test_images_past_the_context_are_refused_before_the_tower_runs(model, encodings, monkeypatch):
    monkeypatch.setattr(model, "context_length", 50)
    with pytest.raises(ArgumentError, match=r"\[1\] takes 40 tokens, and the context has room for 9"):
        model.generate([user(noise(24, 24), noise(25, 25))])
    assert len(encodings) == 1


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("preprocessor_config.json", None, "has no preprocessor_config.json"),
        ("preprocessor_config.json", {"resample": 5}, "resample is 5"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 64}}, "the tower's own size"),
        ("config.json", {"scale_factor": 1}, "mm.model.fc.weight.* has shape"),
        ("tokenizer_config.json", {"chat_template": "{{ messages[0].role }}"}, "shows 0 of the messages' 1 images"),
    ],
)
def test_a_fault_in_the_tower_shows_only_when_an_image_comes(folder, tmp_path, file, changes, words):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / file, **changes) if changes else (tmp_path / file).unlink()
    model = ow.models.load(tmp_path, "cpu")
    assert prompt_of(model, user("a")).tokens
    with pytest.raises(ModelError, match=words):
        model.generate([user(PNG)])
    if not changes:
        with pytest.warns(UserWarning, match="no mmproj file is written"):
            ow.models.convert(tmp_path, tmp_path / "a.gguf", "float32", "cpu")


def test_a_dropped_model_frees_its_tower_at_once(folder):
    model = ow.models.load(folder, "cpu")
    assert model._images._tower is None
    embeddings(model)
    tower = weakref.ref(model._images._tower)
    del model
    assert tower() is None


def rewritten(source, path, rename=str, **changes):
    file = read_gguf(source)
    tensors = [TensorData(rename(name), each.dtype, each.shape, each.read()) for name, each in file.tensors.items()]
    write_gguf(path, {key: file.typed(key) for key in file.metadata} | changes, tensors)
    return path


def test_finding_the_mmproj(model, converted, tmp_path):
    alone = shutil.copy(converted[0], tmp_path)
    with pytest.raises(ArgumentError, match="no mmproj file lies beside"):
        embeddings(ow.models.load(alone, "cpu"))

    def swapped(name):
        """As llama.cpp's converter once had them."""
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    named = rewritten(converted[1], tmp_path / "tower.gguf", swapped)
    assert np.allclose(embeddings(ow.models.load(alone, "cpu", mmproj=named)), embeddings(model), atol=1e-5)
    named.rename(tmp_path / "mmproj-other.gguf")
    (tmp_path / "other.gguf").touch()
    with pytest.warns(UserWarning, match="may be for another model"):
        ow.models.load(alone, "cpu")._images.files("it")


def test_the_mmproj_of_a_hub_repository(converted, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "models--a--b"
    shutil.copytree(converted[0].parent, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    for name, value in {"HF_HUB_CACHE": tmp_path, "HF_ASSETS_CACHE": tmp_path, "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(constants, name, value)
    for mmproj in (None, f"a/b:{converted[1].name}"):
        assert ow.models.load("a/b:F32", "cpu", mmproj=mmproj)._images.files("it").path.name == converted[1].name


def test_a_wrong_mmproj_is_refused_at_once(converted, tmp_path):
    path, mmproj = converted
    for wrong, words in [
        (tmp_path / "absent.gguf", "neither a file"),
        (path, "must be 'clip'"),
        (rewritten(mmproj, tmp_path / "a", **{"clip.projector_type": "pixtral"}), "one of idefics3"),
        (rewritten(mmproj, tmp_path / "b", **{"clip.projector_type": "gemma3"}), "no token '<start_of_image>'"),
        (rewritten(mmproj, tmp_path / "c", **{"clip.vision.projection_dim": 9}), "a model of width 9"),
    ]:
        with pytest.raises(ModelError, match=words):
            ow.models.load(path, "cpu", mmproj=wrong)
    with pytest.raises(ModelError, match="is a vision tower"):
        ow.models.load(mmproj, "cpu")


def test_the_command(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("opwright.cli.generate.load_model", lambda *_: model)
    (path := tmp_path / "a b.png").write_bytes(PNG)
    list(expected := model.generate([user(PNG, PNG, "the")], 4))
    command = ["generate", "--max-tokens", "4", "--json", "--image", str(path)]
    assert main([*command, "--image", str(path), "the"]) == 0
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"/image '{path}'\nthe\n".encode())))
    assert main([*command, "--interactive"]) == 0
    assert [json.loads(line)["tokens"] for line in capsys.readouterr().out.splitlines()] == [expected.tokens] * 2
    assert main([*command, "--image-detail", "low", "the"]) == 0
    assert (
        f"{len(prompt_of(model, user(url(str(path), detail='low'), 'the')).tokens)} prompt" in capsys.readouterr().err
    )
    for more, words in [(["--raw"], "--image needs the chat template"), (["--image", "absent.png"], "cannot read")]:
        assert main([*command, "the", *more]) == 2
        assert words in capsys.readouterr().err
