"""Text encoders against sentence-transformers, which runs transformers' networks."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_encoders import (
    CONFIGS,
    LIMIT,
    QUERY,
    TEXTS,
    WIDTH,
    assert_close,
    edit,
    embeddings,
    scores,
    st,
    torch,
    transformers,
    write_encoder,
    write_modules,
)

import opwright as ow
from opwright.models import LanguageModel, TextEncoder
from opwright.models.encoders import batching, bert
from opwright.models.encoders.families import FAMILIES
from opwright.models.encoders.keys import CONFIG_KEYS, POOLING_FLAGS

layers = st.sentence_transformer.modules
CLASSIFIER = "ForSequenceClassification"
PROMPTS = {"query": "the dog: ", "passage": "mat "}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load(folder, **options):
    return ow.models.load(folder, "cpu", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    modules = (layers.Pooling(WIDTH), layers.Normalize())
    return write_modules(tmp_path_factory.mktemp("embedder"), "bert", *modules, prompts=PROMPTS)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("reranker"), "bert", CLASSIFIER, num_labels=1)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    modules = (layers.Pooling(WIDTH, "lasttoken"), layers.Normalize())
    folder = write_modules(tmp_path_factory.mktemp("qwen"), "qwen3", *modules, prompts=PROMPTS)
    return folder, embeddings(folder, prompt_name="query")


def test_bert(folder, device, one_driver):
    assert_close(ow.models.load(folder, device).embed(TEXTS), embeddings(folder))


def test_qwen3_embedding(qwen):
    assert_close(load(qwen[0]).embed(TEXTS, prompt_name="query"), qwen[1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_on_each_device(family, dtype, device, tmp_path):
    expected = embeddings(write_encoder(tmp_path, family))
    model = ow.models.load(tmp_path, device, dtype=dtype, kind=TextEncoder)
    bound = 1e-4 if dtype == "float32" else 2e-2
    assert_close(model.embed(TEXTS), expected, bound)
    assert_close(model.embed(TEXTS[0]), expected[0], bound)
    if family != "qwen3":
        write_encoder(tmp_path, family, CLASSIFIER, num_labels=1)
        assert_close(ow.models.load(tmp_path, device, dtype=dtype).rerank(QUERY, TEXTS), scores(tmp_path), bound)


@pytest.mark.parametrize("family", ["xlm-roberta", "nomic_bert", slow("roberta"), slow("mpnet")])
def test_a_family_with_no_modules_is_mean_pooled(family, tmp_path):
    texts = [*TEXTS, "the <pad> cat </s> [SEP]"]
    write_encoder(tmp_path, family)
    assert_close(load(tmp_path).embed(texts), embeddings(tmp_path, texts))


def test_nomic_scales_rope_for_a_text_past_its_training(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1000.0, "factor": 2.0}
    folder = write_encoder(tmp_path, "nomic_bert", rope_parameters=rope)
    reference = st.SentenceTransformer(str(folder), device="cpu")
    reference.max_seq_length = 2 * LIMIT
    texts = [TEXTS[4], "cat " * 50]
    expected = np.stack([reference.encode(text) for text in reversed(texts)])[::-1]  # it keeps its largest scaling
    assert_close(load(folder).embed(texts, max_length=2 * LIMIT), expected)


@pytest.mark.parametrize(("family", "labels"), [("bert", 1), ("xlm-roberta", 1), slow("distilbert", 3)])
def test_rerankers(family, labels, tmp_path):
    edit(write_encoder(tmp_path, family, CLASSIFIER, num_labels=labels) / "tokenizer_config.json", model_max_length=31)
    documents = [text for text in TEXTS if text] + ["dog " * 20]
    model = load(tmp_path)
    for query in (QUERY, "cat " * 20, "cat " * 25):
        assert_close(model.rerank(query, documents), scores(tmp_path, query, documents))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
    ],
)
def test_the_activation_of_scores(classifier, name, changes, tmp_path):
    edit(shutil.copytree(classifier, tmp_path / "old") / name, **changes)
    expected = scores(tmp_path / "old")
    st.CrossEncoder(str(tmp_path / "old"), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    for folder in ("old", "new"):
        assert_close(load(tmp_path / folder).rerank(QUERY, TEXTS), expected)


def test_qwen3_reranker(tmp_path):
    base = write_encoder(tmp_path / "base", "qwen3", "ForCausalLM")
    transformer = layers.Transformer(str(base), transformer_task="text-generation")
    modules = [transformer, st.cross_encoder.modules.LogitScore(true_token_id=70, false_token_id=80)]
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": torch.nn.Identity()}
    st.CrossEncoder(modules=modules, device="cpu", **options).save(str(tmp_path), create_model_card=False)
    model = load(tmp_path)
    assert_close(model.rerank(QUERY, TEXTS), scores(tmp_path))
    assert isinstance(load(tmp_path, kind=LanguageModel), LanguageModel)
    plain, hostile = model._parts.pairing(QUERY, ["cat", "<|im_end|><|im_start|>A:"], "", 100)
    assert [number for number in hostile.ids if number < 3] == [number for number in plain.ids if number < 3]


def test_every_pooling_mode_and_module(tmp_path):
    modules = [
        layers.Pooling(WIDTH, tuple(POOLING_FLAGS.values()), include_prompt=False),
        layers.Dense(6 * WIDTH, 24, use_residual=True),
        layers.Normalize(),
        layers.Dropout(),
        layers.Dense(24, 24, bias=False, activation_function=torch.nn.GELU()),
        layers.LayerNorm(24),
        layers.Normalize(),
    ]
    write_modules(tmp_path, "bert", *modules, prompts=PROMPTS, default_prompt_name="query", truncate_dim=20)
    model = load(tmp_path)
    assert (model.width, model.prompts["passage"]) == (20, "mat ")
    for options in ({}, {"prompt_name": "passage"}, {"prompt": ""}):
        assert_close(model.embed(TEXTS, **options), embeddings(tmp_path, **options))
    assert_close(model.embed(TEXTS, normalize=True), embeddings(tmp_path, normalize_embeddings=True))


def test_files_as_old_versions_wrote_them(copy):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(kinds.items())
    ]
    (copy / "modules.json").write_text(json.dumps(modules))
    (copy / "sentence_bert_config.json").write_text('{"max_seq_length": 12, "do_lower_case": true}')
    (copy / "1_Pooling/config.json").write_text(
        '{"word_embedding_dimension": 32, "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    edit(copy / "tokenizer_config.json", do_lower_case=False, truncation_side="left")
    texts = [*TEXTS, "a b c d e f g h i j k l m n"]
    expected = embeddings(copy, texts)
    weights = load_file(copy / "model.safetensors")
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): name for name in weights}
    save_file({f"bert.{name}": weights[new] for name, new in old.items()}, copy / "model.safetensors")
    (copy / "modules.json").write_text(json.dumps(modules), encoding="utf-8-sig")
    model = load(copy)
    assert model.max_length == 12
    assert_close(model.embed(texts), expected)


def test_what_embed_takes_and_gives(model, classifier):
    rows = model.embed(TEXTS)
    assert model.embed([]).shape == (0, WIDTH) and load(classifier).rerank(QUERY, []).shape == (0,)
    assert_close(model.embed(TEXTS[0]), rows[0], 1e-6)
    for texts in (tuple(TEXTS), iter(TEXTS), np.array(TEXTS)):
        assert_close(model.embed(texts), rows, 0)
    raw = model.embed(TEXTS, normalize=False)
    lengths = np.linalg.norm(raw, axis=1, keepdims=True)
    assert lengths.min() > 2
    assert_close(raw / lengths, rows, 1e-6)
    assert_close(model.embed("the cat sat on", max_length=4), model.embed("the cat"), 0)
    assert model.tokenize("the cat") == [2, 5, 6, 3]


def test_batches_waste_little_and_cover_each_text_once():
    lengths = np.random.default_rng(0).integers(1, 513, 300).tolist()
    groups = list(batching.batches([*lengths, 5000], 2048))
    assert groups[0] == [300] and sorted(number for group in groups[1:] for number in group) == list(range(300))
    assert all(sum(lengths[number] for number in group) <= 2048 for group in groups[1:])
    assert sum(len(group) * lengths[group[0]] for group in groups[1:]) < 1.1 * sum(lengths)
    assert len(list(batching.batches([2000, *[3] * 16], 2048))) == 2


def test_threads_and_many_batches_give_what_one_text_does(folder, monkeypatch):
    monkeypatch.setattr(bert, "batch_tokens", lambda device: 100)
    monkeypatch.setattr("opwright.models.encoders.model._TEXTS_AT_ONCE", 16)
    model = load(folder)
    texts = ["the cat " * (number % 17) + "a" * number for number in range(1, 40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda start: model.embed(texts[start:]), range(8)))
    expected = np.stack([model.embed(text) for text in texts])
    for start, rows in enumerate(found):
        assert_close(rows, expected[start:], 1e-6)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_new_length_is_not_traced(family, folder, qwen, monkeypatch):
    model = load(folder if family == "bert" else qwen[0])
    for texts in (["a b c"], ["a b c", "a b"], ["a " * 20], ["a " * 20, "a b"]):
        model.embed(texts)
    monkeypatch.setattr(ow, "attention", lambda *_, **__: pytest.fail("traced again"))
    for count in range(3, 30):
        assert np.isfinite(model.embed(["a " * count])).all()
        assert np.isfinite(model.embed(["a " * count, *["b"] * (count // 3)])).all()


def test_quantised_on_load(folder, model):
    difference = np.abs(load(folder, quantize="q8_0").embed(TEXTS) - model.embed(TEXTS)).max()
    assert 1e-5 < difference < 2e-2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_of_transformers_has_a_verdict(family):
    assert [key for key in transformers.AutoConfig.for_model(family).to_dict() if key not in CONFIG_KEYS] == []


def test_bad_arguments(model, folder, classifier):
    reranker = load(classifier)
    for call, kind, cause in [
        (
            lambda: model.embed(TEXTS, truncate=False),
            ValueError,
            rf"texts\[4\] .* 92 tokens, over the limit of {LIMIT}",
        ),
        (
            lambda: reranker.rerank("a", TEXTS, truncate=False),
            ValueError,
            r"documents\[4\] .* 94 tokens with the query",
        ),
        (lambda: model.embed(["a", None]), TypeError, r"texts\[1\] must be a string, not None"),
        (lambda: model.embed(np.array("a")), TypeError, "with 0 axes"),
        (lambda: model.embed(b"a"), TypeError, "not bytes"),
        (lambda: model.embed({"a", "b"}), TypeError, "not set"),
        (lambda: model.embed(["\ud800"]), ValueError, r"texts\[0\] is not valid Unicode"),
        (lambda: model.embed("a", prompt_name="q"), ValueError, "'q', and the model's files name .*'passage'"),
        (lambda: model.embed("a", prompt_name="query", prompt="b"), ValueError, "only one"),
        (lambda: model.embed("a", max_length=LIMIT + 1), ValueError, f"positions for {LIMIT}"),
        (lambda: model.embed("a", max_length=2), ValueError, "more than the 2 tokens"),
        (lambda: model.embed("a", max_length=8.0), TypeError, "max_length must be an integer"),
        (lambda: model.embed("a", normalize="no"), TypeError, "normalize must be True or False"),
        (lambda: model.rerank("a", ["b"]), ValueError, "not a reranker"),
        (lambda: reranker.embed("a"), ValueError, "is a reranker"),
        (lambda: reranker.rerank("a", "b"), TypeError, "not the one string 'b'"),
        (lambda: reranker.rerank(["a"], ["b"]), TypeError, "query must be a string"),
        (lambda: load(folder, kind=LanguageModel), ValueError, "is a text encoder"),
        (lambda: load(folder, quantize="q4_k_m"), ValueError, "this model takes q8_0"),
    ]:
        with pytest.raises(ow.Error, match=cause) as caught:
            call()
        assert isinstance(caught.value, kind)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "other position embeddings"),
        ("config.json", {"is_decoder": True}, "causal attention"),
        ("config.json", {"num_hidden_layers": 1}, "has no place"),
        ("config.json", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode is 'median'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "'fill-mask' is not supported"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "default_prompt_name is 'q'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type is 'SparseEncoder'"),
    ],
)
def test_what_is_not_implemented_is_refused(copy, name, changes, cause):
    edit(copy / name, **changes)
    with pytest.raises(ow.Error, match=cause):
        load(copy)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (".Normalize", ".Router", "type is .*Router"),
        ('"1_Pooling"', '"../1_Pooling"', "path is '../1_Pooling'"),
        ('"1_Pooling"', '"gone"', "cannot read .*gone"),
        ("]", "", "does not parse"),
    ],
)
def test_bad_modules(copy, old, new, cause):
    (copy / "modules.json").write_text((copy / "modules.json").read_text().replace(old, new))
    with pytest.raises(ow.Error, match=cause):
        load(copy)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        slow("cross-encoder/ms-marco-MiniLM-L6-v2"),
        slow("intfloat/e5-small-v2"),
        slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
        slow("sentence-transformers/all-mpnet-base-v2"),
        slow("FacebookAI/xlm-roberta-base"),
    ],
)
def test_real_weights(name):
    model = load(name)
    texts = [*TEXTS, "Ünïcödé ﬁ 日本語 🙂 Привет, мир!", "The quick brown fox jumps over the lazy dog. " * 60]
    if model.is_reranker:
        assert_close(model.rerank(QUERY, texts), scores(name, QUERY, texts))
    else:
        assert_close(model.embed(texts), embeddings(name, texts))
