"""Each transcript in this folder breaks just the laws that it lists after `|`, at those times.

Some violations can be known only from `(all runs)` of a port, or on a `(virtual)` clock. So each
transcript is also judged as if runs were missing, and as if its clock were real.
"""

import re
from itertools import product
from pathlib import Path

import pytest

from issue_spec import check_traces
from tests.spec.laws.log import ORIGIN, Log

FILES = sorted(Path(__file__).parent.glob("*.txt"))


def found_in(traces, complete):
    for each in check_traces(traces, complete=complete):
        time = traces[each.run].started_ns - ORIGIN + each.at_ns
        message = re.sub(r"0\.(\d+) s", lambda it: f"{int(it[1].ljust(9, '0'))} ns", each.message)
        yield time, f"{each.rule} {each.op}: {message}"


def listed_in(transcript, clock, complete):
    for line in transcript.splitlines():
        if at := re.match(r"\d+", line):
            time = int(at[0])
        text = line.partition("|")[2].strip()
        is_unknown = "(all runs)" in text and not complete
        if text and not is_unknown and (clock == "virtual" or "(virtual)" not in text):
            yield time, text.replace(" (all runs)", "").replace(" (virtual)", "")


def cases():
    for file in FILES:
        for case in file.read_text("utf-8").split("\n\n"):
            title, _, transcript = case.partition("\n")
            yield pytest.param(transcript, id=f"{file.stem}:{title.removeprefix('#')}")


@pytest.mark.parametrize("transcript", list(cases()))
def test_just_these_laws_are_broken(transcript):
    log = Log(transcript)
    for clock, complete in product(("virtual", "real"), (True, False)):
        found = sorted(found_in(log.traces(clock), complete))
        assert found == sorted(listed_in(transcript, clock, complete)), (clock, complete)
