"""A chat answers as a fresh generation would, and computes only what is new."""

import pytest
from tiny import finished, prose, write_model

import opwright as ow
from opwright.models.llm.runner import Context


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ow.models.load(write_model(tmp_path_factory.mktemp("tiny")), "cpu")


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
    chat, fed, next_token = ow.models.load(smol.path, "cpu", "auto").chat(), [], Context.next_token
    monkeypatch.setattr(Context, "next_token", lambda *args: fed.append(len(args[1])) or next_token(*args))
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
