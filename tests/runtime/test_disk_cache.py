"""The kernel cache costs time at worst. A new twin of the CPU has loaded nothing, as a new process has."""

import os

import pytest

import opwright as ow
from opwright.runtime import disk_cache

SCRIPT = """
    import os
    GAIN = int(os.environ["GAIN"])
    print(ow.compile(lambda x: ow.lang.elementwise(lambda v: v * GAIN, x, dtype="int64"))(ow.tensor(7)).item())
"""


@pytest.fixture
def compilations(twin, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE", str(tmp_path))

    def count():
        device, units = twin(), []
        device.compile = lambda kernels: units.append(kernels) or ow.device("cpu").compile(kernels)
        assert (ow.tensor([1.0, 2.0], device=device) * 3).numpy().tolist() == [3, 6]
        return len(units)

    return count


@pytest.mark.parametrize("pattern", ["*.bin", "*.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"\xff" + data[1:]])
def test_damage_is_repaired(compilations, tmp_path, pattern, damage):
    assert (compilations(), compilations()) == (1, 0)
    for path in tmp_path.rglob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    assert (compilations(), compilations()) == (1, 0)


@pytest.mark.parametrize("call", ["os.mkdir", "os.open", "os.replace"])
def test_a_cache_that_cannot_be_written(compilations, tmp_path, monkeypatch, call):
    def refuse(*args, **kwargs):
        raise PermissionError("read-only")  # permissions would not stop root

    with monkeypatch.context() as patch:
        patch.setattr(call, refuse)
        assert (compilations(), compilations()) == (1, 1)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_size_is_capped(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 100_000)
    (foreign := tmp_path / "kernels" / "linux").mkdir(parents=True)
    (foreign / "image.bin").write_bytes(bytes(500_000))
    (old := tmp_path / "kernels" / ("0" * 32)).mkdir()
    for number in range(20):
        (old / f"{number}.bin").write_bytes(bytes(10_000))
    assert (compilations(), compilations()) == (1, 0)
    assert len(list(old.iterdir())) == 5 and (foreign / "image.bin").exists()


def test_kernels_in_use_outlast_newer_ones(compilations, tmp_path, monkeypatch):
    assert compilations() == 1
    for path in tmp_path.glob("kernels/*/*"):
        os.utime(path, (1, 1))
    (unused := tmp_path / "kernels" / ("0" * 32)).mkdir()
    for number in range(20):
        (unused / f"{number}.bin").write_bytes(bytes(10_000))
        os.utime(unused / f"{number}.bin", (2, 2))
    assert compilations() == 0
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 100_000)
    disk_cache._prune()
    assert compilations() == 0 and len(list(unused.iterdir())) < 5


def test_a_full_disk_and_a_file_in_the_folders_place(python, tmp_path):
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)); print((ow.tensor(7) * 3).item())"
    (tmp_path / "file").touch()
    for process in [python(script, OPWRIGHT_CACHE=tmp_path / name) for name in ("full", "file")]:
        assert process.communicate() == ("21\n", "")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["file"]


def test_processes_fill_a_cache_with_units_that_overlap(python, tmp_path):
    """A kernel is then in several binaries, and a later process loads them all."""
    script = """
        import os
        names, x = os.environ["NAMES"].split(), np.arange(1, 9, dtype=np.float32)
        results = ow.compile(lambda x: [getattr(ow, name)(x) for name in names])(x)
        print(all(np.allclose(found, getattr(np, name)(x)) for name, found in zip(names, results)))
    """

    def together(*lists, **more):
        started = [python(script, NAMES=names, OPWRIGHT_CACHE=tmp_path, **more) for names in lists]
        return [process.communicate() for process in started]

    assert together("exp sin sqrt", "log sin exp") == [("True\n", "")] * 2
    assert together("sqrt log sin exp", OPWRIGHT_DEBUG=1) == [("True\n", "")]


def test_processes_share_a_cache_and_see_a_changed_global(python, tmp_path):
    def start(gain):
        return python(SCRIPT, GAIN=gain, OPWRIGHT_CACHE=tmp_path, OPWRIGHT_DEBUG=1)

    assert [each.communicate()[0] for each in [start(2), start(2)]] == ["14\n"] * 2
    warm, changed = (each.communicate() for each in [start(2), start(3)])
    assert warm == ("14\n", "")
    assert changed[0] == "21\n" and "compiled" in changed[1]
