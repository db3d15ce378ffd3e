"""The graphs that are timed, as each op's deps by position."""

import random

import issue_runtime as issue

LAYER = 100


def chain(size):
    return [(op - 1,) if op else () for op in range(size)]


def wide(size):
    return [()] * size


def layered(size):
    """Layers of 100, in which each op needs three ops of the layer before."""
    pick = random.Random(0).sample
    return [
        tuple(pick(range((op // LAYER - 1) * LAYER, op // LAYER * LAYER), 3)) if op >= LAYER else ()
        for op in range(size)
    ]


SHAPES = {"chain": chain, "wide": wide, "layered": layered}
FIVE_OPS = [(), (0,), (0,), (0,), (1, 2, 3)]


def build(shape, port, work):
    ops = []
    for deps in shape:
        ops.append(issue.op(work, *[ops[dep] for dep in deps], port=port))
    return {f"n{index}": op for index, op in enumerate(ops)}
