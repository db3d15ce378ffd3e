"""Hold a scheduler to the rules, with an independent reference model as the judge.

The guide is docs/conformance.md. Only the names for Hypothesis need the extra `conformance`.
"""

from typing import TYPE_CHECKING

from issue_sim.conformance.async_backend import AsyncBackend, CannotJudge
from issue_sim.conformance.cases import play_case, write_cases
from issue_sim.conformance.lockstep import Backend, Divergence, Lockstep
from issue_sim.conformance.reference.steps import (
    Abandon,
    Abort,
    AddPort,
    Advance,
    Answer,
    BatchPlan,
    Cancel,
    Correct,
    Event,
    Finish,
    FinishBatch,
    Hold,
    OpPlan,
    PrepareNow,
    RatePlan,
    Resize,
    Resume,
    Rules,
    SetHeadroom,
    SetRates,
    Start,
    Step,
    Together,
    UndoPlan,
)
from issue_sim.conformance.runtime_backend import RuntimeBackend
from issue_sim.conformance.simulator_backend import SimulatorBackend
from issue_spec.lazy import on_first_use

if TYPE_CHECKING:
    from issue_sim.conformance.strategies import ConformanceMachine, graphs, models, ports, starts
else:
    __getattr__, __dir__ = on_first_use(
        __name__, {"strategies": ["ConformanceMachine", "graphs", "models", "ports", "starts"]}
    )

__all__ = [
    "Abandon",
    "Abort",
    "AddPort",
    "Advance",
    "Answer",
    "AsyncBackend",
    "Backend",
    "BatchPlan",
    "Cancel",
    "CannotJudge",
    "ConformanceMachine",
    "Correct",
    "Divergence",
    "Event",
    "Finish",
    "FinishBatch",
    "Hold",
    "Lockstep",
    "OpPlan",
    "PrepareNow",
    "RatePlan",
    "Resize",
    "Resume",
    "Rules",
    "RuntimeBackend",
    "SetHeadroom",
    "SetRates",
    "SimulatorBackend",
    "Start",
    "Step",
    "Together",
    "UndoPlan",
    "graphs",
    "models",
    "play_case",
    "ports",
    "starts",
    "write_cases",
]
