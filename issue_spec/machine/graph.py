"""The shape of a run: canonical order (G2 to G4) and labels (G5)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from issue_spec.errors import CycleError
from issue_spec.limits import PLAIN, Terms

Node = TypeVar("Node")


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
    # Each node above the present one, its deps yet to be looked at, and the others' ordinals.
    path: dict[int, tuple[Node, Iterator[Node], list[int]]] = {}
    for node in entries:
        if id(node) in ordinals:
            continue
        unseen = iter(deps_of(node))
        numbered: list[int] = []
        while True:
            for dep in unseen:
                if (ordinal := ordinals.get(id(dep))) is not None:
                    numbered.append(ordinal)
                    continue
                path[id(node)] = node, unseen, numbered
                if id(dep) in path:
                    ring = list(path.values())[list(path).index(id(dep)) :]
                    raise CycleError([label_of(step[0]) for step in ring])
                node, unseen, numbered = dep, iter(deps_of(dep)), []
                break
            else:
                ordinal = ordinals[id(node)] = len(nodes)
                nodes.append(node)
                deps.append(tuple(numbered))
                if not path:
                    break
                node, unseen, numbered = path.popitem()[1]
                numbered.append(ordinal)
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
