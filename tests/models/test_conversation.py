"""A chat answers as a fresh generation would, and computes only what is new."""

import pytest
from tiny import END, END_ID, finished, prose, write_model

import opwright as ow
from opwright.models.llm.runner import Runner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With no prefix cache, all that a chat is spared comes from its own."""
    return ow.models.load(write_model(tmp_path_factory.mktemp("tiny")), "cpu", prefix_cache=False)


def turn(model, chat, text, count=12):
    expected = finished(model.generate([*chat.messages, {"role": "user", "content": text}], count))
    answer = chat.send(text, count)
    said = "".join(answer)
    assert answer.tokens == expected
    assert chat.messages[-2:] == [{"role": "user", "content": text}, {"role": "assistant", "content": said}]
    return answer


def test_turns_agree_with_fresh_generations_as_the_cache_grows(model):
    chat, before = model.chat("Be brief."), 0
    for length in (5, 420, 3, 300):
        answer = turn(model, chat, prose(length))
        assert before <= answer.cached_tokens < answer.prompt_tokens - length
        before = answer.prompt_tokens
    assert before > 700


def test_a_real_model_keeps_its_answers_too_and_computes_the_rest(smol, monkeypatch):
    chat, fed, step = ow.models.load(smol.path, "cpu", "auto").chat(), [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda *args, **more: fed.append(args[1][0].tokens) or step(*args, **more))
    first = chat.send("What is the capital of France?")
    assert "Paris" in "".join(first)
    second = chat.send("What is the capital of Italy?", 12)
    assert "Rome" in "".join(second)
    assert second.cached_tokens >= first.prompt_tokens + len(first.tokens)
    assert fed == [first.prompt_tokens, second.prompt_tokens - second.cached_tokens]


def test_messages_may_be_changed(model):
    chat = model.chat()
    first = turn(model, chat, "abcdef")
    chat.messages.clear()
    assert turn(model, chat, "abcdef").cached_tokens == first.prompt_tokens - 1
    chat.messages[0]["content"] = "abcXYZ"
    assert turn(model, chat, "more").cached_tokens == len("[user]abc")


def test_an_answer_that_is_abandoned_ends_where_it_is(model):
    chat = model.chat()
    unstarted, begun = chat.send("one", 40), chat.send("two", 40)
    piece = next(begun)
    turn(model, chat, "three")
    assert list(unstarted) == list(begun) == []
    assert [message["content"] for message in chat.messages[:4]] == ["one", "", "two", piece]
    turn(model, chat, "four")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((prose(1300),), ValueError, "context of 1200"),
        ((b"a",), TypeError, "text.*bytes"),
        (("a", -1), ValueError, "-1"),
    ],
)
def test_a_refused_message_changes_nothing(model, arguments, kind, words):
    chat = model.chat()
    first = turn(model, chat, "one")
    with pytest.raises(kind, match=words):
        chat.send(*arguments)
    assert len(chat.messages) == 2 and turn(model, chat, "two").cached_tokens >= first.prompt_tokens


def test_only_a_message_that_asks_for_it_has_control_tokens(model):
    chat = model.chat(END)
    chat.messages.append({"role": "assistant", "content": END})  # as if the model had spelled it out
    for parse_special, count in ((False, 0), (True, 1), (False, 1)):
        chat.send(END, 0, parse_special=parse_special)
        assert chat._context.tokens.count(END_ID) == count
    plain, parsed = (model.generate(END, parse_special=asked).prompt_tokens for asked in (False, True))
    assert plain - parsed == len(END) - 1
    assert model.generate(END, chat=False).prompt_tokens == 1 and model.tokenize(END) == [END_ID]


def test_content_as_parts(model):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    expected = finished(model.generate("one two", 5))
    assert finished(model.generate([{"role": "user", "content": parts}], 5)) == expected
    assert finished(model.chat().send(parts, 5)) == expected


def test_template_arguments(tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").write_text("{{ 'think' if enable_thinking is not false else '.' }}")
    model = ow.models.load(tmp_path, "cpu")
    for ask in (model.generate, model.chat().send):
        assert (ask("a").prompt_tokens, ask("a", template_args={"enable_thinking": False}).prompt_tokens) == (5, 1)
    with pytest.raises(ValueError, match=r"template_args.*chat=True"):
        model.generate("a", chat=False, template_args={"enable_thinking": False})


def test_detokenize_shows_control_tokens_on_request(model):
    ids = model.tokenize(f"é{END}b")
    assert (model.detokenize(ids), model.detokenize(ids, special=True)) == ("éb", f"é{END}b")


def test_finish_reason(model, tmp_path):
    answer = model.generate("a", 4)
    next(answer)
    assert answer.finish_reason is None
    tokens = finished(answer)
    assert (len(tokens), answer.finish_reason) == (4, "length")
    for cut in (model.generate("a", 0), model.generate(prose(1199), chat=False), model.chat().send("a", 4)):
        finished(cut)
        assert cut.finish_reason == "length"
    ending = ow.models.load(write_model(tmp_path, eos_token_id=tokens[-1]), "cpu")
    for whole in (ending.generate("a", 4), ending.chat().send("a")):
        assert finished(whole) == tokens[: tokens.index(tokens[-1])] and whole.finish_reason == "stop"
