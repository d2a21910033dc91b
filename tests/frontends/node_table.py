"""The node cases that fail, and the page of operators. As a script it writes docs/onnx-operators.md."""

import re
from collections import Counter
from pathlib import Path

import onnx
from node_cases import cases

from opwright.frontends.onnx import registry

PAGE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"
#: A pattern for some cases' names, and why they fail. One that begins to pass must leave, and none may be added.
KNOWN_FAILURES = {
    r"bernoulli(_double|_seed)?(_expanded)?|training_dropout(_default)?(_mask)?": (
        "They expect the draws of NumPy's generator, which the standard does not promise."
    ),
    r"dft_inverse(_opset19)?": "They expect a rounding error of 1.9e-7 where the exact result, and ours, is 0.",
    r"attention_4d_causal_fp16_expanded": "Two of its 192 float16 results are 0.12% off, where 0.1% is allowed.",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts what `ceil_mode` adds as padding. We agree with ONNX Runtime, which does not."
    ),
}


def matching(pattern):
    return [name for name in sorted(cases()) if re.fullmatch(f"test_({pattern})", name)]


def failing():
    return set(matching("|".join(KNOWN_FAILURES)))


def operator_of(name):
    """The domain and the type that a case is about. An expanded case is the function body of another's node."""
    nodes = cases().get(name.partition("_expanded")[0], cases()[name]).model.graph.node
    return nodes[-1].domain, nodes[-1].op_type


def _support(domain, op_type):
    if (domain, op_type) in registry.TRANSLATIONS or (domain, op_type) == ("", "Constant"):
        return "yes"
    return "by its function body" if registry.has_body(domain, op_type, registry.NEWEST_OPSET) else "no"


def page():
    registry.load_translations()
    failed = Counter(map(operator_of, failing()))
    counts = Counter(map(operator_of, cases()))
    standard = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    lines = [
        "# ONNX operators",
        "",
        f"{counts.total() - failed.total():,} of the {counts.total():,} node cases of onnx 1.24 pass on the CPU, each"
        " within the tolerance that it states.",
        "`python tests/frontends/node_cases.py --device cpu` runs them, and `python tests/frontends/node_table.py`"
        " writes this page.",
        "[ONNX models](onnx.md) says how to run a model.",
        "",
        "## Cases that fail",
        "",
        "| Cases | The first of them | Why |",
        "|---|---|---|",
        *(f"| {len(matching(names))} | `{matching(names)[0]}` | {why} |" for names, why in KNOWN_FAILURES.items()),
    ]
    operators = sorted(standard | registry.TRANSLATIONS.keys())
    for domain in dict.fromkeys(domain for domain, _ in operators):
        own = [each for each in operators if each[0] == domain]
        lines += ["", f"## {domain or 'ai.onnx'}", ""]
        if not standard.intersection(own):
            lines += ["onnx has no cases for these, so the tests compare them with ONNX Runtime.", ""]
            lines += [", ".join(op_type for _, op_type in own)]
            continue
        lines += ["| Operator | Supported | Cases that pass |", "|---|---|---|"]
        for each in own:
            passing = f"{counts[each] - failed[each]} of {counts[each]}" if counts[each] else ""
            lines.append(f"| {each[1]} | {_support(*each)} | {passing} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
