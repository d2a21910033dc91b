"""PyTorch's CPU kernels. Each adapter takes the operator's own arguments, with PyTorch's tensors."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from opwright.check.on_host import Adapter, BFloat16, OnHost
from opwright.check.peers.common import needs, require_fit
from opwright.check.peers.pytorch import detection, general, indexing, layers, sequences, training
from opwright.check.subject import About, Difference
from opwright.compiler.signature import rebuilt

_SUBJECTS = (general, indexing, layers, sequences, detection, training)
FUNCTIONS: dict[str, Callable[..., Any]] = {name: f for each in _SUBJECTS for name, f in each.FUNCTIONS.items()}
DIFFERENCES: dict[str, Sequence[Difference]] = {
    name: found for each in _SUBJECTS for name, found in each.DIFFERENCES.items()
}


def _to_torch(item: Any) -> Any:
    if not isinstance(item, np.ndarray):
        return item
    needs(min(item.strides, default=0) >= 0, "PyTorch has no negative strides")
    array = np.asarray(item)
    array.flags.writeable = True  # PyTorch warns of a broadcast otherwise
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if isinstance(item, BFloat16) else tensor


def _to_numpy(item: Any) -> Any:
    return item.view(torch.uint16).numpy().view(BFloat16) if item.dtype == torch.bfloat16 else item.numpy()


def _adapted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    require_fit(function, *args, **kwargs)
    args, kwargs = rebuilt((args, kwargs), _to_torch)
    try:
        with warnings.catch_warnings(action="ignore"):  # it warns when it takes a slow path
            return rebuilt(function(*args, **kwargs), _to_numpy)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:  # a refusal counts as unsupported
        raise NotImplementedError(f"PyTorch refuses it: {str(error).partition(chr(10))[0]}") from None


def subject() -> OnHost:
    torch.set_num_threads(1)
    adapters = {name: Adapter(partial(_adapted, f), DIFFERENCES.get(name, ())) for name, f in FUNCTIONS.items()}
    return OnHost(About("torch", "PyTorch on the CPU", f"torch {torch.__version__}"), adapters, bfloat16=True)
