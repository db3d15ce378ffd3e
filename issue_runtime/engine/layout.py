"""A user's graph, checked and laid out by ordinal (G2 to G5)."""

from collections.abc import Mapping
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
        named = list(self.entries.values())
        self.ops, deps = canonical_order(named, deps_of, self._wanted_label)
        # Most graphs name every op, each after its deps, which makes much of this quick.
        self._is_listed_in_order = _are_same(named, self.ops)
        self.nodes: list[Node] = self.ops
        terms = None
        for op in self.ops:
            if type(op) is not Node or op.options is not None:
                self.nodes = [as_node(each) for each in self.ops]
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
        ports: list[Port] = []
        others: dict[int, tuple[Port, ...]] = {}
        last = None
        for node in self.nodes:  # Neighbours mostly have the same.
            ports.append(ports[-1] if node.port is last else self._spec_port(node.port, bindings))
            last = node.port
        if self.nodes is not self.ops:
            for op, node in enumerate(self.nodes):
                if node.options is not None and node.options.other_ports:
                    own = node.options.other_ports
                    others[op] = tuple([self._spec_port(port, bindings) for port in own])
        return ports, others

    def _spec_port(self, port: Any, bindings: dict[Port, PortBinding]) -> Port:
        binding: PortBinding = port._binding
        if not binding.serves_all_loops:
            bindings[binding.spec] = binding
            return binding.spec
        if self.open_port is None:  # It has no bound to share, so each run has its own.
            self.open_port = Port(None, "open")
        return self.open_port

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
        return {id(op) for op in self.entries.values()}

    def wanted_labels(self) -> list[str]:
        """The labels before they are made unique, by ordinal."""
        if not self._is_listed_in_order:
            return [self._wanted_label(op, self.nodes[at]) for at, op in enumerate(self.ops)]
        labels: list[str] = []
        for key in self.entries:
            label = self.nodes[len(labels)].label
            labels.append(str(key) if label is None else label)
        return labels

    def _wanted_label(self, op: Any, node: Node | None = None) -> str:
        """G5: the op's own label, else its first key in the graph, else its function's name."""
        if self._keys is None:
            self._keys = {}
            for key, entry in self.entries.items():
                self._keys.setdefault(id(entry), key)
        read = op if node is None else node  # An op made by hand may have changed since.
        label = self._keys.get(id(op)) if read.label is None else read.label
        return work_name(read.work) if label is None else str(label)


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(one is those[at] for at, one in enumerate(these))
