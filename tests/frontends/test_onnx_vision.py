"""Resizing, sampling and detection against ONNX Runtime, in older opsets and at sizes that onnx's node cases lack."""

import numpy as np
import onnx
import pytest
from peer import assert_close, drawing, one_node, peer_session

import opwright as ow

draw = drawing()
rng = np.random.default_rng(0)
X = draw(2, 3, 9, 14)
NOTHING = np.float32([])
CORNERS = np.sort(rng.uniform(0, 17, (30, 2, 2)), 1).reshape(30, 4).astype(np.float32)
IMAGES = rng.integers(2, size=30)


def scales(*values):
    return np.float32([1, 1, *values])


def sessions(op_type, opset, inputs, **attributes):
    data, feed = one_node(op_type, inputs, domain="", fixed=False, **attributes)
    model = onnx.ModelProto.FromString(data)
    model.opset_import[0].version = opset
    if op_type == "Resize" and len(inputs) == 4:  # ONNX Runtime needs constant sizes to load this graph
        model.graph.input.pop()
        model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop("x3"), "x3"))
    data = model.SerializeToString()
    return ow.onnx.InferenceSession(data, device="cpu"), peer_session(data), feed


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"),
    [
        ("Upsample", 7, [X], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
        ("Upsample", 9, [X, scales(2.5, 3)], {}),
        ("Resize", 10, [X, scales(0.6, 1.7)], {}),
        ("Resize", 10, [X, scales(0.6, 1.7)], {"mode": "linear"}),
        ("Resize", 11, [X, NOTHING, scales(0.5, 2)], {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}),
        ("Resize", 11, [X, NOTHING, NOTHING, np.int64([2, 3, 4, 31])], {"mode": "cubic", "exclude_outside": 1}),
        ("Resize", 13, [draw(1, 2, 900), None, scales(1 / 300)], {"mode": "linear"}),
        ("Resize", 13, [draw(1, 1, 5003), None, scales(4099 / 5003)], {"nearest_mode": "floor"}),
        ("Resize", 13, [draw(1, 2, 3, 4, 5), None, scales(2, 1.5, 0.7)], {"mode": "linear"}),
        ("Resize", 18, [X, None, None, np.int64([5, 4])], {"mode": "linear", "antialias": 1, "axes": [3, 2]}),
        ("GridSample", 16, [X, draw(2, 5, 6, 2)], {"mode": "bicubic", "padding_mode": "reflection"}),
        ("GridSample", 20, [X, draw(2, 5, 6, 2)], {"mode": "cubic", "padding_mode": "border"}),
        ("GridSample", 20, [draw(1, 2, 3, 4, 5), draw(1, 2, 5, 6, 3)], {"padding_mode": "reflection"}),
        ("RoiAlign", 10, [X, CORNERS, IMAGES], {"output_height": 2, "output_width": 3}),
        ("RoiAlign", 16, [X, CORNERS, IMAGES], {"output_width": 3, "spatial_scale": 0.6, "mode": "max"}),
        ("MaxRoiPool", 9, [X, np.float32(np.column_stack([IMAGES, CORNERS]))], {"pooled_shape": [7, 3]}),
        ("NonMaxSuppression", 10, [draw(2, 300, 4), draw(2, 3, 300), np.int64([2**62]), np.float32([0.4])], {}),
        ("NonMaxSuppression", 11, [draw(1, 9, 4), draw(1, 2, 9)], {}),
        (
            "NonMaxSuppression",
            11,
            [abs(draw(1, 99, 4)), draw(1, 2, 99), np.int64([9]), np.float32([0.2]), np.float32([1])],
            {"center_point_box": 1},
        ),
        (
            "DeformConv",
            19,
            [draw(2, 4, 6, 7), draw(6, 2, 3, 2), draw(2, 24, 3, 7), draw(6), draw(2, 12, 3, 7)],
            {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 1, 2], "dilations": [1, 2]},
        ),
    ],
)
def test_it_agrees_with_onnx_runtime(op_type, opset, inputs, attributes):
    ours, peer, feed = sessions(op_type, opset, inputs, **attributes)
    assert_close(ours.run(None, feed), peer.run(None, feed))


def test_one_session_follows_the_number_of_boxes():
    ours, peer, feed = sessions(
        "NonMaxSuppression", 11, [draw(1, 1, 4), draw(1, 2, 1), np.int64([50]), np.float32([0.3])]
    )
    for count in 80, 0, 33:
        feed |= {"x0": draw(1, count, 4), "x1": draw(1, 2, count)}
        assert_close(ours.run(None, feed), peer.run(None, feed))


def test_filtered_integers_are_rounded_as_in_onnxs_reference():
    """ONNX Runtime truncates them."""
    ours, _, feed = sessions("Resize", 13, [np.uint8([[[0, 1, 254]]]), None, scales(2)], mode="linear")
    assert ours.run(None, feed)[0].ravel().tolist() == [0, 0, 1, 64, 191, 254]
