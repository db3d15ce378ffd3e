"""The shape of a run: canonical order (G2 to G4) and labels (G5)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Final, TypeVar

from issue_spec.errors import CycleError
from issue_spec.limits import PLAIN, Terms

Node = TypeVar("Node")
_ON_PATH: Final = -1


class Graph:
    """Deps and terms by ordinal. Nothing changes it, so many runs may share one."""

    def __init__(self, deps: Sequence[Sequence[int]], terms: Sequence[Terms] | None = None) -> None:
        """`deps[op]` lists lower ordinals. An op with no special terms has `PLAIN`."""
        self.deps = self._given_deps = deps
        self.terms = [PLAIN] * len(deps)
        self.child_terms: dict[int, Terms] = {}
        self.zeros: list[Any] = [0] * len(deps)  # A run's times, until one is not zero.
        self.slots = [1] * len(deps)
        self.plain = terms is None or all(own is PLAIN or own == PLAIN for own in terms)
        self.dep_counts = [len(needs) for needs in deps]
        self.fallbacks: dict[int, int] = {}
        self.stands_in_for: dict[int, int] = {}
        self.branches = False  # Whether any op waits for more than its deps' retiring.
        if terms is not None and not self.plain:
            self._take_terms(terms)
        self.roots: list[int] = []
        self.dependents: list[Sequence[int]] = [()] * len(deps)
        dependents: list[Any] = self.dependents
        for op, needs in enumerate(self.deps):
            if not self.dep_counts[op]:
                self.roots.append(op)
            alone = (op,)
            for dep in needs:
                known = dependents[dep]
                if type(known) is list:
                    known.append(op)
                else:  # The collector never walks a tuple of ints, but growing one is quadratic.
                    dependents[dep] = known + alone if len(known) < 8 else [*known, op]

    def __reduce__(self) -> tuple[Any, ...]:
        """Models go to worker processes, and a compiled class cannot be pickled by itself."""
        return Graph, (self._given_deps, self.terms)

    def _take_terms(self, terms: Sequence[Terms]) -> None:
        """B3: a fallback is listed as a dep, but it is the fallback that waits for its op."""
        self.terms = list(terms)
        for op, own in enumerate(terms):
            if own is PLAIN:
                continue
            self.slots[op] = own.slots
            self.branches |= own.always or own.fallback
            if own.fan_out:
                self.child_terms[op] = replace(own, fan_out=None)
            if own.fallback:
                self.fallbacks[op] = self.deps[op][-1]
        if self.fallbacks:
            deps = self.deps = list(self.deps)
            for op, fallback in self.fallbacks.items():
                deps[op] = deps[op][:-1]
                self.dep_counts[op] -= 1
                self.dep_counts[fallback] += 1
                self.stands_in_for[fallback] = op


def canonical_order(
    entries: Iterable[Node],
    deps_of: Callable[[Node], Sequence[Node]],
    label_of: Callable[[Node], str],
) -> tuple[list[Node], list[tuple[int, ...]]]:
    """The entries and all they depend on, by ordinal, and the ordinals of each one's deps.

    Nodes are told apart by identity. `label_of` is asked only to spell out a `CycleError`.
    """
    nodes: list[Node] = []
    deps: list[tuple[int, ...]] = []
    ordinals: dict[int, int] = {}
    # Each node on the way down, its deps yet to be looked at, and the ordinals of the others.
    path: list[tuple[Node, Iterator[Node], list[int]]] = []
    for entry in entries:
        if id(entry) not in ordinals:
            path.append((entry, iter(deps_of(entry)), []))
        while path:
            node, unseen, numbered = path[-1]
            ordinals[id(node)] = _ON_PATH
            for dep in unseen:
                if (ordinal := ordinals.get(id(dep))) is None:
                    path.append((dep, iter(deps_of(dep)), []))
                    break
                if ordinal == _ON_PATH:
                    first = [id(step[0]) for step in path].index(id(dep))
                    raise CycleError([label_of(step[0]) for step in path[first:]])
                numbered.append(ordinal)
            else:
                path.pop()
                if path:
                    path[-1][2].append(len(nodes))
                ordinals[id(node)] = len(nodes)
                nodes.append(node)
                deps.append(tuple(numbered))
    return nodes, deps


class Labeller:
    """Hands out unique labels: one that is already taken gets `~2`, `~3` and so on."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._last_suffix = dict.fromkeys(taken, 1)

    def take(self, wanted: str) -> str:
        """`wanted` itself if it is free, else its first free variant."""
        label = wanted
        while label in self._last_suffix:
            self._last_suffix[wanted] += 1
            label = f"{wanted}~{self._last_suffix[wanted]}"
        self._last_suffix[label] = 1
        return label
