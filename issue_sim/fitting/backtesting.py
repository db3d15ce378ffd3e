"""Each recorded run, predicted after calibrating on the others only."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike

from issue_sim.backends.garbage import collected_rarely
from issue_sim.errors import InputError
from issue_sim.fitting.records.from_traces import observed_in_traces
from issue_sim.fitting.records.observed import ObservedRun
from issue_sim.fitting.records.pools import inferred_sizes, use_of_unsized_pools, with_sizes
from issue_sim.fitting.records.reading import Record, read_history
from issue_sim.fitting.replays import Sizes, replay_traces, sizes_of
from issue_sim.fitting.results import Backtest, Prediction
from issue_sim.fitting.timing.overheads import OtherEngine, Overheads, launch_overheads
from issue_sim.measure.formatting import counted, listed, some_of
from issue_sim.model import ReadOptions, RecordedRun
from issue_sim.model.recorded import about_unfinished, with_drawn_durations
from issue_spec.limits import NS_PER_SECOND

# Every calibration is followed by a replay of all runs, since they may have shared their ports.
MOST_LEFT_OUT_SINGLY = 100
FOLDS = 10


@collected_rarely()
def backtest(
    records: Record | Iterable[Record],
    *,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    workflow: str | PathLike[str] | None = None,
) -> Backtest:
    """Play each run's own task times, with overheads that were fitted to the other runs.

    `records` are traces, or the paths of trace files, WfFormat instances or task tables.
    """
    history = read_history(records, ReadOptions.of(encoding, columns, date_order, workflow))
    notes = history.notes
    if history.traces:
        observed = observed_in_traces(history.traces, notes)
        predictions, sizes = dict(_of_traces(observed)), list(map(sizes_of, observed))
    else:
        predictions = dict(_of_tasks(history.runs, notes))
        sizes = [history.runs[index].pools for index in predictions]
    runs = tuple(predictions[index] for index in sorted(predictions))
    if len(runs) > MOST_LEFT_OUT_SINGLY:
        notes.append(f"Each run was left out together with every {FOLDS}th other one.")
    elif len(runs) == 2:
        notes.append("Each prediction rests on one run, which cannot show how much runs vary.")
    if outside := [run for run in runs if run.outside]:
        ports = listed(dict.fromkeys(port for run in outside for port in run.outside))
        notes.append(
            f"For {counted(len(outside), 'run')} the prediction leaves the recorded range:"
            f" the other runs never had so many slots, or so few, on {ports}."
        )
    return Backtest(runs, tuple(notes), _scope(sizes))


def _scope(sizes: Iterable[Sizes]) -> str:
    ranges = _ranges(sizes)
    if varied := [port for port, (least, most) in ranges.items() if least < most]:
        return (
            f"This tests the recorded sizes of {some_of(varied)}, with each run's own task times."
            " It does not test whether tasks take longer at another size."
        )
    return (
        "This tests only the size that it was fitted on, since all runs had the same slots. It says"
        " nothing about any other size: to test one, record a run at that size."
    )


def _of_traces(runs: Sequence[ObservedRun]) -> Iterator[tuple[int, Prediction]]:
    replays = replay_traces(runs, {})
    for held_out, others in _folds(range(len(runs))):
        overheads = launch_overheads(runs[index] for index in others)
        walls = replay_traces(runs, overheads) if overheads else replays
        ranges = _ranges(sizes_of(runs[index]) for index in others)
        for index in held_out:
            run = runs[index]
            recorded, predicted, replay = _seconds(run.wall_ns or 0, walls[index], replays[index])
            overhead = {port: overheads.get(port, 0) / NS_PER_SECOND for port in run.ports}
            outside = _outside(sizes_of(run), ranges)
            yield index, Prediction(run.title, recorded, predicted, replay, overhead, 0.0, outside)


def _of_tasks(runs: Sequence[RecordedRun], notes: list[str]) -> Iterator[tuple[int, Prediction]]:
    timed = [index for index, run in enumerate(runs) if run.makespan_ns is not None]
    if not timed or len(timed) == 1 < len(runs):
        raise InputError(
            f"{'only one' if timed else 'no'} run says how long it took, and a backtest needs two;"
            " a task table needs start or end times, and a WfFormat instance its makespan"
        )
    if len(timed) < len(runs):
        untimed = counted(len(runs) - len(timed), "run")
        notes.append(f"Left out: {untimed} whose whole time is not recorded.")
    runs = with_drawn_durations(runs)
    notes += about_unfinished(runs)
    engines: dict[frozenset[tuple[str, int]], OtherEngine] = {}
    for held_out, others in _folds(timed):
        sizes = inferred_sizes(use_of_unsized_pools([runs[index] for index in others]))
        if (key := frozenset(sizes.items())) not in engines:
            engines[key] = OtherEngine(with_sizes(runs, sizes))
        overheads = engines[key].overheads(others)
        walls, replays = engines[key].walls(overheads), engines[key].walls(Overheads({}))
        staging = overheads.staging_ns_per_gb / NS_PER_SECOND
        ranges = _ranges(runs[index].pools for index in others)
        for index in held_out:
            run = runs[index]
            recorded, predicted, replay = _seconds(
                run.makespan_ns or 0, walls[index], replays[index]
            )
            by_port = {pool: overheads.by_pool.get(pool, 0) / NS_PER_SECOND for pool in run.pools}
            outside = _outside(run.pools, ranges)
            yield (
                index,
                Prediction(run.name, recorded, predicted, replay, by_port, staging, outside),
            )
    if inferred := dict.fromkeys(pool for key in engines for pool, _ in sorted(key)):
        notes.append(f"The size of {listed(inferred)} was inferred from the other runs too.")


def _folds(runs: Sequence[int]) -> Iterator[tuple[Sequence[int], list[int]]]:
    """The runs to predict, and those to calibrate on."""
    if len(runs) < 2:
        raise InputError("a backtest predicts each run from the others, so it needs two or more")
    count = len(runs) if len(runs) <= MOST_LEFT_OUT_SINGLY else FOLDS
    for fold in range(count):
        yield runs[fold::count], [run for n, run in enumerate(runs) if n % count != fold]


def _ranges(sizes: Iterable[Sizes]) -> dict[str, tuple[float, float]]:
    observed: dict[str, set[float]] = defaultdict(set)
    for each in sizes:
        for port, slots in each.items():
            observed[port].add(slots or float("inf"))
    return {port: (min(slots), max(slots)) for port, slots in observed.items()}


def _outside(sizes: Sizes, ranges: dict[str, tuple[float, float]]) -> tuple[str, ...]:
    return tuple(
        port
        for port, slots in sizes.items()
        if port not in ranges or not ranges[port][0] <= (slots or float("inf")) <= ranges[port][1]
    )


def _seconds(*times_ns: float) -> list[float]:
    return [float(ns) / NS_PER_SECOND for ns in times_ns]
