"""Records whose truth is known, because a model or a formula made them."""

import json
import tomllib
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import issue_sim
from issue_sim.model import parse_duration

S = 10**9
MONDAY = datetime(2024, 3, 4, tzinfo=UTC)


def op(duration=1, port="p", **keys):
    return {"port": port, "duration": duration, **keys}


def lognormal(p50, p95):
    return {"dist": "lognormal", "p50": p50, "p95": p95}


def simulated(ops, slots=4, seed=0, **keys):
    model = issue_sim.from_dict({"ports": {"p": {"slots": slots}}, "ops": ops, **keys})
    return issue_sim.simulate(model, seed)


def one_after_another(traces):
    started_ns = 0
    for trace in traces:
        yield replace(trace, started_ns=started_ns)
        started_ns += trace.wall_ns


def repeated(ops, runs, **keys):
    return list(one_after_another(simulated(ops, seed=seed, **keys)[0] for seed in range(runs)))


def fitted(records, **options):
    """The fit, whose file must say just what its keys do."""
    fit = issue_sim.fit(records, **options)
    assert tomllib.loads(fit.toml) == fit.keys
    return fit


def is_recorded(fit):
    return "recorded" in fit.keys


def seconds(written):
    return parse_duration(written) / S


def wall(model, **slots):
    return issue_sim.simulate(model.with_slots(slots))[0].wall_ns / S


def table(path, rows, header="run,task,deps,start,end"):
    """A task table. Floats in the rows are seconds from a Monday's midnight."""

    def cell(value):
        return (MONDAY + timedelta(seconds=value)).isoformat() if type(value) is float else value

    path.write_text("\n".join([header, *(",".join(str(cell(v)) for v in row) for row in rows)]))
    return path


def instance(path, width, makespan, cores=4, gigabytes=0.0, runtime=10):
    """A WfFormat instance: `width` like tasks that each read a file, and one that joins them."""
    names = [f"work_{n:05}" for n in range(width)]
    tasks = [{"id": name, "inputFiles": ["data"]} for name in names]
    tasks.append({"id": "join", "parents": names})
    files = [{"id": "data", "sizeInBytes": round(gigabytes * 10**9)}]
    execution = {
        "makespanInSeconds": makespan,
        "machines": [{"cpu": {"coreCount": cores}}],
        "tasks": [{"id": task["id"], "runtimeInSeconds": runtime} for task in tasks],
    }
    workflow = {"specification": {"tasks": tasks, "files": files}, "execution": execution}
    path.write_text(json.dumps({"name": "forkjoin", "workflow": workflow}))
    return path
