"""From messages with images to token ids, among which the images' embeddings stand."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opwright.errors import ModelError, require
from opwright.models.llm.context import Span
from opwright.models.llm.vision.encoder import Encoded, ImageEncoder
from opwright.models.llm.vision.families import FAMILIES, Family
from opwright.models.llm.vision.pictures import is_image, picture_of
from opwright.models.tokenizers.messages import IMAGE, Messages
from opwright.models.tokenizers.tokenizer import Tokenizer

Rewrite = Callable[[str], str]
#: `encode_chat`, with its other arguments bound.
EncodeChat = Callable[[Tokenizer, Messages, Rewrite | None], list[int]]


class Prompt(NamedTuple):
    tokens: list[int]
    spans: Sequence[Span] = ()
    #: Whoever holds these spares them being encoded again.
    images: Sequence[Encoded] = ()


def with_images_as(
    messages: Messages, change: Callable[[Mapping[str, Any], str], object], first: int = 0
) -> list[dict[str, Any]]:
    """`change` is given each image part, and its name for errors. `first` is the number of the first message."""
    changed = [dict(message) for message in messages]
    for number, message in enumerate(changed, first):
        if isinstance(parts := message.get("content"), list | tuple) and any(map(is_image, parts)):
            message["content"] = [
                change(part, f"messages[{number}]['content'][{place}]") if is_image(part) else part
                for place, part in enumerate(parts)
            ]
    return changed


def prompt_with_images(
    messages: Messages, tokenizer: Tokenizer, encode: EncodeChat, encoder: ImageEncoder, room: int, local_files: bool
) -> Prompt:
    """The images may take `room` tokens in all."""
    images: list[Encoded] = []

    def encoded(part: Mapping[str, Any], name: str) -> object:
        """A template sees only where the images are."""
        encoder.files(name)  # a text model is refused before any file is read
        left = room - sum(image.layout.tokens for image in images)
        images.append(encoder.encode(picture_of(part, name, local_files), left))
        return IMAGE

    bare = with_images_as(messages, encoded)
    if not images:
        return Prompt(encode(_guarded(tokenizer), messages, None))
    family = images[0].family
    if family.marker not in tokenizer.added:
        raise ModelError(f"the model's vocabulary lacks {family.marker!r}, which stands for an image")
    tokens = encode(_guarded(tokenizer), bare, lambda text: _framed(text, family, images))
    return _with_spans(tokens, tokenizer.added[family.marker], family, images)


def _guarded(tokenizer: Tokenizer) -> Tokenizer:
    """Some vocabularies do not flag the tokens around an image as special, and a user's text must never become one."""
    patterns = [family.framing for family in FAMILIES if family.marker in tokenizer.added]
    framing = {
        number for pattern in patterns for text, number in tokenizer.added.items() if re.fullmatch(pattern, text)
    }
    return (
        tokenizer
        if framing <= tokenizer.control_ids
        else replace(tokenizer, control_ids=tokenizer.control_ids | framing)
    )


def _framed(text: str, family: Family, images: Sequence[Encoded]) -> str:
    """Frames go in before the text is tokenised, as their line breaks merge with those around them."""
    first, *others = text.split(family.marker)
    if len(others) < len(images):
        raise ModelError(f"the model's chat template shows {len(others)} of the messages' {len(images)} images")
    require(len(others) == len(images), f"the prompt spells {family.marker!r} where it has no image")
    return first + "".join(image.layout.text + after for image, after in zip(images, others))


def _with_spans(marked: list[int], marker: int, family: Family, images: Sequence[Encoded]) -> Prompt:
    """Each marker gives way to a run of embeddings, and fills its place among the ids."""
    runs = (((image.key, n), run) for image in images for n, run in enumerate(image.runs))
    tokens: list[int] = []
    spans = []
    for token in marked:
        if token != marker or family.keeps_marker:
            tokens.append(token)
        if token == marker:
            key, run = next(runs)
            spans.append(Span(len(tokens), run.embeddings, key, run.positions, family.bidirectional))
            tokens += [marker] * len(run.embeddings)
    return Prompt(tokens, spans, images)
