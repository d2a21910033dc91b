"""The pre-tokenizers that a GGUF file can name in `tokenizer.ggml.pre`: how BPE's input is split into words.

Where llama.cpp splits otherwise than a model's own tokenizer.json, these follow llama.cpp. Patterns are Oniguruma's.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers


class PreTokenizer(NamedTuple):
    #: Each splits the words that the one before it left. The text between two matches is a word too.
    patterns: tuple[str, ...]
    #: A word that is itself a token skips merging.
    ignore_merges: bool = False
    #: So does a run of line ends.
    whole_line_ends: bool = False
    #: The default for a file without `add_bos_token`.
    adds_bos: bool = False
    #: Tokens spell bytes, as in GPT-2. Otherwise they spell characters, as in SentencePiece.
    byte_level: bool = True
    normalise: Callable[[str], str] = str

    def splitter(self) -> Any:
        steps: list[Any] = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in self.patterns]
        if self.byte_level:
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        return pre_tokenizers.Sequence(steps)


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word may take the space or symbol before it
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_MARKED_WORD = rf"{_LEAD}[\p{{L}}\p{{M}}]+"  # with combining marks
# llama.cpp knows the case of ASCII letters only, so any other letter counts as both upper and lower.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_AND_CONTRACTION = f"(?:{_CONTRACTION})?"

_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_AFTER_THOUSANDS = rf"\P{{N}}*+{_THOUSANDS}|\P{{N}}+"  # splits after each such group, and not before the first

_SYMBOL = r"[^\s\p{L}\p{N}]"
_SYMBOLS = rf" ?{_SYMBOL}+[\r\n]*"
_SYMBOLS_AND_SLASH = rf" ?{_SYMBOL}+[\r\n/]*"
_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_ASCII_PUNCTUATION = r"!-/:-@\[-`{-~"

_BLANKS = r"\s+(?!\S)|\s+"  # leaves the last space of a run for the next word
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"
_SPACES_TO_LINE_END = rf"\s*[\r\n]|{_BLANKS}"
_SPACES_IN_POWERS_OF_TWO = "|".join(
    [r"\s*[\r\n]+", *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)", r"\s"]
)
_LINES = r"[^\n]+|\n+"

_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_DEEPSEEK_LETTERS = (  # letters that have a case, less the blocks that DeepSeek's list omits
    r"\s?[\p{LC}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]+"
)
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_DEEPSEEK_WORD = rf"[{_ASCII_PUNCTUATION}][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
_AFMOE_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\ufaff"
    r"\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a"
    rf"\uff1b]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)


def _words(letters: str = _WORD, digits: str = _DIGIT, symbols: str = _SYMBOLS, spaces: str = _SPACES) -> str:
    """The layout of GPT-4's pattern, which most families vary. The defaults are Qwen2's."""
    return "|".join((letters, digits, symbols, spaces))


def _splits(*patterns: str, **options: Any) -> PreTokenizer:
    return PreTokenizer(patterns, **options)


def _mark_spaces(text: str) -> str:
    return text.replace(" ", "\u2581")


def _drop_joiners_after_brackets(text: str) -> str:
    return re.sub("(?<=[<[])\u200c", "", text)


def _fold_case_and_spaces(text: str) -> str:
    return re.sub(r"[^\S\x1c-\x1f]+", " ", "".join(map(str.lower, text)))


_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+| ?{_SYMBOL}+|{_BLANKS}"
_LLAMA3 = _words(digits=_THREE_DIGITS)
_TEKKEN = _words(_CASED_WORD, _DIGIT, _SYMBOLS_AND_SLASH)
_GPT4O = _words(_CASED_WORD + _AND_CONTRACTION, _THREE_DIGITS, _SYMBOLS_AND_SLASH)
_DEEPSEEK3 = rf"{_DEEPSEEK_WORD}|{_PUNCTUATION}[\r\n]*|{_SPACES}"
_BLOOM = r" ?[^()|\s.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"

#: `convert` writes the first name that fits a vocabulary, so the commonest come first.
_FAMILIES = {
    "default": _splits(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-de jina-v2-es jina-v2-code": _splits(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _splits(_DIGIT, _GPT2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": _splits(
        _LLAMA3, ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _splits(_LLAMA3),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": _splits(_words()),
    "tekken pixtral": _splits(_TEKKEN, ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _splits(_GPT4O),
    "inkling2 granite-embed-multi-97m": _splits(_GPT4O, ignore_merges=True),
    "glm4 glm5": _splits(_LLAMA3, ignore_merges=True),
    "deepseek-llm": _splits(
        r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+\z", _DEEPSEEK_SCRIPTS, r"\p{N}+"
    ),
    "deepseek-coder": _splits(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _splits(_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3),
    "falcon": _splits(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "bloom poro-chat gpt3-finnish": _splits(_BLOOM),
    "viking": _splits(_BLOOM, _DIGIT),
    "qwen35": _splits(_words(f"{_CONTRACTION}|{_MARKED_WORD}", symbols=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": _splits(_words(symbols=f" ?{_SYMBOL}+")),
    "bailingmoe bailingmoe2 llada-moe": _splits(_words(spaces=_SPACES_TO_LINE_END)),
    "ufakzeka": _splits(_words(rf"{_LEAD}\p{{L}}+")),
    "laguna": _splits(_LINES, _words()),
    "minicpm5": _splits(_THREE_DIGITS, _words(digits=r"\p{N}+"), ignore_merges=True),
    "jais-2": _splits(_words(digits=_THREE_DIGITS, spaces=_SPACES_IN_POWERS_OF_TWO)),
    "k2-horizon": _splits(_words(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+", _THREE_DIGITS)),
    "kimi-k2": _splits(_words(rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_AND_CONTRACTION}", _THREE_DIGITS)),
    "exaone-moe": _splits(
        _words(
            rf"{_CONTRACTION}|{_LEAD}\p{{L}}(?: ?\p{{L}}|\p{{M}})*",
            symbols=rf" ?{_SYMBOL}+[\r\n/]?",
            spaces=_SPACES_TO_LINE_END,
        )
    ),
    "tekken-num3": _splits(_words(_CASED_WORD, _THOUSANDS, _SYMBOLS_AND_SLASH), ignore_merges=True, adds_bos=True),
    "nemotron-3.5-embed": _splits(_TEKKEN, ignore_merges=True, adds_bos=True, normalise=_drop_joiners_after_brackets),
    "tiny_aya cohere2moe": _splits(
        _AFTER_THOUSANDS, _words(_MARKED_WORD + _AND_CONTRACTION, _THREE_DIGITS, _SYMBOLS_AND_SLASH)
    ),
    "youtu": _splits(
        _YOUTU_SCRIPTS, _words(_MARKED_WORD + _AND_CONTRACTION, _DIGIT, _SYMBOLS_AND_SLASH), ignore_merges=True
    ),
    "afmoe": _splits(_AFTER_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3),
    "flint": _splits(
        _THREE_DIGITS, _HAN_AND_KANA, rf"{_MARKED_WORD}{_AND_CONTRACTION}|{_PUNCTUATION}[\r\n]*|{_SPACES}"
    ),
    "spark2_5": _splits(_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORD}|{_PUNCTUATION}|[\r\n]|{_BLANKS}", _DIGIT),
    "chameleon": _splits(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        _DIGIT,
        rf"[\p{{P}}{_ASCII_PUNCTUATION}]",
        _GPT2,
        adds_bos=True,
    ),
    "superbpe": _splits(r"\p{N}+", "(?=(?:[0-9]{3})+(?![0-9]))"),
    "zonos3": _splits(rf"{_THREE_DIGITS}| ?{_SYMBOL}{{2,}}[\r\n/]*| +(?!\S)"),
    "sarvam-moe domyn-small": _splits(_LINES, byte_level=False, normalise=_mark_spaces),
    "gemma4 granite-embed-multi-311m": _splits(_LINES, whole_line_ends=True, byte_level=False, normalise=_mark_spaces),
    "soprano": _splits(
        _DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+", byte_level=False, normalise=_fold_case_and_spaces
    ),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
