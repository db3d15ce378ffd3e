"""Hold a scheduler to the rules, with an independent reference model as the judge.

This needs the extra `conformance`. The guide is docs/conformance.md.
"""

from issue_sim.conformance.async_backend import AsyncBackend
from issue_sim.conformance.cases import play_case, write_cases
from issue_sim.conformance.lockstep import Backend, Divergence, Lockstep
from issue_sim.conformance.reference.plans import BatchPlan, OpPlan, RatePlan, UndoPlan
from issue_sim.conformance.reference.steps import (
    Abandon,
    Abort,
    AddPort,
    Advance,
    Answer,
    Correct,
    Event,
    Finish,
    FinishBatch,
    Hold,
    PrepareNow,
    Resize,
    Resume,
    SetRates,
    Start,
    Step,
    Together,
)
from issue_sim.conformance.rules import Rules

try:
    from issue_sim.conformance.state_machine import ConformanceMachine
    from issue_sim.conformance.strategies import graphs, ports, starts
except ModuleNotFoundError as missing:
    missing.add_note("The kit needs its extra: pip install '.[conformance]' in a clone")
    raise

__all__ = [
    "Abandon",
    "Abort",
    "AddPort",
    "Advance",
    "Answer",
    "AsyncBackend",
    "Backend",
    "BatchPlan",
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
    "SetRates",
    "Start",
    "Step",
    "Together",
    "UndoPlan",
    "graphs",
    "play_case",
    "ports",
    "starts",
    "write_cases",
]
