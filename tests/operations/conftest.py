import pytest
from operations.rig import Listener, Node, Origin

from support.disks import Disk


@pytest.fixture(scope="session")
def _shared(tmp_path_factory, s3):
    root = tmp_path_factory.mktemp("operations")
    with Origin(s3, root) as origin, Node(root / "node", origin) as node:
        yield node.start("--gpus", 0)


@pytest.fixture
def node(_shared):
    """A running node that tests share. Each finds its cache empty and its origin calm."""
    yield _shared
    _shared.remote.proxy.calm()
    _shared.empty()


@pytest.fixture
def origin(s3, tmp_path):
    with Origin(s3, tmp_path) as origin:
        yield origin


@pytest.fixture
def own_node(tmp_path, origin):
    """A node for one test, which starts it."""
    with Node(tmp_path / "node", origin) as node:
        yield node


@pytest.fixture
def listener(node):
    listener = Listener(node)
    yield listener
    listener.process.kill()


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk") as disk:
        yield disk
