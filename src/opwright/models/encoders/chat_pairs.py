"""A query and a document as a prompt that asks a language model whether the one answers the other."""

import json
import re
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from opwright.models.encoders.parts import Pairing
from opwright.models.encoders.texts import Tokens, room_for_text
from opwright.models.tokenizers.chat import encode_chat
from opwright.models.tokenizers.tokenizer import Tokenizer

_FIELDS = {"{query}": "messages[0].content", "{document}": "messages[1].content"}


class ChatPairs:
    """The chat template gets messages with the roles "query" and "document", after any prompt as "system"."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, query: str, documents: list[str], prompt: str, limit: int) -> list[Tokens]:
        """Truncation keeps the template's end, after which the model gives its answer."""
        room = room_for_text(limit, len(self._end))
        whole = [self._ids(query, document, prompt) for document in documents]
        return [Tokens(ids[:room] + self._end if len(ids) > limit else ids, len(ids), limit) for ids in whole]

    def _ids(self, query: str, document: str, prompt: str) -> list[int]:
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages += [{"role": "query", "content": query}, {"role": "document", "content": document}]
        return encode_chat(self._tokenizer, messages, {"add_generation_prompt": False})

    @cached_property
    def _end(self) -> list[int]:
        """The tokens that follow any document."""
        backwards = (reversed(self._ids(text, text, "")) for text in "ab")
        return [first for first, _ in takewhile(lambda both: both[0] == both[1], zip(*backwards))][::-1]


def rerank_pairs(tokenizer: Tokenizer, template: str) -> Pairing:
    """For llama.cpp's template, which is plain text with {query} and {document}. A prompt goes before the query."""
    pieces = re.split(f"({'|'.join(map(re.escape, _FIELDS))})", template)
    jinja = "".join(f"{{{{ {_FIELDS.get(piece) or json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces)
    pairs = ChatPairs(replace(tokenizer, chat_template=jinja, adds_bos=False))
    return lambda query, documents, prompt, limit: pairs(prompt + query, documents, "", limit)
