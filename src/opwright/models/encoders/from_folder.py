"""An encoder from a safetensors folder, with the meaning that sentence-transformers gives its files."""

import os
import re
from dataclasses import replace
from pathlib import Path

from opwright.errors import ModelError
from opwright.models.encoders import modules
from opwright.models.encoders.activations import Activation, read_activation
from opwright.models.encoders.bert import Bert, read_weights
from opwright.models.encoders.chat_pairs import ChatPairs
from opwright.models.encoders.config import config_from_json
from opwright.models.encoders.decoder import Decoder
from opwright.models.encoders.families import DECODERS
from opwright.models.encoders.keys import MODEL_KEYS, TRANSFORMER_KEYS, UNUSED_TENSORS
from opwright.models.encoders.modules import MODULES, Head, Module
from opwright.models.encoders.parts import Network, Options, Parts
from opwright.models.encoders.texts import framing_from_folder
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import CONFIG, locate
from opwright.models.formats.safetensors import read_safetensors
from opwright.models.formats.sources import read_json
from opwright.models.llm.architecture import HEAD
from opwright.models.llm.checkpoint import open_checkpoint
from opwright.models.llm.reading import from_config
from opwright.models.tokenizers.folder_settings import SETTINGS, optional_json
from opwright.models.tokenizers.from_json import RARE_FILES, TOKENIZER, tokenizer_from_folder

_MODEL_SETTINGS = "config_sentence_transformers.json"
#: Early versions named this file after the architecture.
_TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
#: The names that BERT's first checkpoints give a norm's weights.
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def fetch(model: str | os.PathLike[str]) -> Path:
    """A model's weights, with every other file that an encoder may have."""
    optional = [SETTINGS, MODULES, _MODEL_SETTINGS, _TRANSFORMER_SETTINGS[0]]
    path = locate(model, [TOKENIZER], optional, _check_config, [*RARE_FILES, *_TRANSFORMER_SETTINGS[1:]])
    if needed := [name for module in modules.read_modules(path) for name in module.files()]:
        return locate(model, needed)
    return path


def _check_config(path: Path) -> None:
    config = Fields(read_json(path), path)
    (from_config if config.get("model_type") in DECODERS else config_from_json)(config)


def parts_from_folder(path: Path, options: Options) -> Parts:
    folder = path if path.is_dir() else path.parent
    config = Fields(read_json(folder / CONFIG), folder / CONFIG)
    settings = MODEL_KEYS.screen(optional_json(folder / _MODEL_SETTINGS))
    name = next((name for name in _TRANSFORMER_SETTINGS if (folder / name).exists()), _TRANSFORMER_SETTINGS[0])
    transformer = TRANSFORMER_KEYS.screen(optional_json(folder / name))
    chain = modules.read_modules(folder)
    task = _task(config, transformer, chain)
    is_reranker = task != "feature-extraction" or settings.get("model_type") == "CrossEncoder"
    if settings.text("model_type", "SentenceTransformer") not in ("SentenceTransformer", "CrossEncoder"):
        settings.refuse("model_type", "'SentenceTransformer' or 'CrossEncoder'")
    messages = transformer.section("modality_config").section("message")
    if messages.values and (task != "text-generation" or messages.text("format", "flat") != "flat"):
        transformer.refuse("modality_config", "only for text, unless a language model scores flat messages")
    framing = framing_from_folder(folder, transformer.flag("do_lower_case", False))
    pooling = chain.pop(0).settings() if chain and chain[0].kind == "Pooling" else Fields({}, folder)
    network: Network
    if config.get("model_type") in DECODERS:
        network, head = _decoder(path, transformer, task, chain, options)
    else:
        network, head = _bert(path, config, task, options)
    if head is None:
        predicts = not pooling.values and _is_saved_as(config, "ForCausalLM")
        modes = ("lasttoken",) if predicts else modules.pooling_modes(pooling)
        head = Head(modes, len(modes) * network.width)
    for module in chain:
        modules.extend(head, module, options.device)
    if is_reranker:
        head.steps.append(_score_activation(config, settings, head.width))
    pairing = ChatPairs(tokenizer_from_folder(folder)) if messages.values else framing.pairs
    prompts, default_prompt = _prompts(settings)
    return Parts(
        network=network,
        head=head,
        framing=replace(framing, pools_prompt=pooling.flag("include_prompt", True)),
        max_length=_max_length(transformer, framing.limit, network),
        pairing=pairing if is_reranker else None,
        prompts=prompts,
        default_prompt=default_prompt,
        kept_width=settings.integer("truncate_dim") if "truncate_dim" in settings else None,
    )


def _task(config: Fields, transformer: Fields, chain: list[Module]) -> str:
    classifies = not chain and _is_saved_as(config, "ForSequenceClassification")
    task = transformer.text("transformer_task", "sequence-classification" if classifies else "feature-extraction")
    scoring = "text-generation" if config.get("model_type") in DECODERS else "sequence-classification"
    if task not in ("feature-extraction", scoring):
        raise ModelError(f"{config.path}: the task {task!r} is not supported for {config.get('model_type')}")
    return task


def _is_saved_as(config: Fields, suffix: str) -> bool:
    return "architectures" in config and any(name.endswith(suffix) for name in config.texts("architectures"))


def _decoder(
    path: Path, transformer: Fields, task: str, chain: list[Module], options: Options
) -> tuple[Decoder, Head | None]:
    """With the head that scores by the logits of "yes" and "no", if the task has one. That is taken from `chain`."""
    checkpoint = open_checkpoint(path, headless=True)
    if task == "feature-extraction":
        return Decoder(checkpoint, options), None
    if not chain or chain[0].kind != "LogitScore":
        transformer.refuse("transformer_task", "'feature-extraction', since no LogitScore module follows")
    settings = chain.pop(0).settings()
    stored = read_safetensors(path).get(HEAD)
    if stored is None and not checkpoint.settings.fields.flag("tie_word_embeddings", False):
        raise ModelError(f"{path} lacks tensor {HEAD!r}")
    matrix = stored or checkpoint.weights["embedding"]
    yes = settings.integer("true_token_id", least=0, most=matrix.rows - 1)
    no = settings.integer("false_token_id", least=0, most=matrix.rows - 1) if "false_token_id" in settings else None
    decoder = Decoder(checkpoint, options)
    return decoder, decoder.logit_difference(matrix, yes, no)


def _bert(path: Path, fields: Fields, task: str, options: Options) -> tuple[Bert, Head | None]:
    """With its classifier, if the task has one."""
    config = config_from_json(fields)
    stored = {
        re.sub(r"(?<=\.)(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name): tensor
        for name, tensor in read_safetensors(path).items()
    }
    weights = read_weights(path, stored, config, options)
    network = Bert(config, weights, options.fallback)
    head = None if task == "feature-extraction" else network.classifier(weights, config.family.classifier)
    weights.finish(UNUSED_TENSORS)
    return network, head


def _score_activation(config: Fields, settings: Fields, labels: int) -> Activation:
    """Each version of sentence-transformers has had its own place for it."""
    places = (
        (settings, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    fields, key = next((place for place in places if place[1] in place[0]), places[0])
    return read_activation(fields, key, "sigmoid" if labels == 1 else "identity")


def _prompts(settings: Fields) -> tuple[dict[str, str], str]:
    """By their names, and the one for a call that names none."""
    listed = settings.section("prompts")
    prompts = {name: listed.text(name, "") for name in listed.values}
    if "default_prompt_name" not in settings:
        return prompts, ""
    if settings.text("default_prompt_name") not in prompts:
        settings.refuse("default_prompt_name", f"the name of one of its prompts ({', '.join(prompts) or 'none'})")
    return prompts, prompts[settings.text("default_prompt_name")]


def _max_length(transformer: Fields, of_tokenizer: int | None, network: Network) -> int:
    if "max_seq_length" not in transformer:
        return min(of_tokenizer or network.trained_length, network.trained_length)
    stated = transformer.integer("max_seq_length")
    return min(stated, network.most_length or stated)
