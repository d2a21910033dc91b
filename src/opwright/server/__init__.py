"""An OpenAI-compatible HTTP server. `load_models` opens the models, and `create_app` makes an ASGI app of them."""

from opwright.errors import MissingLibraryError, how_to_install

try:
    import httptools  # noqa: F401
    import prometheus_client  # noqa: F401
    import python_multipart  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise MissingLibraryError(f"serving needs opwright[serve] ({error}); {how_to_install('serve')}") from error

from opwright.server.app import create_app
from opwright.server.limits import Limits
from opwright.server.loading import load_models

__all__ = ["Limits", "create_app", "load_models"]
