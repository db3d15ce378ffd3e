"""Carries out the spec's actions for a run. `executor` is the place to start reading.

Compiled files hold no coroutine, so that tracebacks and profilers can follow a task into the
user's code. pyproject.toml lists them, and the order in which the files may import each other.
"""
