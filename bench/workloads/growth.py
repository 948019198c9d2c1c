"""What a larger policy, or more sandboxes, adds to a request and to a start."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from harness import LOOPBACK, MIB, Failure, pairs
from harness.pairs import Call, Side
from harness.peers import KEYSTILE
from harness.testbed import Testbed
from report.results import Row, Samples, growing

from .shapes import SHAPES, many_roles, spread

FEW, SOME, MANY = 10, 1_000, 10_000
AT_MOST = 1.1
OPERATORS = 10


def sizes(testbed: Testbed, few: int, *larger: int) -> list[int]:
    return [few, *map(testbed.settings.scaled, larger)]


def rules(testbed: Testbed) -> list[Row]:
    rows = []
    for name, shape in SHAPES.items():
        sides = {f"{size:,}": shape(testbed.job(), size) for size in sizes(testbed, FEW, MANY)}
        rows.append(per_request(testbed, name, sides))
        if shape is many_roles:
            rows.append(per_connection(testbed, name, sides))
    return rows


def sandboxes(testbed: Testbed) -> list[Row]:
    sides = {f"{size:,}": with_sandboxes(testbed, size) for size in sizes(testbed, FEW, MANY)}
    return [measure(testbed, "live sandboxes", sides) for measure in (per_request, per_connection)]


def loading(testbed: Testbed) -> list[Row]:
    """From the start of the process to its first response."""
    rows = []
    for name, shape in SHAPES.items():
        sides = {
            f"{size:,}": shape(testbed.job(), size) for size in sizes(testbed, FEW, SOME, MANY)
        }
        cpu: Samples = {size: [] for size in sides}
        memory: Samples = {size: [] for size in sides}
        for _ in range(testbed.settings.runs):
            for size, side in sides.items():
                with testbed.start(KEYSTILE, side.job) as proxy, side.calls[0].connect(proxy.route):
                    cpu[size].append(proxy.server.cpu() * 1000)
                    memory[size].append(proxy.server.private() / MIB)
        rows.append(growing("loading", f"CPU to load, ms: {name}", cpu, MANY / SOME))
        rows.append(growing("loading", f"Memory, MiB: {name}", memory, MANY / SOME))
    return rows[::2] + rows[1::2]


def per_request(testbed: Testbed, name: str, sides: dict[str, Side]) -> Row:
    samples = pairs.compare(testbed, sides, pairs.kept_alive)
    return growing("growth", f"CPU per request, µs: {name}", samples, AT_MOST)


def per_connection(testbed: Testbed, name: str, sides: dict[str, Side]) -> Row:
    """A client logs in once for each connection."""
    samples = pairs.compare(testbed, sides, pairs.reconnecting)
    return growing("growth", f"CPU per new connection, µs: {name}", samples, AT_MOST)


def with_sandboxes(testbed: Testbed, size: int) -> Side:
    """Issues the tokens once: every gateway on that state folder finds them in the store."""
    job, state = testbed.job(), testbed.folder / f"sandboxes-{size}"
    policy = job.usual_policy() | {"roles": {"agent": {"services": ["api"], "lifetime": "2h"}}}
    job = replace(job, policy=policy, state=state)
    with testbed.start(KEYSTILE, job) as proxy, ThreadPoolExecutor(OPERATORS) as operators:
        wait_for_admin(proxy.admin_port)
        login = (state / "admin-token").read_text().strip()
        counts = [size // OPERATORS] * OPERATORS
        batches = operators.map(lambda count: issue(proxy.admin_port, login, count), counts)
        tokens = [token for batch in batches for token in batch]
    return Side(job, [Call(password=tokens[n]) for n in spread(size)])


def wait_for_admin(port: int) -> None:
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=60)) as admin:
        admin.request("GET", "/healthz")
        admin.getresponse()


def issue(port: int, login: str, count: int) -> list[str]:
    tokens, headers = [], {"Authorization": f"Bearer {login}"}
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=60)) as admin:
        for _ in range(count):
            admin.request("POST", "/v1/sandboxes", b'{"role": "agent"}', headers)
            if "token" not in (answer := json.load(admin.getresponse())):
                raise Failure(f"no sandbox was issued: {answer}")
            tokens.append(answer["token"])
    return tokens
