"""From recorded runs to a model file."""

from collections.abc import Iterable, Mapping
from os import PathLike

from issue_sim.backends.garbage import collected_rarely
from issue_sim.errors import InputError
from issue_sim.fitting.checks.agreement import agreement_of, simulated
from issue_sim.fitting.checks.checking import checks_of
from issue_sim.fitting.checks.history_replay import Replay
from issue_sim.fitting.checks.remarks import about_checks, about_overload, doubts, in_words
from issue_sim.fitting.document import as_name, as_toml, plain
from issue_sim.fitting.evidence import Evidence, evidence_in
from issue_sim.fitting.graphs.workloads import Cohort, cohorts_of
from issue_sim.fitting.keys.model_keys import model_keys
from issue_sim.fitting.records.observed import ObservedRun
from issue_sim.fitting.records.reading import Record, read_history
from issue_sim.fitting.results import Fit
from issue_sim.measure import formatting
from issue_sim.model import ReadOptions, from_dict
from issue_sim.model.parts import OPEN
from issue_spec.machine.graph import Labeller


@collected_rarely()
def fit(
    records: Record | Iterable[Record],
    *,
    every_op: bool = False,
    seed: int = 0,
    replications: int | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    workflow: str | PathLike[str] | None = None,
) -> Fit:
    """A model of recorded runs: traces, or the paths of trace files, instances or task tables.

    Like ops are gathered into one, unless `every_op` is set. `seed` and `replications` are for the
    simulations that are set beside the records, and the rest are as for `load`.
    Raises `InputError` or `TraceError`.
    """
    history = read_history(records, ReadOptions.of(encoding, columns, date_order, workflow))
    notes = history.notes
    evidence = evidence_in(history)
    named, inner = _workloads(evidence, notes, every_op)
    document = model_keys(evidence, named, inner, notes)
    keys = plain(document)
    try:
        model = from_dict(keys)
    except InputError as error:
        raise InputError(f"no model can hold these runs: {error}") from None
    recorded = {name: _stands_for(cohort) for name, cohort in named.items()}
    ends = simulated(model, seed, replications)
    agreement = tuple(agreement_of(model, ends, recorded))
    replay = Replay(model, evidence, recorded)

    checks = tuple(checks_of(model, ends, replay, evidence, seed, replications))
    notes += about_overload(model, replay.overloaded(model))
    notes += doubts(evidence.runs, agreement)
    notes += about_checks(checks, replay.recorded_mean)
    notes = list(dict.fromkeys(notes))
    heading = [
        f"Made by `issue-sim fit` from {formatting.counted(len(evidence.runs), 'recorded run')}.",
        *map(in_words, agreement),
        *(f"- {note}" for note in notes),
    ]
    return Fit(
        model, as_toml(heading, document), keys, len(evidence.runs), agreement, tuple(notes), checks
    )


def _workloads(
    evidence: Evidence, notes: list[str], every_op: bool
) -> tuple[dict[str, Cohort], dict[str, Cohort]]:
    """By name, those that arrive and those that run inside ops."""
    staged, labeller = bool(evidence.overheads.staging_ns_per_gb), Labeller()
    levels: list[dict[str, Cohort]] = []
    runs = evidence.runs
    while runs:  # A graph that runs inside itself is another workload at each depth.
        cohorts = list(cohorts_of(runs, notes, staged=staged, every_op=every_op))
        only = not levels and len(cohorts) == 1
        names = (c.runs[0].name or (evidence.name if only else _last_label(c)) for c in cohorts)
        levels.append(dict(zip(map(labeller.take, map(as_name, names)), cohorts, strict=True)))
        runs = [run for cohort in cohorts for outer in cohort.runs for run in outer.inner]
    return levels[0], {name: cohort for level in levels[1:] for name, cohort in level.items()}


def _last_label(cohort: Cohort) -> str:
    """What a graph with no name goes by: its last op that needs a slot, or else its last."""
    families = cohort.outline.families
    return ([each for each in families if each.first.port != OPEN] or families)[-1].label


def _stands_for(cohort: Cohort) -> list[ObservedRun]:
    """Runs with no clock in common may be of any size, and only like ones can be compared."""
    return cohort.describes if cohort.runs[0].started_ns is None else cohort.runs
