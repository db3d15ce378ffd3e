"""Nothing recurses over a graph."""

import issue_runtime as issue

OPS = 30_000


async def test_a_long_chain_runs_from_its_last_op():
    async def count(ctx, before=0):
        return before + 1

    last = issue.op(count, port=issue.OPEN)
    for _ in range(OPS - 1):
        last = issue.op(count, last, port=issue.OPEN)
    outcome = await issue.retire({"last": last})
    assert outcome.value(last) == len(issue.critical_path(outcome)) == OPS
