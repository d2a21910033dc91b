"""Counts, reservations and the choice of a GPU, on described clusters and devices."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("ray.data")

import ray

from opwright import backends
from opwright.errors import ArgumentError, DeviceError
from opwright.ray.placement import Placement, plan


@pytest.fixture
def planned(monkeypatch):
    def planned(nodes, actors=None, backend=None, threads=None, beside_tasks=False):
        dead = {"Alive": False, "Resources": {"CPU": 1.0, "GPU": 8.0}}
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "nodes", lambda: [dead, *({"Alive": True, "Resources": node} for node in nodes)])
        return plan("actors", actors, backend, threads, beside_tasks)

    return planned


@pytest.fixture
def claimed(monkeypatch):
    def claimed(number, backend, *kinds):
        devices = tuple(SimpleNamespace(backend=backend, kind=kind, index=index) for index, kind in enumerate(kinds))
        context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": [number]})
        monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
        monkeypatch.setitem(backends._found, backend, backends.Status(devices))
        monkeypatch.setenv("OPWRIGHT_DEVICE", backend)
        for device in devices:
            device.name = f"{backend}:{device.index}"
        return Placement(1, None).claim().name

    return claimed


def test_each_gpu_gets_an_actor(planned):
    placement = planned([{"CPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 1}])
    assert (placement.actors, placement.resources) == (3, {"num_cpus": 0, "num_gpus": 1})


def test_a_cluster_that_has_no_gpu_yet_can_be_asked_for_some(planned):
    placement = planned([{"CPU": 4}], actors=2, backend="cuda")
    assert (placement.actors, placement.resources["num_gpus"]) == (2, 1)
    with pytest.raises(ArgumentError, match="device is 'cuda', but Ray counts no GPU"):
        planned([{"CPU": 4}], backend="cuda")


@pytest.mark.parametrize(
    ("arguments", "actors", "threads"), [({}, 2, 8), ({"actors": 3}, 3, 4), ({"threads": 2}, 2, 2)]
)
def test_actors_on_the_cpu_share_the_smallest_nodes_cores(planned, arguments, actors, threads):
    placement = planned([{}, {"CPU": 8, "GPU": 1}, {"CPU": 12}], backend="cpu", **arguments)
    assert (placement.actors, placement.threads) == (actors, threads)
    assert placement.resources == {"num_cpus": threads, "num_gpus": 0}


@pytest.mark.parametrize("cores", [1, 2, 3, 4, 8, 12, 64])
def test_a_stage_leaves_a_core_free_on_the_last_node_alive(planned, cores):
    for actors in range(1, 20):
        reserved = planned([{"CPU": cores}] * 3, actors, beside_tasks=True).cores
        fitting = min(actors, cores // reserved) if reserved else actors
        assert cores - fitting * reserved >= 1


def test_a_driver_that_hides_the_other_gpus_gives_its_only_one(claimed):
    assert claimed("3", "cuda", "gpu") == "cuda:0"


def test_rays_number_picks_among_the_gpus_that_a_driver_lists(claimed):
    assert [claimed(number, "vulkan", "integrated", "gpu", "gpu", "software") for number in "01"] == [
        "vulkan:1",
        "vulkan:2",
    ]


@pytest.mark.parametrize("number", ["2", "GPU-5f1c"])
def test_a_gpu_that_cannot_be_told_from_the_others_is_refused(claimed, number):
    with pytest.raises(DeviceError, match=f"GPU {number}, which is not the number of one"):
        claimed(number, "vulkan", "gpu", "gpu")


def test_an_actor_with_a_gpu_never_moves_to_the_cpu(claimed):
    with pytest.raises(DeviceError, match="its default device is the CPU"):
        claimed("0", "cpu", "cpu")


def test_without_ray_the_import_names_the_extra():
    code = "import sys; sys.modules['ray'] = None; import opwright.ray"
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "MissingLibraryError: running on Ray needs opwright[ray]" in last_line and "pip install" in last_line
