"""The outline of some runs of one graph: like ops gathered into families, and their deps.

A family becomes one op of the model: a plain op, a fan-out or an op with copies.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from itertools import chain, takewhile

from issue_sim.fitting.document import as_name
from issue_sim.fitting.records.observed import ObservedOp, ObservedRun, commonest, stem
from issue_sim.fitting.replays import replay_traces
from issue_sim.model.copies import partners
from issue_spec.machine.graph import Labeller, canonical_order

MOST_NAMED = 20  # In a graph of up to so many ops, each keeps its own name.
MOST_LISTED = 200  # In one of up to so many, ops stay apart if gathering them would do harm.
HARMLESS = 0.02

_RUNS_TRIED = 5
_SIZES_TRIED = (0.25, 1, 3)


@dataclass(eq=False)
class Family:
    """`members` has, for each run that has any, the ordinals of its ops of this family."""

    members: dict[ObservedRun, list[int]] = field(default_factory=dict)
    label: str = ""
    deps: list["Family"] = field(default_factory=list)
    paired_deps: list["Family"] = field(default_factory=list)
    needs_copies: bool = False

    @property
    def ops(self) -> list[ObservedOp]:
        """All members, run after run."""
        return [run.ops[op] for run, members in self.members.items() for op in members]

    @property
    def width(self) -> int:
        """The most members in one run."""
        return max(map(len, self.members.values()))

    @property
    def first(self) -> ObservedOp:
        """One member, for what all have in common."""
        run, members = next(iter(self.members.items()))
        return run.ops[members[0]]

    @property
    def fallback(self) -> "Family | None":
        """It is one of the `deps`, as in `Terms`."""
        return next((dep for dep in self.deps if dep.first.stands_in), None)

    def comes_after(self, dep: "Family") -> bool:
        """Whether that dep gives order and no value."""
        run, members = next(iter(self.members.items()))
        op = run.ops[members[0]]
        after = op.deps[: len(op.deps) - op.terms.fallback][-op.terms.after :]
        return op.terms.after > 0 and not set(after).isdisjoint(dep.members.get(run, ()))

    def absences(self, runs: Sequence[ObservedRun]) -> int:
        """How many of these runs went on to their end without a member."""
        return sum(run.whole and run not in self.members for run in runs)

    def is_counted(self, runs: Sequence[ObservedRun]) -> bool:
        """Whether its op is a fan-out. One that is at times empty still passes the order on."""
        if self.first.terms.fan_out:
            return True
        return not self.needs_copies and (self.width > 1 or self.absences(runs) > 0)

    @property
    def varies(self) -> bool:
        """Whether the runs that have members differ in how many."""
        return len(set(map(len, self.members.values()))) > 1


@dataclass(frozen=True)
class Outline:
    """Families, each after its deps. `distortion` is how much gathering them changed a run time."""

    families: list[Family]
    distortion: float


def outline_of(runs: Sequence[ObservedRun], *, staged: bool, every_op: bool) -> Outline:
    """With `staged`, each op's input is brought in on its own.

    With `every_op`, only ops whose number varies are gathered.
    """
    size = max(len(run.ops) for run in runs)
    families = _gather(runs, by_name=True)
    # Priorities that differ among like ops are an order of service, which one op cannot hold.
    every_op |= any(not each.varies and _differ_in_priority(each) for each in families)
    if len(families) > MOST_LISTED and not every_op:
        by_level = _gather(runs, by_name=False)
        families = by_level if len(by_level) < len(families) / 2 else families
    if every_op or size <= MOST_NAMED:
        families = _split(families, set(families))
    while True:
        inexact = _link(families, runs) | _break_cycles(families)
        ordered, _ = canonical_order(families, lambda f: [*f.deps, *f.paired_deps], lambda _: "")
        distortion = _distortion(ordered, runs) if inexact else 0.0
        if distortion <= HARMLESS or size > MOST_LISTED:
            break
        if len(families := _split(families, inexact)) == len(ordered):
            break
    labeller, kinds = Labeller(), Counter(family.ops[0].kind for family in families)
    for family in ordered:
        ops = family.ops
        by_kind = size > MOST_NAMED and kinds[ops[0].kind] == 1
        family.label = labeller.take(as_name(_label(ops, by_kind)))
        family.needs_copies |= family.width > 1 and any(
            op.terms.fan_out or (staged and op.input_bytes) for op in ops
        )
        if ops[0].terms.always or ops[0].terms.fallback:  # A fan-out can have neither.
            family.needs_copies |= family.width > 1 or family.absences(runs) > 0
    return Outline(ordered, distortion)


def _differ_in_priority(family: Family) -> bool:
    run, members = next(iter(family.members.items()))
    return len({run.ops[op].terms.priority for op in members}) > 1


def _gather(runs: Sequence[ObservedRun], by_name: bool) -> list[Family]:
    """Ops are alike if they share a stem and a port, and stand equally deep among their like."""
    families: dict[Hashable, Family] = defaultdict(Family)
    layouts: dict[Hashable, dict[str, Family]] = {}
    for run in sorted(runs, key=lambda run: -len(run.ops)):
        # Runs with the same ops are laid out alike, whatever the order in which they list them.
        key = frozenset(
            (op.label, op.ports, bool(op.terms.fan_out), _part(op, run.ops)) for op in run.ops
        )
        if key not in layouts:
            likenesses = _likenesses(run.ops, by_name)
            layouts[key] = {op.label: families[like] for op, like in likenesses}
        ordinals = {op.label: ordinal for ordinal, op in enumerate(run.ops)}
        for label, family in layouts[key].items():
            family.members.setdefault(run, []).append(ordinals[label])
    return list(families.values())


def _part(op: ObservedOp, ops: Sequence[ObservedOp]) -> Hashable:
    """Its part in a branch. An op and its fallback are a pair, and are gathered with no other."""
    fallback = op.terms.fallback and ops[op.deps[-1]].label
    return op.terms.always, fallback, (op.stands_in or fallback) and op.label


def _likenesses(ops: Sequence[ObservedOp], by_name: bool) -> Iterator[tuple[ObservedOp, Hashable]]:
    depths: list[int] = []
    for op in ops:
        depths.append(1 + max((depths[dep] for dep in op.deps), default=0))
    kinds = [
        (by_name and stem(op.kind), op.ports, op.terms.slots, op.terms.fan_out, _part(op, ops))
        for op in ops
    ]
    ranks: dict[Hashable, dict[int, int]] = defaultdict(dict)
    for depth, kind in sorted(zip(depths, kinds, strict=True), key=lambda pair: pair[0]):
        ranks[kind].setdefault(depth, len(ranks[kind]))
    for op, depth, kind in zip(ops, depths, kinds, strict=True):
        yield op, (kind, ranks[kind][depth])


def _split(families: list[Family], chosen: set[Family]) -> list[Family]:
    """The families, with one for each position of those `chosen` that have a steady width."""
    apart = []
    for family in families:
        if family in chosen and not family.varies:
            for position in range(family.width):
                apart.append(Family({run: [ops[position]] for run, ops in family.members.items()}))
        else:
            apart.append(family)
    # In the order of the first run that has them, which is the order that breaks ties.
    return sorted(apart, key=lambda family: next(iter(family.members.values()))[0])


def _link(families: Sequence[Family], runs: Sequence[ObservedRun]) -> set[Family]:
    """Give each family its deps, and return the families to which those are not true."""
    owners: dict[ObservedRun, dict[int, tuple[Family, int]]] = {run: {} for run in runs}
    for family in families:
        family.deps, family.paired_deps, family.needs_copies = [], [], False
        for run, members in family.members.items():
            owners[run].update((op, (family, position)) for position, op in enumerate(members))
    inexact = {family for family in families if not _is_uniform(family)}
    for family in families:
        edges: dict[Family, dict[ObservedRun, set[tuple[int, int]]]] = defaultdict(dict)
        for run, members in family.members.items():
            for position, op in enumerate(members):
                for dep, their_position in map(owners[run].__getitem__, run.ops[op].deps):
                    edges[dep].setdefault(run, set()).add((position, their_position))
        for dep, by_run in edges.items():
            if dep is family or not _join(family, dep, by_run):
                inexact |= {family, dep}
    return inexact


def _is_uniform(family: Family) -> bool:
    """Whether members have the same terms and, where a window goes by ordinal, stand together."""
    return all(
        len({run.ops[op].terms for op in members}) == 1
        and (run.window is None or max(members) - min(members) < len(members))
        for run, members in family.members.items()
    )


def _join(family: Family, dep: Family, edges: dict[ObservedRun, set[tuple[int, int]]]) -> bool:
    """Make `dep` a dep of all members, or a paired one, or neither. Say if that is exact."""
    if 2 * len(edges) < len(family.members.keys() & dep.members.keys()):
        return False
    widths = {run: (len(family.members[run]), len(dep.members[run])) for run in edges}
    found, of_all = sum(map(len, edges.values())), sum(a * b for a, b in widths.values())
    if found**2 >= of_all * sum(map(max, widths.values())) or found == of_all:
        family.deps.append(dep)
        return found == of_all
    if max(min(pair) for pair in widths.values()) == 1:
        family.deps.append(dep)
        return False
    family.paired_deps.append(dep)
    family.needs_copies = dep.needs_copies = True
    return all(
        edges[run] == {(n, partner) for n in range(ours) for partner in partners(n, ours, theirs)}
        for run, (ours, theirs) in widths.items()
    )


def _break_cycles(families: Sequence[Family]) -> set[Family]:
    """Runs can disagree about an order. Return the families that lost a dep for that."""
    cut: set[Family] = set()
    while True:
        try:
            TopologicalSorter({f: [*f.deps, *f.paired_deps] for f in families}).prepare()
        except CycleError as cycle:
            dep, family = cycle.args[1][-2:]
            (family.deps if dep in family.deps else family.paired_deps).remove(dep)
            cut.add(family)
        else:
            return cut


def _distortion(families: Sequence[Family], runs: Sequence[ObservedRun]) -> float:
    """Play a few runs with their own deps and with the families', on fewer and on more slots."""
    changes = []
    for run in runs[:: math.ceil(len(runs) / _RUNS_TRIED)]:
        pair = [
            replace(run, started_ns=None, ops=ops) for ops in (run.ops, _rewired(families, run))
        ]
        widest = max(op.terms.slots for op in run.ops)
        for factor in _SIZES_TRIED:
            ports = {
                name: port._replace(slots=port.slots and max(widest, round(port.slots * factor)))
                for name, port in run.ports.items()
            }
            own, theirs = replay_traces([replace(each, ports=ports) for each in pair], {})
            changes.append(abs(theirs - own) / max(own, 1))
    return max(changes)


def _rewired(families: Sequence[Family], run: ObservedRun) -> list[ObservedOp]:
    """The run's ops with the order, deps and terms that the model would give them."""
    ops: list[ObservedOp] = []
    positions: dict[Family, Sequence[int]] = {}
    for family in families:
        members = [run.ops[op] for op in family.members.get(run, ())]
        fallback = family.fallback
        common = [op for dep in family.deps if dep is not fallback for op in positions[dep]]
        last = positions[fallback] if fallback and run in fallback.members else ()
        paired = [positions[dep] for dep in family.paired_deps if positions[dep]]
        if not members:  # It passes the order on.
            positions[family] = list(dict.fromkeys(chain(common, *paired)))
            continue
        positions[family] = range(len(ops), len(ops) + len(members))
        terms = replace(commonest(op.terms for op in members), after=0, fallback=bool(last))
        for index, op in enumerate(members):
            own = (each[n] for each in paired for n in partners(index, len(members), len(each)))
            ops.append(op._replace(deps=tuple(dict.fromkeys([*common, *own, *last])), terms=terms))
    return ops


def _label(ops: Sequence[ObservedOp], by_kind: bool) -> str:
    """The members' own label, or else what most of them have in common."""
    if len({op.label for op in ops}) == 1 and not by_kind:
        return ops[0].label
    kinds = Counter(re.sub(r"~\d+$", "", op.kind) for op in ops)
    if len(kinds) == 1:
        return next(iter(kinds))
    stems = {stem(kind) for kind in kinds}
    if len(stems) > 1:
        return f"{stem(commonest(kinds.elements()))} and others".strip()
    same = takewhile(lambda letters: len(set(letters)) == 1, zip(*kinds, strict=False))
    shared = re.sub(r"[\W\d_]+$", "", "".join(letters[0] for letters in same))
    return shared if stem(shared) in stems else stems.pop()
