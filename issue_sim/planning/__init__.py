"""Capacity planning: the questions that can be asked of a model, a history or traces."""

from issue_sim.planning.analyses import report, run
from issue_sim.planning.levels import tradeoff
from issue_sim.planning.plans import plan
from issue_sim.planning.sweeps import sweep
from issue_sim.planning.traffic import headroom
from issue_sim.planning.variants import compare
