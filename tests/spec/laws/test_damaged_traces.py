"""Whatever is changed in a trace, it is refused or judged, and never crashes the laws."""

import json
import random
from contextlib import suppress

from issue_spec import Trace, TraceError, check_traces
from tests.spec.every_key import SAMPLES
from tests.spec.trace_lines import edited

VALUES = [None, 0, 1, -1, 7, 10**20, True, False, [], "x", "ask", "llm", "pending", "withdrawn"]


def places(holder, way=""):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield f"{way}{key}"
        if isinstance(value, dict | list):
            yield from places(value, f"{way}{key}.")


def judge_damaged(count, seed=0):
    """Return how many of so many damaged files were readable and broke a law."""
    pick, caught = random.Random(seed), 0
    files = [path.read_text("utf-8").splitlines() for path in SAMPLES]
    for _ in range(count):
        lines = list(map(json.loads, pick.choice(files)))
        number = pick.randrange(len(lines))
        for _ in range(pick.randint(1, 2)):
            place = pick.choice(list(places(lines[number])))
            lines[number] = edited(lines[number], {place: pick.choice(VALUES)})
        with suppress(TraceError):
            caught += bool(check_traces([Trace.from_dict(line) for line in lines]))
    return caught


def test_many_damaged_traces_crash_nothing():
    assert judge_damaged(800) > 20
