import pytest
from faults.rig import Node, proxied

from support.disks import Disk


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory, s3):
    with proxied(s3) as proxy, Node(tmp_path_factory.mktemp("node"), proxy) as node:
        yield node.start("--gpus", 0)


@pytest.fixture
def node(shared_node):
    """A running node in the smallest tier, which the tests of a module share."""
    yield shared_node
    shared_node.proxy.calm()
    for reader in shared_node.readers:
        reader.kill()
    assert shared_node.times_served() == 1, "the worker died"


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk") as disk:
        yield disk


@pytest.fixture
def own_node(tmp_path, s3):
    """A node for one test, which starts it."""
    with proxied(s3) as proxy, Node(tmp_path / "node", proxy) as node:
        yield node
