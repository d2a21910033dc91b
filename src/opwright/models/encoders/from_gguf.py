"""An encoder from a GGUF file, with the meaning that llama.cpp gives it."""

from pathlib import Path

import opwright as ow
from opwright.errors import ModelError, warn
from opwright.models.encoders.bert import Bert, read_weights
from opwright.models.encoders.chat_pairs import rerank_pairs
from opwright.models.encoders.config import config_from_gguf
from opwright.models.encoders.decoder import Decoder
from opwright.models.encoders.families import DECODERS
from opwright.models.encoders.modules import Head
from opwright.models.encoders.parts import Options, Parts
from opwright.models.encoders.texts import framing_from_gguf
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF, read_gguf, read_setting
from opwright.models.llm.checkpoint import open_checkpoint
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf

#: By `pooling_type`. 0 states none.
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4
_YES_AND_NO = "cls.output.weight"


def parts_from_gguf(path: Path, options: Options) -> Parts:
    """A file does not say whether its embeddings are normalised. llama.cpp's are by default."""
    architecture, stated = read_setting(path, "pooling_type")
    pooling = Fields({"pooling_type": stated}, path).integer("pooling_type", 0, least=0, most=_RANK)
    if architecture in DECODERS:
        return _decoder_parts(path, pooling, options)
    file = read_gguf(path)
    framing = framing_from_gguf(tokenizer_from_gguf(file))
    network, classifier = _bert(file, architecture, pooling, options)
    if classifier:
        return Parts(network, classifier, framing, network.trained_length, framing.pairs)
    head = Head((_POOLING.get(pooling, "mean"),), network.width, normalizes=True)
    return Parts(network, head, framing, network.trained_length)


def _decoder_parts(path: Path, pooling: int, options: Options) -> Parts:
    """A reranker's classifier has a row for "yes" and one for "no". Its score is the probability of the first."""
    checkpoint = open_checkpoint(path, headless=True)
    assert checkpoint.gguf
    framing = framing_from_gguf(checkpoint.tokenizer)
    network = Decoder(checkpoint, options)
    if pooling != _RANK:
        head = Head((_POOLING.get(pooling, "lasttoken"),), network.width, normalizes=True)
        return Parts(network, head, framing, network.trained_length)
    classifier = checkpoint.gguf.tensors.get(_YES_AND_NO)
    if classifier is None or classifier.rows != 2:
        raise ModelError(f"{path} is a reranker, and lacks a tensor {_YES_AND_NO!r} of two rows")
    head = network.logit_difference(classifier, 0, 1)
    head.steps.append(ow.sigmoid)
    template = Fields(checkpoint.gguf.metadata, path).text("tokenizer.chat_template.rerank")
    return Parts(network, head, framing, network.trained_length, rerank_pairs(checkpoint.tokenizer, template))


def _bert(file: GGUF, architecture: str, pooling: int, options: Options) -> tuple[Bert, Head | None]:
    """With its classifier, if it is a reranker."""
    config = config_from_gguf(file, architecture)
    weights = read_weights(file.path, file.tensors, config, options)
    network = Bert(config, weights, options.fallback)
    hidden, output = config.family.classifier
    head = None
    if pooling == _RANK or (pooling == 0 and f"{output}.weight" in weights):
        has_hidden = f"{hidden}.weight" in weights
        head = network.classifier(weights, (hidden if has_hidden else None, output))
        if not has_hidden:
            warn(
                f"{file.path} lacks the classifier's hidden layer, which llama.cpp's converter drops from BERT. "
                "Its scores are llama.cpp's, and not the original model's: load the safetensors for those"
            )
    weights.finish((f"{hidden}.",))
    return network, head
