"""How a Whisper model is to be prompted and decoded, from its generation_config.json."""

from typing import Any

from opwright.models.formats.fields import Fields
from opwright.models.whisper.languages import language_code

#: Pairs of a probability of no speech and a mean log-probability. A window is silent if it is above the first and below
#: the second of any pair. The usual single pair, (0.6, -1.0), also drops a word that is spoken on its own.
_SILENCE_RULES = [(0.6, -1.3), (0.85, -1.0)]


class GenerationSettings:
    def __init__(self, settings: Fields, config: Fields, vocabulary: int, context: int) -> None:
        def token(fields: Fields, key: str) -> int:
            return fields.integer(key, least=0, most=vocabulary - 1)

        self.start = token(settings, "decoder_start_token_id")
        self.end = token(settings, "eos_token_id")
        self.no_timestamps = settings.integer("no_timestamps_token_id", most=vocabulary - 2)
        #: Its probability after the start token is the model's estimate that a window has no speech.
        self.no_speech = self.no_timestamps - 1
        #: The timestamp token for 0 s. Each id after it is 20 ms later.
        self.zero_time = self.no_timestamps + 1
        self.latest_start = self.zero_time + settings.integer("max_initial_timestamp_index", vocabulary, least=0)
        self.suppressed = _token_list(settings, "suppress_tokens", vocabulary)
        self.suppressed_first = _token_list(settings, "begin_suppress_tokens", vocabulary)
        self.always_timed = settings.flag("return_timestamps", False)
        #: The most tokens after the prompt. For Whisper, transformers leaves the prompt out of max_length too.
        self.most_tokens = settings.integer("max_new_tokens" if "max_new_tokens" in settings else "max_length", context)
        self._silence_rules = _silence_rules(settings)

        names = settings.section("lang_to_id")
        #: By their codes. A model for English alone has none.
        self.language_tokens = {language_code(name): token(names, name) for name in names.values}
        self.multilingual = bool(self.language_tokens) and settings.flag("is_multilingual", True)
        task = settings.text("task", "transcribe")
        if task not in ("transcribe", "translate"):
            settings.refuse("task", "'transcribe' or 'translate'")
        has_task = self.language_tokens or task != "transcribe"
        self._task = [token(settings.section("task_to_id"), task)] if has_task else []
        # As in transformers, `language` or `task` replaces forced_decoder_ids, which config.json may also give.
        source = settings if "forced_decoder_ids" in settings else config
        self._forced = [] if "language" in settings or "task" in settings else _forced_tokens(source, vocabulary)
        #: The code of the language that the files fix, or None if it is to be detected.
        self.language = self._fixed_language(settings)

    def prompt(self, language: str, chosen: bool, timed: bool) -> list[int]:
        """A language that the caller has `chosen` replaces forced_decoder_ids, as it does in transformers."""
        language_token = self.language_tokens.get(language)
        if self._forced and not chosen:
            tokens = [language_token if self._forced[0] is None else self._forced[0], *self._forced[1:]]
        else:
            tokens = [language_token, *self._task]
        prompt = [self.start, *(token for token in tokens if token not in (None, self.no_timestamps))]
        return prompt if timed else [*prompt, self.no_timestamps]

    def is_silent(self, no_speech: float, logprob: float) -> bool:
        """Whether the model both expects no speech in a window and doubts the words that it found."""
        return any(no_speech > above and logprob < below for above, below in self._silence_rules)

    def _fixed_language(self, settings: Fields) -> str | None:
        if "language" in settings:
            code = language_code(settings.text("language"))
            if code not in (known := self.language_tokens or ["en"]):
                settings.refuse("language", f"one of {', '.join(sorted(known))}, or its name in English")
            return code
        for code, token in self.language_tokens.items():
            if self._forced[:1] == [token]:
                return code
        return None if self.multilingual else "en"


def _token_list(settings: Fields, key: str, vocabulary: int) -> list[int]:
    found: Any = settings.get(key, [])
    if not isinstance(found, list) or not all(type(each) is int and each >= 0 for each in found):
        settings.refuse(key, "a list of token ids")
    return [each for each in found if each < vocabulary]


def _silence_rules(settings: Fields) -> list[tuple[float, float]]:
    if "no_speech_threshold" not in settings and "logprob_threshold" not in settings:
        return _SILENCE_RULES
    return [(_number(settings, "no_speech_threshold", 0.6), _number(settings, "logprob_threshold", -1.0))]


def _number(settings: Fields, key: str, default: float) -> float:
    value = settings.get(key, default)
    if type(value) not in (int, float) or not abs(value) < 1e30:
        settings.refuse(key, "a finite number")
    return float(value)


def _forced_tokens(settings: Fields, vocabulary: int) -> list[int | None]:
    """The prompt after the start token: at most a language, a task and "no timestamps". None leaves a position open."""
    pairs = settings.get("forced_decoder_ids", [])
    tokens: list[int | None] = []
    for position, pair in enumerate(pairs if isinstance(pairs, list) else [pairs], 1):
        match pair:
            case [at, None | int() as token] if at == position <= 3 and 0 <= (token or 0) < vocabulary:
                tokens.append(token)
            case _:
                settings.refuse("forced_decoder_ids", "up to three pairs [position, token id], from position 1 on")
    return tokens
