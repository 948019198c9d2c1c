"""The workloads, in the order of the report. Each takes the testbed and gives rows of a table."""

from collections.abc import Callable

from harness.testbed import Testbed
from report.results import Row

from . import (
    audit,
    bodies,
    connections,
    diff,
    events,
    features,
    growth,
    history,
    jobs,
    memory,
    postgres,
    push,
    requests,
    start,
    teams,
)

WORKLOADS: dict[str, Callable[[Testbed], list[Row]]] = {
    "requests": requests.http1,
    "one-connection": requests.one_connection,
    "connections": connections.same_host,
    "downloads": bodies.downloads,
    "uploads": bodies.uploads,
    "memory": memory.at_rest,
    "idle": memory.idle_connections,
    "http2": requests.http2,
    "hosts": connections.new_hosts,
    "compressed": requests.compressed,
    "events": events.streams,
    "start": start.first_reply,
    "jobs": jobs.under_run,
    "model-call": jobs.model_call,
    "run": start.run,
    "postgres": postgres.transactions,
    "rules": growth.rules,
    "sandboxes": growth.sandboxes,
    "loading": growth.loading,
    "limit": features.rate_limit,
    "leak-guard": features.leak_guard,
    "teams": teams.reload,
    "history": history.search,
    "push": push.fast_forward,
    "diff": diff.large_policies,
    "audit": audit.verify_and_replay,
}
