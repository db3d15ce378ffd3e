import json
import re
import subprocess
import sys
from pathlib import Path

import issue_runtime
from tests.shared_data import ROOT

PROBES = sorted(Path(__file__).parent.glob("typing_probe*.py"))
WRONG = {
    (probe.name, number)
    for probe in PROBES
    for number, line in enumerate(probe.read_text("utf-8").splitlines(), 1)
    if line.endswith("# wrong")
}


def output_of(*command):
    arguments = [sys.executable, "-m", *command, *PROBES]
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=False).stdout


def test_mypy_objects_to_the_wrong_lines_only(tmp_path):
    output = output_of("mypy", "--cache-dir", tmp_path, "--disable-error-code", "empty-body")
    places = re.findall(r"(\w+\.py):(\d+): error", output)
    assert {(name, int(line)) for name, line in places} == WRONG, output


def test_pyright_objects_to_the_wrong_lines_only():
    output = output_of("pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [one for one in json.loads(output)["generalDiagnostics"] if one["severity"] == "error"]
    places = {(Path(one["file"]).name, one["range"]["start"]["line"] + 1) for one in errors}
    assert places == WRONG, output


def test_a_step_can_be_made_with_its_types_named():
    assert issue_runtime.Step[int, None](print).do is print
