"""Models of transformers under `torch.compile`, with no fallback."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from frontends import architectures  # noqa: E402
from frontends.torch_peer import compiled, fresh_dynamo, place_for  # noqa: E402, F401

import opwright as ow  # noqa: E402

QUICK = ["bert", "mixtral"]
OTHERS = """
    llama gpt2 t5 vit resnet wav2vec2 whisper mamba swin convnext bart clip gemma2 qwen3_moe deberta-v2 detr mamba2
    deepseek_v3 roberta distilbert albert electra mpnet xlnet mobilebert modernbert gpt_neox gptj opt bloom falcon phi3
    mistral qwen2 qwen3 gemma3_text olmo2 granitemoe gpt_oss qwen3_next jamba rwkv marian pegasus longt5
    switch_transformers deit beit dinov2 mobilenet_v2 mobilevit regnet poolformer segformer yolos hubert wavlm
    speech_to_text audio-spectrogram-transformer fnet longformer convbert
"""
PRETRAINED = {
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "facebook/detr-resnet-50": "AutoModelForObjectDetection",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
}


def agrees(model, inputs, device, **how):
    place = place_for(device)
    error, graphs = architectures.compare(
        model.to(place), {name: x.to(place) for name, x in inputs.items()}, device=device, **how
    )
    print(f"differs by {error:.1e} in {graphs} graphs")
    assert graphs and error <= 1e-3


@pytest.mark.parametrize("name", QUICK)
def test_a_small_model(name):
    model = architectures.build(name)
    agrees(model, architectures.inputs_of(model), ow.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUICK, *OTHERS.split()])
def test_every_architecture(name, device):
    model = architectures.build(name)
    agrees(model, architectures.inputs_of(model), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama", "t5", "vit", "resnet", "wav2vec2", "mixtral"])
@pytest.mark.parametrize("train", [False, True])
def test_open_sizes_and_gradients(name, train, device):
    model = architectures.build(name)
    agrees(model, architectures.inputs_of(model), device, train=train, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
def test_real_weights(name, device):
    if "detr" in name:
        pytest.importorskip("timm")
    model = getattr(transformers, PRETRAINED[name]).from_pretrained(name)
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)} if "resnet" in name else architectures.inputs_of(model)
    agrees(model, inputs, device)


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("llama", None),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("llama", "static"), ("gpt2", None), ("t5", None)]),
        *(pytest.param(name, None, marks=pytest.mark.slow) for name in ("gemma2", "qwen3_moe", "mamba")),
    ],
)
def test_generating_with_a_cache(name, cache):
    model = architectures.build(
        name, transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    )
    ids = torch.randint(3, 30, (1, 7))
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "cache_implementation": cache}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    expected = model.generate(ids, **settings)
    model.forward = compiled(model.forward)
    actual = model.generate(ids, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    assert architectures.difference(actual.logits, expected.logits) <= 1e-3
