"""A Ray cluster on loopback, whose workers can be killed."""

import time
from contextlib import suppress

import ray
from ray.cluster_utils import Cluster

#: Ray would ask a cloud about any TPU that it found.
_NODE = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}}
#: A dead node is noticed in seconds, and no worker is started before it is needed.
_SYSTEM = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "enable_worker_prestart": False}
_SYSTEM |= {"enable_metrics_collection": False}


class LocalCluster(Cluster):
    def __init__(self):
        head = _NODE | {"num_cpus": 0, "include_dashboard": False, "no_monitor": True, "_system_config": _SYSTEM}
        super().__init__(initialize_head=True, head_node_args=head, enable_token_auth=False)
        ray.init(self.address, _node_ip_address="127.0.0.1")

    def replace_lost_workers(self):
        while len(self.worker_nodes) < 2:
            self.add_node(num_cpus=2, **_NODE)
        self.wait_for_nodes()

    def kill_worker(self, node_id):
        (node,) = [node for node in self.worker_nodes if node.node_id == node_id]
        self.remove_node(node, allow_graceful=False)

    def listening_addresses(self):
        import psutil  # Ray brings a copy

        addresses = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                addresses |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
        return {address.removeprefix("::ffff:") for address in addresses}

    def shutdown(self):
        ray.shutdown()
        super().shutdown()


def wait_until(condition):
    """The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result
