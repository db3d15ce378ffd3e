"""The keys of a whole model, from its workloads' runs."""

from collections.abc import Mapping, Sequence
from statistics import median

from issue_sim.fitting.arrivals import arrivals_of, share_ports
from issue_sim.fitting.distributions import distribution_of
from issue_sim.fitting.document import Noted, Table, about, as_name
from issue_sim.fitting.evidence import Evidence
from issue_sim.fitting.observed import ObservedRun, commonest, in_order, latest_ports
from issue_sim.fitting.op_keys import Remarks, op_keys
from issue_sim.fitting.port_keys import port_keys
from issue_sim.fitting.remarks import about_shape, some_of
from issue_sim.fitting.whole_runs import Whole, as_wholes
from issue_sim.fitting.workloads import Cohort
from issue_sim.measure import formatting
from issue_sim.model.script import PortScript


def model_keys(evidence: Evidence, cohorts: Mapping[str, Cohort], notes: list[str]) -> Table:
    """`cohorts` go by the names of their workloads. What is left out is added to `notes`."""
    staging_ns = evidence.overheads.staging_ns_per_gb
    overhead_ns = max(evidence.overheads.by_pool.values(), default=0)
    described = in_order(run for cohort in cohorts.values() for run in cohort.describes)
    ports = latest_ports(described)
    runs = {name: cohort.runs for name, cohort in cohorts.items()}
    arrivals = arrivals_of(runs, overhead_ns, notes)
    remarks: Remarks = {}
    findings: dict[str, list[str]] = {}
    workloads = {}
    for (name, cohort), arriving in zip(cohorts.items(), arrivals, strict=True):
        whole = as_wholes(cohort.describes, cohort.outline.families)
        if whole.finding:
            findings.setdefault(whole.finding, []).append(name)
        workloads[name] = _workload(whole, ports, bool(staging_ns), remarks, notes) | arriving
        notes += about_shape(name, cohort)
    notes += (f"In {some_of(names)}, durations {found}." for found, names in findings.items())
    notes += (f"{remark}: {some_of(labels)}." for remark, labels in remarks.items())
    if resized := [
        p for p in ports if any(r.ports.get(p, ports[p]) != ports[p] for r in described)
    ]:
        notes.append(
            f"Sizes or rates differed between runs, and are the last run's: {some_of(resized)}."
        )

    document: Table = {"name": next(iter(cohorts)) if len(cohorts) == 1 else as_name(evidence.name)}
    if staging_ns:
        comment = "the engine's time to bring in `input_bytes`, one task at a time"
        document["staging_per_gb"] = Noted(about(staging_ns), comment)
    if tables := port_keys(ports, evidence, share_ports(list(runs.values()))):
        document["ports"] = tables
    return document | (workloads.popitem()[1] if len(workloads) == 1 else {"workloads": workloads})


def _workload(
    whole: Whole,
    ports: Mapping[str, PortScript],
    staged: bool,
    remarks: Remarks,
    notes: list[str],
) -> Table:
    keys, runs, families, _ = whole
    if commonest(run.on_fault for run in runs) == "halt":
        keys["on_fault"] = "halt"
    if window := commonest(run.window for run in runs):
        keys["window"] = window
    keys |= _deadline(runs, notes)
    if suspensions := [ns for run in runs for ns in run.suspensions_ns]:
        keys["pause_for"] = distribution_of(suspensions).written(about)
        if commonest(run.abandoned for run in runs if run.suspensions_ns):
            keys["on_pause"] = "abandon"
    return keys | {"ops": {f.label: op_keys(f, runs, ports, staged, remarks) for f in families}}


def _deadline(runs: Sequence[ObservedRun], notes: list[str]) -> Table:
    """Aborts that all came at one time, which no other run outlasted."""
    aborts = [run.aborted_ns for run in runs if run.aborted_ns is not None]
    if not aborts:
        return {}
    others = [run.wall_ns or 0 for run in runs if run.aborted_ns is None]
    if len(aborts) > 1 and max([*aborts, *others]) <= 1.1 * min(aborts):
        comment = f"{len(aborts):,} of {len(runs):,} runs were aborted then"
        return {"abort_at": Noted(about(median(aborts)), comment)}
    notes.append(
        f"Left out: the aborts of {formatting.counted(len(aborts), 'run')}, at no set time."
    )
    return {}
