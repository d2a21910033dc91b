"""Greedy decoding of one window of audio. Each step is one compiled call, which leaves its token on the device."""

from typing import Any, Literal

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.parameters import Array
from opwright.models.whisper.network import Whisper
from opwright.models.whisper.settings import GenerationSettings

#: The logit of a token that is ruled out. It is finite so that two of them can be subtracted.
_NEVER = -1e30
#: The steps that are queued on a GPU before any token is read.
_AHEAD = 8


class Decoder:
    """Holds one window's KV caches. `encode` starts afresh, whatever an earlier or interrupted use has left."""

    def __init__(self, network: Whisper, settings: GenerationSettings, fallback: bool) -> None:
        self._network = network
        self._settings = settings
        device = network.device

        def state(dtype: str, *shape: int) -> State:
            return State(ow.broadcast_to(ow.tensor(0, dtype, device), shape))

        def cache(rows: int) -> list[State]:
            return [
                state(network.dtype, 2, network.heads, rows, network.width // network.heads) for _ in network.decoder
            ]

        self._self_cache = cache(network.context)
        self._cross_cache = cache(network.audio_context)
        self._tokens = state("int32", network.context)
        self._logprobs = state("float32", network.context)
        self._position = state("int32", 1)
        # Row 0 is added to the logits of the first token, and row 1 to those of the others.
        penalties = np.zeros((2, network.vocabulary), np.float32)
        penalties[:, settings.suppressed] = penalties[0, settings.suppressed_first] = _NEVER
        self._penalties = ow.tensor(penalties, device=device)
        detected = np.array([settings.no_speech, *settings.language_tokens.values()], np.int32)
        self._detected_ids = ow.tensor(detected, device=device)
        self._encode = ow.compile(network.fill_cross_cache, fallback=fallback, precision="accurate")

    def encode(self, features: Array) -> None:
        self._encode(ow.tensor(features, device=self._network.device), self._cross_cache)

    def detect(self) -> tuple[float, str]:
        """The probability that the window has no speech, and the code of its likeliest language."""
        self._begin([self._settings.start])
        logprobs = self._step("detect").numpy()
        codes = list(self._settings.language_tokens)
        return float(np.exp(logprobs[0])), codes[logprobs[1:].argmax()] if codes else "en"

    def decode(self, prompt: list[int], timed: bool) -> tuple[list[int], float]:
        """The tokens after the prompt without the end token, and the mean of their log-probabilities with it."""
        end = self._settings.end
        most = min(self._settings.most_tokens, self._network.context - len(prompt))
        ahead = _AHEAD if self._network.device.kind != "cpu" else 1
        self._begin(prompt)
        for _ in prompt[1:]:
            self._step("prompt")
        tokens: list[int] = []
        while len(tokens) < most and end not in tokens:
            steps = min(ahead, most - len(tokens))
            for _ in range(steps):
                self._step("timed" if timed else "text", len(prompt))
            tokens = self._tokens.value.numpy()[len(prompt) :][: len(tokens) + steps].tolist()
        count = tokens.index(end) if end in tokens else len(tokens)
        logprobs = self._logprobs.value.numpy()[len(prompt) :][: min(count + 1, most)]
        return tokens[:count], float(logprobs.mean())

    def _begin(self, prompt: list[int]) -> None:
        self._tokens.assign(np.pad(np.array(prompt, np.int32), (0, self._network.context - len(prompt))))
        self._position.assign(np.zeros(1, np.int32))

    @ow.compile(fallback=False, precision="accurate")
    def _step(self, kind: Literal["prompt", "detect", "text", "timed"], prompt_length: int = 0) -> Any:
        network = self._network
        position = self._position.value
        token = ow.gather(self._tokens.value, position, mode="zero")
        hidden = network.decode(token, position, self._self_cache, self._cross_cache)
        result = None
        if kind == "detect":
            logits = ow.linear(hidden, network.output)[0]
            result = ow.gather(logits, self._detected_ids, mode="zero") - ow.max(logits) + _top_logprob(logits)
        elif kind != "prompt":
            count = position + 1 - prompt_length
            logits = ow.linear(hidden, network.output)[0] + ow.where(count == 0, *self._penalties)
            logits = self._timestamp_rules(logits, token, position, count) if kind == "timed" else logits
            ow.write_rows(self._tokens, ow.argmax(logits)[None].astype("int32"), position + 1, mode="drop")
            ow.write_rows(self._logprobs, _top_logprob(logits)[None], position + 1, mode="drop")
        self._position.assign(position + 1)
        return result

    def _timestamp_rules(self, logits: Tensor, last: Tensor, position: Tensor, count: Tensor) -> Tensor:
        """Keep the output to the form `time text time time text time ...`, with times that never go back.

        `last` is the token at `position`, and `count` tokens have come since the prompt.
        """
        settings = self._settings
        zero_time = settings.zero_time
        tokens = self._tokens.value
        size = len(logits)
        after_time = last >= zero_time
        phrase_ended = after_time & (count > 1) & (ow.gather(tokens, position - 1, mode="zero") < zero_time)
        # Times are the highest ids, so the largest token is the latest time. A phrase may start where one ended.
        earliest = ow.maximum(ow.max(tokens) + (~phrase_ended).astype("int32"), zero_time)
        # The allowed ids are a range of text and a range of times. One that starts at `size` is empty.
        first_text = ow.where(count == 0, size, ow.where(phrase_ended, settings.end, 0))
        first_time = ow.where(after_time & ~phrase_ended, size, earliest)
        last_time = ow.where(count == 0, settings.latest_start, size)
        limits = ow.concatenate([each.astype("int32") for each in (first_text, first_time, last_time)])
        ids = ow.arange(size, dtype="int32", device=logits.device)
        allowed = ((ids >= limits[0]) & (ids < settings.no_timestamps)) | ((ids >= limits[1]) & (ids <= limits[2]))
        logits = ow.where(allowed, logits, _NEVER)
        # A time comes next if all times together are likelier than any one other token.
        time_is_due = ow.sum(ow.exp(logits[zero_time:] - ow.max(logits[:zero_time]))) > 1
        return ow.where(time_is_due & (ids < zero_time), _NEVER, logits)


def _top_logprob(logits: Tensor) -> Tensor:
    """The log-probability of the likeliest token."""
    return -ow.log(ow.sum(ow.exp(logits - ow.max(logits))))
