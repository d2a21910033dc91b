"""A cursor over the text of tool calls. Whatever it does not find is a `ValueError`."""

import json
import re
import sys
from typing import Any, NoReturn

_SPACE = re.compile(r"\s*")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _finite(number: str) -> float:
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


#: It takes line ends inside strings, which models often leave unescaped.
DECODER = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_refuse)


class Scanner:
    """All but `until` skip white space first."""

    def __init__(self, text: str) -> None:
        self._text = text
        #: The end of what has been read.
        self.position = 0

    def take(self, *options: str) -> bool:
        """Read one of these, if it comes next."""
        start = self._next()
        for option in options:
            if self._text.startswith(option, start):
                self.position = start + len(option)
                return True
        return False

    def sees(self, *options: str) -> bool:
        return self._text.startswith(options, self._next())

    def expect(self, *options: str) -> None:
        if not self.take(*options):
            raise ValueError(f"expected one of {options}")

    def close(self, closer: str) -> None:
        """Read a closing tag, which may be missing where the answer ends."""
        if self._next() < len(self._text):
            self.expect(closer)

    def match(self, pattern: str) -> str:
        found = re.compile(pattern).match(self._text, self._next())
        if found is None:
            raise ValueError(f"expected {pattern}")
        self.position = found.end()
        return found[0]

    def until(self, closer: str) -> str:
        end = self._text.index(closer, self.position)
        text = self._text[self.position : end]
        self.position = end + len(closer)
        return text

    def json(self) -> Any:
        value, self.position = DECODER.raw_decode(self._text, self._next())
        return value

    def _next(self) -> int:
        space = _SPACE.match(self._text, self.position)
        return space.end() if space else self.position
