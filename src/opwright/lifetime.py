"""Tells when nothing can reach an object any more, so that what it holds may be freed or reused.

`__del__` and weak references to the object cannot tell that. The garbage collector fires them for everything in a dead
cycle, and any finaliser in that cycle may then bring the object back to life. So the object holds a *token*, which the
collector does not track. A token dies only when its holder is really deallocated.
"""

import weakref
from collections.abc import Callable

import numpy as np

#: Makes a token. A NumPy array is the cheapest object that takes weak references and that the collector ignores.
new_token: Callable[[], object] = np.empty(()).view


def releasing(release: Callable[..., object], *args: object) -> object:
    """A token that calls `release(*args)` when it dies, unless Python is exiting. Neither may refer to its holder."""
    token = new_token()
    weakref.finalize(token, release, *args).atexit = False
    return token
