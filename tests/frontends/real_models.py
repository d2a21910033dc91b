"""Published ONNX files, and inputs for them. As a script it compares and times them beside ONNX Runtime's CPU provider.

python tests/frontends/real_models.py [NAME ...] [--device cpu] [--threads 2]

Four lengths warm it up. Each new length then runs twice: its *stall* is how much longer the first call takes. Last, the
new lengths run in turns with ONNX Runtime. Kokoro's waveforms differ for the reason that `errors_of_halves` has.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from peer import peer_session

import opwright as ow
from opwright.models.formats.hub import locate_onnx


def sentence(length, rng):
    ids = rng.integers(1000, 20_000, (1, length))
    ids[0, [0, -1]] = 101, 102
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def piper_phonemes(length, rng):
    """With no noise, so that runs can be compared."""
    ids = np.zeros((1, length), np.int64)
    ids[0, ::2] = rng.integers(14, 39, len(ids[0, ::2]))
    ids[0, [0, -1]] = 1, 2
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


def kokoro_phonemes(length, rng):
    ids = rng.integers(43, 69, (1, length))
    ids[0, [0, -1]] = 0
    return {"input_ids": ids, "style": rng.normal(0, 0.1, (1, 256)).astype("f"), "speed": np.ones(1, "f")}


def relative_error(got, expected):
    """In the 2-norm."""
    assert got.shape == expected.shape, f"shape {got.shape} is not {expected.shape}"
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def errors_of_halves(path, feeds, device):
    """For each feed, Kokoro's errors in the spectrum of its source signal, and in what it makes of ONNX Runtime's.

    In silent bins it takes the angle of rounding errors, so no two runtimes give the same waveform. One unit in the
    last place of the style moves ONNX Runtime's own by a fifth.
    """
    model = onnx.load(path)
    (name,) = (node.output[0] for node in model.graph.node if node.op_type == "STFT")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    peer = peer_session(model.SerializeToString())
    expected = [peer.run(None, feed) for feed in feeds]
    del peer
    for node in model.graph.node:
        node.input[:] = ["given" if each == name else each for each in node.input]
    model.graph.input.append(onnx.helper.make_tensor_value_info("given", onnx.TensorProto.FLOAT, [1, "frames", 11, 2]))
    session = ow.onnx.InferenceSession(model, device=device)
    # On the negative real axis, ONNX Runtime's phase is -pi and ours is pi. Just below it, they agree.
    spectra = [np.where(spectrum == 0, np.float32([0, -1e-30]), spectrum) for _, spectrum in expected]
    results = [session.run(None, feed | {"given": spectrum}) for feed, spectrum in zip(feeds, spectra)]
    return [list(map(relative_error, got[::-1], wanted[::-1])) for got, wanted in zip(results, expected)]


class Real(NamedTuple):
    name: str
    feed: Callable
    longest: int


MODELS = {
    "minilm": Real("Xenova/all-MiniLM-L6-v2:onnx/model.onnx", sentence, 128),
    "minilm-int8": Real("Xenova/all-MiniLM-L6-v2:onnx/model_quantized.onnx", sentence, 128),
    "piper": Real("rhasspy/piper-voices:en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", piper_phonemes, 120),
    "kokoro": Real("onnx-community/Kokoro-82M-v1.0-ONNX:onnx/model.onnx", kokoro_phonemes, 40),
}


def timed(clock, work, *arguments, **options):
    start = clock()
    return work(*arguments, **options), clock() - start


def race(name, path, args):
    real, rng = MODELS[name], np.random.default_rng(0)
    clock = time.process_time if args.cpu_time else time.perf_counter
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    options.log_severity_level = 3
    ours, loading = timed(clock, ow.onnx.InferenceSession, path, options, device=args.device, dtype=args.dtype)
    peer, peer_loading = timed(clock, onnxruntime.InferenceSession, path, options, ["CPUExecutionProvider"])
    warming = [real.longest // 2, 8, real.longest, real.longest // 4]
    new = rng.choice([each for each in range(8, real.longest) if each not in warming], args.lengths, replace=False)
    first, *_ = (timed(clock, ours.run, None, real.feed(length, rng))[1] for length in warming)
    feeds = [real.feed(length, rng) for length in new]
    stalls = [timed(clock, ours.run, None, feed)[1] - timed(clock, ours.run, None, feed)[1] for feed in feeds]
    totals, results = ([], []), {}
    for _ in range(args.rounds):
        for session, times in zip((ours, peer), totals):
            time.sleep(0.1)  # until the other side's threads have stopped spinning
            results[session], seconds = timed(clock, lambda run: [run(None, feed)[0] for feed in feeds], session.run)
            times.append(seconds / len(feeds) * 1e3)
    our, their = map(statistics.median, totals)
    print(
        f"{name} on {ours.device}: load {loading:.2f} s (ONNX Runtime {peer_loading:.2f} s), first call {first:.2f} s"
    )
    print(f"  {our:.2f} ms a call, ONNX Runtime {their:.2f} ms, {their / our:.2f} x")
    print(f"  longest stall {max(stalls) * 1e3:.0f} ms, {sum(each > 0.05 for each in stalls)} of {len(new)} over 50 ms")
    print(f"  largest relative error {max(map(relative_error, results[ours], results[peer])):.1e}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)} (default: all)")
    add("--device", default="cpu")
    add("--dtype")
    add("--threads", type=int, default=2, help="CPU threads, for both sides")
    add("--lengths", type=int, default=12, help="how many are timed")
    add("--rounds", type=int, default=3)
    add("--cpu-time", action="store_true", help="the process's CPU time, for a busy machine; use with --threads 1")
    args = parser.parse_args()
    for name in args.names or MODELS:
        race(name, locate_onnx(MODELS[name].name), args)


if __name__ == "__main__":
    main()
