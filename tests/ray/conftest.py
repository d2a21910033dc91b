import os
import tempfile

import pytest

# Ray reads these when it is imported, and its processes inherit them.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: else Ray swaps 127.0.0.1 for the machine's address
}


@pytest.fixture(scope="module", autouse=True)
def no_api_server():
    """Even with the dashboard and usage statistics off, that process of Ray's calls the clouds' metadata addresses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        yield


@pytest.fixture(scope="module")
def running_cluster(no_api_server):
    from local_cluster import LocalCluster

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.setenv("RAY_TMPDIR", folder)  # pytest's own folders are too long for the path of a socket
        cluster = LocalCluster()
        yield cluster
        cluster.shutdown()


@pytest.fixture
def cluster(running_cluster):
    """A head that runs no model, and two workers."""
    running_cluster.replace_lost_workers()
    return running_cluster


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    from models.tiny import write_model

    return write_model(tmp_path_factory.mktemp("language"), num_hidden_layers=1, max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from models.tiny_encoders import write_encoder

    return write_encoder(tmp_path_factory.mktemp("encoder"), "bert", num_hidden_layers=1)
