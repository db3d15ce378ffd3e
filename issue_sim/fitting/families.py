"""Which runs are runs of one graph, and which of their ops become one op of the model.

Runs of one graph are a cohort, and become a workload. Its similar ops are a family, and become a
plain op, a fan-out or an op with copies.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

from issue_sim.fitting.distributions import NoFormula
from issue_sim.fitting.document import as_name
from issue_sim.history.records import Ending, History, JobDetail, Words, classes_of, stem
from issue_sim.model import Ints
from issue_spec.errors import CycleError
from issue_spec.machine.graph import Labeller, canonical_order

NO_DETAIL = JobDetail()

_MOST_UNMERGED = 20  # In a graph of up to so many ops, each keeps its own name.
_MOST_MERGED_BY_NAME = 200  # Beyond so many ops in the model, names are ignored.
_MOST_LISTED = 5_000  # ops, unless every op is asked for
_MOST_WORKLOADS = 20
_RARE = 0.05  # of the runs
_MOST_RARE_NAMES = 5
_LINKS = ("deps", "after", "paired_deps", "fallback")


@dataclass(eq=False)
class Family:
    """`ops` are the rows of its members, and `widths` their number in each run that has any.

    `rows` also has their children and further attempts. Each of those has a place in its run: that
    of its member in the family, or that of a child in its fan-out. It is `absent` from so many
    runs. `links` has the families that it needs, by the key that names them.
    """

    ops: Ints
    widths: Ints
    rows: Ints
    places: Ints
    absent: int = 0
    label: str = ""
    needs_copies: bool = False
    links: dict[str, list["Family"]] = field(default_factory=lambda: {key: [] for key in _LINKS})


class Cohort(NamedTuple):
    """Runs of one graph. `name` is "" unless the records have one for this graph alone."""

    name: str
    runs: Ints
    is_inner: bool


def _places(classes: Ints) -> Ints:
    """Each row's place among the rows of its class."""
    order = np.argsort(classes, kind="stable")
    places = np.empty(len(classes), np.int64)
    places[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return places


def grouped(classes: Ints) -> list[Ints]:
    """The positions of the rows of each class."""
    return np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1])


class Graphs:
    """The ops of a history's runs. A further attempt or a child is no op, but a part of one."""

    def __init__(self, history: History, staged: bool) -> None:
        """If input is `staged`, each op's is brought in on its own."""
        self._history, self._staged = history, staged
        jobs = history.jobs
        rows = np.arange(len(jobs))
        self._first_attempt = rows.copy()
        while (again := jobs.retry_of[self._first_attempt] >= 0).any():
            self._first_attempt[again] = jobs.retry_of[self._first_attempt[again]]
        owners = rows.copy()
        for row, detail in history.details.items():
            owners[row] = row if detail.parent < 0 else detail.parent
        self._op = owners[self._first_attempt]
        self._is_op = self._op == rows
        deps = self._op[history.deps]
        self._deps = deps[:, self._is_op[history.deps[0]] & (deps[0] != deps[1])]
        self._stems = _stems(history)
        self._pools = classes_of(jobs.pool.codes, _numbered(history.other_pools, len(jobs)))
        self._roles = _numbered(self._special_roles(), len(jobs))

    def _special_roles(self) -> dict[int, Hashable]:
        """What keeps ops from being merged. An op and its fallback are merged with no other."""
        terms = {row: detail.terms for row, detail in self._history.details.items()}
        last_deps = dict(self._deps.T.tolist()) if terms else {}
        roles: dict[int, Hashable] = {
            row: (own.fan_out, own.always)
            for row, own in terms.items()
            if own.fan_out or own.always
        }
        for op in (row for row, own in terms.items() if own.fallback and row in last_deps):
            roles |= {row: self._history.jobs.name.at(row) for row in (op, last_deps[op])}
        return roles

    def cohorts(self) -> list[Cohort]:
        """The outermost first. A run joins the commonest graph that has most of the same ops."""
        jobs, runs = self._history.jobs, self._history.runs
        ops = np.flatnonzero(self._is_op)
        kinds = classes_of(self._stems.codes[ops], self._pools[ops]).tolist()
        cuts = np.searchsorted(jobs.run[ops], np.arange(len(runs) + 1)).tolist()
        cohorts: list[Cohort] = []
        for named in grouped(classes_of((runs.outer >= 0).astype(int), runs.workload.ranks())):
            shapes = [frozenset(kinds[cuts[n] : cuts[n + 1]]) for n in named.tolist()]
            graphs: list[frozenset[int]] = []
            numbers = {}
            for own, _ in Counter(shapes).most_common():
                near = (n for n, each in enumerate(graphs) if 2 * len(own & each) > len(own | each))
                numbers[own] = next(near, len(graphs))
                if numbers[own] == len(graphs):
                    graphs.append(own)
                if len(cohorts) + len(graphs) > _MOST_WORKLOADS:
                    raise NoFormula("the runs are of too many different graphs")
            name = runs.workload.at(named[0]) if len(graphs) == 1 else ""
            for own_runs in grouped(np.array([numbers[shape] for shape in shapes])):
                cohorts.append(Cohort(name, named[own_runs], runs.outer[named[0]] >= 0))
        return cohorts

    def outlines(self, cohorts: Sequence[Cohort], every_op: bool) -> Iterator[list[list[Family]]]:
        """The families of each cohort, ever less merged."""
        most_ops = np.bincount(self._history.jobs.run[self._is_op]).max()
        size = 0
        if most_ops > _MOST_UNMERGED and not every_op:
            by_name = [self._families(each, self._stems.codes) for each in cohorts]
            if (size := sum(map(len, by_name))) > _MOST_MERGED_BY_NAME:
                yield [self._families(each, np.zeros_like(self._op)) for each in cohorts]
            if size <= _MOST_LISTED:
                yield by_name
        if most_ops <= _MOST_LISTED or every_op:
            apart = [self._families(each, self._stems.codes, apart=True) for each in cohorts]
            if sum(map(len, apart)) > size:
                yield apart

    def _families(self, cohort: Cohort, stems: Ints, apart: bool = False) -> list[Family]:
        """Each after its deps. Ops that are kept `apart` are merged only if their number varies."""
        history, jobs = self._history, self._history.jobs
        rows = np.flatnonzero(np.isin(jobs.run, cohort.runs))
        ops = rows[self._is_op[rows]]
        deps = np.searchsorted(ops, self._deps[:, np.isin(self._deps[0], ops)])
        numbers, places = self._merged(ops, deps, stems[ops], apart)
        in_run = classes_of(numbers, jobs.run[ops])
        widths = np.bincount(in_run)[in_run]
        owners = np.searchsorted(ops, self._op[rows])
        row_places = places[owners]
        children = np.flatnonzero(self._first_attempt[rows] != self._op[rows])
        firsts, which = np.unique(self._first_attempt[rows[children]], return_inverse=True)
        row_places[children] = _places(self._op[firsts])[which]
        families = [
            Family(ops[own], widths[own][places[own] == 0], rows[parts], row_places[parts])
            for own, parts in zip(grouped(numbers), grouped(numbers[owners]), strict=True)
        ]
        self._link(families, ops, deps, numbers, widths)
        # Ties go by the order of listing, so each family stands where its members usually did.
        usual = np.bincount(numbers, _places(jobs.run[ops])) / np.bincount(numbers)
        try:
            listed = [families[number] for number in np.argsort(usual, kind="stable")]
            ordered, _ = canonical_order(
                listed, lambda f: [*chain(*f.links.values())], lambda _: ""
            )
        except CycleError:
            raise NoFormula("runs differ in the order of their ops") from None
        ordered, labeller = list(self._without_joins(ordered)), Labeller()
        for family in ordered:
            family.label = labeller.take(as_name(self._label(family)))
            family.absent = len(cohort.runs) - len(family.widths)
            terms = history.details.get(family.ops[0], NO_DETAIL).terms
            # None of these can be said of a fan-out's children.
            is_own = terms.fan_out or terms.always or terms.fallback
            is_staged = self._staged and jobs.input_bytes[family.ops].any()
            family.needs_copies |= bool(family.widths.max() > 1 and (is_own or is_staged))
            varies = family.absent or np.ptp(family.widths)
            if varies and (family.needs_copies or terms.always or terms.fallback):
                raise NoFormula("runs differ in the shape of their graph")
        return ordered

    def _merged(self, ops: Ints, deps: Ints, stems: Ints, apart: bool) -> tuple[Ints, Ints]:
        """The number of each op's family, and its place among the members in its run.

        Ops are similar if they share a stem and their pools, and stand equally deep among such.
        """
        jobs = self._history.jobs
        runs, names = jobs.run[ops], jobs.name.codes[ops]
        kinds = classes_of(stems, self._pools[ops], self._roles[ops])
        depths = [0] * len(ops)
        for op, dep in deps.T.tolist():
            depths[op] = max(depths[op], depths[dep] + 1)
        in_run = classes_of(runs, kinds)
        levels = classes_of(in_run, np.array(depths))
        ranks = _places(in_run[np.unique(levels, return_index=True)[1]])[levels]
        numbers = classes_of(kinds, ranks)
        # A name has the same place in every run, whatever the order of that run's rows.
        _, first_seen, seen = np.unique(names, return_index=True, return_inverse=True)
        order = np.lexsort((first_seen[seen], -jobs.priority[ops]))
        places = np.empty(len(ops), np.int64)
        places[order] = _places(levels[order])
        if apart or np.bincount(runs).max() <= _MOST_UNMERGED:
            widths = np.bincount(levels)[levels]
            shapes = np.unique(classes_of(numbers, widths), return_index=True)[1]
            steady = (np.bincount(numbers[shapes]) == 1)[numbers]
            return classes_of(numbers, places * steady), places * ~steady
        return numbers, places

    def _link(
        self, families: Sequence[Family], ops: Ints, deps: Ints, numbers: Ints, widths: Ints
    ) -> None:
        """Give each family the deps of its members: all of a dep's members, or a share of them."""
        pairs = classes_of(*numbers[deps])
        ours, theirs = widths[deps]
        once = _places(classes_of(pairs, self._history.jobs.run[ops[deps[0]]])) == 0
        of_all, of_pairs = (
            np.bincount(pairs, each * once) for each in (ours * theirs, np.maximum(ours, theirs))
        )
        # The deps found are nearer, by ratio, to all that there could be or to one for each.
        is_paired = np.bincount(pairs) ** 2 < of_all * of_pairs
        is_paired &= of_pairs < of_all
        from_last = _places(deps[0, ::-1])[::-1]
        for edge in np.sort(np.unique(pairs, return_index=True)[1]).tolist():
            family, dep = (families[number] for number in numbers[deps[:, edge]])
            terms = self._history.details.get(ops[deps[0, edge]], NO_DETAIL).terms
            key = "after" if from_last[edge] < terms.fallback + terms.after else "deps"
            if terms.fallback and not from_last[edge]:
                key = "fallback"
            elif is_paired[pairs[edge]]:
                key, family.needs_copies, dep.needs_copies = "paired_deps", True, True
            family.links[key].append(dep)

    def _without_joins(self, families: Sequence[Family]) -> Iterator[Family]:
        """A table's row that only joins deps passes them on, since a family needs no such thing."""
        history = self._history
        joins: set[Family] = set()
        for family in families:
            deps = (dep.links["deps"] if dep in joins else [dep] for dep in family.links["deps"])
            family.links["deps"] = list(dict.fromkeys(chain(*deps)))
            idle = (history.jobs.ending[family.rows] == Ending.NO_WORK).all()
            if idle and family.ops[0] not in history.details and not family.needs_copies:
                joins.add(family)
            else:
                yield family

    def _label(self, family: Family) -> str:
        """The members' own name, or else what most of them have in common."""
        jobs = self._history.jobs
        if not np.ptp(jobs.name.codes[family.ops]):
            return jobs.name.at(family.ops[0])
        stems = Counter(self._stems[family.ops].tolist())
        [(usual, _)] = stems.most_common(1)
        if len(stems) > 1:
            return f"{usual} and others".strip()
        kinds = {re.sub(r"~\d+$", "", kind) for kind in jobs.kind[family.ops].used()}
        same = takewhile(lambda letters: len(set(letters)) == 1, zip(*kinds, strict=False))
        shared = "".join(letters[0] for letters in same)
        shared = re.sub(r"[\W\d_]+$", "", shared) if len(kinds) > 1 else shared
        return (shared if stem(shared) == usual else usual) or "job"


def _numbered(values: Mapping[int, Hashable], rows: int) -> Ints:
    """A number for each row, the same for equal values, and 0 for a row with none."""
    numbers = {value: n for n, value in enumerate(dict.fromkeys(values.values()), 1)}
    column = np.zeros(rows, np.int64)
    column[list(values)] = [numbers[value] for value in values.values()]
    return column


def _stems(history: History) -> Words:
    """Each row's stem. A job may be named after its input, so rare ones all become `various`."""
    jobs, workloads = history.jobs, history.runs.workload.codes
    of_kinds = Words.of(list(map(stem, jobs.kind.texts)), len(jobs.kind.texts))
    stems = of_kinds[jobs.kind.codes]
    named = classes_of(workloads[jobs.run], stems.codes)
    runs_with = np.bincount(named, _places(classes_of(named, jobs.run)) == 0)[named]
    total = np.bincount(workloads)[workloads[jobs.run]]
    rare = (runs_with < np.maximum(2, _RARE * total)) & (total > _MOST_RARE_NAMES)
    return stems.where(rare, "various") if len(stems[rare].used()) > _MOST_RARE_NAMES else stems
