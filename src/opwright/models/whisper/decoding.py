"""Greedy decoding of one window of audio. Each step is one compiled call, which leaves its token on the device."""

from typing import Any, Literal

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Array
from opwright.models.whisper.network import Whisper

#: The logit of a token that is ruled out. It is finite so that two of them can be subtracted.
_NEVER = -1e30
#: The steps that are queued on a GPU before any token is read.
_AHEAD = 8


class Marks:
    """The tokens with a meaning of their own, from generation_config.json."""

    def __init__(self, settings: Fields, vocabulary: int) -> None:
        def token(fields: Fields, key: str) -> int:
            return fields.integer(key, least=0, most=vocabulary - 1)

        def tokens(key: str) -> list[int]:
            found: Any = settings.get(key, [])
            if not isinstance(found, list) or not all(type(each) is int and each >= 0 for each in found):
                settings.refuse(key, "a list of token ids")
            return [each for each in found if each < vocabulary]

        self.start = token(settings, "decoder_start_token_id")
        self.end = token(settings, "eos_token_id")
        self.untimed = settings.integer("no_timestamps_token_id", most=vocabulary - 2)
        #: The token for 0 s. Each one after it is a place of the encoder later.
        self.zero_time = self.untimed + 1
        self.latest_start = self.zero_time + settings.integer("max_initial_timestamp_index", vocabulary, least=0)
        self.suppressed = tokens("suppress_tokens")
        self.suppressed_first = tokens("begin_suppress_tokens")
        names = settings.section("lang_to_id")
        multilingual = settings.flag("is_multilingual", bool(names.values))
        #: By their codes. A model for English alone has none.
        self.languages = {name.strip("<|>"): token(names, name) for name in names.values if multilingual}
        self.task = [token(settings.section("task_to_id"), "transcribe")] if self.languages else []


class Decoder:
    def __init__(self, network: Whisper, marks: Marks, fallback: bool) -> None:
        self._network = network
        self._marks = marks
        device = network.device

        def state(dtype: str, *shape: int) -> State:
            return State(ow.broadcast_to(ow.tensor(0, dtype, device), shape))

        def cache(rows: int) -> list[State]:
            return [
                state(network.dtype, 2, network.heads, rows, network.width // network.heads) for _ in network.decoder
            ]

        self._said = cache(network.context)
        self._heard = cache(network.places)
        self._tokens = state("int32", network.context)
        self._position = state("int32", 1)
        # What is added to the logits: of the first token, and of the others.
        penalties = np.zeros((2, network.vocabulary), np.float32)
        penalties[:, marks.suppressed] = penalties[0, marks.suppressed_first] = _NEVER
        self._penalties = ow.tensor(penalties, device=device)
        self._languages = ow.tensor(np.array(list(marks.languages.values()), np.int32), device=device)
        self._listen = ow.compile(network.listen, fallback=fallback)

    def listen(self, features: Array) -> None:
        self._listen(ow.tensor(features, device=self._network.device), self._heard)

    def language(self) -> str:
        """The code of the likeliest language of the window."""
        self._begin([self._marks.start])
        return list(self._marks.languages)[int(self._step("language").numpy().argmax())]

    def tokens(self, language: str, timed: bool) -> list[int]:
        """What is said in the window, without the end token."""
        marks = self._marks
        context = self._network.context
        prompt = [marks.start, *([marks.languages[language]] if marks.languages else []), *marks.task]
        prompt += [] if timed else [marks.untimed]
        self._begin(prompt)
        for _ in prompt[1:]:
            self._step("prompt")
        count = len(prompt)
        ahead = _AHEAD if self._network.device.kind != "cpu" else 1
        while True:
            steps = min(ahead, context - count)
            for _ in range(steps):
                self._step("timed" if timed else "text", len(prompt))
            count += steps
            said: list[int] = self._tokens.value.numpy()[len(prompt) : count].tolist()
            if marks.end in said:
                return said[: said.index(marks.end)]
            if count == context:
                return said

    def _begin(self, prompt: list[int]) -> None:
        self._tokens.assign(np.pad(np.array(prompt, np.int32), (0, self._network.context - len(prompt))))
        self._position.assign(np.zeros(1, np.int32))

    @ow.compile(fallback=False)
    def _step(self, kind: Literal["prompt", "language", "text", "timed"], prompt_length: int = 0) -> Any:
        network = self._network
        position = self._position.value
        token = ow.gather(self._tokens.value, position, mode="zero")
        hidden = network.decode(token, position, self._said, self._heard)
        result = None
        if kind == "language":
            result = ow.linear(hidden, ow.gather(network.output, self._languages, mode="zero"))
        elif kind != "prompt":
            count = position + 1 - prompt_length
            logits = ow.linear(hidden, network.output)[0] + ow.where(count == 0, *self._penalties)
            logits = self._in_order(logits, token, position, count) if kind == "timed" else logits
            ow.write_rows(self._tokens, ow.argmax(logits)[None].astype("int32"), position + 1, mode="drop")
        self._position.assign(position + 1)
        return result

    def _in_order(self, logits: Tensor, last: Tensor, position: Tensor, count: Tensor) -> Tensor:
        """Keep the output to the form `time text time time text time ...`, with times that never go back."""
        marks = self._marks
        tokens = self._tokens.value
        size = len(logits)
        after_time = last >= marks.zero_time
        closed = after_time & (count > 1) & (ow.gather(tokens, position - 1, mode="zero") < marks.zero_time)
        # Times are the highest ids, so the largest token is the latest time. A phrase may start where one ended.
        earliest = ow.maximum(ow.max(tokens) + (~closed).astype("int32"), marks.zero_time)
        first_text = ow.where(count == 0, size, ow.where(closed, marks.end, 0))
        first_time = ow.where(after_time & ~closed, size, earliest)
        last_time = ow.where(count == 0, marks.latest_start, size)
        limits = ow.concatenate([each.astype("int32") for each in (first_text, first_time, last_time)])
        ids = ow.arange(size, dtype="int32", device=logits.device)
        allowed = ((ids >= limits[0]) & (ids < marks.untimed)) | ((ids >= limits[1]) & (ids <= limits[2]))
        logits = ow.where(allowed, logits, _NEVER)
        # A time comes next if all times together are likelier than any one other token.
        time_is_due = ow.sum(ow.exp(logits[marks.zero_time :] - ow.max(logits[: marks.zero_time]))) > 1
        return ow.where(time_is_due & (ids < marks.zero_time), _NEVER, logits)
