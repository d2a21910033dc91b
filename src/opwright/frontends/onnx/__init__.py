"""The ONNX front end. `opwright.onnx` is its public face.

`files` and `graph` read a model. `operators/` translates each node to public operators, through `registry` and `node`.
`scope` evaluates nodes, `program` cuts a graph into compiled segments, and `session` is ONNX Runtime's interface.
"""

from opwright.errors import MissingLibraryError, how_to_install

try:
    import onnx as _onnx  # noqa: F401
except ImportError:
    raise MissingLibraryError(f"ONNX models need the extra called onnx; {how_to_install('onnx')}") from None
