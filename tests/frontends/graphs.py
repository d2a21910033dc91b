"""Small models from onnx's text syntax."""

import onnx
from node_cases import compare
from onnx import numpy_helper
from peer import peer_session

from opwright.onnx import InferenceSession


def model_of(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def session_of(text, device="cpu", **weights):
    return InferenceSession(model_of(text, **weights), device=device)


def agreeing(model, feeds, device="cpu", tolerance=1e-5, **options):
    """A session that has given ONNX Runtime's results for each feed."""
    data = model if isinstance(model, bytes) else model.SerializeToString()
    session, peer = InferenceSession(data, device=device, **options), peer_session(data)
    for feed in feeds:
        compare(session.run(None, feed), peer.run(None, feed), tolerance, tolerance)
    return session
