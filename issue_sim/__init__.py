"""The simulator and the capacity planner.

What needs NumPy is imported when it is first used, so that the command starts fast.
"""

from typing import TYPE_CHECKING

from issue_sim.errors import InputError
from issue_sim.results import (
    Analysis,
    Difference,
    Gain,
    OpUse,
    Period,
    Plan,
    Point,
    PortUse,
    Queue,
    RateUse,
    Record,
    Runs,
    Study,
    Sweep,
    Target,
    TimeOfPeriod,
    Verdict,
    Wall,
)
from issue_spec.lazy import on_first_use

if TYPE_CHECKING:
    from issue_sim.backends import rehearse, simulate
    from issue_sim.fitting.backtesting import Backtest, Prediction, backtest
    from issue_sim.fitting.checking import Check
    from issue_sim.fitting.modelling import Agreement, Fit, fit
    from issue_sim.inputs.loading import from_dict, load
    from issue_sim.model import Model
    from issue_sim.planning import compare, headroom, plan, report, run, sweep, tradeoff
    from issue_sim.reporting.page import write_page
    from issue_sim.reporting.perfetto import write_perfetto
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "backends": ["rehearse", "simulate"],
            "fitting.backtesting": ["Backtest", "Prediction", "backtest"],
            "fitting.modelling": ["Agreement", "Fit", "fit"],
            "fitting.checking": ["Check"],
            "inputs.loading": ["from_dict", "load"],
            "model": ["Model"],
            "planning": ["compare", "headroom", "plan", "report", "run", "sweep", "tradeoff"],
            "reporting.page": ["write_page"],
            "reporting.perfetto": ["write_perfetto"],
        },
    )

__all__ = [
    "Agreement",
    "Analysis",
    "Backtest",
    "Check",
    "Difference",
    "Fit",
    "Gain",
    "InputError",
    "Model",
    "OpUse",
    "Period",
    "Plan",
    "Point",
    "PortUse",
    "Prediction",
    "Queue",
    "RateUse",
    "Record",
    "Runs",
    "Study",
    "Sweep",
    "Target",
    "TimeOfPeriod",
    "Verdict",
    "Wall",
    "backtest",
    "compare",
    "fit",
    "from_dict",
    "headroom",
    "load",
    "plan",
    "rehearse",
    "report",
    "run",
    "simulate",
    "sweep",
    "tradeoff",
    "write_page",
    "write_perfetto",
]
