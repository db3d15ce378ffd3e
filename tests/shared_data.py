"""Where the outside data lies, when it is there: in a folder `shared` beside the checkout."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
PUBLIC = ["issue_spec", "issue_runtime", "issue_runtime.maybe", "issue_runtime.testing"]
PUBLIC += ["issue_runtime.otel", "issue_runtime.prometheus", "issue_runtime.redis"]
PUBLIC += ["issue_sim", "issue_sim.conformance"]
