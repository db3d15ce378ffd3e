"""The keys of a whole model, from its workloads' runs."""

from collections.abc import Mapping

from issue_sim.fitting.document import Noted, Table, about, as_name
from issue_sim.fitting.evidence import Evidence
from issue_sim.fitting.graphs.workloads import Cohort, about_shape
from issue_sim.fitting.keys.arrivals import arrivals_of, share_ports
from issue_sim.fitting.keys.op_keys import Context, op_keys
from issue_sim.fitting.keys.port_keys import port_keys
from issue_sim.fitting.keys.run_keys import deadline_keys, large_keys, run_keys, tenant_keys
from issue_sim.fitting.keys.whole_runs import as_wholes
from issue_sim.fitting.records.observed import in_order, latest_ports
from issue_sim.measure.formatting import some_of


def model_keys(
    evidence: Evidence, cohorts: Mapping[str, Cohort], inner: Mapping[str, Cohort], notes: list[str]
) -> Table:
    """The cohorts that arrive, and the `inner` ones, go by the names of their workloads.

    What is left out is added to `notes`.
    """
    staging_ns = evidence.overheads.staging_ns_per_gb
    overhead_ns = max(evidence.overheads.by_pool.values(), default=0)
    described = [
        run
        for each in (inner, cohorts)
        for run in in_order(run for cohort in each.values() for run in cohort.describes)
    ]
    ports = latest_ports(described)
    runs = {name: cohort.runs for name, cohort in cohorts.items()}
    arrivals = dict(zip(runs, arrivals_of(runs, overhead_ns, notes), strict=True))
    owners = {run: name for name, cohort in inner.items() for run in cohort.runs}
    context = Context(ports, bool(staging_ns), owners, {})
    large = large_keys(list(runs.values()))
    findings: dict[str, list[str]] = {}
    workloads = {}
    for name, cohort in {**cohorts, **inner}.items():
        keys, own, families, finding = as_wholes(cohort.describes, cohort.outline.families)
        if finding:
            findings.setdefault(finding, []).append(name)
        keys |= run_keys(own, notes) | deadline_keys(own, notes, inner=name in inner)
        if name in cohorts:
            keys |= tenant_keys(cohort.runs, large, notes) | arrivals[name]
        workloads[name] = keys | {"ops": {f.label: op_keys(f, own, context) for f in families}}
        notes += about_shape(name, cohort)
    notes += (f"In {some_of(names)}, durations {found}." for found, names in findings.items())
    notes += (f"{remark}: {some_of(labels)}." for remark, labels in context.remarks.items())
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
