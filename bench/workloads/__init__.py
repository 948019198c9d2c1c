"""The workloads, in the order of the report. Each takes the testbed and gives rows of a table."""

from collections.abc import Callable

from harness.testbed import Testbed
from report.results import Row

from . import (
    audit,
    bodies,
    commands,
    connections,
    events,
    features,
    growth,
    history,
    memory,
    postgres,
    requests,
    teams,
)

WORKLOADS: dict[str, Callable[[Testbed], list[Row]]] = {
    "requests": requests.http1,
    "connections": connections.same_host,
    "downloads": bodies.downloads,
    "uploads": bodies.uploads,
    "memory": memory.at_rest,
    "idle": memory.idle_connections,
    "http2": requests.http2,
    "hosts": connections.new_hosts,
    "compressed": requests.compressed,
    "events": events.streams,
    "postgres": postgres.transactions,
    "rules": growth.rules,
    "sandboxes": growth.sandboxes,
    "loading": growth.loading,
    "limit": features.rate_limit,
    "leak-guard": features.leak_guard,
    "teams": teams.reload,
    "history": history.search,
    "run": commands.run,
    "diff": commands.diff,
    "audit": audit.verify_and_replay,
}
