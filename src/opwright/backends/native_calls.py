"""Replays recorded calls into a driver's C interface, with no Python between them.

Arguments are integers and pointers, and the caller keeps alive whatever they point to. Every function is passed
`MAX_ARGUMENTS` words, since in the C conventions of x86-64 and AArch64 it is the caller that removes them. With no
floats among them, an argument's place follows from its position alone, on Windows too. The exception is Apple's arm64,
where those on the stack take only their own size. So a narrow argument after the eighth must be a `Narrow`.
"""

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from opwright.backends.cpu import jit
from opwright.backends.cpu.host import host_processor

MAX_ARGUMENTS = 12
_RETURNS = ("status", "pointer", "nothing")
#: A row holds the function, what it returns, the word that it watches and its result, then the arguments.
_RESULT, _ARGUMENTS = 3, 4
_ROW = _ARGUMENTS + MAX_ARGUMENTS
_ARM_REGISTERS = 8


class Word(NamedTuple):
    """The word that `CallTable.run` is given at this index, plus an offset."""

    number: int
    offset: int = 0


class Result(NamedTuple):
    """What the call at this earlier position in the table returned."""

    call: int


class Narrow(NamedTuple):
    """An integer of 1, 2 or 4 bytes."""

    value: int
    size: int = 4


Argument = int | Narrow | Word | Result


class Call(NamedTuple):
    function: int
    arguments: Sequence[Argument]
    #: A "status" is a 32-bit integer that is 0 for success. A "pointer" is null for failure.
    returns: Literal["status", "pointer", "nothing"] = "status"
    #: If given, the call is skipped while this word is what it was in the last run, provided that run succeeded.
    watches: int | None = None


class Failure(NamedTuple):
    call: int
    #: 0 where a pointer was null.
    status: int


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@cache
def _packs_stack() -> bool:
    processor = host_processor()
    return processor.is_arm and "-apple-" in processor.triple


def _places(arguments: Sequence[Argument]) -> Iterator[tuple[int, int]]:
    """The offset and the size of each argument in the words that are passed. It is aligned to that size."""
    end = 0
    for position, argument in enumerate(arguments):
        size = argument.size if isinstance(argument, Narrow) and position >= _ARM_REGISTERS and _packs_stack() else 8
        offset = end + -end % size
        end = offset + size
        yield offset, size


class CallTable:
    """Calls in order. One thread at a time runs a table."""

    def __init__(self, calls: Sequence[Call], words: int, patches: Sequence[tuple[int, Word]] = ()) -> None:
        """A run takes this many `words`. It first writes each patch's word to the 8 bytes at the patch's address."""
        with _creating:
            self._replay = _replay()
        self._pack = struct.Struct(f"{words}q").pack
        self._last: bytes | None = None
        self._rows = np.zeros((len(calls) + 1, _ROW), np.int64)
        start = self._rows.ctypes.data
        patches = list(patches)
        # An argument is read through its address, which is its own cell's unless it is another call's result.
        self._cells = np.zeros((len(calls), MAX_ARGUMENTS), np.uint64)
        first_cell = self._cells.ctypes.data
        self._rows[:-1, _ARGUMENTS:] = first_cell + 8 * np.arange(self._cells.size).reshape(self._cells.shape)
        for row, call in enumerate(calls):
            self._rows[row, :3] = (
                call.function,
                _RETURNS.index(call.returns),
                -1 if call.watches is None else call.watches,
            )
            for argument, (offset, size) in zip(call.arguments, _places(call.arguments)):
                at = offset // 8
                if isinstance(argument, Result):
                    self._rows[row, _ARGUMENTS + at] = start + 8 * (argument.call * _ROW + _RESULT)
                elif isinstance(argument, Word):
                    patches.append((first_cell + 8 * (row * MAX_ARGUMENTS + at), argument))
                else:
                    value = operator.index(argument.value if isinstance(argument, Narrow) else argument)
                    self._cells[row, at] |= value % 256**size << offset % 8 * 8
        self._patches = np.array([*((address, *word) for address, word in patches), (0, 0, 0)], np.int64)
        self._addresses = (self._patches.ctypes.data, start)

    def run(self, words: Sequence[int]) -> Failure | None:
        """Make the calls, up to the first that fails."""
        packed = self._pack(*words)
        last = self._last
        self._last = None
        failed = self._replay(*self._addresses, packed, last)
        if failed < 0:
            self._last = packed
            return None
        return Failure(failed, ctypes.c_int32(int(self._rows[failed, _RESULT])).value)


_LOAD_ARGUMENTS = "\n".join(
    f"  %cell{at} = getelementptr i64, ptr %row, i64 {_ARGUMENTS + at}\n"
    f"  %from{at} = load ptr, ptr %cell{at}\n"
    f"  %a{at} = load i64, ptr %from{at}"
    for at in range(MAX_ARGUMENTS)
)
_TEXT = f"""
define i64 @opwright_replay(ptr %patches, ptr %rows, ptr %words, ptr %last) {{
entry:
  br label %patching
patching:
  %patch = phi ptr [%patches, %entry], [%next_patch, %write]
  %target = load ptr, ptr %patch
  %patched = icmp eq ptr %target, null
  br i1 %patched, label %calling, label %write
write:
  %number_at = getelementptr i64, ptr %patch, i64 1
  %offset_at = getelementptr i64, ptr %patch, i64 2
  %next_patch = getelementptr i64, ptr %patch, i64 3
  %number = load i64, ptr %number_at
  %offset = load i64, ptr %offset_at
  %word_at = getelementptr i64, ptr %words, i64 %number
  %word = load i64, ptr %word_at
  %sum = add i64 %word, %offset
  store i64 %sum, ptr %target
  br label %patching
calling:
  %index = phi i64 [0, %patching], [%next_index, %advance]
  %row = getelementptr [{_ROW} x i64], ptr %rows, i64 %index
  %function = load ptr, ptr %row
  %finished = icmp eq ptr %function, null
  br i1 %finished, label %success, label %consider
consider:
  %watched_at = getelementptr i64, ptr %row, i64 2
  %watched = load i64, ptr %watched_at
  %always = icmp slt i64 %watched, 0
  %first = icmp eq ptr %last, null
  %needed = or i1 %always, %first
  br i1 %needed, label %invoke, label %compare
compare:
  %now_at = getelementptr i64, ptr %words, i64 %watched
  %before_at = getelementptr i64, ptr %last, i64 %watched
  %now = load i64, ptr %now_at
  %before = load i64, ptr %before_at
  %same = icmp eq i64 %now, %before
  br i1 %same, label %advance, label %invoke
invoke:
{_LOAD_ARGUMENTS}
  %result = call i64 %function({", ".join(f"i64 %a{at}" for at in range(MAX_ARGUMENTS))})
  %result_at = getelementptr i64, ptr %row, i64 {_RESULT}
  store i64 %result, ptr %result_at
  %returns_at = getelementptr i64, ptr %row, i64 1
  %returns = load i64, ptr %returns_at
  switch i64 %returns, label %advance [i64 0, label %status  i64 1, label %pointer]
status:
  %code = trunc i64 %result to i32
  %zero = icmp eq i32 %code, 0
  br i1 %zero, label %advance, label %failure
pointer:
  %null = icmp eq i64 %result, 0
  br i1 %null, label %failure, label %advance
advance:
  %next_index = add i64 %index, 1
  br label %calling
failure:
  ret i64 %index
success:
  ret i64 -1
}}
"""

_creating = threading.Lock()


@cache
def _replay() -> Callable[[int, int, bytes, bytes | None], int]:
    jit.link(jit.compile_object(_TEXT, host_processor()))
    pointer, words = ctypes.c_void_p, ctypes.c_char_p
    return ctypes.CFUNCTYPE(ctypes.c_int64, pointer, pointer, words, words)(jit.address_of("opwright_replay"))
