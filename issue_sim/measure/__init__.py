"""From a model or from traces to figures: play, tabulate, sum up, estimate."""

from issue_sim.measure.analysis import (
    analyse_model,
    analyse_traces,
    by_tenant,
    by_workload,
    time_of_period,
)
from issue_sim.measure.demand import Demand, sample_without_limits, without_limits
from issue_sim.measure.detail import BATCH_TO_FILL
from issue_sim.measure.estimates import (
    BATCHES,
    FEWEST_CONTROLLED,
    Control,
    ControlVariate,
    control_for,
    difference,
    typical,
)
from issue_sim.measure.experiment import MAX_REPLICATIONS, Experiment
from issue_sim.measure.measurement import HOURS_A_MONTH, Measurement, costs
from issue_sim.measure.run_times import Batches, RunTimes
from issue_sim.measure.tables import Flags, Steps
from issue_sim.measure.tabulating import Tables, tabulate
from issue_sim.measure.workers import Progress, Workers, cores
