"""The model that plays a history again, at any size."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from msgspec import UNSET

from issue_sim.errors import InputError, quoted, unknown
from issue_sim.history import edits
from issue_sim.history.demand import Loop
from issue_sim.history.findings import Findings, walls_in
from issue_sim.history.records import Ending, History, RunSettings
from issue_sim.history.scripts import runs_to_play, with_short_names, with_steps_before
from issue_sim.model import Duration, Floats, Ints, RunScript, Script, is_stream, more_arrivals
from issue_sim.model.building import BYTES_PER_GB
from issue_sim.model.distributions import RandomStream
from issue_sim.model.model import Model, check_traffic, model_file
from issue_sim.model.ports import OPEN, STAGING, PortModel, ports_from, with_built_in_ports
from issue_sim.model.validation import blaming_set, key_path, place_of, read_at, set_keys, validate
from issue_sim.results import Record
from issue_spec.limits import NS_PER_SECOND

_FEW_RUNS = 30  # Over more, the orders that make more slots slower average out.
_SCRIPTS_KEPT = 2
_MOST_POOLS_NOTED = 5
_OF_NAMES = ("ops", "workloads", "ports")
_PLAIN_PORT_KEYS = ("recorded_use", "per_key", "max_pending", "cores", "slot")


def replay(history: History, *, measured: bool = True) -> "Replay":
    """The replay. If not `measured`, it infers nothing from times, and keeps stated sizes."""
    findings = Findings(history, measured)
    ports = with_built_in_ports(findings.ports, {OPEN} & {*history.pools})
    work, loops = findings.work, findings.loops
    return Replay(history.name, ports, (), findings=findings, work=work, loops=loops)


@dataclass(frozen=True, kw_only=True, repr=False)
class Replay(Model):
    """Each recorded run arrives when it did, and each job takes as long as it did."""

    findings: Findings
    work: History  # with the jobs that gave up, with no slowdown, and as keys change it
    loops: Mapping[str | None, Loop]  # by workload, or under None of all runs
    keys: Mapping[str, Any] = field(default_factory=dict, compare=False)  # that have been set
    sized: frozenset[str] = frozenset()  # Any other port of unknown size keeps its recorded waits.
    held: frozenset[str] | None = None  # If set, these ports are the `doubts`.
    also_kept: frozenset[str] = frozenset()  # These keep their recorded waits at any size.
    # Replays of the same work share these.
    scripts: dict[object, Iterable[RunScript]] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        jobs = f"{len(self.work.jobs):,} recorded jobs"
        return f"<Model {self.name!r}: {jobs} on ports {', '.join(self.ports)}>"

    @property
    def history(self) -> History:
        """The history as it was read, before any change."""
        return self.findings.history

    @property
    def doubts(self) -> frozenset[str]:
        """The ports on which jobs are held back although there is room."""
        return self.findings.doubts if self.held is None else self.held

    @property
    def kept(self) -> frozenset[str]:
        """The ports on which each job waits as long as it did."""
        return self.findings.of_unknown_size - self.sized | self.also_kept

    @property
    def record(self) -> Record | None:
        """The recorded run times, beside the replay of the history as it was read."""
        return self.findings.record

    @property
    def staging_ns_per_gb(self) -> int:
        """The time to bring in 10^9 input bytes."""
        return Duration.read_fixed(self.keys.get("staging_per_gb", 0))

    @property
    def starts(self) -> Ints:
        """When each outermost run arrived."""
        return self.work.runs.start[self.work.runs.outer < 0]

    # Playing

    def script(self, seed: int = 0, replication: int = 0) -> Script:
        """The same for every seed."""
        found, scripts = self.findings.ports, self.scripts
        overheads = {
            name: port.overhead_ns
            for name, port in self.ports.items()
            if port.overhead_ns != found.get(name, PortModel()).overhead_ns
        }
        key = (self.kept, self.doubts - self.kept, repr(overheads), self.staging_ns_per_gb)
        if key not in scripts:
            if len(scripts) >= _SCRIPTS_KEPT:
                del scripts[next(iter(scripts))]
            scripts[key] = self._runs(overheads)
        return Script(with_built_in_ports(self.ports, {OPEN}), scripts[key])

    def _runs(self, overheads: Iterable[str]) -> Iterable[RunScript]:
        """The `overheads` of these ports replace the recorded start-up times."""
        work, jobs = self.work, self.work.jobs
        for name in overheads:
            own = jobs.pool.equal(name) & (jobs.ending != Ending.NO_WORK)
            drawn = self.ports[name].overhead.draw_whole(RandomStream("overhead", name), len(jobs))
            work = work.with_cells(own, startup=drawn[own])
        if ns_per_gb := self.staging_ns_per_gb:
            staging = np.rint(jobs.input_bytes * (ns_per_gb / BYTES_PER_GB)).astype(np.int64)
            work = with_steps_before(
                with_short_names(work), staging, STAGING, STAGING, Ending.FINISHED
            )
        return runs_to_play(work, self.kept, self.doubts, self.loops)

    def walls(self) -> Floats:
        """How long each run of the `work` takes, in nanoseconds. One inside another gets NaN."""
        return walls_in(self.script(), len(self.work.runs))

    # Questions

    @cached_property
    def is_random(self) -> bool:
        return False

    @property
    def runs_played(self) -> int:
        return len(self.starts)

    @property
    def ops_played(self) -> float:
        return len(self.work.jobs)

    def _outer_runs(self, workload: str | None) -> Any:
        runs = self.work.runs
        return (runs.outer < 0) & (workload is None or runs.workload.equal(workload))

    def runs_measured(self, workload: str | None = None) -> int:
        return int(self._outer_runs(workload).sum())

    @property
    def runs_per_second(self) -> float | None:
        count, span_ns = self.runs_played, int(np.ptp(self.starts))
        streams = span_ns and is_stream(count, span_ns, max(0, int(self.work.runs.wall[0])))
        return (count - 1) / span_ns * NS_PER_SECOND if streams and not self.loops else None

    @property
    def workload_names(self) -> tuple[str | None, ...]:
        return tuple(self.work.runs.workload[self._outer_runs(None)].used())

    def tenants_of(self, workload: str | None) -> tuple[str, ...]:
        return tuple(filter(None, self.work.runs.key[self._outer_runs(workload)].used()))

    @property
    def used_ports(self) -> set[str]:
        staged = {STAGING} if self.staging_ns_per_gb and self.work.jobs.input_bytes.any() else set()
        return staged.union(self.work.jobs.pool.used(), *self.work.other_pools.values())

    @property
    def shedding_ports(self) -> set[str]:
        work = self.work
        if any(settings.deadline_ns is not None for settings in work.settings.values()):
            return self.used_ports
        rows = (row for row, detail in work.details.items() if detail.terms.max_wait_ns is not None)
        return super().shedding_ports | set(map(work.jobs.pool.at, rows))

    def widest_claim(self, port: str) -> int:
        return int(self.work.jobs.claim[self.work.users_of(port)].max(initial=1))

    def has_own_work(self, label: str, workload: str | None) -> bool:
        jobs = self.work.jobs
        outer = self.work.runs.outer[self.work.runs.outer >= 0]
        own = outer[jobs.name.equal(label)[outer]]
        return not len(own) or bool(jobs.duration[own].any())

    @property
    def order_matters(self) -> bool:
        return any(settings.window for settings in self.work.settings.values()) or any(
            each.pauses or each.terms.batch or each.terms.fallback
            for each in self.work.details.values()
        )

    @property
    def more_slots_may_be_slower(self) -> bool:
        """Jobs that are served in the order of arriving never start later on more slots."""
        work = self.work
        has_order = work.deps.size or work.other_pools or work.jobs.priority.any()
        few_graphs = self.runs_played < _FEW_RUNS and bool(has_order)
        return few_graphs or self.order_matters or any(port.slows for port in self.ports.values())

    def why_unsteady(self) -> str | None:
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        unbounded = [
            name
            for name, port in self.findings.ports.items()
            if port.slots is None and not (self.history.pools[name].exact or name in self.sized)
        ]
        sizes = map(self.findings.about_unbounded, unbounded[:_MOST_POOLS_NOTED])
        return (*self.findings.notes(), *sizes, *self._about_traffic(), *super().notes)

    def _about_traffic(self) -> Iterator[str]:
        traffic = f"For {self.traffic:g} times the traffic"
        if self.traffic < 1:
            yield f"{traffic}, only some of the runs are played, picked at random."
        elif self.traffic > 1 and None in self.loops:
            yield f"{traffic}, so many times as many runs are under way at once."
        elif self.traffic > 1:
            yield self.about_growth()

    def about_growth(self) -> str:
        """Which kind of growth more traffic stands for."""
        starts = self.findings.work.runs.start[self.findings.work.runs.outer < 0]
        if not more_arrivals(starts - starts[0], self.traffic if self.traffic > 1 else 2)[2]:
            return (
                "More traffic means more bursts here, not taller ones: each added run is a recorded"
                " one, at its own time of day on another day that was as busy."
            )
        return (
            "More traffic means taller bursts here, not more of them: each added run comes in"
            " the same busy or quiet spell as the recorded one that it copies."
        )

    # Changes

    def with_slots(self, sizes: Mapping[str, int | None]) -> Self:
        return replace(super().with_slots(sizes), sized=self.sized.union(sizes))

    def with_recorded_waits(self, names: frozenset[str]) -> Self:
        """Each job on these ports waits as long as it did, and no longer."""
        return replace(self.with_slots(dict.fromkeys(names)), also_kept=names)

    def lengthened(self) -> Self:
        return self

    def _with_work(self, work: History) -> Self:
        return replace(self, work=work, scripts={})

    def with_traffic(self, factor: float) -> Self:
        check_traffic(factor)
        if factor == 1:
            return self
        starts, work = self.starts, self.work
        edits.check_jobs(len(work.jobs) * factor, "--traffic")
        times, originals, _ = more_arrivals(starts - starts[0], factor)
        work = work.repeated(np.flatnonzero(work.runs.outer < 0)[originals], starts[0] + times)
        loops = {
            name: loop._replace(clients=max(1, round(loop.clients * factor)))
            for name, loop in self.loops.items()
        }
        return replace(self._with_work(work), loops=loops, traffic=self.traffic * factor)

    def between(self, begin_ns: int, end_ns: int) -> Self:
        """Only the runs that arrive in this span, which counts from the first arrival."""
        starts = self.starts
        own = slice(*np.searchsorted(starts - starts[0], [begin_ns, end_ns]))
        chosen = np.flatnonzero(self.work.runs.outer < 0)[own]
        return self._with_work(self.work.repeated(chosen, starts[own]))

    def with_keys(self, settings: Mapping[str, Any]) -> Self:
        """Its traffic stays as it is, and so does each port that no key names."""
        if not settings:
            return self
        keys, settings, named, sized = deepcopy(dict(self.keys)), dict(settings), set(), set()
        for key, value in settings.items():
            inner, path = keys, key_path(key)
            # Any op, workload or port may be named here. It is looked for later.
            for table, name in zip(path[:-2:2], path[1:-1:2], strict=True):
                if table in _OF_NAMES and isinstance(inner.setdefault(table, {}), dict):
                    inner = inner[table].setdefault(name, {})
            if path[0] != "ports":
                continue
            named |= {*path[1:2]} or {*self.ports}
            sized |= {path[1]} if path[2:] == ["slots"] else set()
            if path[2:] and (port := self.ports.get(path[1])):
                inner.setdefault(path[2], port_keys(port).get(path[2]))  # as for `rates.0.limit`
                if not (port.schedule or port.autoscale):  # Its size may have changed since.
                    inner |= {"slots": port.slots, "period": None, "autoscale": None}
            if value is None and len(path) == 3:  # What was recorded must go too.
                settings[key] = UNSET
        set_keys(keys, settings)
        with blaming_set():
            changed = self.with_file_keys(keys)
        ports = {**changed.ports, **{n: port for n, port in self.ports.items() if n not in named}}
        return replace(changed, ports=ports, sized=changed.sized | sized)

    def with_file_keys(self, keys: Mapping[str, Any]) -> Self:
        """With these keys, nested as in a model file, in place of any that it had."""
        own = {key: keys[key] for key in edits.FILE_KEYS if key in keys}
        found = with_built_in_ports(self.findings.ports, {OPEN, STAGING})
        as_tables = partial(validate, kind=dict[str, dict[str, Any]])
        given = read_at("ports", as_tables, own.get("ports", {}))
        whole = {name: port_keys(found.get(name, PortModel()), given[name]) for name in given}
        file, ports = model_file(own | {"ports": whole}), dict(self.ports)
        for name, port in ports_from(file).items():
            ports[name] = replace(port, built_in=found.get(name, port).built_in)
        changed = replace(self, keys=keys, name=file.name or self.name)
        of_work = {*keys, *self.keys}.difference(edits.FILE_KEYS)
        if any(keys.get(key) != self.keys.get(key) for key in of_work):
            work = edits.edited(self.findings.work, keys, set(ports))
            changed = replace(changed._with_work(work), loops=self.findings.loops, traffic=1.0)
            changed = changed.with_traffic(self.traffic)
        changed = replace(changed, ports=with_built_in_ports(ports, changed.used_ports))
        changed._check_ports()
        sized = {name for name, port in ports.items() if port.slots is not None}
        priced = any(port.get("price") not in (None, UNSET) for port in given.values())
        return replace(changed, sized=self.sized | sized, priced=self.priced or priced)

    def _check_ports(self) -> None:
        """A port or a unit that nothing uses is a slip, and would change nothing in silence."""
        used, work = self.used_ports | set(self.findings.ports) | {OPEN}, self.work
        for name, port in self.ports.items():
            if name not in used and name != STAGING:
                raise InputError(unknown("port", name, used), "ports")
            recorded = {rate.unit for rate in self.findings.ports.get(name, PortModel()).rates}
            for unit in {rate.unit for rate in port.rates} - {None, *work.spend, *recorded}:
                hint = f"name a column, as in --column spend.{unit}=HEADER"
                if work.spend:
                    hint = f"they spend {', '.join(map(quoted, work.spend))}"
                place = f"{place_of('ports', name)}.rates"
                raise InputError(f"no recorded job spends {quoted(unit)}; {hint}", place)

    def with_faster_op(self, label: str, scale: float, workload: str | None = None) -> Self:
        if not 0 <= scale <= 1:
            raise InputError(f"a faster op takes from 0 to 1 of its time, not {scale}")
        job = label.replace(f" ({STAGING})", "") if self.staging_ns_per_gb else label
        factors = np.where(edits.jobs_labelled(self.work, job, workload), scale, 1)
        if job == label:
            return self._with_work(edits.scaled(self.work, factors))
        fewer = np.rint(self.work.jobs.input_bytes * factors).astype(np.int64)
        return self._with_work(self.work.with_jobs(input_bytes=fewer))

    def _with_settings(self, change: Callable[[RunSettings], RunSettings]) -> Self:
        old = self.work.settings
        new = {run: change(own) for run, own in old.items()}
        return self if new == old else self._with_work(replace(self.work, settings=new))

    def with_window(self, factor: int | None) -> Self:
        return self._with_settings(
            lambda s: s._replace(window=s.window and factor and s.window * factor)
        )

    def without_pauses(self) -> Self:
        return self._with_settings(lambda settings: settings._replace(pause_for_ns=0))

    def with_stream_windows(self, factor: int) -> Self:
        if not (streams := self.work.detailed(lambda detail: detail.window > 1)).any():
            return self
        wider = edits.with_details(
            self.work, streams, lambda d: d._replace(window=d.window * factor)
        )
        return self._with_work(wider)


def port_keys(port: PortModel, changes: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The keys of a port as a history shows it, with any `changes`."""
    rates = [
        {key: getattr(rate, key) for key in ("limit", "unit", "reserve", "burst")}
        | {"per": f"{rate.per_ns}ns"}
        for rate in port.rates
    ]
    keys: dict[str, Any] = {
        "slots": port.slots,
        "price": None if port.price == 1 else port.price,
        "overhead": f"{port.overhead_ns}ns" if isinstance(port.overhead_ns, int) else None,
        "rates": rates,
        "recorded_slots": port.recorded_slots and list(port.recorded_slots),
        "slowdown": port.slowdown and dict(zip(*port.slowdown, strict=True)),
    }
    keys |= {key: getattr(port, key) for key in _PLAIN_PORT_KEYS} | dict(changes)
    return {key: value for key, value in keys.items() if value not in (None, UNSET)}
