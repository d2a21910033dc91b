"""ai.onnx.ml, of which onnx has few cases, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from peer import agree, assert_close, drawing, ours, peer_session

import opwright as ow

ML = "ai.onnx.ml"


def forest(prefix, targets, weights=None):
    """Three random trees over 4 features, of uneven depth, with every kind of test."""
    rng = np.random.default_rng(1)
    modes = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
    nodes, leaves = [], []
    for tree, inner in enumerate((6, 1, 4)):
        for at in range(2 * inner + 1):
            test = (modes[at], 2 * at + 1, 2 * at + 2) if at < inner else ("LEAF", 0, 0)
            nodes.append((tree, at, int(rng.integers(4)), float(rng.integers(-1, 2)), at % 2, *test))
            if at >= inner:
                leaves += [(tree, at, each, rng.uniform(*weights or (-1, 1))) for each in range(targets)]
    names = "treeids nodeids featureids values missing_value_tracks_true modes truenodeids falsenodeids"
    return {f"nodes_{name}": column for name, column in zip(names.split(), zip(*nodes))} | {
        f"{prefix}_{name}": column for name, column in zip(("treeids", "nodeids", "ids", "weights"), zip(*leaves))
    }


def machines(classes):
    """A support vector machine for each pair of classes. Class i has i + 1 vectors."""
    normal, counts = drawing(), range(1, classes + 1)
    return {
        "kernel_type": "RBF",
        "kernel_params": [0.2, 0.0, 3.0],
        "vectors_per_class": counts,
        "support_vectors": normal(sum(counts) * 4),
        "coefficients": normal((classes - 1) * sum(counts)),
        "rho": normal(classes * (classes - 1) // 2) / 9,
        "classlabels_ints": range(5, 5 + classes),
    }


def cases():
    normal = drawing()
    x = normal(40, 4)
    gaps = np.where(normal(40, 4) > 1, np.nan, x.round())
    words = np.array(["b", "z", "a"], object)
    yield "Scaler", [x], 1, {"offset": normal(4), "scale": normal(4)}
    for norm in ("MAX", "L1", "L2"):
        yield "Normalizer", [x.round()], 1, {"norm": norm}
    yield "Imputer", [gaps], 1, {"imputed_value_floats": normal(4), "replaced_value_float": np.nan}
    yield "FeatureVectorizer", [x, x[:, :2].copy()], 1, {"inputdimensions": [3, 4]}
    yield "OneHotEncoder", [np.array([[4, 0], [7, 2]])], 1, {"cats_int64s": [2, 4, 7]}
    yield "OneHotEncoder", [words], 1, {"cats_strings": ["a", "b"]}
    mapping = {"cats_strings": ["a", "b"], "cats_int64s": [5, 6], "default_int64": 9, "default_string": "?"}
    yield "CategoryMapper", [words], 1, mapping
    yield "CategoryMapper", [np.array([6, 1, 5])], 1, mapping
    yield "LinearRegressor", [x], 1, {"coefficients": normal(8), "intercepts": normal(2), "targets": 2}
    linear = {"coefficients": normal(12), "intercepts": normal(3)}
    yield "LinearClassifier", [x], 2, linear | {"classlabels_ints": [7, 8, 9], "post_transform": "SOFTMAX"}
    yield "LinearClassifier", [x], 2, linear | {"classlabels_strings": list("abc"), "post_transform": "LOGISTIC"}
    yield "LinearClassifier", [x], 2, {"coefficients": normal(4), "intercepts": [0.5], "classlabels_ints": [3, 4]}
    for kind in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        machine = {"kernel_type": kind, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": normal(24)}
        yield "SVMRegressor", [x], 1, machine | {"coefficients": normal(6), "rho": [0.5], "n_supports": 6}
    yield "SVMRegressor", [x], 1, machine | {"coefficients": normal(4), "rho": [0.5], "n_supports": 0, "one_class": 1}
    yield "SVMClassifier", [x], 2, machines(2)
    yield "SVMClassifier", [x], 2, machines(4)
    platt = {"prob_a": normal(6), "prob_b": normal(6), "tolerance": 5e-3}  # ONNX Runtime's iteration stops there
    yield "SVMClassifier", [x], 2, machines(4) | platt
    for how in ("SUM", "AVERAGE", "MIN", "MAX"):
        options = {"n_targets": 2, "aggregate_function": how, "base_values": [1.0, 2.0]}
        yield "TreeEnsembleRegressor", [gaps], 1, forest("target", 2) | options
    three = {"classlabels_strings": list("abc"), "post_transform": "SOFTMAX"}
    yield "TreeEnsembleClassifier", [gaps], 2, forest("class", 3) | three
    two = {"classlabels_int64s": [0, 1]}
    yield "TreeEnsembleClassifier", [gaps], 2, forest("class", 1, (0, 0.33)) | two
    yield (
        "TreeEnsembleClassifier",
        [gaps],
        2,
        forest("class", 1) | two | {"post_transform": "LOGISTIC", "base_values": [0.2]},
    )


@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case[0])
def test_an_operator_agrees_with_onnx_runtime(case):
    op_type, inputs, outputs, attributes = case
    agree(op_type, inputs, outputs, domain=ML, **attributes)


def test_a_tree_with_a_cycle_or_a_missing_feature_is_refused():
    trees = forest("target", 1) | {"n_targets": 1, "domain": ML}
    with pytest.raises(ow.Error, match="feature 3 of only 2"):
        ours("TreeEnsembleRegressor", [drawing()(5, 2)], **trees)
    trees["nodes_truenodeids"] = [0, *trees["nodes_truenodeids"][1:]]
    with pytest.raises(ow.Error, match="cycle"):
        ours("TreeEnsembleRegressor", [drawing()(5, 4)], **trees)


def test_maps_go_in_and_out():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>
        maps (map(string, float) named, map(int64, float) numbered) => (seq(map(int64, float)) y, int64[1, 2] dense) {
            a = ai.onnx.ml.DictVectorizer <string_vocabulary = ["c", "a", "b"]> (named)
            b = ai.onnx.ml.CastMap <map_form = "SPARSE", max_map = 3> (numbered)
            total = Add(a, b)
            y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 8, 9]> (total)
            dense = ai.onnx.ml.CastMap <cast_to = "TO_INT64"> (numbered)
        }""").SerializeToString()
    feed = {"named": {"a": 1.5, "c": 2.0, "unknown": 9.0}, "numbered": {2: 4.5, 0: -8.0}}
    session = ow.onnx.InferenceSession(model, device="cpu")
    got, expected = session.run(None, feed), peer_session(model).run(None, feed)
    assert got[0] == expected[0] == [{7: -6.0, 8: 1.5, 9: 4.5}]
    assert_close(got[1:], expected[1:])
    with pytest.raises(ow.Error, match=r"'named' must be a map.*holds 3"):
        session.run(None, feed | {"named": {3: 1.0}})
