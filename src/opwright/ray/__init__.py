"""Models on a Ray cluster: `embed` and `generate` are Ray Data stages, and `application` is for Ray Serve."""

from opwright.errors import MissingLibraryError, how_to_install

try:
    import ray.data
    import ray.serve  # noqa: F401
except ImportError as error:
    raise MissingLibraryError(f"running on Ray needs opwright[ray] ({error}); {how_to_install('ray')}") from error

from opwright.ray.serving import application
from opwright.ray.stages import embed, generate

__all__ = ["application", "embed", "generate"]
