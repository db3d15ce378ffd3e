"""Lines of a trace file that are cut down or damaged."""

import json

from issue_spec import Trace

REQUIRED_OF_A_RUN = ["format", "started_ns", "wall_ns", "status", "primary", "issued", "settled"]
REQUIRED_OF_A_RUN += ["prepared", "committed", "compensated"]
REQUIRED_OF_AN_OP = ["status", "port", "deps", "ready_ns", "issued_ns", "settled_ns"]


def minimal(trace):
    """The trace with only the required keys."""
    line = trace.to_dict()
    ops = {name: {key: op[key] for key in REQUIRED_OF_AN_OP} for name, op in line["ops"].items()}
    ports = {name: {"slots": port["slots"]} for name, port in line["ports"].items()}
    run = {key: line[key] for key in REQUIRED_OF_A_RUN}
    if any(it.compensate and not it.compensate.ok for it in trace.effects):
        # With no `effects` to tell of them, compensations that failed are listed with the rest.
        keys = [f"{it.op}#{it.request}" for it in reversed(trace.effects) if it.compensate]
        run["compensated"] = keys
    return Trace.from_dict({**run, "ports": ports, "ops": ops})


def edited(line, edits):
    """A copy with values replaced at places such as "ops.a.attempts.0.ended_ns"."""
    line = json.loads(json.dumps(line))
    for place, value in edits.items():
        *way, last = [int(key) if key.isdigit() else key for key in place.split(".")]
        holder = line
        for key in way:
            holder = holder[key]
        holder[last] = value
    return line
