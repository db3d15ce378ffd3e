"""Installed outside the checkout, from a wheel or a git URL, the runtime and the command work."""

import json
import shutil
import subprocess
import sys
from os import environ

import pytest

from tests.shared_data import ROOT

PROGRAM = """
import asyncio, issue_runtime as issue
outcome = asyncio.run(issue.retire({"a": issue.op(lambda ctx: 7, port=issue.OPEN)}))
print(outcome["a"].unwrap(), issue.__file__)
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel(folder):
    output(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs git and a checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_works(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")  # CI tests a compiled install apart.
    site = tmp_path / "site"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    output(sys.executable, "-m", "pip", *install, source(tmp_path))
    outside = {"cwd": tmp_path, "env": {**environ, "PYTHONPATH": str(site)}}

    assert output(sys.executable, "-c", PROGRAM, **outside).startswith(f"7 {site}")
    assert output(site / "bin" / "issue-sim", "--version", **outside).endswith(", pure Python\n")
    (tmp_path / "one.toml").write_text('[ops.a]\nport = "open"\nduration = "2s"\n')
    command = [site / "bin" / "issue-sim", "run", "one.toml", "--json", "--html", "one.html"]
    assert json.loads(output(*command, **outside))["wall"]["mean"] == 2
    assert (tmp_path / "one.html").stat().st_size
    assert len(list(site.glob("issue_*/py.typed"))) == 3
    assert (site / "issue_runtime" / "redis" / "limits.lua").exists()
