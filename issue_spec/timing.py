"""Moved to `analysis`."""

from issue_spec.analysis import Timing

__all__ = ["Timing"]
