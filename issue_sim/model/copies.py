"""An op with `copies` stands for so many plain ops, which can be paired with another's."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from issue_sim.errors import InputError, quoted, unknown
from issue_sim.model import schema
from issue_sim.model.limits import MAX_DEPS, MAX_OPS
from issue_sim.model.op_keys import names
from issue_sim.model.parts import OpModel
from issue_sim.model.validation import place_of
from issue_spec.machine.graph import Labeller


def partners(index: int, copies: int, theirs: int) -> range:
    """Which of a paired dep's copies the copy `index` waits for: those in the same share."""
    first = index * theirs // copies
    return range(first, max(first + 1, (index + 1) * theirs // copies))


def with_copies(ops: Sequence[OpModel], written: Mapping[str, schema.Op]) -> Sequence[OpModel]:
    """The ops, each that has `copies` replaced by them, `label[0]` and so on."""
    if not any(op.copies or op.paired_deps for op in written.values()):
        return ops
    _check(ops, written)
    labeller = Labeller()
    for label in written:
        labeller.take(label)
    labels = {
        label: [labeller.take(f"{label}[{index}]") for index in range(op.copies or 0)] or [label]
        for label, op in written.items()
    }
    copied = []
    for op in ops:
        common = tuple(copy for dep in op.deps for copy in labels[dep])
        after = tuple(copy for dep in op.after for copy in labels[dep])
        paired = [labels[dep] for dep in _paired(op, written[op.label])]
        ours = labels[op.label]
        for index, label in enumerate(ours):
            own = (theirs[n] for theirs in paired for n in partners(index, len(ours), len(theirs)))
            fallback = op.fallback and labels[op.fallback][index]
            copy = replace(op, label=label, deps=(*common, *own), after=after, fallback=fallback)
            if op.weights and op.count is None:
                copy = replace(copy, weights=(op.weights[index % len(op.weights)],))
            copied.append(copy)
    return copied


def _paired(op: OpModel, written: schema.Op) -> list[str]:
    return [name for name in names(written.paired_deps) if name not in op.deps + op.after]


def _check(ops: Sequence[OpModel], written: Mapping[str, schema.Op]) -> None:
    widths = {label: op.copies or 1 for label, op in written.items()}
    links = 0
    for op in ops:
        place, paired = place_of("ops", op.label), _paired(op, written[op.label])
        for dep in (*op.deps, *op.after, *paired, *filter(None, [op.fallback])):
            if dep not in widths:
                raise InputError(unknown("op", dep, widths), place)
        if op.fallback and widths[op.fallback] != widths[op.label]:
            raise InputError("an op and its fallback need as many 'copies'", f"{place}.fallback")
        for dep in paired:
            if written[dep].count is not None and not written[dep].copies:
                cause = f"the children of {quoted(dep)} cannot be paired; give it 'copies' instead"
                raise InputError(cause, f"{place}.paired_deps")
        links += widths[op.label] * sum(widths[dep] for dep in op.deps + op.after)
        links += sum(max(widths[op.label], widths[dep]) for dep in paired)
    for size, limit, what in ((sum(widths.values()), MAX_OPS, "ops"), (links, MAX_DEPS, "deps")):
        if size > limit:
            raise InputError(f"the copies make {size:,} {what}, and the limit is {limit:,}", "ops")
