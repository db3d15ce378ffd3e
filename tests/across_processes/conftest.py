import shutil
import threading

import pytest

from issue_runtime.redis import lessor
from tests.across_processes.local_redis import LocalRedis


def forget_shared_ports():
    """Else their threads would go on calling a server that has gone, to tell it of charges."""
    for each in list(lessor._lessors):
        with each._changed:
            each._account.__init__(lease=0.1)
            each._seconds = 0.01
            each._changed.notify_all()
    for thread in threading.enumerate():
        if thread.name == "issue-redis":
            thread.join()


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
def name(request):
    """A port's name that no other test has."""
    return request.node.name
