"""Carries out the spec's actions for a run. Each file imports only those listed before it.

layout, results, state, cancellation, user_code, nesting, effects, attempt, batches, middleware,
work, leases, observers, executor, opening, lifecycle, block_run, blocks, ctrl_c, inline.

Files with coroutines are never compiled, so that tracebacks and profilers can follow a task into
the user's code. The rest mostly are: see the list in pyproject.toml.
"""
