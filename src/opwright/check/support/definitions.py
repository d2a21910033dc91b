"""The operator reference, from each operator's signature, docstring and definition."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

from opwright import ops
from opwright.check.report import short_name
from opwright.check.support.markdown import listed, plain, table
from opwright.check.trials import formats_of
from opwright.compiler.signature import leaves
from opwright.ops.definition import Data, Definition, Operator
from opwright.quant.formats import ALL_FORMATS

#: The files of `ops/` that each subject has. One that is not here is a subject of its own.
SUBJECTS = {
    "Making tensors": "creation random_numbers",
    "Copies and dtypes": "casting reinterpreting quantization affine minifloats",
    "Arranging": "arranging joining padding",
    "Indexing": "indexing indexing_nd scatter scatter_reductions strided",
    "Selecting and counting": "selection counting",
    "Arithmetic": "arithmetic",
    "Comparison and logic": "logic",
    "Math functions": "functions",
    "Activations": "activations",
    "Reductions": "reductions statistics scan",
    "Sorting and sampling": "sorting sampling gating",
    "Norms and softmax": "norms channel_norms softmax",
    "Products and matrices": "products integer_products contraction experts matrices solving determinants",
    "Convolution and images": (
        "convolution transposed_convolution deformable_convolution pooling adaptive_pooling patches resize resampling"
    ),
    "Grids and regions": "grids regions suppression",
    "Fourier transforms": "fourier",
    "Attention and embeddings": "attention rope embeddings",
    "Recurrences": "recurrent_layers state_spaces linear_attention",
    "Gradients and optimisers": "gradients convolution_gradients pooling_gradients optimizers",
}
_INTRODUCTION = """\
# Operators

`opwright support` writes this page from the operators' definitions. [Support](ops.md) shows what has passed on each
back end, and which operator serves each of ggml's.

The dtypes are those that [`opwright check`](checking.md) tries, and "ints" are the signed and unsigned integers of
8 to 64 bits. The bound is how far an element of a float result may lie from the exact one. In it, eps is the unit
roundoff of the type that is computed in, and a 16-bit result may be off by its own rounding too. A function with no
bound is a view, or a short way to call other operators.
"""
_WIDTH = 116


def reference() -> str:
    groups = by_subject()
    index = [[subject, " ".join(f"[`{name}`](#{name})" for name in names)] for subject, names in groups.items()]
    parts = [_INTRODUCTION, table([["Subject", "Operators"], *index])]
    for subject, names in groups.items():
        parts += [f"## {subject}\n", *(entry(name, ops.find(name)) for name in names)]
    return "\n".join(parts)


def by_subject() -> dict[str, list[str]]:
    subjects = {file: subject for subject, files in SUBJECTS.items() for file in files.split()}
    groups: dict[str, list[str]] = {subject: [] for subject in SUBJECTS}
    for name in ops.NAMES:
        file = ops.find(name).__module__.rpartition(".")[2]
        groups.setdefault(subjects.get(file, file.replace("_", " ").capitalize()), []).append(name)
    return {subject: names for subject, names in groups.items() if names}


def entry(name: str, function: Callable[..., Any]) -> str:
    parts = [f"### {name}", f"```text\n{_signature(name, function)}\n```", _prose(inspect.getdoc(function) or "")]
    if isinstance(function, Operator):
        bound = function.definition.accuracy.in_fast_mode(()).text
        parts.append(f"{_dtypes(function.definition)}Bound: {plain(bound)}.")
    return "\n\n".join(parts) + "\n"


def _signature(name: str, function: Callable[..., Any]) -> str:
    """As it is called, without annotations."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    arguments = str(inspect.Signature(bare))[1:-1].replace("'", '"')
    if len(line := f"ow.{name}({arguments})") <= _WIDTH:
        return line
    return f"ow.{name}(\n{textwrap.fill(arguments, _WIDTH, initial_indent='    ', subsequent_indent='    ')}\n)"


def _prose(docstring: str) -> str:
    """A docstring is Markdown already, but for a star or a bracket outside its code."""
    return re.sub(r"(^    .*$|`[^`]*`)|([*<])", lambda found: found[1] or f"\\{found[2]}", docstring, flags=re.M)


def _dtypes(definition: Definition) -> str:
    """Nothing for an operator that takes no tensor."""
    if not any(isinstance(item, Data) for case in definition.cases for item in leaves((case.args, case.kwargs))):
        return ""
    names = [*definition.dtypes, *(name for case in definition.cases for name in formats_of(case))]
    others = listed([short_name(name) for name in names if name not in ALL_FORMATS])
    return f"Dtypes: {', '.join(filter(None, [others, 'quantised' * any(name in ALL_FORMATS for name in names)]))}. "
