"""Pick one of the GGUF files of a repository or folder, by their names."""

import re
from collections.abc import Collection, Iterable

from opwright.errors import ModelError
from opwright.models.formats.gguf import part_names

#: What llama.cpp and Ollama take if no quantisation is named.
_DEFAULTS = ("Q4_K_M", "Q8_0")
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_QUANTISATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|[MN][XV]FP4)\w*", re.IGNORECASE)
#: Files that only help a model to speculate.
_DRAFTS = ("mtp-", "eagle3-", "dflash-", "dspark-")


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first part of each model. Vision projectors, drafts and importance matrices are no models."""
    return sorted({part_names(name)[0] for name in names if name.endswith(".gguf") and not _is_companion(name)})


def choose_gguf(names: Iterable[str], tag: str | None, source: str) -> str:
    """The model whose name has `tag`, such as "Q4_K_M", in any case. `source` names the repository in errors."""
    models = gguf_models(names)
    if not models:
        raise ModelError(f"{source} has no GGUF model")
    if tag is None and len(models) == 1:
        return models[0]
    for each in [tag] if tag else _DEFAULTS:
        if found := _tagged(models, each):
            if (plainest := _plainest(found)) is None:
                raise ModelError(f"{source} has several {each} models; name one after a colon: {', '.join(found)}")
            return plainest
    fault = f"no {tag!r} model" if tag else "several models"
    raise ModelError(f"{source} has {fault}; name one after a colon: {list_choices(models)}")


def list_choices(models: Collection[str]) -> str:
    """Each model by its quantisation if that picks it, else by its file."""

    def label(model: str) -> str:
        tags = _QUANTISATION.findall(model)
        return tags[-1] if tags and _plainest(_tagged(models, tags[-1])) == model else model

    return ", ".join(sorted(map(label, models))) or "none"


def choose_projector(names: Iterable[str], model: str) -> str | None:
    """The vision projector ("mmproj") whose name is most like the model's, and of those the most fitting type."""

    def rank(name: str) -> tuple[int, int, str]:
        shared = _words(_QUANTISATION.sub("", name)) & _words(model)
        types = [place for place, kind in enumerate(_PROJECTOR_TYPES) if _tagged([name], kind)]
        return -len(shared), min(types, default=len(_PROJECTOR_TYPES)), name

    return min((name for name in names if name.endswith(".gguf") and _is_projector(name)), key=rank, default=None)


def names_another(projector: str, model: str, names: Iterable[str]) -> bool:
    """Whether the projector's name has a word that the model's lacks, and that another model among `names` has."""
    strange = _words(_QUANTISATION.sub("", projector)) - _words(model) - {"model"}
    return any(strange & _words(other) for other in gguf_models(names))


def _file_name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _is_projector(path: str) -> bool:
    return "mmproj" in _file_name(path)


def _is_companion(path: str) -> bool:
    name = _file_name(path)
    is_importance_matrix = "imatrix" in name and not _QUANTISATION.search(name)
    return _is_projector(path) or name.startswith(_DRAFTS) or is_importance_matrix


def _tagged(names: Iterable[str], tag: str) -> list[str]:
    """A tag is whole words: F16 is not in BF16, nor Q4_K in Q4_K_M."""

    def spelled(text: str) -> str:
        return text.lower().replace("fp16", "f16").replace("fp32", "f32")

    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(spelled(tag))}(?!\w)")
    return [name for name in names if pattern.search(spelled(name))]


def _words(name: str) -> set[str]:
    return set(re.findall(r"\w+", _ENDING.sub("", name).lower()))


def _plainest(names: list[str]) -> str | None:
    """The name to which the others only add words, as "UD-Q4_K_M" does to "Q4_K_M". Of equals, the unsplit one."""
    plain = [name for name in names if all(_words(name) <= _words(other) for other in names)]
    return min(plain, key=len, default=None)
