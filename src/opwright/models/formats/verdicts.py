"""Tables that say of each key in a settings file whether it is followed, harmless or refused."""

import json
from typing import Any, Literal, NamedTuple

import numpy as np

from opwright.models.formats.fields import Fields


class Verdict(NamedTuple):
    kind: Literal["followed", "harmless", "suggested", "refused"]
    #: Separated by spaces.
    keys: str
    reason: str = ""
    #: The values with which a refused key changes nothing. A missing or null key never does.
    neutral: tuple[Any, ...] = ()


def followed(keys: str) -> Verdict:
    return Verdict("followed", keys)


def harmless(keys: str, because: str) -> Verdict:
    """Keys that cannot change a result."""
    return Verdict("harmless", keys, because)


def suggested(keys: str) -> Verdict:
    """Defaults for a choice that is the caller's, such as how to sample. They are not applied."""
    return Verdict("suggested", keys)


def refused(keys: str, feature: str, *, unless: tuple[Any, ...] = ()) -> Verdict:
    """Keys that turn on a `feature` which is not implemented, unless they have one of these values."""
    return Verdict("refused", keys, feature, unless)


class KeyTable:
    """The verdict on every key that a format's reference implementation reads. Any other key means nothing to it."""

    def __init__(self, *rows: Verdict) -> None:
        self.verdicts = {key: row for row in rows for key in row.keys.split()}

    def __contains__(self, key: str) -> bool:
        return key in self.verdicts

    def screen(self, fields: Fields, advice: str = "") -> Fields:
        """Raise for a refused key, and return only the followed ones, so that a reader cannot bypass the table."""
        kept = {}
        for key, verdict in self.verdicts.items():
            name = fields.prefix + key
            if verdict.kind == "followed" and name in fields.values:
                kept[name] = fields.values[name]
            elif verdict.kind == "refused" and key in fields and not _is_neutral(fields.get(key), verdict):
                allowed = " or ".join(map(json.dumps, verdict.neutral)) or "absent"
                fields.refuse(key, f"{allowed}: opwright does not support {verdict.reason}{advice}")
        return Fields(kept, fields.path, fields.prefix)


def _is_neutral(value: Any, verdict: Verdict) -> bool:
    if isinstance(value, np.ndarray):  # GGUF may give a value for each layer
        return all(each in verdict.neutral for each in np.unique(value).tolist())
    return value in verdict.neutral
