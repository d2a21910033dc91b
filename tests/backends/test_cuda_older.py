"""Older NVIDIA cards and drivers: what compiles for them, what is called on them, and what their users are told."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import nvidia_driver
import pytest

from opwright.backends.cuda.cards import Card
from opwright.backends.cuda.requirements import Packages, problem

HERE = Path(__file__).parent
#: Where scripts/setup-cuda12 puts that extra's packages.
CUDA_12 = Path(sys.prefix, "cuda12")

GTX_780, GTX_1080, V100 = ("GeForce GTX 780", 35), ("GeForce GTX 1080", 61), ("Tesla V100", 70)
RTX_3090, H100, RTX_5090 = ("GeForce RTX 3090", 86), ("H100", 90), ("GeForce RTX 5090", 120)
WITH_12 = Packages(12, (12, 6), frozenset({50, 61, 70, 75, 86, 90}))
WITH_13 = Packages(13, (13, 0), frozenset({75, 86, 90, 120}))
DISPLACED = WITH_13._replace(bindings=12, displaced=True)
NOTHING = "the package cuda-bindings"


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"left out: {what}")


def python(extra, *arguments):
    """Runs Python with that extra's packages. Gives the JSON that it prints last."""
    need(find_spec("cuda"), "the extra [cuda]")
    need(extra != "cuda12" or CUDA_12.is_dir(), "the extra [cuda12], which scripts/setup-cuda12 installs")
    path = [HERE, HERE.parent, *[CUDA_12] * (extra == "cuda12"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), "OPWRIGHT_DEVICE": "cpu"}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def on_driver(tmp_path_factory):
    """Runs code in a process whose NVIDIA driver is the stand-in, `driver`."""
    need(sys.platform == "linux" and shutil.which("cc"), "the stand-in for NVIDIA's driver needs Linux and cc")
    library = nvidia_driver.build(tmp_path_factory.mktemp("driver"))

    def run(extra, version, cards, code):
        start = "import json, sys, nvidia_driver, numpy as np, opwright as ow, opwright.backends\n"
        start += f"driver = nvidia_driver.Driver({str(library)!r}, {version}, {cards})\n"
        end = "\nsys.stdout.flush()\nimport os\nos._exit(0)"  # a finaliser would call a stand-in that is gone
        return python(extra, "-c", start + textwrap.dedent(code) + end)

    return run


def assert_compiles(extent, *architectures):
    report = python("cuda12", HERE / "nvrtc12.py", extent, *architectures)
    assert (report["bindings"], report["nvrtc"][0]) == (12, 12)
    for architecture in architectures:
        templates = {variant.partition(".")[0] for variant in report[str(architecture)]}
        assert templates >= {"gemm_simt", "flash_simt", "qmatvec_gpu", "rows", "fft_gpu", "bitonic_gpu", "map"}


@pytest.mark.long
def test_every_variant_compiles_for_pascal_and_volta():
    assert_compiles("variants", 61, 70)


@pytest.mark.slow
@pytest.mark.parametrize(("extent", "architecture"), [*(("variants", x) for x in (50, 52, 60)), ("sample", 61)])
def test_more_cards_and_more_kernels_compile(extent, architecture):
    assert_compiles(extent, architecture)


@pytest.mark.parametrize(
    ("card", "cuda", "packages", "words"),
    [
        (GTX_1080, (13, 0), WITH_13, ["too old for NVRTC 13.0", "[cuda12]"]),
        (V100, (12, 2), WITH_13, ["too old", "[cuda12]"]),
        (GTX_1080, (13, 0), NOTHING, ["cuda-bindings is missing", "[cuda12]"]),
        (GTX_1080, (13, 0), DISPLACED, ["too old", "loads NVRTC 13"]),
        (GTX_1080, (11, 4), WITH_12, ["only CUDA 11.4", "from 525 to 580", "[cuda12]"]),
        (GTX_780, (11, 4), WITH_12, ["older than Maxwell", "[vulkan]"]),
        (RTX_3090, (12, 8), WITH_13, ["only CUDA 12.8", "580 or later, or", "[cuda12]"]),
        (RTX_3090, (12, 8), WITH_12._replace(bindings=13), ["only CUDA 12.8", "[cuda12]"]),
        (RTX_3090, (11, 8), WITH_12, ["only CUDA 11.8", "580 or later, and", "[cuda]"]),
        (RTX_3090, (12, 8), NOTHING, ["[cuda12]"]),
        (RTX_3090, (13, 0), "NVRTC", ["NVRTC is missing", "[cuda]"]),
        (RTX_5090, (13, 0), WITH_12, ["too new for NVRTC 12.6", "[cuda]"]),
        (RTX_5090, (12, 8), WITH_12, ["too new", "580 or later, and", "[cuda]"]),
        (("A later card", 140), (13, 9), WITH_13, ["too new for NVRTC 13.0", "--upgrade nvidia-cuda-nvrtc"]),
    ],
)
def test_a_card_that_is_ruled_out_is_named_with_the_reason_and_the_remedy(card, cuda, packages, words):
    sentence = problem(Card(0, *card, cuda), packages)
    assert sentence.startswith(f"{card[0]} (sm_{card[1]}) is ruled out: ")
    assert all(word in sentence for word in words), sentence


@pytest.mark.parametrize(
    ("card", "cuda", "packages"),
    [(GTX_1080, (12, 0), WITH_12), (V100, (13, 0), WITH_12), (H100, (12, 2), WITH_12), (RTX_5090, (13, 0), WITH_13)],
)
def test_the_remedy_works(card, cuda, packages):
    assert not problem(Card(0, *card, cuda), packages)


DEVICES = """
    import contextlib, io
    from opwright.cli import main
    ow.backends.BACKENDS = ("cuda", "cpu")
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main(["devices"])
    print(json.dumps(text.getvalue()))
"""


@pytest.mark.parametrize(
    ("extra", "version", "cards", "words"),
    [
        ("cuda", 13000, [GTX_1080, RTX_3090], ["cuda:1", "GTX 1080 (sm_61) is ruled out", "[cuda12]"]),
        ("cuda", 12020, [RTX_3090, V100], ["3090 (sm_86) is ruled out", "580", "V100 (sm_70) is ruled out"]),
        ("cuda", 13010, [], ["lists no card: 580 is the last release for Maxwell"]),
        ("cuda12", 12020, [GTX_1080, GTX_780], ["cuda:0", "CUDA 12.2, NVRTC 12.", "780 (sm_35) is ruled out"]),
    ],
)
def test_devices_says_it(on_driver, extra, version, cards, words):
    text = on_driver(extra, version, cards, DEVICES)
    assert all(word in text for word in words), text


def test_without_the_bindings_the_card_picks_the_extra(on_driver):
    code = "sys.modules['cuda'] = None" + textwrap.dedent(DEVICES)
    text = on_driver("cuda", 13000, [GTX_1080], code)
    assert "GTX 1080 (sm_61) is ruled out: the package cuda-bindings is missing" in text and "[cuda12]" in text


#: It reaches each function of the driver that the back end calls, on a card that has the feature.
WORKOUT = """
    device = ow.device("cuda")
    chain = ow.compile(lambda x, w: ow.softmax(ow.cumsum(ow.linear(x, w), 1).T @ ow.cast(x, "float16")))
    inputs = [ow.tensor(np.ones((1024, 1024), np.float16), device=device) for _ in range(3)]
    assert device.time(lambda: [chain(x, inputs[0]) for x in inputs]) == 0.002
    region, data = inputs[0]._region, np.zeros(2 << 20, np.uint8)
    device.write_from(region, data.size, lambda chunk: None)
    device.read_later(region, data)()
    device.sharing.publish(None)
    device.sharing.settle()
    device.free(device.allocate(64))
    from cuda.bindings.driver import CUdevResourceType, cuCtxGetDevResource  # the stand-in lacks CUDA 12.4's
    np.testing.assert_raises_regex(RuntimeError, "not found", cuCtxGetDevResource, 0, CUdevResourceType(1))
    print(json.dumps({"target": device.target, **driver.calls}))
"""


@pytest.mark.parametrize(("version", "card", "overlaps"), [(12000, GTX_1080, 0), (12000, H100, 0), (12030, H100, 1)])
def test_an_old_driver_has_all_that_is_called(on_driver, version, card, overlaps):
    calls = on_driver("cuda12", version, [card], WORKOUT)
    assert calls["cubin"] and "PTX" not in calls and calls["cuGraphExecKernelNodeSetParams"]
    assert ("cuTensorMapEncodeTiled" in calls) == (card is H100)
    assert ("cuLaunchKernelEx" in calls) == overlaps
    assert "NVRTC 12." in calls["target"]  # which keys the cache of kernels


def test_a_write_keeps_its_bytes_however_late_the_driver_reads_them(on_driver):
    code = """
        device, random = ow.device("cuda"), np.random.default_rng(0)
        sizes = [*[4] * 100, *[60_001] * 300, *[700_001] * 30, 2 << 20, 1, (2 << 20) + 1, 0, 5]
        wanted = random.integers(256, size=sum(sizes), dtype=np.uint8)
        memory, start, waits = device.allocate(wanted.size), 0, []
        for size in sizes:
            device.write((memory, start), data := wanted[start : start + size].copy())
            data[:] = 0
            start += size
            waits.append(driver.calls["waits"])
        device.read((memory, 0), found := np.empty_like(wanted))
        print(json.dumps([int((found != wanted).sum()), waits[99], waits[399]]))
    """
    wrong, waits_for_small_writes, waits_for_18_megabytes = on_driver("cuda", 13000, [H100], code)
    assert wrong == 0 and waits_for_small_writes == 0 and waits_for_18_megabytes < 10
