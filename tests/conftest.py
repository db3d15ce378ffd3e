"""What the whole suite has: seeded properties, common fixtures, and checks that nothing leaks."""

import asyncio
import json
import logging
import os

import pytest
from hypothesis import HealthCheck, settings
from pytest_asyncio import is_async_test
from typer.testing import CliRunner

from tests.shared_data import SHARED

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the recorded data in a folder 'shared' beside the checkout")
    return SHARED


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Calls `issue-sim` in this process, in an empty folder, and checks its exit code."""
    from issue_sim.cli.app import app  # The tests of the spec and the runtime do without it.

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("issue_sim.measure.cores", lambda: 1)

    def call(*arguments, exits=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exits, result.output
        if exits == 2:
            assert not result.stdout
            return result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return call


@pytest.fixture
def cluster():
    """Dask with two workers on loopback. It does not retry work that kills its worker."""
    dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
    ):
        yield cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs the programs that it lists in REQUIRED_PROGRAMS, so a skip for one fails."""
    report = yield
    reason = report.longrepr[2] if report.skipped and isinstance(report.longrepr, tuple) else ""
    programs = os.environ.get("REQUIRED_PROGRAMS", "").split()
    if "'shared'" not in reason and any(program in reason for program in programs):
        report.outcome, report.longrepr = "failed", f"{reason}, which is required here"
    return report


class Complaints(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


@pytest.fixture(autouse=True)
def no_complaint_from_asyncio():
    """asyncio only logs a task destroyed while pending, or an exception that nobody retrieved."""
    complaints = Complaints()
    logging.getLogger("asyncio").addHandler(complaints)
    yield
    logging.getLogger("asyncio").removeHandler(complaints)
    assert not complaints.messages


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Fail an async test that leaves a task behind, before its loop is torn down."""
    result = yield
    if is_async_test(pyfuncitem):
        runner = pyfuncitem._request.getfixturevalue("_function_scoped_runner")
        assert not asyncio.all_tasks(runner.get_loop()), "the test leaked a task"
    return result
