"""A value that differs by family of device."""

from typing import Generic, NamedTuple, TypeVar

from opwright.ir import Capabilities

_T = TypeVar("_T")


class ByFamily(NamedTuple, Generic[_T]):
    cpu: _T
    gpu: _T

    def on(self, capabilities: Capabilities) -> _T:
        return self.cpu if capabilities.is_cpu else self.gpu
