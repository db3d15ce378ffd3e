import shutil

import pytest

from issue_runtime import redis as shared
from tests.across_processes.local_redis import LocalRedis


def forget_shared_ports():
    """Else their threads would go on calling a server that has gone, to tell it of charges."""
    for link in list(shared._links.values()):
        with link._changed:
            link._busy.clear()
            link._changed.notify_all()


def serving(folder):
    if not shutil.which("redis-server"):
        pytest.skip("needs the program redis-server")
    with LocalRedis(folder) as server:
        yield server
        forget_shared_ports()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("redis"))


@pytest.fixture
def own_server(tmp_path):
    """For a test that stops it."""
    yield from serving(tmp_path)


@pytest.fixture
def replica(own_server, tmp_path):
    (tmp_path / "replica").mkdir()
    with LocalRedis(tmp_path / "replica") as replica:
        replica.follow(own_server)
        yield replica
        forget_shared_ports()


@pytest.fixture
def name(request):
    """A port's name that no other test has."""
    return request.node.name
