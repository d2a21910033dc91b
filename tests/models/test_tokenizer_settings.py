"""The settings beside a tokenizer.json are followed as transformers follows them, and reach the GGUF twin."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from test_tokenizer import SENTENCEPIECE, build
from tiny import END_ID, write_model
from vocabularies import twins, write_vocabulary

import opwright as ow
from opwright.errors import ModelError
from opwright.models.tokenizers.chat import encode_chat
from opwright.models.tokenizers.from_json import load_engine, tokenizer_from_folder

HARMONY = ["<|end|>", "<|return|>", "<|call|>"]
QUESTION = [{"role": "user", "content": "the"}]


@pytest.mark.parametrize(
    ("special", "plain", "template", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>"], [], "", ["<|eot_id|>", "<|eom_id|>"]),
        (["<|file_sep|>", "<|fim_prefix|>"], [], "", ["<|file_sep|>"]),
        (HARMONY, [], "", HARMONY[1:]),
        ([], ["<eos>", "<|im_end|>"], "<|im_end|>", ["<|im_end|>"]),
    ],
)
def test_end_tokens_are_found_by_name_in_a_folder_and_its_twin(tmp_path, special, plain, template, ends):
    for tokenizer in twins(write_vocabulary(tmp_path, "llama 3", special, plain, chat_template=template)):
        assert {tokenizer.piece(number).decode() for number in tokenizer.end_ids} == {"</s>", *ends}


def test_an_ordinary_token_with_an_ends_name_is_text(tmp_path):
    types = [2, 3, 1, *SENTENCEPIECE["tokenizer.ggml.token_type"][3:]]
    tokenizer = build(tmp_path, SENTENCEPIECE | {"tokenizer.ggml.token_type": types, "tokenizer.ggml.eos_token_id": 1})
    assert (tokenizer.end_ids, tokenizer.split("</s>"), tokenizer.decode([2])) == ({1}, [2], "</s>")


def test_declared_end_tokens_reach_the_twin_or_are_refused(tmp_path):
    generation = write_vocabulary(tmp_path, "llama 3") / "generation_config.json"
    generation.write_text('{"eos_token_id": [10, 11, 12, 13, 14]}')
    assert [tokenizer.end_ids for tokenizer in twins(tmp_path)] == [{2, 10, 11, 12, 13, 14}] * 2
    generation.write_text('{"eos_token_id": [10, 11, 12, 13, 14, 15]}')
    with pytest.raises(ModelError, match="6 end tokens"):
        twins(tmp_path)


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
FAST = {"tokenizer_class": "PreTrainedTokenizerFast"}
NEW = {"content": "<new>", "special": True, "lstrip": True, "normalized": False}
#: Each changes the ids of the text below, or the template's output.
FOLLOWED = {
    "legacy": ("llama 2", LLAMA | {"legacy": False}, {}),
    "add_prefix_space": ("llama 2", LLAMA | {"add_prefix_space": False}, {}),
    "added_tokens_decoder": ("qwen2", FAST | {"added_tokens_decoder": {"420": NEW}}, {}),
    "additional_special_tokens": ("qwen2", FAST | {"additional_special_tokens": ["J"]}, {}),
    "extra_special_tokens": ("qwen2", FAST | {"extra_special_tokens": {"own_token": "J"}}, {}),
    "own_token": ("qwen2", FAST | {"own_token": "<|stop|>"}, {}),
    "pad_token": ("qwen2", FAST | {"pad_token": "<unk>"}, {}),
    "special_tokens_map.json": ("qwen2", FAST, {"special_tokens_map.json": {"eos_token": {"content": "<|stop|>"}}}),
    "added_tokens.json": ("qwen2", FAST, {"added_tokens.json": {"<new>": 420}}),
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_a_setting_is_followed_as_by_transformers(tmp_path, case):
    transformers = pytest.importorskip("transformers")
    family, settings, files = FOLLOWED[case]
    text = "the JSON <new></s>the <s> object"
    template = text + "{{ own_token }}{{ pad_token }}{{ eos_token }}"
    before = encode_chat(tokenizer_from_folder(write_vocabulary(tmp_path, family, chat_template=template)), QUESTION)
    write_vocabulary(tmp_path, family, chat_template=template, **settings)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    tokenizer = tokenizer_from_folder(tmp_path)
    peer = getattr(transformers, settings["tokenizer_class"]).from_pretrained(tmp_path)
    ids = encode_chat(tokenizer, QUESTION)
    assert ids != before and ids[tokenizer.adds_bos :] == peer.apply_chat_template(QUESTION)["input_ids"]
    assert tokenizer.encode(text) == peer.encode(text)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"split_special_tokens": True}, "split_special_tokens is True"),
        ({"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}, "add_prefix_space is True"),
        ({"added_tokens_decoder": {"3": NEW}, "chat_template": "<new>"}, "'<new>' the id 3"),
        ({"added_tokens_decoder": {"x": NEW}}, "added_tokens_decoder is"),
        ({"pad_token": 3}, "pad_token is 3"),
        ({"chat_template": 3}, "chat_template is 3"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(ModelError, match=words):
        tokenizer_from_folder(write_vocabulary(tmp_path, "qwen2", **settings))


@pytest.mark.parametrize("listed", [{"3": NEW}, {"9000": NEW}, {"3": {"content": "</s>", "special": True}}])
def test_tokenizer_json_decides_an_id_that_the_settings_dispute(tmp_path, listed):
    text = "the <new></s>"
    expected = tokenizer_from_folder(write_vocabulary(tmp_path, "qwen2")).encode(text)
    assert (
        tokenizer_from_folder(write_vocabulary(tmp_path, "qwen2", added_tokens_decoder=listed)).encode(text) == expected
    )


def test_a_listed_token_with_no_embedding_is_left_out(tmp_path):
    (write_model(tmp_path) / "added_tokens.json").write_text(json.dumps({"[PAD]": END_ID + 1}))
    assert len(ow.models.load(tmp_path, "cpu").tokenize("[PAD]")) == len("[PAD]")


def test_an_ordinary_token_that_pads_still_shows(tmp_path):
    for tokenizer in twins(write_vocabulary(tmp_path, "llama 3", pad_token="J")):
        assert tokenizer.decode(tokenizer.encode("the JSON")) == "the JSON"


def test_a_generation_stops_at_a_turns_end_that_no_file_declares(tmp_path):
    """The model says "ab<|eot_id|>ab<|eot_id|>...": its layers add nothing, and its head gives the next token."""
    write_model(tmp_path, vocab_size=END_ID + 2)
    engine = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    engine.add_special_tokens(["<|eot_id|>"])
    engine.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}<|eot_id|>{% endfor %}")
    weights = load_file(tmp_path / "model.safetensors")
    weights |= {name: 0 * weight for name, weight in weights.items() if "_proj" in name or "lm_head" in name}
    cycle = engine.encode("ab<|eot_id|>").ids
    weights["lm_head.weight"][np.roll(cycle, -1)] = weights["model.embed_tokens.weight"][cycle]
    save_file(weights, tmp_path / "model.safetensors")
    ow.models.convert(tmp_path, tmp_path / "m.gguf", "float32", "cpu")
    for path in (tmp_path, tmp_path / "m.gguf"):
        model = ow.models.load(path, "cpu")
        for answer in (model.generate("Hello", 9), model.chat().send("Hello", 9)):
            assert ("".join(answer), answer.finish_reason) == ("ab", "stop")
        assert "".join(model.generate("Hello", 9, ignore_eos=True)) == "ababab"


def test_mistrals_corrected_pattern_splits_words_at_capitals(tmp_path):
    def words(**settings):
        (write_vocabulary(tmp_path, "qwen2", **settings) / "config.json").write_text('{"model_type": "mistral"}')
        return [word for word, _ in load_engine(tmp_path).pre_tokenizer.pre_tokenize_str("JavaScript")]

    assert (words(), words(fix_mistral_regex=True)) == (["JavaScript"], ["Java", "Script"])


def test_where_templates_come_from(tmp_path):
    def prompts():
        arguments = (None, {"tools": []})
        (found,) = {tuple(each.decode(encode_chat(each, [], given)) for given in arguments) for each in twins(tmp_path)}
        return found

    (write_vocabulary(tmp_path, "qwen2") / "chat_template.json").write_text('{"chat_template": "old"}')
    assert prompts() == ("old", "old")
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    write_vocabulary(tmp_path, "qwen2", chat_template=named)
    assert prompts() == ("default", "tool_use")
    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert prompts() == ("file", "tools")


def test_declared_chat_markers_stay_text(tmp_path):
    settings = {"chat_template": "{{ x }}", "chat_control_tokens": ["###"]}
    tokenizer = tokenizer_from_folder(write_vocabulary(tmp_path, "qwen2", plain=["###", "%%%"], **settings))
    ids = encode_chat(tokenizer, [], {"x": "###%%%"})
    assert tokenizer.decode(ids) == "###%%%" and set(ids) & set(tokenizer.added.values()) == {tokenizer.added["%%%"]}


def test_phi3s_tokens_absorb_the_spaces_after_them(tmp_path):
    usual, phi3 = (build(tmp_path, SENTENCEPIECE | {"general.name": name}).split for name in ("Llama", "Phi-3-mini"))
    assert phi3("</s>\n the<s>\nthe") == usual("</s>the<s>\nthe") != usual("</s>\n the<s>\nthe")
