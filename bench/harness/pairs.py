"""Compares two gateways precisely enough to detect a 10% difference on a noisy machine.

Both stay up, on one core, and are loaded in turns of a few hundredths of a second. Whatever slows
the machine lasts longer than a turn, and so slows both.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from . import HOST
from .client import Connection, Route
from .origins import BODIES
from .peers import KEYSTILE, Job
from .testbed import Testbed

TURN_SECONDS = 0.025
CONNECTIONS = 20


@dataclass(frozen=True)
class Call:
    """A request for the small body."""

    path: str = "/small"
    host: str = HOST
    password: str | None = None

    def connect(self, route: Route) -> Connection:
        """Gives a connection on which the call has been made once."""
        connection = Connection(replace(route, host=self.host, password=self.password))
        connection.expect(self.path, BODIES["/small"])
        return connection


@dataclass(frozen=True)
class Side:
    job: Job
    calls: Sequence[Call] = (Call(),)


# Does a little work, and returns the number of units done.
Step = Callable[[], int]
Traffic = Callable[[ExitStack, Route, Sequence[Call]], Step]


def kept_alive(stack: ExitStack, route: Route, calls: Sequence[Call]) -> Step:
    chosen = [calls[n % len(calls)] for n in range(CONNECTIONS)]
    connections = [stack.enter_context(call.connect(route)) for call in chosen]

    def step() -> int:
        for connection, call in zip(connections, chosen, strict=True):
            connection.send(call.path)
        for connection in connections:
            connection.receive_quickly(BODIES["/small"])
        return len(connections)

    return step


def reconnecting(_stack: ExitStack, route: Route, calls: Sequence[Call]) -> Step:
    def step() -> int:
        for call in calls:
            call.connect(route).socket.close()
        return len(calls)

    return step


def compare(testbed: Testbed, sides: dict[str, Side], traffic: Traffic) -> dict[str, list[float]]:
    """Each side's CPU microseconds for a unit of `traffic`, in each run."""
    runs = [one_run(testbed, list(sides.values()), traffic) for _ in range(testbed.settings.runs)]
    return {name: [run[n] * 1e6 for run in runs] for n, name in enumerate(sides)}


def one_run(testbed: Testbed, sides: list[Side], traffic: Traffic) -> list[float]:
    with ExitStack() as stack:
        proxies = [stack.enter_context(testbed.start(KEYSTILE, side.job)) for side in sides]
        steps = [traffic(stack, p.route, s.calls) for p, s in zip(proxies, sides, strict=True)]
        for step in steps:
            turn(step)
        cpu, units = [0.0] * len(sides), [0.0] * len(sides)
        deadline = time.monotonic() + testbed.settings.seconds
        while time.monotonic() < deadline:
            for n, proxy in enumerate(proxies):
                seconds, done = proxy.spend(partial(turn, steps[n]))
                cpu[n] += seconds
                units[n] += done
        return [seconds / count for seconds, count in zip(cpu, units, strict=True)]


def turn(step: Step) -> int:
    units, deadline = 0, time.monotonic() + TURN_SECONDS
    while not units or time.monotonic() < deadline:
        units += step()
    return units
