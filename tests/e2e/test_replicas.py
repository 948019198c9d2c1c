"""Two gateways on one real Valkey, with one CA, behave as one."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.agent import Agent, manage, outcome
from harness.gateway import Gateway
from harness.origin import Response
from harness.pki import make_ca
from harness.process import DEADLINE, wait_for
from harness.valkey import Valkey


@pytest.fixture
def origin(start_origin, stack, key):
    """Answers at once, except that /hold waits for the end of the test."""
    over = threading.Event()
    stack.callback(over.set)

    def app(request):
        if request.target == "/hold":
            over.wait(2 * DEADLINE)
        return Response(b"ok")

    return start_origin(["api.corp.test"], app, [f"Bearer {key}"])


@pytest.fixture
def replicas(stack, tmp_path, origin, key):
    """Starts two replicas under a role with these limits, and returns a sandbox that both know."""
    valkey = stack.enter_context(Valkey(tmp_path))
    ca = make_ca(tmp_path, "/CN=Fleet")

    def start(limits):
        api = {"hosts": "api.corp.test", "upstream": origin.upstream, "allow": "GET /{ok,hold}"}
        policy = {
            "secrets": {"key": {"env": "REAL_KEY"}},
            "services": {"api": api | {"secret": "key", "ask": "GET /pay"}},
            "roles": {"agent": {"services": "api", "limits": limits}},
        }
        flags = ["--store", valkey.url, "--ca-cert", ca.cert, "--ca-key", ca.key]
        first, second = (Gateway(tmp_path, policy, {"REAL_KEY": key}, flags) for _ in range(2))
        # The first replica may be killed, so its exit status is not checked.
        stack.callback(first.process.stop)
        first.__enter__()
        stack.enter_context(second)
        token = manage(first, "sandbox", "create", "--role", "agent", "--name", "job")["token"]
        return (first, second), (Agent(first, token), Agent(second, token))

    return start


def test_200_parallel_requests_get_exactly_a_budget_of_100(replicas, origin):
    gateways, agents = replicas({"requests": 100})
    connections = [agent.connect() for agent in agents * 100]
    together = threading.Barrier(len(connections), timeout=DEADLINE)

    def call(connection):
        with closing(connection):
            together.wait()
            return outcome(connection, "/ok")

    with ThreadPoolExecutor(len(connections)) as pool:
        outcomes = Counter(pool.map(call, connections))

    assert outcomes == {"200": 100, "budget_spent": 100}
    assert len(origin.seen) == 100
    for gateway in gateways:
        [sandbox] = manage(gateway, "sandbox", "list")
        assert sandbox["limits"][0]["summary"] == "requests 100/100"


def test_a_revocation_ends_open_requests_on_both(replicas, origin):
    (first, _), agents = replicas([])
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(agent.get, "/hold") for agent in agents]
        wait_for(lambda: len(origin.seen) == 2, "both requests")
        first.command("sandbox", "revoke", "job", "--admin", first.admin)
        assert [request.result() for request in held] == ["unauthenticated"] * 2
    assert [agent.get("/ok") for agent in agents] == ["407"] * 2


def test_a_block_reaches_the_other(replicas):
    (first, _), (_, there) = replicas([])
    assert there.get("/ok") == "200"
    first.command("block", "add", "api.corp.test", "--admin", first.admin)
    wait_for(lambda: there.get("/ok") == "blocked", "the block")


def test_refusals_on_both_add_up_to_a_suspension_on_both(replicas):
    _, (here, there) = replicas({"refusals": 2})
    assert [here.get("/other"), there.get("/other")] == ["no_rule"] * 2
    assert there.get("/ok") == "sandbox_suspended"
    wait_for(lambda: here.get("/ok") == "sandbox_suspended", "the suspension")


def test_a_killed_gateway_frees_its_slots_and_hands_no_budget_back(replicas, origin):
    (first, _), (here, there) = replicas([{"concurrent": 2}, {"requests": 4}])
    with closing(here.connect()) as one, closing(here.connect()) as two:
        one.request("GET", "/hold")
        two.request("GET", "/hold")
        wait_for(lambda: len(origin.seen) == 2, "both requests")
        assert there.get("/ok") == "rate_limited"

        first.process.signal(signal.SIGKILL)

        wait_for(lambda: there.get("/ok") == "200", "a free slot")
    assert [there.get("/ok"), there.get("/ok")] == ["200", "budget_spent"]


def waiting(gateway):
    return wait_for(lambda: manage(gateway, "approvals", "list"), "a held request")[0]["id"]


def test_a_request_held_on_one_is_approved_through_the_other(replicas, origin):
    (first, second), (here, _) = replicas([])
    with ThreadPoolExecutor() as pool:
        held = pool.submit(here.get, "/pay")
        second.command("approvals", "approve", waiting(second), "--admin", second.admin)
        assert held.result() == "200"
    assert origin.lines() == ["GET /pay"]
    [used] = wait_for(lambda: first.audit("approval", action="used"), "its record")
    assert used["operator"] == "admin"


def test_a_killed_gateway_loses_no_approval(replicas, origin):
    (first, second), (here, there) = replicas([])
    with closing(here.connect()) as connection:
        connection.request("GET", "/pay")
        approval = waiting(second)
        first.process.signal(signal.SIGKILL)
        first.process.finish(check=False)

    second.command("approvals", "approve", approval)

    assert there.get("/pay") == "200"
    assert origin.lines() == ["GET /pay"]
    assert [record["approval"] for record in second.audit("request")] == [approval]
