"""How many actors hold a model, what each reserves, and the device that it then uses."""

import math
from dataclasses import dataclass
from typing import Any

import ray

from opwright import Device, backends
from opwright.errors import DeviceError, require


@dataclass(frozen=True)
class Placement:
    """The driver plans it, and each actor calls `claim`."""

    actors: int
    #: A back end's name, or None for the best one on the actor's node.
    backend: str | None
    #: For an actor on the CPU: the threads that it runs, and the cores that it reserves.
    threads: int = 0
    cores: float = 0

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.cores, "num_gpus": 0 if self.backend == "cpu" else 1}

    def claim(self) -> Device:
        """The device that Ray has reserved for this actor."""
        if self.backend != "cpu":
            return _assigned_gpu(self.backend)
        backends.set_threads(self.threads)
        return backends.find_device("cpu")


def plan(name: str, actors: int | None, backend: str | None, threads: int | None, beside_tasks: bool) -> Placement:
    """An actor for each GPU, or else for each node. `name` is the caller's word for `actors`.

    `beside_tasks` leaves room for the tasks that read and write a data set.
    """
    _require_count(name, actors)
    _require_count("threads", threads)
    known = backend is None or (isinstance(backend, str) and backend in backends.BACKENDS)
    choices = ", ".join(backends.BACKENDS)
    require(known, f"device must be one of {choices}, and is {backend!r}: Ray chooses which GPU each actor gets")
    if not ray.is_initialized():
        ray.init()  # as Ray Data and Ray Serve would
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if backend == "cpu" or (backend is None and not gpus):
        return _on_cpus([int(node.get("CPU", 0)) for node in nodes], actors, threads, beside_tasks)
    require(actors or gpus, f"device is {backend!r}, but Ray counts no GPU: start its nodes with --num-gpus")
    return Placement(actors or gpus, backend)


def _on_cpus(node_cores: list[int], actors: int | None, threads: int | None, beside_tasks: bool) -> Placement:
    cores = [count for count in node_cores if count] or [1]  # a cluster that autoscales may have no worker yet
    actors = actors or len(cores)
    on_each_node = math.ceil(actors / len(cores))
    threads = threads or max(min(cores) // on_each_node, 1)
    return Placement(actors, "cpu", threads, _leaving_a_core(threads, cores) if beside_tasks else threads)


def _leaving_a_core(threads: int, node_cores: list[int]) -> float:
    """A reservation that cannot fill a node, even when a dead node's actors move there. That would hang the job."""
    cores = threads - 1
    if cores and all(count % cores for count in node_cores):
        return cores
    # A sliver is enough to keep the actor off a head that has no cores. A node of one core cannot spare even that.
    return 0.01 if max(node_cores) > 1 else 0


def _assigned_gpu(backend: str | None) -> Device:
    """Ray hides a node's other GPUs from CUDA and Level Zero. Vulkan lists them all, so Ray's number picks one."""
    number = ray.get_runtime_context().get_accelerator_ids()["GPU"][0]
    best = backends.find_device(backend)
    if best.backend == "cpu":
        raise DeviceError(
            f"Ray gave this actor GPU {number}, but its default device is the CPU: "
            "see what `opwright devices` says on that node, or pass device='cpu'"
        )
    listed = [device for device in backends.status(best.backend).devices if device.kind == best.kind]
    if len(listed) == 1:
        return best
    if not number.isdecimal() or int(number) >= len(listed):
        raise DeviceError(f"Ray gave this actor GPU {number}, which is not the number of one of {listed}")
    return listed[int(number)]


def _require_count(name: str, value: object) -> None:
    valid = value is None or (type(value) is int and value > 0)
    require(valid, f"{name} must be a positive integer, and is {value!r}")
