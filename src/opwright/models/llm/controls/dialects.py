"""How a model marks its reasoning and its tool calls. Its chat template tells which way it has."""

from collections.abc import Mapping
from typing import NamedTuple

from opwright.models.llm.controls import notations
from opwright.models.llm.controls.gemma_notation import GEMMA
from opwright.models.llm.controls.notations import Notation
from opwright.models.llm.controls.qwen_notation import QWEN
from opwright.models.tokenizers.tokenizer import Tokenizer


class Thinking(NamedTuple):
    opener: str
    closer: str
    #: What a grammar puts after the closer.
    gap: str = ""
    #: Tags around the answer that follows, which are left out of it.
    wrapper: tuple[str, ...] = ()

    @property
    def spelling(self) -> str:
        return " ".join([self.opener, self.closer, self.gap, *self.wrapper])


class Dialect(NamedTuple):
    notation: Notation
    thinking: Thinking | None
    #: The tags of those two that the model has a token for.
    tokens: Mapping[str, int]

    @property
    def answer_header(self) -> str:
        return "<|channel|>final<|message|>" if self.notation is notations.HARMONY else ""

    def tags(self, with_calls: bool) -> Mapping[str, int]:
        """Those that a reader must see, even if they are control tokens."""
        spelling = self.thinking.spelling if self.thinking else ""
        return {text: number for text, number in self.tokens.items() if with_calls or text in spelling}


#: The first row whose words are all in the template holds.
_NOTATIONS = (
    (("<|channel|>", "<|message|>"), notations.HARMONY),
    (("<|tool_call>",), GEMMA),
    (("<function=", "<parameter="), QWEN),
    (("[TOOL_CALLS]", "[ARGS]"), notations.MISTRAL),
    (("[TOOL_CALLS]",), notations.MISTRAL_LIST),
    ((notations.DEEPSEEK.opening, "```json"), notations.DEEPSEEK_V3),
    ((notations.DEEPSEEK.opening,), notations.DEEPSEEK),
    (("<|tool|>", "<|/tool|>"), notations.PHI),
    (("<|tool_call|>",), notations.GRANITE),
    (("<|start_header_id|>", "ipython"), notations.LLAMA),
)
_THINK = Thinking("<think>", "</think>", gap="\n\n")
_THINKINGS = (
    (("<|channel|>", "<|message|>"), Thinking("<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant")),
    (("<|channel>",), Thinking("<|channel>thought", "<channel|>")),
    (("[THINK]",), Thinking("[THINK]", "[/THINK]")),
    (("</think>", "<response>"), _THINK._replace(wrapper=("<response>", "</response>"))),
    (("</think>",), _THINK),
)


def dialect_of(tokenizer: Tokenizer) -> Dialect:
    template = (tokenizer.chat_template or "") + (tokenizer.tool_template or "")
    notation = next((found for words, found in _NOTATIONS if all(map(template.__contains__, words))), notations.HERMES)
    thinking = next((found for words, found in _THINKINGS if all(map(template.__contains__, words))), None)
    if thinking is None and _THINK.closer in tokenizer.added:
        thinking = _THINK
    spelling = notation.spelling + (thinking.spelling if thinking else "")
    tokens = {text: number for text, number in tokenizer.added.items() if _is_tag(text) and text in spelling}
    return Dialect(notation, thinking, tokens)


def _is_tag(text: str) -> bool:
    return len(text) > 2 and text[0] + text[-1] in ("<>", "[]")
