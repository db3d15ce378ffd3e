"""`to_mermaid`: a graph or an outcome as a flowchart."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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


class _Box(NamedTuple):
    lines: Sequence[str]
    deps: Sequence[int]
    after: Sequence[int]
    fallback: int | None
    is_fan_out: bool
    status: str | None = None


def to_mermaid(graph: Mapping[str, Op[Any, Any]] | Outcome) -> str:
    """The text of a Mermaid flowchart, with each op's ports and, for an outcome, how it ended.

    Nothing is run or claimed. Dotted arrows pass no value, and a fan-out is one box.
    """
    boxes = _of_trace(graph.trace) if isinstance(graph, Outcome) else _of_graph(Layout(graph))
    lines = []
    for op, box in enumerate(boxes):
        text = "<br>".join(
            [_SPECIAL.sub(lambda sign: f"#{ord(sign[0])};", one) for one in box.lines]
        )
        shape = f'[["{text}"]]' if box.is_fan_out else f'["{text}"]'
        lines.append(f"n{op}{shape}" + ("" if box.status is None else f":::{box.status}"))
    for op, box in enumerate(boxes):
        lines += [f"n{dep} --> n{op}" for dep in dict.fromkeys(box.deps)]
        lines += [f"n{dep} -.-> n{op}" for dep in dict.fromkeys(box.after)]
        if box.fallback is not None:
            lines.append(f"n{op} -. fallback .-> n{box.fallback}")
    shown = {box.status for box in boxes}
    lines += [f"classDef {status} {style}" for status, style in _STYLES.items() if status in shown]
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _of_graph(layout: Layout) -> list[_Box]:
    boxes, graph, take = [], layout.graph, Labeller().take
    for op, (label, node) in enumerate(zip(layout.wanted_labels(), layout.nodes, strict=True)):
        ports = [node.port, *(node.options.other_ports if node.options else ())]
        terms, deps = graph.terms[op], graph.deps[op]
        lines = [take(label), _on([port.name or "port" for port in ports])]
        valued = len(deps) - terms.after
        fallback = graph.fallbacks.get(op)
        boxes.append(_Box(lines, deps[:valued], deps[valued:], fallback, bool(terms.fan_out)))
    return boxes


def _of_trace(trace: Trace) -> list[_Box]:
    shown = {label: op for label, op in trace.ops.items() if op.parent is None}
    numbers = {label: number for number, label in enumerate(shown)}
    children: dict[str, Counter[str]] = {label: Counter() for label in shown}
    for op in trace.ops.values():
        if op.parent is not None:
            children[op.parent][_status(op)] += 1
    boxes = []
    for label, op in shown.items():
        status = _status(op)
        counts = [f"{count} {ended}" for ended, count in children[label].items()]
        lines = [label, _on([op.port, *op.other_ports]), status, *counts]
        given = [numbers[dep] for dep in op.deps if dep in numbers]
        valued = len(given) - len(op.after)
        fallback = None if op.fallback is None else numbers[op.fallback]
        boxes.append(
            _Box(lines, given[:valued], given[valued:], fallback, bool(op.fan_out), status)
        )
    return boxes


def _status(op: OpTrace) -> str:
    return "skipped" if op.skipped else op.status


def _on(ports: list[str]) -> str:
    return f"on {' and '.join(ports)}"
