"""`to_mermaid`: a graph or an outcome as a flowchart."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from issue_runtime.engine.layout import Layout
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome
from issue_spec import Trace
from issue_spec.machine import Labeller
from issue_spec.trace import OpTrace

# All that could mean something to Mermaid, Markdown or HTML: anything but words and spaces.
_SPECIAL = re.compile(r"[^\w .-]|(?<![^\W_])[_.-]|[_.-](?![^\W_])")
_STYLES = {
    "retired": "fill:#d7f0d9,color:#000",
    "faulted": "fill:#f8d3d0,color:#000",
    "squashed": "fill:#e4e4e4,color:#000",
    "skipped": "stroke-dasharray:4",
    "pending": "fill:#fdf0c8,color:#000",
}


def to_mermaid(graph: Mapping[str, Op[Any, Any]] | Outcome) -> str:
    """The text of a Mermaid flowchart, with each op's ports and, for an outcome, how it ended.

    Nothing is run or claimed. Dotted arrows pass no value, and a fan-out is one box.
    """
    lines = _of_trace(graph.trace) if isinstance(graph, Outcome) else _of_graph(Layout(graph))
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _of_graph(layout: Layout) -> Iterator[str]:
    graph, labels = layout.graph, map(Labeller().take, layout.wanted_labels())
    for op, (label, node) in enumerate(zip(labels, layout.nodes, strict=True)):
        ports = [node.port, *(node.options.other_ports if node.options else ())]
        yield _box(op, label, [port.name or "port" for port in ports], graph.terms[op].fan_out)
    for op, deps in enumerate(graph.deps):
        yield from _arrows(op, deps, graph.terms[op].after, graph.fallbacks.get(op))


def _of_trace(trace: Trace) -> Iterator[str]:
    shown = {label: op for label, op in trace.ops.items() if op.parent is None}
    numbers = {label: number for number, label in enumerate(shown)}
    children = {label: Counter[str]() for label in shown}
    for op in trace.ops.values():
        if op.parent is not None:
            children[op.parent][_status(op)] += 1
    for label, op in shown.items():
        endings = [_status(op), *(f"{count} {ended}" for ended, count in children[label].items())]
        box = _box(numbers[label], label, [op.port, *op.other_ports], op.fan_out, endings)
        yield f"{box}:::{_status(op)}"
    for label, op in shown.items():
        deps = [numbers[dep] for dep in op.deps if dep in numbers]
        fallback = None if op.fallback is None else numbers[op.fallback]
        yield from _arrows(numbers[label], deps, len(op.after), fallback)
    used = set(map(_status, shown.values()))
    yield from (f"classDef {status} {style}" for status, style in _STYLES.items() if status in used)


def _status(op: OpTrace) -> str:
    return "skipped" if op.skipped else op.status


def _box(op: int, label: str, ports: list[str], fan_out: object, more: Sequence[str] = ()) -> str:
    lines = [label, f"on {' and '.join(ports)}", *more]
    text = "<br>".join(_SPECIAL.sub(lambda sign: f"#{ord(sign[0])};", line) for line in lines)
    return f'n{op}[["{text}"]]' if fan_out else f'n{op}["{text}"]'


def _arrows(op: int, deps: Sequence[int], after: int, fallback: int | None) -> Iterator[str]:
    """The last `after` of the deps pass no value."""
    valued = len(deps) - after
    yield from (f"n{dep} --> n{op}" for dep in dict.fromkeys(deps[:valued]))
    yield from (f"n{dep} -.-> n{op}" for dep in dict.fromkeys(deps[valued:]))
    if fallback is not None:
        yield f"n{op} -. fallback .-> n{fallback}"
