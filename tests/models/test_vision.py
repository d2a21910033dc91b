import json
import weakref

import numpy as np
import pytest
from PIL import Image
from tiny import write_model
from tiny_media import DINO, WIDTH, difference, photo, pixels, quickest_to_build, write_dinov2

import opwright as ow
from opwright.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="module")
def model(folder):
    return ow.models.load(folder, "cpu")


def peer_of(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    peer = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    return lambda x: peer(torch.from_numpy(x)).last_hidden_state.numpy()


@pytest.mark.parametrize(
    "shapes", [[(14, 518), (210, 378)], pytest.param([(224, 224), (518, 518)], marks=pytest.mark.slow)]
)
def test_dinov2_small_against_transformers(shapes):
    peer, model = peer_of("facebook/dinov2-small"), ow.models.load("facebook/dinov2-small", "cpu")
    for shape in shapes:
        error = difference(model(x := pixels(1, 3, *shape)), peer(x))
        print(f"{shape}: {error:.1e}")
        assert error < 1e-4


@pytest.mark.parametrize(
    "changes", [{}, {"model_type": "dinov2_with_registers", "num_register_tokens": 3, "use_swiglu_ffn": True}]
)
def test_small_random_models_against_transformers(tmp_path, changes):
    peer, model = peer_of(write_dinov2(tmp_path, **changes)), ow.models.load(tmp_path, "cpu")
    for shape in ((2, 3, 45, 100), (1, 3, 98, 14)):
        assert difference(model(x := pixels(*shape)), peer(x)) < 1e-5


@pytest.mark.slow
def test_every_device_agrees_with_the_cpu(folder, model, device):
    result = ow.models.load(folder, device)(x := pixels(1, 3, 42, 56))
    assert result.device == device and difference(result, model(x)) < 1e-5


def test_the_gpu_forms_agree_with_the_cpu(folder, model):
    test_every_device_agrees_with_the_cpu(folder, model, quickest_to_build())


@pytest.mark.slow
def test_float16_on_every_device(folder, model, device):
    result = ow.models.load(folder, device, dtype="float16")(x := pixels(1, 3, 42, 56))
    assert result.dtype == "float32" and 1e-5 < difference(result, model(x)) < 1e-2


def test_float16(folder, model):
    test_float16_on_every_device(folder, model, "cpu")


@pytest.mark.parametrize(
    ("shape", "size", "grid"),
    [
        ((60, 90), 56, (3, 4)),
        ((45, 53), 518, (3, 4)),
        ((600, 800), 69, (4, 4)),
        ((1, 900), 56, (1, 4)),
        ((3, 2), 518, (1, 1)),
    ],
)
def test_a_photo_is_scaled_to_whole_patches(model, tmp_path, shape, size, grid):
    Image.fromarray(photo(*shape)).save(tmp_path / "a.png")
    embedding = model.embed(tmp_path / "a.png", size)
    assert embedding.patches.shape == (*grid, WIDTH) and len(embedding.tokens) == 1 + grid[0] * grid[1]
    assert embedding.picture().size == shape[::-1]


def test_a_photo_is_normalised(model, tmp_path):
    Image.fromarray(levels := photo(42, 56)).save(tmp_path / "a.png")
    normalised = (levels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert difference(model.embed(tmp_path / "a.png").tokens, model(normalised.transpose(2, 0, 1)[None])[0]) < 1e-5


def test_pixels_from_pytorch(model):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(pixels(1, 3, 42, 56)).bfloat16()  # as on a GPU, NumPy cannot read it
    for given in (x, x.double()):
        assert difference(model(given), model(x.float().numpy())) < 1e-5
    with pytest.raises(ow.Error, match="detach"):
        model(x.requires_grad_())


def test_the_picture_shows_where_features_differ():
    tokens = np.zeros((1 + 2 * 4, 8), np.float32)
    tokens[1 + 3, 5] = 1
    levels = np.asarray(ow.models.Embedding(tokens, (2, 4), (20, 40)).picture())
    assert levels[0, -1].tolist() == [255, 0, 0] and not levels[15:].any() and not levels[:, :25].any()


def test_only_a_few_shapes_hold_memory(model):
    first = weakref.ref(model._for_shape((1, 3, 42, 56)))
    for extra in range(1, 10):
        model._for_shape((1, 3, 42, 56 + extra))
    assert first() is None


def test_bad_arguments(folder, model, tmp_path):
    for call, cause in [
        (lambda: model(pixels(3, 14, 14)), r"shape \(3, 14, 14\)"),
        (lambda: model(pixels(1, 3, 13, 14)), "at least 14 x 14"),
        (lambda: model(np.zeros((1, 3, 14, 14), np.uint8)), "not uint8"),
        (lambda: model("a.png"), "not str"),
        (lambda: model.embed("a.png", 13), "size must be at least"),
        (lambda: model.embed("a.png", 50.0), "size must be an integer"),
        (lambda: ow.models.load(folder, "cpu", "q8_0"), "only language models"),
        (lambda: ow.models.load(folder, "cpu", dtype="int8"), "float32 or float16, not 'int8'"),
        (lambda: ow.models.load(folder, "cpu", kind="vision"), "kind must be"),
        (lambda: ow.models.load(folder, "cpu", kind=ow.models.LanguageModel), "is a vision model"),
        (lambda: ow.models.load(folder, "cpu", kind=ow.models.SpeechModel), "'dinov2'.* must be whisper"),
        (lambda: ow.models.load(write_model(tmp_path), "cpu", dtype="int8"), "float16 or bfloat16, not"),
    ]:
        with pytest.raises(ow.Error, match=cause):
            call()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 2**31 - 1}, "lacks tensor 'encoder.layer.1"),
        ({"mlp_ratio": 4}, "fc1.weight' has shape"),
        ({"num_attention_heads": 5}, "num_attention_heads is 5"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({}, "register_tokens"),
    ],
)
def test_settings_that_do_not_fit_the_weights(tmp_path, changes, cause):
    write_dinov2(tmp_path, **({} if changes else {"num_register_tokens": 2}))
    (tmp_path / "config.json").write_text(json.dumps(DINO | changes))
    with pytest.raises(ow.Error, match=cause):
        ow.models.load(tmp_path, "cpu")


def test_the_command(folder, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(photo()).save("été v1.2.png")
    (tmp_path / "notes.jpg").write_text("Dear Sir")
    command = ["embed", "--model", str(folder), "--device", "cpu", "--size", "56", "--map"]
    assert main([*command, "notes.jpg", "été v1.2.png", "--output", "out"]) == 2
    shown = capsys.readouterr()
    assert shown.out == "out/été v1.2.npy: (13, 32), 3 x 4 patches\n"
    assert shown.err.count("\n") == 1 and "notes.jpg is damaged" in shown.err
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["été v1.2.map.png", "été v1.2.npy"]
    assert np.array_equal(np.load("out/été v1.2.npy"), model.embed("été v1.2.png", 56).tokens)
    assert Image.open("out/été v1.2.map.png").size == (90, 60)
    for words, cause in [
        (["a/x.png", "b/x.jpg"], "both be written"),
        (["x.png", "x.map.png"], "would replace the photo"),
        (["été v1.2.png", "--output", "notes.jpg"], "cannot write"),
        (["été v1.2.png", "--size", "5"], "--size must be at least 14"),
    ]:
        assert main([*command, *words]) == 2 and cause in capsys.readouterr().err
