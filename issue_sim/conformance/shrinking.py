"""Cutting a failing case down, until nothing more can go."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, replace
from typing import Any, NamedTuple

from issue_sim.conformance.lockstep import Divergence, Impossible, Lockstep
from issue_sim.conformance.reference.steps import AddPort, OpPlan, Printable, Start, Step, Together

Case = tuple[Step, ...]


class Failing(NamedTuple):
    """The steps that were taken, and what the last of them raised."""

    case: Case
    error: Exception

    def size(self) -> tuple[int, int, str]:
        ops = sum(len(step.ops) for step in self.case if isinstance(step, Start))
        return ops, len(repr(self.case)), repr(self.case)


def kind_of(error: Exception | None) -> object:
    """What a smaller case must keep: the rule broken, or the type of a back end's own error."""
    return error.rule if isinstance(error, Divergence) else type(error)


def retry_steps(like: Lockstep, case: Case, found: Exception) -> Failing | None:
    """Take those of the steps that can be taken, on fresh back ends, and see if they fail alike."""
    like.close()
    with type(like)(*like.makers, rules=like.rules) as lockstep:
        lockstep.confirms, before_finish = False, Case()
        try:
            for step in case:
                with suppress(Impossible):
                    lockstep.take(step)
            before_finish = _taken(lockstep)
            lockstep.finish()
        except Exception as error:
            if kind_of(error) == kind_of(found):
                # If no step failed, but a check after the last, `finish` will add its steps again.
                return Failing(_taken(lockstep) if lockstep.step_failed else before_finish, error)
    return None


def smallest(lockstep: Lockstep, found: Exception) -> Failing:
    """A case that fails as `lockstep` just has, and from which nothing can go."""
    best, before, tried = retry_steps(lockstep, _taken(lockstep), found), None, set[str]()
    if best is None:
        found.add_note("The same steps passed when taken again, so they are not shrunk.")
        return Failing(_taken(lockstep), found)
    while best is not before:
        # A pass goes on from its last success, since the cuts before it have just been tried.
        before, cuts, position = best, _cuts(best.case), 0
        while position < len(cuts):
            key = repr(cuts[position])
            failing = None if key in tried else retry_steps(lockstep, cuts[position], found)
            tried.add(key)
            if failing and failing.size() < best.size():
                best, cuts = failing, _cuts(failing.case)
            else:
                position += 1
    return best


def _taken(lockstep: Lockstep) -> Case:
    return tuple(step for step, _ in lockstep.transcript)


def _cuts(case: Case) -> list[Case]:
    cuts = [case[: len(case) // 2]]
    for index, step in enumerate(case):
        if isinstance(step, Start):
            ports = [each for each in case[:index] if isinstance(each, AddPort)]
            cuts += [(*ports, *case[index:]), _with(case, index, ())]
            cuts += [_with(case, index, [replace(step, ops=ops)]) for ops in _graphs(step.ops)]
        elif isinstance(step, Together):
            cuts.append(_with(case, index, step.finishes))
    cuts += [*simpler(case), _renumbered(case, [s.run for s in case if isinstance(s, Start)])]
    return [cut for cut in cuts if all(step.ops for step in cut if isinstance(step, Start))]


def _renumbered(case: Sequence[Any], runs: list[int]) -> tuple[Any, ...]:
    """With the runs counted from 0."""
    renumbered = []
    for step in case:
        if isinstance(step, Together):
            step = replace(step, finishes=_renumbered(step.finishes, runs))
        elif isinstance(step, Start) and step.inside:
            step = replace(step, inside=(runs.index(step.inside[0]), step.inside[1]))
        renumbered.append(replace(step, run=runs.index(step.run)) if hasattr(step, "run") else step)
    return tuple(renumbered)


def _graphs(ops: tuple[OpPlan, ...]) -> Iterator[tuple[OpPlan, ...]]:
    """Without one op. Its dependents may take over its deps, and another op its label."""
    for removed in ops:
        # The dependents are listed last, so that they still start last.
        others = sorted(ops, key=lambda op: removed.label in op.deps)
        rest = [_without(op, removed.label) for op in others if op is not removed]
        yield tuple(rest)
        yield tuple(_without(op, removed.label, removed.deps) for op in ops if op is not removed)
        for other in rest:
            renamed = [replace(op, label=removed.label) if op is other else op for op in rest]
            yield tuple(_without(op, other.label, (removed.label,)) for op in renamed)
            yield tuple(replace(op, port=other.port) for op in rest)


def _without(op: OpPlan, label: str, instead: tuple[str, ...] = ()) -> OpPlan:
    deps = tuple(each for dep in op.deps for each in (instead if dep == label else [dep]))
    after = tuple(each for each in op.after if each != label)
    fallback = None if op.fallback == label else op.fallback
    return replace(op, deps=deps, after=after, fallback=fallback)


def simpler(value: Any) -> Iterator[Any]:
    """The value with one item or key left out, one field at its default, or one number lower."""
    if isinstance(value, tuple):
        yield from (_with(value, index, ()) for index in range(len(value)))
        for index, item in enumerate(value):
            yield from (_with(value, index, [each]) for each in simpler(item))
    elif isinstance(value, dict):
        yield from ({key: value[key] for key in value if key != gone} for gone in value)
        yield from (value | {key: each} for key in value for each in simpler(value[key]))
    elif isinstance(value, Printable):
        for field in fields(value):
            if (given := getattr(value, field.name)) != field.default and field.name != "run":
                plainest = [] if field.default is MISSING else [field.default]
                for each in [*plainest, *simpler(given)]:
                    yield replace(value, **{field.name: each})
    elif isinstance(value, int) and 1 < value < 100:
        yield value - 1


def _with(items: tuple[Any, ...], index: int, instead: Sequence[Any]) -> tuple[Any, ...]:
    return (*items[:index], *instead, *items[index + 1 :])
