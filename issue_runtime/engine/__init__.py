"""Carries out the spec's actions for a run. Each file imports only those listed before it.

layout, results, state, cancellation, user_code, nesting, effects, attempt, middleware,
work, batches, leases, observers, executor, lifecycle, blocks, ctrl_c, inline.
"""
