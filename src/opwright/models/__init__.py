"""Models, written on opwright's public interface. `load` opens one, and `architectures()` says which it can."""

from opwright.models.dinov2.model import Embedding, VisionModel
from opwright.models.encoders.model import TextEncoder
from opwright.models.llm.chat import Chat
from opwright.models.llm.convert import convert
from opwright.models.llm.engine.engine import Status
from opwright.models.llm.generation import Generation
from opwright.models.llm.model import LanguageModel
from opwright.models.llm.sequence import TokenSequence
from opwright.models.loading import load
from opwright.models.supported import architectures
from opwright.models.supported import listing as _listing
from opwright.models.whisper.model import Segment, SpeechModel

__all__ = [
    "Chat",
    "Embedding",
    "Generation",
    "LanguageModel",
    "Segment",
    "SpeechModel",
    "Status",
    "TextEncoder",
    "TokenSequence",
    "VisionModel",
    "architectures",
    "convert",
    "load",
]

__doc__ = f"{__doc__}\n\n{_listing()}."
