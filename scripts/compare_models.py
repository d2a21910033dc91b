"""Time whole models through both front ends, beside ONNX Runtime and PyTorch, in turns, and compare their results.

    python scripts/compare_models.py --threads 2 --models resnet-50 minilm --run onnxruntime ow.onnx
    python scripts/compare_models.py --threads 2 --run eager ow.torch
    python scripts/compare_models.py --device cuda --dtype float16 --batch 1 32 --models resnet-50 bert vit \\
        --run inductor ow.torch

The models have their published shapes and random or `--pretrained` weights, and the ONNX files are exports of them.
`--onnx-file` gives another instead.
A pass over "minilm" is 16 batches of 5 to 128 tokens, and over any other model it is one batch.
Each figure is the median of the rounds. It exits with 1 if a result differs from eager PyTorch's in float32.
"""

import argparse
import copy
import ctypes
import io
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf

import opwright as ow
from opwright.frontends.torch import backend

LENGTHS = (12, 128, 5, 31, 18, 64, 9, 23, 45, 7, 96, 15, 27, 11, 52, 20)
#: The largest error that passes, as a part of the result's norm.
TOLERANCES = {"float32": 1e-3, "float16": 3e-2}
#: Long enough for the threads of the one before to stop spinning.
PAUSE = 0.06


def images(batch, side=224):
    return [{"pixel_values": torch.randn(batch, 3, side, side)}]


def tokens(batch, lengths=(128,), names=("input_ids",)):
    return [{name: torch.randint(1000, (batch, length)) for name in names} for length in lengths]


def sentences(batch, lengths=(128,)):
    """Each sentence of a batch but the first ends in some padding."""
    feeds = tokens(batch, lengths)
    for feed, length in zip(feeds, lengths):
        used = torch.linspace(length, length // 2 + 1, batch)
        feed["attention_mask"] = (torch.arange(length) < used[:, None]).long()
        feed["token_type_ids"] = torch.zeros_like(feed["input_ids"])
    return feeds


def sounds(batch):
    return [{"input_values": torch.randn(batch, 48_000)}]


class Model(NamedTuple):
    kind: str
    #: Gives the inputs of one pass, for a batch size.
    inputs: Callable
    #: Where the published configuration differs from the default one.
    config: dict | None = None
    #: The name of its published weights.
    source: str | None = None

    def build(self, pretrained):
        kind = getattr(hf, self.kind)
        if pretrained and self.source:
            return kind.from_pretrained(
                self.source, **{k: v for k, v in (self.config or {}).items() if k == "use_cache"}
            )
        return kind(kind.config_class(**self.config or {}))


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
DETR = {"backbone_config": hf.ResNetConfig(out_features=["stage4"])}
T5_SMALL = {"use_cache": False, "dense_act_fn": "relu"}
EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
MODELS = {
    "resnet-50": Model("ResNetForImageClassification", images, {"num_labels": 1000}, "microsoft/resnet-50"),
    "vit": Model("ViTModel", images, None, "google/vit-base-patch16-224"),
    "detr": Model("DetrModel", partial(images, side=416), DETR),
    "bert": Model("BertModel", sentences, None, "google-bert/bert-base-uncased"),
    "gpt2": Model("GPT2Model", tokens, {"use_cache": False}, "openai-community/gpt2"),
    "t5-small": Model(
        "T5Model", partial(tokens, names=("input_ids", "decoder_input_ids")), T5_SMALL, "google-t5/t5-small"
    ),
    "wav2vec2": Model("Wav2Vec2Model", sounds, None, "facebook/wav2vec2-base-960h"),
    "minilm": Model("BertModel", partial(sentences, lengths=LENGTHS), MINILM, "sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert": Model("DistilBertModel", tokens),
    "mobilenet": Model("MobileNetV2Model", images),
    "efficientnet": Model("EfficientNetModel", images, EFFICIENTNET_B0),
    "convnext": Model("ConvNextModel", images, {"layer_scale_init_value": 0.5}),
}
PYTORCH_MODELS = ["resnet-50", "vit", "detr", "bert", "gpt2", "t5-small", "wav2vec2"]


class FirstOutput(torch.nn.Module):
    """A model that takes its inputs in order, and gives one tensor."""

    def __init__(self, model, names):
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)))[0]


def calibrate(model, feed):
    """Give each batch norm its input's statistics. With the initial ones, a deep network's activations vanish."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_parameters()
        norm.bias.fill_(1.0)  # around zero, each ReLU of a random network would magnify rounding errors
        norm.train().momentum = 1.0
    if norms:
        model(*feed.values())
    model.eval()


class Workload:
    def __init__(self, name, batch, options):
        torch.manual_seed(0)
        model = MODELS[name]
        self.feeds = model.inputs(batch)
        self.model = FirstOutput(model.build(options.pretrained), list(self.feeds[0])).eval()
        if not (options.pretrained and model.source):
            calibrate(self.model, self.feeds[0])
        self.options = options
        self.onnx_file = cache(self._export)

    def _export(self):
        if self.options.onnx_file:
            return self.options.onnx_file
        names = self.model.names
        axes = {name: {0: "batch", 1: "length"} for name in names} if self.feeds[1:] else None
        file = io.BytesIO()
        inputs = tuple(self.feeds[0].values())
        torch.onnx.export(self.model, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
        return file.getvalue()

    def by_torch(self, place, compiler=lambda model: model, dtype=None):
        """A function that makes one pass."""
        dtype = getattr(torch, dtype or self.options.dtype)

        def moved(x):
            layout = torch.channels_last if x.ndim == 4 and place == "cuda" else torch.preserve_format
            return x.to(place, dtype if x.is_floating_point() else None, memory_format=layout)

        as_it_is = (place, dtype) == ("cpu", torch.float32)
        model = compiler(self.model if as_it_is else copy.deepcopy(self.model)._apply(moved))
        feeds = [[moved(x) for x in feed.values()] for feed in self.feeds]
        if feeds[1:]:  # a CUDA graph writes its next result over the last
            return lambda: [model(*feed).clone() for feed in feeds]
        return lambda: [model(*feeds[0])]

    def by_session(self, session):
        feeds = [{name: x.numpy() for name, x in feed.items()} for feed in self.feeds]
        return lambda: [session.run(None, feed)[0] for feed in feeds]


def peer_place(options):
    return "cpu" if options.device == "cpu" or not torch.cuda.is_available() else "cuda"


def eager(work, options):
    return work.by_torch(peer_place(options))


def inductor(work, options):
    place = peer_place(options)
    return work.by_torch(place, partial(torch.compile, mode="reduce-overhead" if place == "cuda" else None))


def ow_torch(work, options):
    shares = options.device in ("cpu", "cuda")
    settings = {"fallback": False} | ({} if shares else {"device": options.device})
    return work.by_torch(options.device if shares else "cpu", partial(torch.compile, backend=backend, options=settings))


def onnx_runtime(work, options):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    return work.by_session(onnxruntime.InferenceSession(work.onnx_file(), settings, ["CPUExecutionProvider"]))


def in_half(file):
    """A model converted by ONNX Runtime's own tool. It still takes and gives float32."""
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load_from_string(file) if isinstance(file, bytes) else onnx.load(file))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.topological_sort()
    return model.model.SerializeToString()


@cache
def webgpu_device():
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name())


def webgpu(work, options):
    """ONNX Runtime's provider for Vulkan GPUs, from the package onnxruntime-ep-webgpu."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.add_provider_for_devices([webgpu_device()], {})
    file = in_half(work.onnx_file()) if options.dtype == "float16" else work.onnx_file()
    return work.by_session(onnxruntime.InferenceSession(file, settings))


def ow_onnx(work, options):
    half = {"dtype": "float16"} if options.dtype == "float16" else {}
    return work.by_session(ow.onnx.InferenceSession(work.onnx_file(), device=options.device, **half))


CONTENDERS = {
    "eager": eager,
    "inductor": inductor,
    "ow.torch": ow_torch,
    "onnxruntime": onnx_runtime,
    "webgpu": webgpu,
    "ow.onnx": ow_onnx,
}


def arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", default="cpu", help="PyTorch is on CUDA for any device but the CPU, and ONNX Runtime on the CPU")
    add("--dtype", choices=TOLERANCES, default="float32")
    add("--threads", type=int, help="CPU threads, for all")
    add("--models", nargs="+", choices=MODELS, default=PYTORCH_MODELS)
    add("--batch", nargs="+", type=int, default=[1])
    add("--run", nargs="+", choices=CONTENDERS, default=["eager", "ow.torch"], help="speeds are relative to the first")
    add("--warm-up", type=int, default=20, help="passes, in which CUDA graphs are recorded and weights are frozen")
    add("--pretrained", action="store_true", help="download the weights, for the models that name some")
    add("--rounds", type=int, default=7)
    add("--onnx-file", help="with one model and only ONNX contenders; results are then compared with the first's")
    return parser.parse_args(argv)


def timed(function, count=1):
    """The seconds of one pass, and its results."""
    start = time.perf_counter()
    for _ in range(count):
        results = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count, results


def as_array(results):
    return np.concatenate([torch.as_tensor(x).float().cpu().numpy().ravel() for x in results])


def compare(work, options):
    """For each contender: the median seconds of a pass, those of loading and the first pass, and the error."""
    expected = None if options.onnx_file else as_array(work.by_torch(peer_place(options), dtype="float32")())
    if {"onnxruntime", "ow.onnx"} & set(options.run):
        work.onnx_file()
    passes, counts, firsts, errors = {}, {}, {}, {}
    for name in options.run:
        start = time.perf_counter()
        passes[name] = CONTENDERS[name](work, options)
        timed(passes[name])
        firsts[name] = time.perf_counter() - start
        timed(passes[name], options.warm_up)
        seconds, results = timed(passes[name])
        counts[name] = max(1, round(0.1 / seconds))
        expected = as_array(results) if expected is None else expected
        errors[name] = np.linalg.norm(as_array(results) - expected) / np.linalg.norm(expected)
    samples = {name: [] for name in passes}
    for _ in range(options.rounds):
        for name, function in passes.items():
            time.sleep(PAUSE)
            timed(function)
            samples[name].append(timed(function, counts[name])[0])
    return {name: (statistics.median(samples[name]), firsts[name], errors[name]) for name in passes}


def keep_freed_memory():
    """Else glibc gives PyTorch's large tensors back to the system, and each call pays for their page faults."""
    with suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


@torch.no_grad()
def main():
    options = arguments()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    if options.threads:
        torch.set_num_threads(options.threads)
        ow.set_threads(options.threads)
    speeds = {name: [] for name in options.run}
    wrong = False
    print(f"{'model':10} {'batch':>5} {'':12} {'ms':>9} {'speed':>6} {'first call, s':>14} {'error':>8}")
    for model in options.models:
        for batch in options.batch:
            torch.compiler.reset()
            found = compare(Workload(model, batch, options), options)
            for name, (seconds, first, error) in found.items():
                speeds[name].append(speed := found[options.run[0]][0] / seconds)
                wrong |= not error <= TOLERANCES[options.dtype]
                print(
                    f"{model:10} {batch:5} {name:12} {seconds * 1e3:9.2f} {speed:6.2f} {first:14.1f} {error:8.1e}",
                    flush=True,
                )
    for name in options.run[1:]:
        print(f"{name}: {statistics.geometric_mean(speeds[name]):.2f} x {options.run[0]} in geometric mean")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
