"""A user's graph, checked and laid out by ordinal (G2 to G5)."""

from collections.abc import Callable, Mapping
from itertools import chain
from operator import is_
from typing import Any

from issue_runtime.api.naming import work_name
from issue_runtime.api.nodes import Node, as_node, deps_of
from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.errors import NotAnOp, OpReused
from issue_spec.limits import PLAIN
from issue_spec.machine import Graph, Port, canonical_order


class Layout:
    """`ops` are the user's own objects, `nodes` the runtime's form of them and of children."""

    __slots__ = (
        "_is_listed_in_order",
        "_keys",
        "_ordinals",
        "entries",
        "graph",
        "nodes",
        "open_port",
        "ops",
    )

    def __init__(self, graph: object) -> None:
        if not isinstance(graph, dict) and not isinstance(graph, Mapping):
            raise NotAnOp(f"a graph maps names to ops, as {{'name': op}}; this is {graph!r:.80}")
        self.entries: dict[Any, Any] = dict(graph)
        self._keys: dict[int, object] | None = None
        self.ops, deps = canonical_order(self.entries.values(), deps_of, self._wanted_label)
        # Most graphs name every op, each after its deps, which makes much of this quick.
        self._is_listed_in_order = len(self.entries) == len(self.ops) and all(
            map(is_, self.entries.values(), self.ops)
        )
        self.nodes: list[Node] = self.ops
        terms = None
        for op in self.ops:
            if type(op) is not Node or op.options is not None:
                self.nodes = list(map(as_node, self.ops))
                terms = [node.options.terms if node.options else PLAIN for node in self.nodes]
                break
        self.graph = Graph(deps, terms)
        self._ordinals: dict[int, int] | None = None
        self.open_port: Port | None = None
        if self.graph.fallbacks:
            self._check_fallbacks()

    def _check_fallbacks(self) -> None:
        """B3."""
        for op, fallback in self.graph.fallbacks.items():
            label = self._wanted_label(self.ops[fallback])
            if self.graph.dependents[fallback] or self.graph.stands_in_for[fallback] != op:
                raise ValueError(
                    f"{label!r} is a fallback, so it may not run and no other op can have it; "
                    "depend on the op that it stands in for, or build another"
                )
            if self.graph.terms[fallback].always:
                raise ValueError(f"{label!r} is a fallback, so it cannot run always")

    def spec_ports(
        self, bindings: dict[Port, PortBinding]
    ) -> tuple[list[Port], dict[int, tuple[Port, ...]]]:
        """Each op's first port and any others, as the spec knows them. Fill `bindings` too."""
        ports = [node.port for node in self.nodes]
        others = {}
        if self.nodes is not self.ops:
            for op, node in enumerate(self.nodes):
                if node.options is not None and node.options.other_ports:
                    others[op] = node.options.other_ports
        specs = dict.fromkeys(chain(ports, *others.values()) if others else ports)
        for port in specs:
            if port._binding.serves_all_loops:  # It has no bound to share, so each run has its own.
                specs[port] = self.open_port = Port(None, "open")
            else:
                specs[port] = port._binding.spec
                bindings[port._binding.spec] = port._binding
        find: Callable[[Any], Any] = specs.__getitem__
        return list(map(find, ports)), {op: tuple(map(find, own)) for op, own in others.items()}

    def refuse_if_claimed(self) -> None:
        """G4: an op belongs to one run."""
        for op in self.ops:
            if op.claimed:
                label = self._wanted_label(op)
                raise OpReused(f"op {label!r} has been in a run; build the graph anew for each run")

    def claim(self) -> None:
        """G4: these ops are this run's."""
        for op in self.ops:
            op.claimed = True

    @property
    def named_ordinals(self) -> dict[int, int]:
        """The ordinals of the ops that the graph names, by `id`."""
        if self._ordinals is None:
            named = self.named()
            self._ordinals = {key: op for op, key in enumerate(map(id, self.ops)) if key in named}
        return self._ordinals

    def names_all(self) -> bool:
        """Whether the graph names every op."""
        return self._is_listed_in_order or (
            len(self.entries) >= len(self.ops) and len(self.named()) == len(self.ops)
        )

    def named(self) -> set[int]:
        """The `id`s of the ops that the graph names."""
        return set(map(id, self.entries.values()))

    def wanted_labels(self) -> list[str]:
        """The labels before they are made unique, by ordinal."""
        if not self._is_listed_in_order:
            return list(map(self._wanted_label, self.ops, self.nodes))
        labels: list[str] = []
        for key, node in zip(self.entries, self.nodes, strict=False):
            labels.append(str(key) if node.label is None else node.label)
        return labels

    def _wanted_label(self, op: Any, node: Node | None = None) -> str:
        """G5: the op's own label, else its first key in the graph, else its function's name."""
        if self._keys is None:
            self._keys = {id(entry): key for key, entry in reversed(self.entries.items())}
        read = op if node is None else node  # An op made by hand may have changed since.
        label = self._keys.get(id(op)) if read.label is None else read.label
        return work_name(read.work) if label is None else str(label)
