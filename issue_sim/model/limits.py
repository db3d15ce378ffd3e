"""How large an input may be. Past these, it is refused before anything is built for it."""

from issue_spec.limits import NS_PER_SECOND

MAX_FILE_BYTES = 256 * 2**20
MAX_OPS = 2_000_000  # in one run of each workload, with fan-outs at their mean width
MAX_STEPS = 20_000_000  # the attempts that those ops may make, and their effects
MAX_DEPS = 5_000_000  # in a task table or among copies, where one name can stand for many
MAX_COUNT = 1_000_000
MAX_RUNS = 10_000_000
MAX_OPS_PLAYED = 200_000_000  # in one replication
MAX_ATTEMPTS = 1_000
MAX_EFFECTS = 1_000
MAX_SLOTS = 1_000_000_000
MAX_AMOUNT = 10**18
MAX_FACTOR = 1_000_000  # a scale, a slowdown, or so many times the traffic
MAX_STEPS_IN_A_PERIOD = 100_000
MAX_STEPS_PLAYED = 2_000_000  # of the ports' schedules, in one replication
MAX_P95_OVER_P50 = 10**9  # a lognormal's p95 over its p50
MAX_RUN_DEPTH = 16  # of runs inside the ops of others
MAX_NESTING = 64  # of brackets, in TOML and JSON
MAX_TITLE_ROWS = 50
MAX_CELL_CHARACTERS = 10_000_000
MAX_YEARS = 100
MAX_DURATION_NS = MAX_YEARS * 365 * 86_400 * NS_PER_SECOND
