"""A user's graph, checked and laid out by ordinal (G2 to G5)."""

from collections.abc import Hashable, Mapping
from functools import lru_cache, partial
from typing import Any, Final

from issue_runtime.api.nodes import NO_OPTIONS, Node, as_node, deps_of
from issue_runtime.api.options import work_name
from issue_runtime.errors import NotAnOp, OpReused
from issue_spec.limits import Terms
from issue_spec.machine import Graph, canonical_order

SMALL: Final = 32  # Up to so many ops share a shape, and are searched without an index.
MOST_SHAPES: Final = 512


class Shape:
    """All that follows from a graph's deps and terms alone. Runs of one small shape share this.

    `named` has the ordinal of each of the graph's entries. A graph with no options has no `terms`.
    """

    def __init__(self, deps: list[tuple[int, ...]], terms: list[Terms], named: list[int]) -> None:
        self.graph = graph = Graph(deps, terms or None)
        self.deps = [tuple(own) for own in graph.deps] if graph.fallbacks else deps
        self.terms = terms  # Held, as the shape is looked up by their `id`s.
        self.named = named
        # M7: how many want each op's value. The outcome wants those of named ops for good.
        self.readers = [len(own) for own in graph.dependents]
        for op in [*named, *graph.stands_in_for]:
            self.readers[op] += 1


_shapes: Final[dict[object, Shape]] = {}
_LONE: Final = Shape([()], [], [0])


def _shape_of(deps: list[tuple[int, ...]], terms: list[Terms], named: list[int]) -> Shape:
    if len(deps) > SMALL or len(named) > SMALL or sum([len(own) for own in deps]) > SMALL * SMALL:
        return Shape(deps, terms, named)
    key = tuple(deps), tuple(named), tuple([id(own) for own in terms])
    shape = _shapes.get(key)
    if shape is None:
        if len(_shapes) >= MOST_SHAPES:
            _shapes.clear()
        shape = _shapes[key] = Shape(deps, terms, named)
    return shape


@lru_cache(64, typed=True)
def _shared_names(only: Hashable) -> tuple[Any, ...]:
    """Many runs of one op may be waiting, so they share this."""
    return (only,)


class Layout:
    """`names` are the graph's keys, and `ops` the user's own objects, by ordinal.

    `nodes` are the runtime's form of those, followed by one for each child of a fan-out.
    """

    def __init__(self, graph: Any) -> None:
        if type(graph) is not dict and not isinstance(graph, Mapping):
            raise NotAnOp(f"a graph maps names to ops, as {{'name': op}}; this is {graph!r:.80}")
        entries: dict[Any, Any] = graph if type(graph) is dict else dict(graph)
        self.names: tuple[Any, ...] = tuple(entries)
        self.ops: list[Any] = list(entries.values())
        self.nodes: list[Node] = self.ops
        self.shape = _LONE
        self._by_name: dict[object, int] | None = None
        self._by_id: dict[int, int] | None = None  # An op made by hand may not be hashable.
        if len(self.ops) != 1 or not _is_plain(self.ops[0]) or self.nodes[0].deps:
            self._lay_out(entries)
        else:
            self.names = _shared_names(self.names[0])

    def _lay_out(self, entries: dict[Any, Any]) -> None:
        named = self.ops
        self.ops, deps = canonical_order(named, deps_of, partial(_label_in, entries, {}))
        self.nodes, terms = self.ops, []
        if not all(_is_plain(op) for op in self.ops):
            self.nodes = [as_node(op) for op in self.ops]
            terms = [node.options.terms for node in self.nodes]
        self.shape = _shape_of(deps, terms, _places(named, self.ops))
        graph = self.graph
        for op, fallback in graph.fallbacks.items():  # B3.
            if graph.dependents[fallback] or graph.stands_in_for[fallback] != op:
                raise ValueError(
                    f"{self.wanted_labels()[fallback]!r} is a fallback, so it may not run and no "
                    "other op can have it; depend on the op that it stands in for, or build another"
                )
            if graph.terms[fallback].always:
                label = self.wanted_labels()[fallback]
                raise ValueError(f"{label!r} is a fallback, so it cannot run always")

    @property
    def graph(self) -> Graph:
        """The spec's form of it."""
        return self.shape.graph

    def refuse_if_claimed(self) -> None:
        """G4: an op belongs to one run."""
        for at, op in enumerate(self.ops):
            if op.claimed:
                label = self.wanted_labels()[at]
                raise OpReused(f"op {label!r} has been in a run; build the graph anew for each run")

    def find(self, key: Any) -> int | None:
        """The ordinal of an op that the graph names, given the op or its name."""
        named = self.shape.named
        if len(named) <= SMALL:
            for at, op in enumerate(named):
                if self.ops[op] is key or (type(key) is not Node and self.names[at] == key):
                    return op
            return None
        if type(key) is not str:
            self._by_id = self._by_id or {id(self.ops[op]): op for op in named}
            if id(key) in self._by_id or not isinstance(key, Hashable):
                return self._by_id.get(id(key))
        self._by_name = self._by_name or dict(zip(self.names, named, strict=True))
        return self._by_name.get(key)

    def lone_label(self) -> str:
        """That of a graph's only op, which needs no list of labels to be unique."""
        label = self.nodes[0].label
        return str(self.names[0]) if label is None else label

    def wanted_labels(self) -> list[str]:
        """G5, by ordinal: the op's own label, else its first key, else its function's name."""
        labels: list[Any] = [self.nodes[op].label for op in range(len(self.ops))]
        for at, op in enumerate(self.shape.named):
            if labels[op] is None:
                labels[op] = str(self.names[at])
        for op, label in enumerate(labels):
            if label is None:
                labels[op] = work_name(self.nodes[op].work)
        return labels


def _places(named: list[Any], ops: list[Any]) -> list[int]:
    """Where each stands among the ops. Most graphs name their last op, or each after its deps."""
    first = len(ops) - len(named)
    if first >= 0 and all(ops[first + at] is op for at, op in enumerate(named)):
        return list(range(first, len(ops)))
    ordinals = {id(op): at for at, op in enumerate(ops)}
    return [ordinals[id(op)] for op in named]


def _is_plain(op: object) -> bool:
    return isinstance(op, Node) and op.options is NO_OPTIONS


def _label_in(entries: dict[Any, Any], keys: dict[int, object], op: Any) -> str:
    """G5 for an op in a cycle, which has no ordinal. `keys` is filled on the first call."""
    if not keys:
        keys.update({id(entry): key for key, entry in reversed(entries.items())})
    label = keys.get(id(op)) if op.label is None else op.label
    return work_name(op.work) if label is None else str(label)
