"""What the tests of all readers ask of a file."""

import csv
import io
import re
from types import SimpleNamespace

import pytest

import issue_sim
from issue_sim.history.records import UNKNOWN, Ending
from issue_sim.inputs.loading import read_history
from issue_sim.model.files import ReadOptions
from issue_spec.machine.graph import Labeller

S = 10**9
MINUTE = 60 * S


def records_of(source, workflow=None, **options):
    """The history as plain objects. A job's times count from its run's start."""
    history = read_history(source, ReadOptions.of(workflow=workflow, **options))
    runs = [_run(history, number) for number in range(len(history.runs))]
    return SimpleNamespace(runs=runs, pools=history.pools, notes=history.notes)


def _run(history, number):
    jobs, runs, labeller = history.jobs, history.runs, Labeller()
    rows = range(*history.first_jobs[number : number + 2])
    labels = {row: labeller.take(jobs.name.at(row)) for row in rows}

    def known(time, origin=0):
        return None if time == UNKNOWN else int(time - origin)

    tasks = [
        SimpleNamespace(
            name=labels[row],
            kind=jobs.kind.at(row),
            pool=jobs.pool.at(row),
            other_pools=history.other_pools.get(row, ()),
            deps={labels[dep] for dep in history.deps[1, history.deps[0] == row]},
            ending=Ending(jobs.ending[row]).name.lower(),
            spend={unit: amounts[row] for unit, amounts in history.spend.items()},
            **{c: getattr(jobs, c)[row] for c in ("duration", "claim", "priority", "input_bytes")},
            **{
                column: known(getattr(jobs, column)[row], runs.start[number])
                for column in ("queued", "eligible", "started", "ended")
            },
        )
        for row in rows
    ]
    words = {column: getattr(runs, column).at(number) for column in ("title", "workload", "key")}
    start = None if history.alone else int(runs.start[number])
    return SimpleNamespace(**words, tasks=tasks, start=start, wall=known(runs.wall[number]))


def deps_of(run):
    return {task.name: task.deps for task in run.tasks}


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def tasks(records):
    return [task for run in records.runs for task in run.tasks]


def seconds(records):
    return [task.duration / S for task in tasks(records)]


def noted(result, words):
    return any(words in note for note in result.notes)


def reasons(records):
    """The first lines that were left out, by reason."""
    found = (
        re.search(r"left out: (.*) \((?:line|row)s? ([\d, ]+)", each) for each in records.notes
    )
    return {each[1]: tuple(map(int, re.findall(r"\d+", each[2]))) for each in found if each}


def played(path, workflow=None, **slots):
    """The traces of the replay at these sizes."""
    return list(issue_sim.simulate(issue_sim.load(path, workflow=workflow).with_slots(slots)))


def order_of(trace):
    ops = (label for label, op in trace.ops.items() if op.port != "open")
    return sorted(ops, key=lambda label: trace.ops[label].attempts[0].issued_ns)


def notes_of(path, workflow=None):
    return " ".join(records_of(path, workflow).notes)


def refusal(path, workflow=None, **options):
    with pytest.raises(issue_sim.InputError) as caught:
        issue_sim.load(path, workflow=workflow, **options)
    return str(caught.value)
