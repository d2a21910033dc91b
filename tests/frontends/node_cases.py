"""onnx's own node cases, and how they are judged. As a script it runs some and prints the failures.

python tests/frontends/node_cases.py [--device cpu] [--op Conv ...] [--name PATTERN] [--json FILE] [--traceback]
"""

import argparse
import json
import os
import pickle
import re
import tempfile
import time
import traceback
import warnings
from functools import cache
from pathlib import Path

import filelock
import numpy as np
import onnx
from onnx import numpy_helper


@cache
def cases():
    """By name. Collecting them takes seconds, so they are kept in the kernel cache's folder."""
    folder = Path(os.environ.get("OPWRIGHT_CACHE") or tempfile.mkdtemp())
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"onnx-{onnx.__version__}-numpy-{np.__version__}-cases.pickle"
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            from onnx.backend.test.case.node import collect_testcases

            with warnings.catch_warnings(action="ignore"):
                path.write_bytes(pickle.dumps(collect_testcases(None)))
        return {case.name: case for case in pickle.loads(path.read_bytes())}


def as_data(item):
    if isinstance(item, onnx.TensorProto):
        return numpy_helper.to_array(item)
    if isinstance(item, list):
        return [as_data(each) for each in item]
    return None if item is None else np.asarray(item)


def compare(got, expected, rtol, atol):
    """As onnx's backend test runner does."""
    if expected is None or isinstance(expected, list):
        assert type(got) is type(expected) and len(got or ()) == len(expected or ()), f"{got} is not {expected}"
        for each, wanted in zip(got or (), expected or ()):
            compare(each, wanted, rtol, atol)
        return
    assert got.shape == expected.shape, f"shape {got.shape} is not {expected.shape}"
    if expected.dtype.kind in "OUS":
        assert got.tolist() == expected.tolist()
        return
    assert got.dtype == expected.dtype, f"dtype {got.dtype} is not {expected.dtype}"
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
        return
    rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
    wide = np.result_type(expected.dtype, np.float64) if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(got.astype(wide), expected.astype(wide), rtol=rtol, atol=atol)


def check(case, device):
    from opwright.onnx import InferenceSession

    session = InferenceSession(case.model, device=device)
    for inputs, outputs in case.data_sets:
        feed = {each.name: as_data(data) for each, data in zip(case.model.graph.input, inputs)}
        compare(session.run(None, feed), as_data(list(outputs)), case.rtol, case.atol)


def outcome(case, device, show_traceback=False):
    """Why it fails, or "fallback" if it passes with the CPU's help, or "pass"."""
    import opwright as ow

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ow.FallbackWarning)
        try:
            check(case, device)
        except Exception as error:
            if show_traceback:
                traceback.print_exc()
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "fallback" if any(each.category is ow.FallbackWarning for each in caught) else "pass"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--op", nargs="+", help="only the cases that are one node of these types")
    parser.add_argument("--name", default="", help="a regular expression that is searched for in the names")
    parser.add_argument("--share", default="0/1", help="I/N runs every Nth case, from the Ith")
    parser.add_argument("--json", type=Path, help="a file for each case's outcome")
    parser.add_argument("--traceback", action="store_true")
    options = parser.parse_args()
    chosen = [case for name, case in sorted(cases().items()) if re.search(options.name, name)]
    if options.op:
        chosen = [
            case
            for case in chosen
            if [node.op_type for node in case.model.graph.node][:2] in [[op] for op in options.op]
        ]
    first, step = map(int, options.share.split("/"))
    outcomes = {}
    for case in chosen[first::step]:
        outcomes[case.name] = outcome(case, options.device, options.traceback)
        if outcomes[case.name] != "pass":
            print(f"{case.name}: {outcomes[case.name]}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(outcomes, indent=0))
    passed = sum(each in ("pass", "fallback") for each in outcomes.values())
    print(f"{passed} of {len(outcomes)} pass on {options.device}, in {time.process_time():.0f} CPU seconds")
    return int(passed < len(outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
