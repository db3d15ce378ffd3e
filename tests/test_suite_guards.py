"""The guards that watch the whole suite can fail."""

import os
import subprocess
import sys

from tests.shared_data import ROOT

SINS = """
import asyncio, pytest, warnings

@pytest.mark.skipif(True, reason="needs the program ninja")
def test_lacks_a_program():
    pass

def test_lacks_data():
    pytest.skip("needs the ninja logs in a folder 'shared'")

def test_warns():
    warnings.warn("any warning")

async def test_leaks_a_task():
    asyncio.ensure_future(asyncio.Event().wait())

async def test_retrieves_nothing():
    asyncio.get_running_loop().create_future().set_exception(ValueError())

async def test_is_clean():
    await asyncio.sleep(0)
"""


def test_a_warning_a_leak_an_unretrieved_exception_and_a_missing_program_each_fail(tmp_path):
    (tmp_path / "test_sins.py").write_text(SINS)
    options = ["-c", "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider", "-rfE"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path / "test_sins.py"]
    env = {**os.environ, "REQUIRED_PROGRAMS": "ninja"}
    report = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True).stdout
    blamed = {
        line.split("::")[1].split()[0]
        for line in report.splitlines()
        if line.startswith(("FAILED", "ERROR ")) and "::" in line
    }
    assert blamed == {
        "test_warns",
        "test_leaks_a_task",
        "test_retrieves_nothing",
        "test_lacks_a_program",
    }
