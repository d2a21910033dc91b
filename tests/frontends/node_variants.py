"""Other forms of onnx's node cases, which take other paths through the front end."""

import numpy as np
import onnx
from node_cases import as_data
from onnx import defs, helper, numpy_helper


def feed_of(case):
    return {each.name: as_data(data) for each, data in zip(case.model.graph.input, case.data_sets[0][0])}


def _copy(case):
    return onnx.ModelProto.FromString(case.model.SerializeToString())


def with_constants(case, first=0):
    """Its tensor inputs from `first` on are initialisers, as shapes and axes are in real files."""
    model, feed = _copy(case), feed_of(case)
    for each in list(model.graph.input)[first:]:
        if each.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(each.name), each.name))
            model.graph.input.remove(each)
    return model, feed


def with_named_axes(case):
    """Every extent of its inputs is named, so that it is traced on run-time sizes."""
    model = _copy(case)
    for each in model.graph.input:
        if each.type.HasField("tensor_type"):
            for dim in each.type.tensor_type.shape.dim:
                dim.dim_param = f"n{dim.dim_value}"
    return model, feed_of(case)


def in_older_opsets(case):
    """A lone node under each earlier schema from opset 7 on. An input that was then an attribute becomes one."""
    if len(case.model.graph.node) != 1 or case.model.graph.node[0].domain:
        return
    op_type = case.model.graph.node[0].op_type
    newest = defs.get_schema(op_type, case.model.opset_import[0].version)
    opset = newest.since_version - 1
    while opset >= 7 and defs.has(op_type, opset):
        schema = defs.get_schema(op_type, opset)
        model, feed = _copy(case), feed_of(case)
        model.opset_import[0].version = opset
        model.ir_version = 8
        _inputs_to_attributes(model.graph, feed, newest, schema)
        yield opset, model, feed
        opset = schema.since_version - 1


def _inputs_to_attributes(graph, feed, newest, schema):
    node = graph.node[0]
    for formal, name in list(zip(newest.inputs, node.input))[schema.max_input :]:
        label = {"K": "k", "constant_value": "value"}.get(formal.name, formal.name)
        if name and label in schema.attributes:
            kind = onnx.AttributeProto.AttributeType.Name(int(schema.attributes[label].type))
            numbers = np.ravel(feed.pop(name)).astype(float if "FLOAT" in kind else int).tolist()
            value = numbers if kind.endswith("S") else numbers[0]
            node.attribute.append(helper.make_attribute(label, value, attr_type=getattr(onnx.AttributeProto, kind)))
            graph.input.remove(next(each for each in graph.input if each.name == name))
    del node.input[schema.max_input :]
    for output in graph.output:  # its shape may differ
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
