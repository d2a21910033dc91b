"""The fallback for an operator with no translation: the function body that its schema defines it by."""

from typing import Any

from onnx import AttributeProto, FunctionProto, TypeProto, helper

from opwright.errors import ModelError
from opwright.frontends.onnx import registry
from opwright.frontends.onnx.graph import Operation
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.values import Item, Value
from opwright.sizes import is_open


def expansion(node: Node) -> list[Operation]:
    """The nodes of its body. They are the same objects in every trace, so that segments can be told to be the same."""
    operation = node.operation
    if not registry.has_body(operation.domain, operation.op_type, operation.opset):
        raise ModelError("opwright does not support it with these types and attributes")
    schema = registry.schema_of(operation.domain, operation.op_type, operation.opset)
    attributes = {name: each.default_value for name, each in schema.attributes.items()} | dict(operation.protos)
    attributes = {name: each for name, each in attributes.items() if each.type != AttributeProto.UNDEFINED}
    if schema.has_context_dependent_function:
        version = _version(schema.context_dependent_function_opset_versions, operation.opset)
        types = [_type_proto(item).SerializeToString() for item in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, _call(operation, attributes), types)
    else:
        text = schema.get_function_with_opset_version(_version(schema.function_opset_versions, operation.opset))
    if not text:
        raise ModelError("the standard gives it no function body for these types and attributes")
    if text not in operation.cache:
        operation.cache[text] = node.scope.model.body(FunctionProto.FromString(text), operation, attributes)
    body: list[Operation] = operation.cache[text]
    return body


def _version(versions: list[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _call(operation: Operation, attributes: dict[str, Any]) -> bytes:
    call = helper.make_node(operation.op_type, operation.inputs, operation.outputs, domain=operation.domain)
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    return bytes(call.SerializeToString())


def _type_proto(item: Item) -> Any:
    if not isinstance(item, Value | list):
        return TypeProto()
    if isinstance(item, list):
        element = helper.make_tensor_type_proto(item[0].type if item else 1, None)
        return helper.make_sequence_type_proto(element)
    return helper.make_tensor_type_proto(item.type, [None if is_open(each) else int(each) for each in item.shape])
