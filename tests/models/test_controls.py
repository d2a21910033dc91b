"""The controls of a generation, on a small random model and on SmolLM2."""

import json
import re

import jsonschema
import numpy as np
import pytest
from dialects import TOOLS
from tiny import END, END_ID, finished, write_model
from vocabularies import twins, write_vocabulary

import opwright as ow
from opwright.compiler.trace import Trace
from opwright.models.llm.controls.answer import Answer, Conventions
from opwright.models.llm.controls.request import Request, Sampling
from opwright.models.llm.controls.stops import StopFilter
from opwright.models.llm.sampling import Row, Sampler, logprob_of

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
LETTERS = "[a-z ]{60}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ow.models.load(write_model(tmp_path_factory.mktemp("tiny")), "cpu")


def raw(model, count=40, **options):
    return model.generate("abc", count, chat=False, ignore_eos=True, **options)


def adjusted(logits, sampling, prompt, answer):
    """In float64, by the definitions of transformers and OpenAI."""
    x = logits.astype(np.float64)
    for token, bias in sampling.logit_bias.items():
        x[token] += bias
    for token in {*prompt, *answer}:
        x[token] *= sampling.repetition_penalty ** (-1 if x[token] > 0 else 1)
    for token in set(answer):
        x[token] -= sampling.presence_penalty + sampling.frequency_penalty * answer.count(token)
    return x


def test_each_row_of_a_batch_has_its_own_controls(device, one_driver):
    size = 333
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((4, size)).astype(np.float32)
    allowed = rng.random((4, 352)) < [[1], [1], [0.1], [0.5]]
    masks = [None, None, *np.packbits(allowed[2:], axis=1, bitorder="little").view(np.uint32)]
    rows = [
        Row(Sampling(repetition_penalty=2.0, logprobs=2), np.argsort(-logits[0])[:3].tolist()),
        Row(Sampling(presence_penalty=0.2, frequency_penalty=0.3, logit_bias={7: 5.0}), [7], [7, 7]),
        Row(Sampling(temperature=2.0, top_k=3, logprobs=0), masked=True),
        Row(Sampling(temperature=1.5, top_p=0.9, min_p=0.3), masked=True),
    ]
    sampler = Sampler(rows, size, device)
    sampler.allow(masks)
    head = ow.compile(lambda *arguments: sampler.head(*arguments))
    answers = [list(row.answer) for row in rows]
    logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    for step in range(12):
        random = np.full(4, step, np.uint32)
        chosen = head(ow.tensor(logits, device=device), ow.tensor(random, device=device), *sampler.arguments).numpy()
        for number, (row, answer) in enumerate(zip(rows, answers)):
            x = np.where(allowed[number, :size], adjusted(logits[number], row.sampling, row.prompt, answer), -np.inf)
            settings = dict(zip(Sampling._fields[:4], row.sampling))
            alone = ow.sample(ow.tensor(x, "float32", "cpu"), ow.tensor(step, "uint32", "cpu"), **settings)
            assert chosen[number, 0] == alone.item()
            answer.append(alone.item())
        first, second, third, _ = (logprob_of(each, row.sampling.logprobs) for row, each in zip(rows, chosen.tolist()))
        assert (second, third.top, list(first.top)) == (None, {}, rows[0].prompt[:2])
        expected = [logprobs[2, third.token], *logprobs[0, [first.token, *first.top]]]
        assert [third.logprob, first.logprob, *first.top.values()] == pytest.approx(expected, abs=1e-5)
    assert all(len(set(answer)) > 1 for answer in answers)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 2.0},
        {"frequency_penalty": 0.7, "presence_penalty": -1.0},
        {"repetition_penalty": 1.2, "frequency_penalty": 1.0, "logit_bias": {5: 9.0}},
    ],
)
def test_penalties_follow_their_definitions_while_steps_are_queued_ahead(model, options):
    prompt = finished(raw(model, 20)) * 26  # more than a chunk, and tokens that the model likes
    tokens = finished(model.generate(prompt, 80, ignore_eos=True, **options))
    logits = model.logits(prompt + tokens[:-1])[-80:]
    assert tokens == [adjusted(row, Sampling(**options), prompt, tokens[:n]).argmax() for n, row in enumerate(logits)]
    assert tokens != finished(model.generate(prompt, 80, ignore_eos=True))


def test_logit_bias_forces_and_bans(model):
    usual = finished(raw(model))
    assert finished(raw(model, logit_bias={"9": 100})) == [9] * 40
    assert not set(usual) & set(finished(raw(model, logit_bias=dict.fromkeys(usual, -np.inf))))


def test_min_p(model):
    tokens = finished(raw(model, 200, temperature=1.0, min_p=0.3, seed=0))
    logits = model.logits(model.tokenize("abc") + tokens[:-1])[-200:]
    assert 0.3 <= np.exp(logits[range(200), tokens] - logits.max(-1)).min() < 0.35


def test_logprobs_are_the_models_own(model):
    answer = model.generate("abc", 300, 3.0, chat=False, seed=0, logprobs=3, logit_bias={END_ID: 8.0})
    tokens = finished(answer)
    logits = model.logits(model.tokenize("abc") + tokens)[2:]
    assert answer.finish_reason == "stop" and [entry.token for entry in answer.logprobs] == tokens != []
    for entry, row in zip(answer.logprobs, logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)):
        assert list(entry.top) == np.argsort(-row)[:3].tolist()
        assert [entry.logprob, *entry.top.values()] == pytest.approx(row[[entry.token, *entry.top]], abs=1e-3)


def test_logprobs_may_be_a_flag_as_in_openais_chat(model):
    for flag, tops in ((False, []), (True, [{}, {}])):
        answer = raw(model, 2, logprobs=flag)
        list(answer)
        assert [entry.top for entry in answer.logprobs] == tops


def test_new_numbers_trace_nothing(model, monkeypatch):
    def ask(number, **more):
        options = {"temperature": number, "top_k": int(50 * number), "repetition_penalty": 1 + number}
        return finished(raw(model, 4, logit_bias={int(9 * number): number}, **options | more))

    ask(0.5, logprobs=1)
    traces = []
    begin = Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *args, **options: traces.append(1) or begin(*args, **options))
    ask(1.1, logprobs=20, top_p=0.7, min_p=0.1, frequency_penalty=0.5)
    assert not traces
    ask(1.1, logprobs=0)
    assert traces


def test_a_prompt_may_be_token_ids(model):
    ids = model.tokenize("abc")
    expected = raw(model)
    text = "".join(expected)
    for given in (ids, tuple(ids), np.array(ids)):
        answer = model.generate(given, 40, ignore_eos=True)
        assert ("".join(answer), answer.tokens, answer.prompt_tokens) == (text, expected.tokens, 3)


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [("aaab", ["aab"], "a"), ("abcd", ["abcd", "bc"], "a"), ("abcab", ["abd"], "abcab"), ("abc", ["c", "bc"], "a")],
)
def test_where_a_stop_cuts_does_not_depend_on_the_pieces(text, stops, expected):
    for cut in range(len(text) + 1):
        for pieces in ([text[:cut], text[cut:]], text):
            stop = StopFilter(stops)
            assert "".join(map(stop.push, pieces)) + stop.push("", final=True) == expected


def test_stop_strings(model):
    text = "".join(model.generate("a", regex=LETTERS))
    stop = next(text[at : at + 3] for at in range(20, 50) if text.index(text[at : at + 3]) == at)
    answer = model.generate("a", regex=LETTERS, stop=["?", stop])
    assert ("".join(answer), answer.finish_reason) == (text[: text.index(stop)], "stop")
    assert len(answer.tokens) == text.index(stop) + 3
    cut = model.generate("a", text.index(stop) + 2, regex=LETTERS, stop=stop)
    assert ("".join(cut), cut.finish_reason) == (text[: text.index(stop) + 2], "length")
    assert "".join(model.generate("a", regex="aé€b", stop="€")) == "aé"
    named = raw(model, stop=END, logit_bias={END_ID: 100})
    assert (list(named), named.finish_reason) == ([], "stop")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"^\d{3}-(é|/|\n){2}$"}, r"[0-9]{3}-[é/\n]{2}"),
        ({"regex": ""}, ""),
        ({"grammar": 'start: "(" start ")" | /[xy]{2}/'}, r"\(*[xy]{2}\)*"),
        ({"grammar": 'root ::= ("yes" | "no") " " [0-9]'}, "(yes|no) [0-9]"),
        ({"grammar": '?start: "x" | "y"'}, "x|y"),
        ({"grammar": '\ufeff# A comment\r\nroot ::= start\r\nstart ::= "a"\r\n'}, "a"),
        ({"json_schema": {"type": "boolean"}}, "true|false"),
    ],
)
def test_an_answer_follows_its_grammar(model, options, pattern):
    for seed in range(5):
        answer = model.generate("a", 200, 1.0, seed=seed, chat=seed < 3, **options)
        assert re.fullmatch(pattern, "".join(answer)) and answer.finish_reason == "stop"


def accepts(model, text, **shape):
    answer = Answer(model._conventions, Request.checked(257, 999, **shape), [5], 999, chat=False)
    for token in model.tokenize(text):
        if answer.finish_reason or not answer.mask[token // 32] >> token % 32 & 1:
            return False
        answer.push(token)
    return bool(answer.finish_reason or answer.mask[END_ID // 32] >> END_ID % 32 & 1)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "ing"\nword ::= [a-z]+', "singing", "ing"),
        ('root ::= text "</t>"\ntext ::= .*', "a\nb</t>", "a</t"),
        ('root ::= term "\\n"\nterm ::= name | "(" root ")"\nname ::= [a-z]+ [ \\n]*', "(a\n)\n", "(a)\n"),
        (r'root ::= "\u00e9\x41\[" [\u0041-\u005a] "\U0001F600"', "éA[B😀", "éA[b😀"),
        ('root ::= [&&a] [+--] [^a-] "#" # [', "&,b#", "&,-#"),
        ('root ::= "a"{0} "b"{ 2, }? ( | "c") "d"{2}', "bbbdd", "bcdd"),
    ],
)
def test_gbnf_means_what_it_means_to_llama_cpp(model, grammar, good, bad):
    assert accepts(model, good, grammar=grammar) and not accepts(model, bad, grammar=grammar)


A, B = ({"type": "object", "properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (A, False),
        ({"$defs": {"A": A}, "anyOf": [{"$ref": "#/$defs/A", "title": "A"}, {"type": "null"}]}, False),
        (A | {"additionalProperties": True}, True),
        (A | {"required": ["a", "b"]}, True),
        ({"allOf": [A, B]}, True),
        ({"$defs": {"B": B}, **A, "$ref": "#/$defs/B"}, True),
        ({"type": "object", "properties": {}}, True),
    ],
)
def test_an_object_gets_only_the_properties_that_it_lists(model, schema, allowed):
    assert accepts(model, '{"a": 1, "b": 2}', json_schema=schema) == allowed
    assert allowed or accepts(model, '{"a": 1}', json_schema=schema)


def test_so_does_an_object_in_a_required_call(model):
    tools = [{"name": "f", "parameters": {"properties": {"x": A}}}]
    call = '<tool_call>\n{"name": "f", "arguments": {"x": {"a": 1%s}}}\n</tool_call>'
    found = [accepts(model, call % more, tools=tools, tool_choice="f") for more in ("", ', "b": 2')]
    assert found == [True, False]


def test_a_grammar_that_could_go_on_ends_with_an_end_token(model):
    answer = model.generate("a", regex="[0-9]{3,}", logit_bias={END_ID: 100})
    assert len("".join(answer)) == 3 and answer.finish_reason == "stop"
    with pytest.raises(ValueError, match=r"regex 'x'.*no token"):
        list(model.generate("a", regex="x", logit_bias={model.tokenize("x")[0]: -np.inf}))


@pytest.mark.parametrize("family", ["llama 2", "qwen2"])
def test_forced_text_is_exact_in_any_vocabulary(tmp_path, family):
    text = " the e\u0301 </s> 中 JSON"
    for tokenizer in twins(write_vocabulary(tmp_path, family)):
        answer = Answer(Conventions(tokenizer, 448), Request.checked(448, 99, regex=text), [5], 99, chat=True)
        pieces = []
        while not answer.finish_reason:
            pieces += answer.push(int(np.unpackbits(answer.mask.view(np.uint8), bitorder="little").argmax()))
        assert "".join(piece.text for piece in pieces) == text


def test_a_chat_takes_the_same_controls_and_the_results_of_calls(model):
    chat = model.chat()
    jsonschema.validate(json.loads("".join(chat.send("a", None, 1.0, json_schema=PERSON, seed=0))), PERSON)
    asked = chat.send("b", tools=[{"name": "greet", "parameters": PERSON}], tool_choice="required")
    assert (list(asked), asked.finish_reason) == ([], "tool_calls")
    [call] = asked.tool_calls
    jsonschema.validate(json.loads(call["function"]["arguments"]), PERSON)
    assert chat.messages[-1] == {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
    with pytest.raises(ValueError, match="enforced"):
        chat.send([result], regex="(")
    with pytest.raises(ow.Error, match="'colour'"):
        chat.send([result], colour=1)
    expected = finished(model.generate([*chat.messages, result], 8, presence_penalty=1.0))
    assert finished(chat.send([result], 8, presence_penalty=1.0)) == expected and chat.messages[-2] == result


def test_reasoning_is_kept_apart(tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").write_text("{{ messages[0].content }}{# </think> #}<think>")
    chat = ow.models.load(tmp_path, "cpu").chat()
    answer = chat.send("a", 40, regex="yes")
    pieces = list(answer.pieces())
    assert pieces[0].kind == "reasoning" and "".join(piece.text for piece in pieces) == answer.reasoning + "yes"
    assert chat.messages[-1] == {"role": "assistant", "content": "yes", "reasoning_content": answer.reasoning}


def test_a_real_model_whose_template_knows_no_tools(smol):
    model = ow.models.load(smol.path, "cpu", "auto")
    answer = model.generate("What is the weather in Paris?", tools=TOOLS, tool_choice="weather")
    assert list(answer) == [] and json.loads(answer.tool_calls[0]["function"]["arguments"])["city"] == "Paris"
    text = "".join(model.generate("Ada is 36. Describe her in JSON.", json_schema=PERSON))
    assert json.loads(text) == {"name": "Ada", "age": 36}


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"stop": [""]}, ValueError, "stop.*empty"),
        ({"stop": [1]}, TypeError, r"stop.*\[1\]"),
        ({"min_p": 1.5}, ValueError, r"min_p.*1\.5"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty.*0"),
        ({"presence_penalty": np.nan}, ValueError, "presence_penalty.*nan"),
        ({"frequency_penalty": "1"}, TypeError, "frequency_penalty.*'1'"),
        ({"logit_bias": {999: 1}}, IndexError, "logit_bias.*999"),
        ({"logit_bias": {"a": 1}}, TypeError, "logit_bias.*'a'"),
        ({"logit_bias": {1: np.nan}}, ValueError, "logit_bias.*NaN"),
        ({"logit_bias": [1]}, TypeError, "logit_bias"),
        ({"logprobs": 999}, ValueError, "logprobs.*257.*999"),
        ({"json_schema": "{}"}, TypeError, "json_schema must be a dict"),
        ({"json_schema": {"const": np.inf}}, ValueError, "json_schema.*JSON cannot hold"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, ValueError, "json_schema.*enforced.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, ValueError, "enforced.*minimum"),
        ({"json_schema": {"$ref": "#"}}, ValueError, "enforced: no text fits"),
        ({"json_schema": {"$ref": "other.json"}}, ValueError, "enforced.*other.json"),
        ({"json_schema": {"oneOf": [A, B]}}, ValueError, "enforced.*oneOf"),
        ({"json_schema": {"name": "a", "schema": A}}, ValueError, "json_schema.*the value of its 'schema'"),
        ({"json_schema": {"age": "integer"}}, ValueError, "json_schema.*a keyword such as 'type'"),
        ({"regex": "(?=a)"}, ValueError, "regex.*enforced.*look-around"),
        ({"regex": "a)(b"}, ValueError, "regex.*enforced.*unopened"),
        ({"regex": "\ud800"}, ValueError, "regex.*character"),
        ({"regex": "a", "grammar": "b"}, ValueError, "regex and grammar"),
        ({"regex": "a", "ignore_eos": True}, ValueError, "ignore_eos.*regex"),
        ({"grammar": "start: missing"}, ValueError, "grammar.*enforced.*missing"),
        ({"grammar": "root ::= ("}, ValueError, "grammar.*GBNF: the rule 'root' lacks"),
        ({"grammar": "root ::= * b\nb ::= ."}, ValueError, r"GBNF: the rule 'root' has a stray '\*'"),
        ({"grammar": 'root ::= "a'}, ValueError, "GBNF: cannot read"),
        ({"grammar": r"root ::= [\d]"}, ValueError, "GBNF: .d is not an escape"),
        ({"grammar": 'main ::= "a"'}, ValueError, "GBNF: there is no rule 'root'"),
        ({"tools": TOOLS, "template_args": {"tools": []}}, ValueError, "tools.*template_args"),
        ({"prompt": [1, 999]}, IndexError, "999"),
        ({"prompt": [1, "a"]}, TypeError, "token id.*'a'"),
        ({"prompt": [1], "template_args": {"a": 1}}, ValueError, "template_args"),
    ],
)
def test_bad_controls_are_refused_at_the_call(model, options, kind, words):
    with pytest.raises(kind, match=words) as caught:
        model.generate(**{"prompt": "a", "chat": "template_args" in options} | options)
    assert isinstance(caught.value, ow.Error) and "\n" not in str(caught.value)
