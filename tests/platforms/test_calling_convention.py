"""Native calls in this system's own convention. It needs no pytest, so that an emulated Python can run it too."""

import numpy as np

from opwright.backends.cpu import jit
from opwright.backends.cpu.host import host_processor
from opwright.backends.native_calls import Call, CallTable, Narrow, Result, Word

#: Its last four arguments are on the stack in every convention, and it stores them.
CALLEE = """
define i64 @callee(ptr %out, i32, i64, i64, i64, i64, i64, i64, i8 %a, i32 %b, i16 %c, i64 %d) {
  %second = getelementptr i64, ptr %out, i64 1
  %third = getelementptr i64, ptr %out, i64 2
  %fourth = getelementptr i64, ptr %out, i64 3
  store i8 %a, ptr %out
  store i32 %b, ptr %second
  store i16 %c, ptr %third
  store i64 %d, ptr %fourth
  ret i64 77
}
"""


def test_narrow_arguments_reach_a_callee_with_its_true_signature():
    jit.link(jit.compile_object(CALLEE, host_processor()))
    seen = np.zeros((2, 4), np.int64)
    middle = [Narrow(1), *[0] * 6, Narrow(-1, 1), Narrow(-2), Narrow(3, 2)]
    calls = [
        Call(jit.address_of("callee"), [row.ctypes.data, *middle, last], "pointer")
        for row, last in zip(seen, (Word(0, 1), Result(0)))
    ]
    assert CallTable(calls, 1).run([1 << 40]) is None
    assert seen.tolist() == [[255, 2**32 - 2, 3, last] for last in ((1 << 40) + 1, 77)], seen
