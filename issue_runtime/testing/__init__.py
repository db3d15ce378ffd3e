"""Helpers for testing graphs: a virtual clock, and a search of the ways in which a run can go."""

from typing import TYPE_CHECKING

from issue_runtime.testing.virtual_loop import run, sleep
from issue_spec.lazy import on_first_use

if TYPE_CHECKING:
    from issue_runtime.testing.exploring import Exploration, explore
    from issue_runtime.testing.stand_ins import InjectedFault
else:
    __getattr__, __dir__ = on_first_use(
        __name__, {"exploring": ["Exploration", "explore"], "stand_ins": ["InjectedFault"]}
    )

__all__ = ["Exploration", "InjectedFault", "explore", "run", "sleep"]
