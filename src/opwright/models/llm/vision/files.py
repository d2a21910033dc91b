"""Opens a model's vision tower: among its safetensors, or in the GGUF file that llama.cpp calls an mmproj."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from opwright.errors import ArgumentTypeError, ModelError, warn
from opwright.models.formats.derived import Weight
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_choice import names_another
from opwright.models.formats.hub import CONFIG, Name, locate, locate_projector
from opwright.models.formats.preprocessor import PREPROCESSOR, PROCESSOR, read_preprocessor
from opwright.models.formats.quantized.methods import plain_weights
from opwright.models.formats.safetensors import read_safetensors
from opwright.models.formats.sources import read_json
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.vision.families import FAMILIES, Family
from opwright.models.llm.vision.settings import PROCESSOR_KEYS, Settings


class TowerFiles(NamedTuple):
    path: Path
    family: Family
    settings: Settings
    #: By llama.cpp's names. They are still on disk.
    tensors: dict[str, Weight]


class TowerSource:
    """Where a model's tower is, if it has one. Only a file that the user names is opened at once."""

    def __init__(self, model: Name, checkpoint: Checkpoint, mmproj: Name | None = None) -> None:
        """`model` is the user's name for the checkpoint."""
        self._name = os.fspath(model)
        self._checkpoint = checkpoint
        self._path = checkpoint.path.absolute()
        self._width = checkpoint.architecture.width
        self._is_local = os.path.exists(os.path.expanduser(model))
        self._named = None if mmproj is None else self._from_mmproj(_locate_mmproj(mmproj))
        if not self._is_local and not checkpoint.gguf and self._family():
            locate(model, optional=[PREPROCESSOR], rare=[PROCESSOR])  # now, as the first image may come offline

    @property
    def lack(self) -> str:
        """Says why `open` has found nothing."""
        if self._may_have_mmproj():
            return f"no mmproj file lies beside {self._name}; if it has a vision tower, name that file as `mmproj`"
        return f"{self._name} has no vision tower that opwright can run"

    def open(self) -> TowerFiles | None:
        if self._named or not self._checkpoint.gguf:
            return self._named or self._from_folder(self._path)
        if not self._may_have_mmproj() or not (found := locate_projector(self._path if self._is_local else self._name)):
            return None
        files = self._from_mmproj(found)
        if self._is_local and names_another(found.name, self._path.name, os.listdir(self._path.parent)):
            warn(f"{found} may be for another model than {self._path.name}; name the right file as `mmproj`")
        return files

    def _may_have_mmproj(self) -> bool:
        file = self._checkpoint.gguf
        tokens = file.metadata.get("tokenizer.ggml.tokens") if file else None
        return isinstance(tokens, list) and any(family.marker in tokens for family in FAMILIES)

    def _family(self) -> Family | None:
        model_type = read_json(self._path / CONFIG).get("model_type")
        return next((family for family in FAMILIES if model_type in family.model_types), None)

    def _from_folder(self, folder: Path) -> TowerFiles | None:
        config = Fields(read_json(folder / CONFIG), folder / CONFIG)
        family = self._family()
        if not family or not (tensors := family.renamed(plain_weights(read_safetensors(folder), config))):
            return None
        processor = read_preprocessor(folder, "image_processor")
        if not processor.values:
            raise ModelError(f"{folder} has no {PREPROCESSOR}, which says how to prepare an image")
        settings = family.from_json(config, PROCESSOR_KEYS.screen(processor), self._width)
        settings.check(folder / CONFIG)
        return TowerFiles(folder, family, settings, tensors)

    def _from_mmproj(self, path: Path) -> TowerFiles:
        file = read_gguf(path)
        metadata = Fields(file.metadata, path)
        if metadata.get("general.architecture") != "clip":
            metadata.refuse("general.architecture", "'clip', as in an mmproj file")
        key = "clip.projector_type" if "clip.projector_type" in metadata else "clip.vision.projector_type"
        families = {family.projector: family for family in FAMILIES}
        if not (family := families.get(metadata.text(key))):
            metadata.refuse(key, f"one of {', '.join(families)}")
        settings = family.from_gguf(metadata)
        settings.check(path)
        if settings.output_width != self._width:
            raise ModelError(
                f"{path} is for a model of width {settings.output_width}, and {self._name} has {self._width}"
            )
        if family.marker not in self._checkpoint.tokenizer.added:
            raise ModelError(f"{path} is for another model: {self._name} has no token {family.marker!r}")
        return TowerFiles(path, family, settings, dict(file.tensors))


def _locate_mmproj(mmproj: Name) -> Path:
    if not isinstance(mmproj, str | os.PathLike):
        raise ArgumentTypeError(f"mmproj must be a path or owner/repo:file.gguf, not {mmproj!r:.80}")
    if not os.path.isfile(os.path.expanduser(mmproj)) and not re.search(r":.*\.gguf", os.fspath(mmproj)):
        raise ModelError(f"mmproj {os.fspath(mmproj)!r} is neither a file nor like owner/repo:file.gguf")
    return locate(mmproj).absolute()
