"""Tokenizers with each family's real chat template, from llama.cpp's source, and that family's tags."""

import dataclasses
import json
import re

from vocabularies import LLAMA_CPP_SOURCE, write_vocabulary

from opwright.models.llm.controls.answer import Answer, Conventions
from opwright.models.llm.controls.request import Request
from opwright.models.tokenizers.from_json import tokenizer_from_folder


def deepseek(text):
    """With its own bars and spaces inside the tags."""
    return re.sub(r"<\|(.*?)\|>", lambda tag: f"<\uff5c{tag[1].replace(' ', chr(0x2581))}\uff5c>", text)


_THINK = ["<think>", "</think>"]
_HERMES = ["<tool_call>", "</tool_call>", *_THINK]
_DEEPSEEK = [deepseek(f"<|tool {name}|>") for name in ("calls begin", "call begin", "sep", "call end", "calls end")]
_PHI_4_MINI = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}<|assistant|>"
)
#: The template or its file, control tokens, and added tokens that show in text.
FAMILIES = {
    "qwen3": ("Qwen-Qwen3-0.6B", [], _HERMES),
    "qwen3.5": ("Qwen3.5-4B", [], _HERMES),
    "smollm3": ("HuggingFaceTB-SmolLM3-3B", [], _HERMES),
    "gemma2": ("google-gemma-2-2b-it", [], []),
    "gemma4": ("google-gemma-4-31B-it", ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"], []),
    "gpt-oss": ("openai-gpt-oss-120b", [f"<|{x}|>" for x in ("start", "channel", "message", "constrain", "end")], []),
    "nemo": ("mistralai-Mistral-Nemo-Instruct-2407", ["[TOOL_CALLS]"], []),
    "mistral3.2": ("Mistral-Small-3.2-24B-Instruct-2506", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"], []),
    "ministral3": ("mistralai-Ministral-3-14B-Reasoning-2512", ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], []),
    "granite3": ("ibm-granite-granite-3.3-2B-Instruct", ["<|tool_call|>"], []),
    "granite4": ("ibm-granite-granite-4.0", [], _HERMES),
    "phi3.5": ("microsoft-Phi-3.5-mini-instruct", [], []),
    "phi4": (_PHI_4_MINI, ["<|tool_call|>", "<|/tool_call|>", "<|tool|>", "<|/tool|>"], []),
    "deepseek3": ("llama-cpp-deepseek-r1", [], _DEEPSEEK + _THINK),
    "deepseek3.1": ("deepseek-ai-DeepSeek-V3.1", [], _DEEPSEEK + _THINK),
    "llama3": ("meta-llama-Llama-3.1-8B-Instruct", ["<|python_tag|>"], []),
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast for a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "clock"}}]


def template_of(family):
    name = FAMILIES[family][0]
    return name if "{" in name else (LLAMA_CPP_SOURCE / "models/templates" / f"{name}.jinja").read_text("utf-8")


def write_dialect(folder, family, vocabulary="qwen2"):
    _, special, plain = FAMILIES[family]
    return write_vocabulary(folder, vocabulary, special, plain, chat_template=template_of(family))


def conventions_of(folder, family, vocabulary="qwen2"):
    tokenizer = tokenizer_from_folder(write_dialect(folder, family, vocabulary))
    tokenizer = dataclasses.replace(tokenizer, end_ids=frozenset({2}))
    return Conventions(tokenizer, tokenizer.size + 5)


def answer_to(conventions, prompt="a", most=10_000, chat=True, **options):
    tokenizer = conventions.tokenizer
    request = Request.checked(tokenizer.size, most, **options)
    return Answer(conventions, request, tokenizer.split(prompt), most, chat)


def outcome(answer, pieces):
    """The reasoning, the text and the calls."""
    texts = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "text"))
    functions = [call["function"] for call in answer.tool_calls]
    return *texts, [(function["name"], json.loads(function["arguments"])) for function in functions]
