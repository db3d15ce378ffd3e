"""From a model or from traces to figures: play, tabulate, sum up, estimate."""

from issue_sim.measure.analysis import (
    analyse_model,
    analyse_traces,
    by_tenant,
    by_workload,
    time_of_period,
)
from issue_sim.measure.demand import (
    FEWEST_CONTROLLED,
    ControlVariate,
    Demand,
    control_for,
    sample_without_limits,
    typical,
    without_limits,
)
from issue_sim.measure.detail import BATCH_TO_FILL
from issue_sim.measure.experiment import MAX_REPLICATIONS, Experiment, Progress, Workers, cores
from issue_sim.measure.measurement import HOURS_A_MONTH, Measurement, costs
from issue_sim.measure.run_times import BATCHES, Batches, Control, RunTimes, difference, rank
from issue_sim.measure.tables import Flags, Steps
from issue_sim.measure.tabulating import Tables, tabulate
