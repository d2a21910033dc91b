"""64-bit divisions in neighbouring lanes. NVIDIA's Vulkan compiler mixes those up unless the emitter hides them."""

import numpy as np
import pytest

import opwright as ow
from opwright import lang

STEP, START, UNIT = 2**33 + 2, 301 * 2**33, 300 * 2**33 + 7
#: What is done with a quotient, a dividend and a divisor. It holds for a kernel's values and for NumPy's arrays.
USES = {
    "narrowed": lambda q, n, d, narrow: narrow(q) - 1,
    "compared": lambda q, n, d, narrow: narrow(q - 1 >= d // STEP - 290),
    "multiplied": lambda q, n, d, narrow: narrow((n - q * d) >> 20),
    "narrowed and multiplied": lambda q, n, d, narrow: narrow((n - narrow(q) * d) >> 20),
    "remainder": lambda q, n, d, narrow: narrow(n % d >> 20),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_each_lane_gets_its_own_quotient(use, device):
    def value(at, sizes):
        step, start, unit = (lang.maximum(sizes[which], 1) for which in range(3))
        dividend = lang.maximum(lang.cast(at[0], lang.i64) * step + start, 0)
        return use(dividend // unit, dividend, unit, lambda x: lang.cast(x, lang.i32))

    function = ow.compile(lambda sizes: lang.indexed(value, (4096,), sizes, dtype="int32"))
    dividend = np.arange(4096) * STEP + START
    expected = use(dividend // UNIT, dividend, np.int64(UNIT), lambda x: x.astype(np.int32))
    assert function(ow.tensor([STEP, START, UNIT], device=device)).numpy().tolist() == expected.tolist()
