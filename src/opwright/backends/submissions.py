"""Cuts a program into submissions that each end in good time.

Windows and Linux's amdgpu reset a GPU that spends about two seconds on one submission, and the desktop stands still
until then. So steps are gathered by their estimated time, and one that is too long by itself runs in parts of its grid.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opwright.backends.device import Step

#: This leaves room for an estimate that is many times too low.
MOST_SECONDS = 0.1
#: Every launch takes some time, which the estimates leave out.
MOST_LAUNCHES = 512


class Part(NamedTuple):
    """A range of a step's workgroups."""

    step: Step
    first: int
    groups: int

    @property
    def seconds(self) -> float:
        return self.step.seconds * self.groups / self.step.groups


def parts(step: Step, max_groups: int) -> Iterator[Part]:
    """Ranges of about equal size that cover a step's grid."""
    most = max_groups
    if step.seconds > MOST_SECONDS:
        most = min(most, max(1, int(step.groups * MOST_SECONDS / step.seconds)))
    count = -(-step.groups // most)
    size = -(-step.groups // count)
    for first in range(0, step.groups, size):
        yield Part(step, first, min(size, step.groups - first))


def submissions(steps: Sequence[Step], max_groups: int, most_launches: int = MOST_LAUNCHES) -> list[list[Part]]:
    """The steps in order. No part has more than `max_groups`."""
    found: list[list[Part]] = [[]]
    seconds = 0.0
    for step in steps:
        for part in parts(step, max_groups):
            if found[-1] and (len(found[-1]) == most_launches or seconds + part.seconds > MOST_SECONDS):
                found.append([])
                seconds = 0.0
            found[-1].append(part)
            seconds += part.seconds
    return found
