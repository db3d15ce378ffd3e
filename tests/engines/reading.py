"""What the tests of all three readers ask of a file."""

import pytest

import issue_sim
from issue_sim.inputs.loading import read_records
from issue_sim.model import ReadOptions


def records_of(path, workflow=None):
    return read_records(path, ReadOptions(workflow=workflow))


def deps_of(run):
    return {task.name: set(task.deps) for task in run.tasks}


def played(path, workflow=None, **slots):
    """The traces of the replay at these sizes."""
    return list(issue_sim.simulate(issue_sim.load(path, workflow=workflow).with_slots(slots)))


def order_of(trace):
    return sorted(trace.ops, key=lambda label: trace.ops[label].attempts[0].issued_ns)


def notes_of(path, workflow=None):
    replay = issue_sim.load(path, workflow=workflow).replay
    return " ".join(map(str, (*replay.left_out, *replay.notes)))


def refusal(path, workflow=None):
    with pytest.raises(issue_sim.InputError) as caught:
        issue_sim.load(path, workflow=workflow)
    return str(caught.value)
