"""Coverage-guided fuzzing of our parsers. Needs `pip install atheris`.

    python -m tests.benchmarks.fuzz duration|target|csv|cells [SECONDS]

Any text must give either a sound result or an `InputError`. The input of a finding is printed,
and saved in the system's folder for temporary files.
"""

import argparse
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["issue_sim", "dateutil"]):
    from issue_sim.errors import InputError
    from issue_sim.inputs.tables import read_table
    from issue_sim.inputs.tables.sheet import read_sheet
    from issue_sim.model import ReadOptions, draw, parse_duration, replay
    from issue_sim.model.durations import parse_rate
    from issue_sim.model.limits import MAX_DURATION_NS
    from issue_sim.planning.targets import parse_target

from issue_sim.backends.simulator import play


def duration(text):
    with suppress(InputError):
        assert 0 < parse_rate(text) < float("inf")
    ns = parse_duration(text)
    assert type(ns) is int and 0 <= ns <= MAX_DURATION_NS
    assert parse_duration(f"{ns}ns") == ns


def target(text):
    parsed = parse_target(text)
    assert 0 <= parsed.limit < float("inf")
    assert parsed.statistic in ("mean", "max") or 0 < float(parsed.statistic[1:]) <= 100
    assert parse_target(parsed.text) == parsed


def table(text):
    records = read_table(text, "fuzz", ReadOptions())
    tasks = [task for run in records.runs for task in run.tasks]
    left_out = sum(len(each.lines) for each in records.left_out)
    assert len(tasks) + left_out == len(read_sheet(text, {}).rows), "a row was dropped unreported"
    assert all(0 <= task.duration_ns <= MAX_DURATION_NS for task in tasks)
    unbounded = replay(records).with_slots({task.pool: None for task in tasks})
    assert all(trace.status == "succeeded" for trace in play(draw(unbounded)))


def cells(text):
    """Under a fixed header, so that the effort goes into dates and numbers."""
    table(f"start|end|duration|queued|slots|name\n{'|'.join([*text.split('|'), *[''] * 4][:5])}|a")


CAMPAIGNS = {
    "cells": (
        cells,
        ["13/01/24 1:00 PM|14 Jan 2024 2:00 GMT+1|1,5|3", "9:00|1704110400|1h|20240101|1.000"],
    ),
    "duration": (duration, ["1h30m", "1.5e3 ms", "1 day, 2:03:04.5", "P1DT2H3.5S", "3 per 5 min"]),
    "target": (target, ["p95<=20m", "web: mean < 1:30:00", "p99.9<=PT1H", "median=<1.5e3ms"]),
    "csv": (
        table,
        [
            "task,duration (m:ss),deps,pool,slots\na,1:30,,x,2\nb,\"1,234.5\",['a'],X,1\nTotal,3\n",
            "Title\nid;name;seconds;needs;input bytes\n;;[ms]\n1;a;1,5;;1.000\n2;b;1.234;1;2 000\n",
            "run,name,queued,start,end,state\n1,a,3,13/01/24 1:00 PM,14/01/24 2:00,failed\n",
            "name,stage,start,end,wait\na,s,2024-01-01T10:00Z,1 Jan 2024 12:00 GMT+1,2\n"
            "a,t,1704110400,20240101T130000+0000,\n",
            "run\tjob\tstart\tend\tduration\tpool size\n1\ta\t9:00\t45000.5\t3\t2\n2\ta\t\t5\t1h\n",
        ],
    ),
}
# The fuzzer cannot see into a regular expression, so it is told what they look for.
WORDS = [
    *("e999", "e-999", "99999999999", "0", ".000", ",000", ":59", ":99", "nan", "inf", "-"),
    *("ns", "min", "w", " days, ", "PT", "/h", "<=", "p100", "max", " (days)", " (h:mm)"),
    *("0001-01-01", "9999-12-31", "31.02.24", "1-2-3", " Feb ", "T24:00", "+99:99", " IST", " am"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaign", choices=CAMPAIGNS)
    parser.add_argument("seconds", type=int, nargs="?", default=120)
    arguments = parser.parse_args()
    check, seeds = CAMPAIGNS[arguments.campaign]

    def one_input(data):
        with suppress(InputError):
            check(data.decode(errors="ignore"))

    # libFuzzer ends the process itself, so the corpus cannot be a folder that cleans up after it.
    corpus = Path(tempfile.mkdtemp(prefix="issue-fuzz-"))
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_text(seed, encoding="utf-8")
    (corpus / "words").write_text("".join(f'"{word}"\n' for word in WORDS), encoding="utf-8")
    warnings.simplefilter("error")
    flags = [f"-max_total_time={arguments.seconds}", "-max_len=400", "-timeout=10", "-seed=1"]
    flags += ["-len_control=0", f"-dict={corpus / 'words'}"]
    atheris.Setup([sys.argv[0], *flags, f"-artifact_prefix={corpus}/", str(corpus)], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
