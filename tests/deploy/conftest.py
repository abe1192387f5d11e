import pytest

from .control_plane import control_plane
from .kubelet import running_kubelet


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def kubelet(cluster, tmp_path):
    with running_kubelet(cluster, tmp_path / "kubelet") as kubelet:
        yield kubelet
