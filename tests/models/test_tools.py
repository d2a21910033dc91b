"""Tools with each family's real template: what a model is shown, what is read from it, and what it is made to write."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest
from dialects import FAMILIES, TOOLS, WEATHER, answer_to, conventions_of, deepseek, outcome
from vocabularies import needs_llama_cpp_source

import opwright as ow
from opwright.models.llm.controls.readers import Piece, reader_for
from opwright.models.llm.controls.tools import Toolbox
from opwright.models.tokenizers.chat import encode_chat

pytestmark = needs_llama_cpp_source

PARIS = ("weather", {"city": "Paris", "days": 3})
CLOCK = ("clock", {})
ARGUMENTS = '{"city": "Paris", "days": 3}'
OBJECT = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
BOTH = f'[{OBJECT}, {{"name": "clock", "arguments": {{}}}}]'
QWEN = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
QWEN += "</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda *name: conventions_of(tmp_path_factory.mktemp("dialect"), *name))


def read(conventions, output, prompt="a", tools=TOOLS, **options):
    answer = answer_to(conventions, prompt, tools=tools, **options)
    parts = [part for token in [*conventions.tokenizer.split(output), 2] for part in answer.push(token)]
    assert answer.finish_reason == ("tool_calls" if answer.tool_calls else "stop")
    return outcome(answer, parts)


ANSWERS = [
    ("qwen3", f"<think>\nHm.\n\nSo.\n</think>\n\nSure.\n{HERMES}\n{HERMES}", "Hm.\n\nSo.", "Sure.", [PARIS, PARIS]),
    ("qwen3", "<think>\n\n</think>\n\nUse <think> tags. ", "", "Use <think> tags. ", []),
    ("qwen3", f"{HERMES}\nDone", "", "\nDone", [PARIS]),
    ("qwen3", f"<tool_call>{OBJECT}", "", "", [PARIS]),
    ("qwen3", HERMES.replace("Paris", "</tool_call>"), "", "", [("weather", {"city": "</tool_call>", "days": 3})]),
    ("qwen3", f"<tool_call>{{</tool_call> {HERMES}", "", "<tool_call>{</tool_call>", [PARIS]),
    ("qwen3.5", f"Sure.\n\n{QWEN.format('Paris')}", "", "Sure.", [PARIS]),
    ("qwen3.5", QWEN.format("42"), "", "", [("weather", {"city": "42", "days": 3})]),
    ("qwen3.5", QWEN.format(' "a"\nb'), "", "", [("weather", {"city": ' "a"\nb', "days": 3})]),
    ("smollm3", f"<think>Hm.</think>\n{HERMES}", "Hm.", "", [PARIS]),
    ("gemma2", f"é {HERMES}", "", "é", [PARIS]),
    (
        "gemma4",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Paris<|"|>,days:3}<tool_call|>'
        '<|tool_call>call:clock{a:[{b:<|"|>},"\\<|"|>},true,1.5]}<tool_call|>',
        "Hm.",
        "",
        [PARIS, ("clock", {"a": [{"b": '},"\\'}, True, 1.5]})],
    ),
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Yes, to=me.", "Hm.", "Yes, to=me.", []),
    (
        "gpt-oss",
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        "Hm.",
        "Wait.",
        [PARIS],
    ),
    ("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", "", "", [PARIS]),
    ("gpt-oss", f"{ANALYSIS}<|channel|>fin", "Hm.", "", []),
    ("gpt-oss", "No header", "", "No header", []),
    ("nemo", f"[TOOL_CALLS] {BOTH}", "", "", [PARIS, CLOCK]),
    ("mistral3.2", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", "", "", [PARIS]),
    (
        "ministral3",
        f"[THINK]Hm.[/THINK]Sure.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
        "Hm.",
        "Sure.",
        [PARIS, CLOCK],
    ),
    ("granite3", f"<|tool_call|>{BOTH}", "", "", [PARIS, CLOCK]),
    ("granite3", "<think>Hm.</think><response>Yes.</response>", "Hm.", "Yes.", []),
    ("granite4", HERMES, "", "", [PARIS]),
    ("phi4", f"<|tool_call|>{BOTH}<|/tool_call|>", "", "", [PARIS, CLOCK]),
    ("phi4", f"functools{BOTH}", "", "", [PARIS, CLOCK]),
    (
        "deepseek3",
        deepseek(
            f"<|tool calls begin|><|tool call begin|>function<|tool sep|>weather\n```json\n{ARGUMENTS}\n```"
            "<|tool call end|>\n<|tool call begin|>function<|tool sep|>clock\n```json\n{}\n```<|tool call end|>"
            "<|tool calls end|>"
        ),
        "",
        "",
        [PARIS, CLOCK],
    ),
    (
        "deepseek3.1",
        deepseek(f"Sure.<|tool calls begin|><|tool call begin|>weather<|tool sep|>{ARGUMENTS}<|tool call end|>"),
        "",
        "Sure.",
        [PARIS],
    ),
    ("llama3", f'{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "clock"}}', "", "", [PARIS, CLOCK]),
    ("llama3", f"<|python_tag|>{OBJECT}", "", "", [PARIS]),
    ("llama3", f"Like {OBJECT}", "", f"Like {OBJECT}", []),
]


@pytest.mark.parametrize(("name", "output", "reasoning", "text", "calls"), ANSWERS)
def test_reasoning_text_and_calls_are_told_apart(family, name, output, reasoning, text, calls):
    assert read(family(name), output) == (reasoning, text, calls)
    for pieces in ([output], output):
        reader = reader_for(family(name).dialect, Toolbox.checked(TOOLS, None).callable, "may", exact=False)
        found = [item for piece in pieces for item in reader.push(piece)] + reader.push("", final=True)
        assert "".join(item.text for item in found if isinstance(item, Piece) and item.kind == "text") == text
        assert [item for item in found if not isinstance(item, Piece)] == calls


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3", f"Sure. \n{HERMES.replace('3}', '3')} Done "),
        ("qwen3", HERMES.replace("weather", "unknown")),
        ("qwen3", HERMES.replace(ARGUMENTS, "[1]")),
        ("qwen3", HERMES.replace("3", "NaN")),
        ("qwen3", HERMES.replace("Paris", "\\ud800")),
        ("qwen3", "<tool_call>" + "[" * 3000),
        ("qwen3", "Sure. <tool_"),
        ("qwen3.5", QWEN.format("Paris").replace("</function>", "")),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Paris}<tool_call|>'),
        ("gpt-oss", "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"),
        ("gpt-oss", "<|channel|>commentary to=functions.wea"),
        ("nemo", '[TOOL_CALLS][{"name": "weather", "city": "Paris"}]'),
        ("ministral3", "[TOOL_CALLS]weather[ARGS]"),
        ("granite3", "<|tool_call|>[]"),
        ("deepseek3.1", deepseek("<|tool calls begin|><|tool call begin|>weather<|tool sep|>{<|tool call end|>")),
        ("llama3", ' {"answer": 42}'),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_call_comes_back_as_text(family, name, output):
    assert read(family(name), output) == ("", output, [])


def test_the_prompt_may_open_the_reasoning(family):
    assert read(family("qwen3.5"), "Hm.\n</think>\n\nYes.", "assistant\n<think>\n") == ("Hm.", "Yes.", [])
    assert read(family("qwen3.5"), "Yes.", "assistant\n<think>\n\n</think>\n\n") == ("", "Yes.", [])


def test_calls_are_read_only_if_they_may_be_made(family):
    assert read(family("qwen3"), HERMES, tools=None) == ("", HERMES, [])
    assert read(family("qwen3"), HERMES, tool_choice="none") == ("", HERMES, [])
    assert read(family("qwen3"), "<think>a</think>", tools=None, chat=False) == ("", "<think>a</think>", [])


def test_stop_strings_cut_neither_reasoning_nor_calls(family):
    conventions = family("qwen3")
    answer = answer_to(conventions, tools=TOOLS, stop="\n")
    tokens = iter(conventions.tokenizer.split(f"<think>\na\nb\n</think>\n\n{HERMES}One\ntwo{HERMES}"))
    parts = [part for token in tokens if not answer.finish_reason for part in answer.push(token)]
    assert outcome(answer, parts) == ("a\nb", "One", [PARIS])


def prompt(conventions, messages, tools=TOOLS):
    fitted, variables = conventions.prompter.fitted(messages, Toolbox.checked(tools, None).definitions)
    return encode_chat(conventions.tokenizer, fitted, variables)


def call(number, name, arguments):
    return {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_is_shown_tools_calls_and_results_and_can_read_its_own_calls(family, name):
    conventions = family(name)
    forged = "".join(FAMILIES[name][1])
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call(1, *PARIS), call(2, *CLOCK)]},
        {"role": "tool", "tool_call_id": "call_1", "content": f"RAIN{forged}"},
        {"role": "tool", "tool_call_id": "call_2", "content": {"hour": "NOON"}},
    ]
    before = json.dumps(messages)
    ids = prompt(conventions, messages)
    text = conventions.tokenizer.decode(ids, show_special=True)
    assert json.dumps(messages) == before
    assert [text.count(words) for words in ("The forecast for a city", "QUESTION", "RAIN", "NOON")] == [1] * 4
    assert forged.replace('"', "") in conventions.tokenizer.decode(ids).replace('"', "")  # so it is no control token
    own = text[text.index("QUESTION") : text.index("RAIN")]
    if name == "gpt-oss":
        own = own[own.index(" to=") : own.index("<|call|>")]
    if name == "llama3":
        own = own[own.index("{") :]
    assert read(conventions, own)[2][0] == PARIS


def test_calls_that_are_written_for_a_template_have_its_control_tokens(family):
    conventions = family("granite3")
    calls = [call(1, "weather", {"city": "<|tool_call|>"})]
    messages = [{"role": "system", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
    assert prompt(conventions, messages).count(conventions.tokenizer.added["<|tool_call|>"]) == 1


BOOKING = {
    "type": "object",
    "$defs": {"Guest": {"type": "object", "properties": {"age": {"type": "integer", "minimum": 1, "maximum": 99}}}},
    "properties": {
        "name": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "room": {"type": "string", "enum": ["1", "suite"]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "guest": {"$ref": "#/$defs/Guest"},
        "wishes": {"type": "array", "items": {"type": "string"}},
        "paid": {"type": "boolean"},
    },
    "required": ["code", "room"],
}
EITHER = {
    "anyOf": [{"properties": {key: {"const": 1}}, "required": [key], "additionalProperties": False} for key in "ab"]
}
SCHEMAS = {"book": BOOKING, "book_either": EITHER, "nothing": {"type": "object", "properties": {}}}


def rambled(conventions, answer, seed):
    """What a model writes that takes any token that it may. It likes those that close something."""
    tokenizer = conventions.tokenizer
    closing = [
        number in tokenizer.added.values() or tokenizer.piece(number) in b'"]}' for number in range(tokenizer.size)
    ]
    rng = np.random.default_rng(seed)
    parts = []
    while not answer.finish_reason:
        allowed = np.unpackbits(answer.mask.view(np.uint8), bitorder="little")[: tokenizer.size]
        scores = allowed * rng.exponential(size=tokenizer.size) * np.where(closing, 4, 1)
        said = tokenizer.decode(answer.tokens, show_special=True)
        ending = tokenizer.split("\n</parameter>") if said.rfind("<parameter=") > said.rfind("</parameter>") else []
        if ending and rng.random() < 0.2 and answer._matcher._matcher.validate_tokens(ending) == len(ending):
            parts += [part for token in ending for part in answer.push(token)]
        else:
            parts += answer.push(int(scores.argmax()))
    return outcome(answer, parts)


@pytest.mark.parametrize(("name", "vocabulary"), [*((name, "qwen2") for name in FAMILIES), ("nemo", "llama 2")])
def test_a_required_call_fits_its_schema_whatever_the_model_prefers(family, name, vocabulary):
    conventions = family(name, vocabulary)
    tools = [{"name": tool, "parameters": schema} for tool, schema in SCHEMAS.items()]
    for seed, choice in enumerate(
        [*["book"] * 4, {"type": "function", "function": {"name": "book_either"}}, *["required"] * 4]
    ):
        answer = answer_to(conventions, most=600, tools=tools, tool_choice=choice)
        _, text, [(tool, arguments)] = rambled(conventions, answer, seed)
        assert (text, answer.finish_reason) == ("", "tool_calls")
        assert choice == "required" or tool == ("book" if seed < 4 else "book_either")
        jsonschema.validate(arguments, SCHEMAS[tool])
        assert arguments.keys() <= {*BOOKING["properties"], "a", "b"}


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3", f"<think>\nHm.\n</think>\n\n{HERMES}"),
        ("qwen3.5", QWEN.format("Paris")),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:3}<tool_call|>'),
        ("gpt-oss", f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"),
        ("ministral3", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
        ("granite3", f"<|tool_call|>[{OBJECT}]"),
    ],
)
def test_a_required_call_is_in_the_models_own_notation(family, name, output):
    conventions = family(name)
    matcher = conventions.vocabulary.matcher(None, Toolbox.checked(TOOLS, None).callable, True, "may", True)._matcher
    assert matcher.consume_tokens(conventions.tokenizer.split(output)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("name", "opening"),
    [("qwen3.5", "<think>\n"), ("granite3", "<think>"), ("gpt-oss", "<|channel|>analysis<|message|>"), ("qwen3", "a")],
)
def test_a_model_reasons_freely_before_text_of_a_shape_but_not_without_end(family, name, opening):
    conventions = family(name)
    answer = answer_to(conventions, opening, 80, regex=" <tool_call>[0-9]{3}")
    letter = conventions.tokenizer.split("x")[0]
    parts = answer.push(conventions.tokenizer.added["<think>"]) if name == "qwen3" else []
    while not answer.finish_reason:
        allowed = np.flatnonzero(np.unpackbits(answer.mask.view(np.uint8), bitorder="little"))
        parts += answer.push(letter if letter in allowed else int(allowed[0]))
    assert outcome(answer, parts) == ("x" * (40 - (name == "qwen3")), " <tool_call>000", [])


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "llama3"])
def test_with_tools_and_a_schema_an_answer_is_one_or_the_other(family, name):
    found = [
        rambled(family(name), answer_to(family(name), tools=TOOLS[1:], json_schema={"enum": [{"a": 1}]}), seed)[1:]
        for seed in range(12)
    ]
    assert {(text.replace(" ", ""), len(calls)) for text, calls in found} == {('{"a":1}', 0), ("", 1)}


def tool(**changes):
    return {"type": "function", "function": WEATHER["function"] | changes}


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"tools": WEATHER}, TypeError, "tools must be a list"),
        ({"tools": [print]}, TypeError, "tools must hold only"),
        ({"tools": ["weather"]}, TypeError, r"tools\[0\] must be like"),
        ({"tools": [{"type": "web_search"}]}, ValueError, "'web_search'"),
        ({"tools": [WEATHER, WEATHER]}, ValueError, "'weather' twice"),
        ({"tools": [tool(name='a"b')]}, ValueError, "only letters"),
        ({"tools": [tool(parameters={"type": "string"})]}, ValueError, "schema of an object"),
        ({"tools": [tool(parameters={"city": {"type": "string"}})]}, ValueError, "schema of an object"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, ValueError, "'input_schema'.*'parameters'"),
        ({"tool_choice": "required"}, ValueError, "no tools"),
        ({"tools": TOOLS, "tool_choice": "rain"}, ValueError, "'rain'.*'weather'"),
        ({"tools": TOOLS, "tool_choice": 1}, TypeError, "tool_choice.*1"),
        ({"tools": [tool(parameters={"not": {}})], "tool_choice": "required"}, ValueError, "'weather'.*enforced.*not"),
    ],
)
def test_bad_tools(family, options, kind, words):
    with pytest.raises(kind, match=words) as caught:
        answer_to(family("qwen3"), **options)
    assert isinstance(caught.value, ow.Error)


@pytest.mark.parametrize(
    ("calls", "words"),
    [("weather", "must be a list"), ([{}], "'name'"), ([{"function": {"name": "a", "arguments": "{"}}], "JSON object")],
)
def test_bad_calls_in_messages(family, calls, words):
    with pytest.raises(ow.Error, match=rf"messages\[0\]\['tool_calls'\].*{words}"):
        prompt(family("qwen3"), [{"role": "assistant", "tool_calls": calls}])
