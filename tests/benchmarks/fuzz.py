"""Coverage-guided fuzzing of our parsers. Needs `pip install atheris`.

    python -m tests.benchmarks.fuzz duration|target|csv|cells|sum|json|swf|slurm [SECONDS]

Any text must give either a sound result or an `InputError`. The input of a finding is printed,
and saved in the system's folder for temporary files.
"""

import argparse
import re
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["issue_sim", "dateutil"]):
    from issue_sim.errors import MAX_DURATION_NS, InputError
    from issue_sim.history.replay import replay
    from issue_sim.inputs.tables import read_table
    from issue_sim.inputs.tables.sheet import csv_sheet, objects_sheet, swf_sheet
    from issue_sim.model.files import json_items, parse_duration, parse_rate
    from issue_sim.planning.targets import parse_target

from issue_sim import simulate
from issue_sim.history.records import Ending


def duration(text):
    with suppress(InputError):
        assert 0 < parse_rate(text) < float("inf")
    ns = parse_duration(text)
    assert type(ns) is int and 0 <= ns <= MAX_DURATION_NS
    assert parse_duration(f"{ns}ns") == ns


def target(text):
    parsed = parse_target(text)
    assert 0 <= parsed.limit < float("inf")
    assert parsed.statistic in ("mean", "max", "shed") or 0 < float(parsed.statistic[1:]) <= 100
    assert parse_target(parsed.text) == parsed


def table(text, sheet_of=csv_sheet, **columns):
    sheet = sheet_of(text, columns)
    sheet.notes.clear()  # They count lines that are not among its rows.
    history = read_table(sheet, "fuzz")
    durations = history.jobs.duration[history.jobs.ending != Ending.NO_WORK]
    counts = (re.match(r"(\d+) rows? left out", note) for note in history.notes)
    accounted = len(durations) + sum(int(count[1]) for count in counts if count)
    assert accounted == len(sheet) or "_[" in text, "a row was dropped unreported"
    assert all(0 <= duration <= MAX_DURATION_NS for duration in durations)
    if len(durations) < 100:
        unbounded = replay(history).with_slots(dict.fromkeys(history.pools))
        assert all(trace.status == "succeeded" for trace in simulate(unbounded))


def formula(text):
    roles = ("duration", "queued", "slots", "spend.x")
    columns = dict(zip(roles, text.split("|"), strict=False))
    table("a,b-c,at,t (ms)\n1,2.5,2024-01-01,7\n0,,2024-01-02,1e9\n", **columns)


def objects(text):
    table(text, lambda text, chosen: objects_sheet(json_items(text), chosen))


def cells(text):
    """Under a fixed header, so that the effort goes into dates and numbers."""
    table(f"start|end|duration|queued|slots|name\n{'|'.join([*text.split('|'), *[''] * 4][:5])}|a")


CAMPAIGNS = {
    "sum": (formula, ["0.5+2*a-b-c/3|at+t (ms)|a*2|1e3*a"]),
    "json": (
        objects,
        ['[{"id":1,"jobs":[{"name":"a","needs":[],"start":1,"end":2.5,"pool":{"name":"p"}}]}]'],
    ),
    "swf": (
        lambda text: table(text, swf_sheet),
        ["; MaxProcs: 4\n; UnixStartTime: 1000000000\n1 0 1 9 2 -1 -1 2 -1 -1 1 1 1 1 1 1 -1 -1\n"],
    ),
    "slurm": (
        lambda text: table(f"JobID|JobName|State|Submit|Start|End|Elapsed|AllocTRES\n{text}"),
        [
            "1|a|FAILED|0|5|9|00:04|cpu=2,mem=1G\n1_[2-4:2]|a|b|CANCELLED|0|None|7|0|\n1.0|c||1|1|2|1|"
        ],
    ),
    "cells": (
        cells,
        ["13/01/24 1:00 PM UTC|14 Jan 2024 2:00 GMT+1|1,5|3", "20240101|1704110400|1h||1 000"],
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
            check(re.sub("\r\n?|\0", "\n", data.decode(errors="ignore")))  # as files are read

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
