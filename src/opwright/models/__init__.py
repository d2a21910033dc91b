"""Models, written on opwright's public interface."""

from opwright.models.dinov2.model import Embedding, VisionModel
from opwright.models.llm.chat import Chat
from opwright.models.llm.convert import convert
from opwright.models.llm.generation import Generation
from opwright.models.llm.model import LanguageModel
from opwright.models.loading import load
from opwright.models.whisper.model import Segment, SpeechModel

__all__ = [
    "Chat",
    "Embedding",
    "Generation",
    "LanguageModel",
    "Segment",
    "SpeechModel",
    "VisionModel",
    "convert",
    "load",
]
