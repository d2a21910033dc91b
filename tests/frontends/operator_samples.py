"""Compares compiled operators with eager mode on PyTorch's own sample inputs (`OpInfo`), which need `expecttest`.

As a script it prints a line for each operator, of all or of those that it is given:

    python tests/frontends/operator_samples.py --dtypes float32 int64 --shard 0/4 [add nn.functional.conv2d ...]
"""

import argparse
import random
import re
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

#: Their results are uninitialised or random, or are not tensors' values.
_UNCOMPARABLE = re.compile(
    r"empty|rand|dropout|bernoulli|normal$|normal\.|uniform|cauchy|exponential|geometric|multinomial|rrelu|jiterator|sparse|resize|fractional|lowrank"
)
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 2e-4, torch.complex64: 2e-4}
OPERATORS = {op.full_name: op for op in op_db if not _UNCOMPARABLE.search(op.full_name)}


def _with_gradients(function, arguments):
    arguments = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments)
    results = tree_leaves(function(*arguments))
    outputs = [x for x in results if getattr(x, "requires_grad", False)]
    if not outputs:
        return results
    inputs = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    slopes = [torch.linspace(-1, 2, x.numel()).reshape(x.shape).to(x) for x in outputs]
    return results, torch.autograd.grad(outputs, inputs, slopes, materialize_grads=True)


def _fault(op, sample, dtype, dynamic, options):
    def function(x, args, kwargs):
        return op.op(x, *args, **kwargs)

    arguments = (sample.input, sample.args, sample.kwargs)
    try:
        expected = _with_gradients(function, arguments)
    except Exception:
        return None
    torch.compiler.reset()
    try:
        actual = _with_gradients(
            torch.compile(function, backend="opwright", dynamic=dynamic, options=options), arguments
        )
        tolerance = _TOLERANCES.get(dtype, 1e-6)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except Exception as error:
        lacks = re.search("has no translation of (.*), and the option", str(error))
        return (
            f"lacks {lacks[1]}"
            if lacks
            else f"FAILED {type(error).__name__} {str(error)[:230]!r} {sample.summary()[:300]}"
        )


def faults(name, dtype, count, device="cpu", gradients=False, dynamic=False):
    """What went wrong for this many of an operator's samples."""
    op = OPERATORS[name]
    place = "cuda" if device == "cuda" else "cpu"
    if dtype not in op.supported_dtypes(place) or (gradients and not op.supports_autograd):
        return []
    samples = list(op.sample_inputs(place, dtype, requires_grad=gradients))
    samples = random.Random(f"{dtype} {gradients} {dynamic}").sample(samples, min(count, len(samples)))
    samples = [
        sample.noncontiguous() if at % 3 == 2 and "strided" not in name else sample for at, sample in enumerate(samples)
    ]
    found = (_fault(op, sample, dtype, dynamic, {"device": device, "fallback": False}) for sample in samples)
    return list(dict.fromkeys(filter(None, found)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--shard", default="0/1")
    arguments = parser.parse_args()
    first, step = map(int, arguments.shard.split("/"))
    warnings.simplefilter("ignore")
    for name in arguments.names[first::step]:
        for dtype in arguments.dtypes:
            found = faults(
                name, getattr(torch, dtype), arguments.samples, arguments.device, arguments.gradients, arguments.dynamic
            )
            for line in found or ["agrees"]:
                print(name, dtype, line, flush=True)


if __name__ == "__main__":
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        main()
