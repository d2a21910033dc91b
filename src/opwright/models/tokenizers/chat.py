"""Messages to the token ids of a prompt, through the model's chat template."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from opwright.errors import ArgumentTypeError, ModelError, require
from opwright.models.tokenizers.control_text import Mask
from opwright.models.tokenizers.messages import Messages, forms, in_parts, words_shown
from opwright.models.tokenizers.templates import render
from opwright.models.tokenizers.tokenizer import Tokenizer, require_unicode


def encode_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    template_args: Mapping[str, Any] | None = None,
    parse_special: bool = False,
    rewrite: Callable[[str], str] | None = None,
) -> list[int]:
    """Only the template makes control tokens, unless `parse_special` lets the messages and arguments make them too.

    `rewrite` may add to the template's output. In what it is given, the messages' text spells no control token.
    """
    arguments = checked_arguments(template_args)
    template = _template(tokenizer, arguments)
    candidates = forms(messages)
    mask = Mask(tokenizer, template, as_json("messages", candidates[-1]) + as_json("template_args", arguments))
    defaults = _default_variables(tokenizer)
    outputs = []
    errors = []
    for form in [in_parts(candidates[0])] if _needs_parts(template) else candidates:
        given = {**arguments, "messages": form}
        masked = given if parse_special else mask.apply(given)
        runs = [defaults | given] if masked == given else [defaults | given, defaults | masked]
        try:
            outputs.append(render(template, runs, mask.originals))
        except ModelError as error:
            errors.append(error)
    if not outputs:
        raise errors[0]
    texts = max(outputs, key=lambda texts: words_shown(candidates[0], texts[0]))
    if rewrite:
        texts = [mask.unmasked(rewritten := rewrite(texts[-1])), rewritten]
    require_unicode(texts[0])
    ids = tokenizer.split(texts[0]) if parse_special else mask.encode(texts[0], texts[-1])
    if tokenizer.adds_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        ids.insert(0, tokenizer.bos_id)  # the template has left it out
    return ids


def checked_arguments(template_args: Mapping[str, Any] | None) -> dict[str, Any]:
    if template_args is None:
        return {}
    if not isinstance(template_args, Mapping) or not all(isinstance(name, str) for name in template_args):
        raise ArgumentTypeError(f"template_args must be a dict whose keys are strings, not {template_args!r:.80}")
    require("messages" not in template_args, "template_args must not have 'messages', which the prompt gives")
    return dict(template_args)


def _template(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> str:
    if tokenizer.tool_template and arguments.get("tools") is not None:
        return tokenizer.tool_template
    if not tokenizer.chat_template:
        raise ModelError("the model has no chat template; give it plain text with chat=False, or --raw")
    return tokenizer.chat_template


def _needs_parts(template: str) -> bool:
    """Whether it looks for images among a content's parts, and never asks what type the content has."""
    asks = re.search("is (not )?(string|iterable|sequence)", template)
    return not asks and bool(re.search(r"""type\W* *== *["']image["']""", template))


def as_json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{name} must hold only text, numbers, lists and dicts: {error}") from error


def _default_variables(tokenizer: Tokenizer) -> dict[str, Any]:
    def text(number: int | None) -> str:
        return "" if number is None else tokenizer.piece(number).decode(errors="replace")

    return {
        **tokenizer.named_tokens,
        "bos_token": text(tokenizer.bos_id),
        "eos_token": text(tokenizer.eos_id),
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
    }
