"""A sandbox and the children that it creates, on two replicas that share a real Valkey."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.agent import Agent, manage
from harness.origin import Response
from harness.pki import make_ca
from harness.process import DEADLINE, wait_for
from harness.valkey import Valkey

SELF, CHILDREN = "keystile.internal/v1/self", "keystile.internal/v1/children"


@pytest.fixture
def origin(start_origin, stack, key):
    """Answers at once, except that /hold waits for the end of the test."""
    over = threading.Event()
    stack.callback(over.set)

    def app(request):
        if request.target == "/hold":
            over.wait(2 * DEADLINE)
        return Response(b"ok")

    return start_origin(["api.corp.test", "private.corp.test"], app, [f"Bearer {key}"])


@pytest.fixture
def family(stack, tmp_path, start_gateway, origin, key):
    """Returns two replicas, and a lead on the first whose role has these limits."""
    valkey, ca = stack.enter_context(Valkey(tmp_path)), make_ca(tmp_path, "/CN=Fleet")

    def service(allow, host="api.corp.test", **more):
        return {"hosts": host, "upstream": origin.upstream, "secret": "key", "allow": allow, **more}

    def start(limits):
        after = {"request": "GET /publish", "after": "private"}
        policy = {
            "secrets": {"key": {"env": "REAL_KEY"}},
            "services": {
                "both": service(["GET /{ok,hold,publish}", "GET /repos/${repo}"], deny=[after]),
                "leads": service("GET /merge"),
                "reviewers": service("GET /review"),
                "private": service("GET /", "private.corp.test"),
            },
            "roles": {
                "lead": {"services": ["both", "leads", "private"], "limits": limits},
                "reviewer": {"services": ["both", "reviewers", "private"]},
            },
        }
        for role in policy["roles"].values():
            role |= {"params": ["repo"], "children": ["reviewer"]}
        flags = ["--store", valkey.url, "--ca-cert", ca.cert, "--ca-key", ca.key]
        gateways = [start_gateway(policy, {"REAL_KEY": key}, flags) for _ in range(2)]
        create = ["sandbox", "create", "--role=lead", "--name=job", "--param=repo=app"]
        return gateways, Agent(gateways[0], manage(gateways[0], *create)["token"])

    return start


def child(parent, gateway):
    status, created = parent.call("POST", CHILDREN, {"role": "reviewer"})
    assert status == 201, created
    return Agent(gateway, created["token"])


def test_a_family_on_two_replicas_spends_exactly_one_budget(family, origin):
    (first, second), lead = family({"requests": 60})
    members = [lead, child(lead, first), child(lead, second)]
    members.append(child(members[-1], second))

    with ThreadPoolExecutor(40) as pool:
        outcomes = Counter(pool.map(lambda agent: agent.get("/ok"), members * 30))

    assert outcomes == {"200": 60, "budget_spent": 60} and len(origin.seen) == 60
    for member in members:
        assert [each["summary"] for each in member.call("GET", SELF)[1]["limits"]] == [
            "requests 60/60"
        ]


def test_revoking_the_parent_ends_every_stream_of_the_family(family, origin):
    (first, second), lead = family([])
    members = [lead, child(lead, first), child(lead, second)]
    members.append(child(members[-1], first))

    with ThreadPoolExecutor(len(members)) as pool:
        held = [pool.submit(agent.get, "/hold") for agent in members]
        wait_for(lambda: len(origin.seen) == len(members), "every request")
        second.command("sandbox", "revoke", "job", "--admin", second.admin)
        assert {request.result() for request in held} == {"unauthenticated"}

    assert {agent.get("/ok") for agent in members} == {"407"}
    assert manage(first, "sandbox", "list") == []


def test_a_child_gets_only_what_every_ancestor_has_too(family):
    (_, second), lead = family([])
    reviewer = child(lead, second)

    paths = ["/repos/app", "/repos/other", "/merge", "/review"]
    assert [lead.get(path) for path in paths] == ["200", "no_rule", "200", "no_rule"]
    assert [reviewer.get(path) for path in paths] == ["200", "no_rule", "no_rule", "no_rule"]
    assert reviewer.call("POST", CHILDREN, {"role": "lead"})[0] == 403
    assert reviewer.call("POST", CHILDREN, {"role": "reviewer", "params": {"repo": "x"}})[0] == 400
    _, own = reviewer.call("GET", SELF)
    assert (own["parent"], own["params"], own["ancestor_roles"]) == (
        "job",
        {"repo": "app"},
        ["lead"],
    )
    assert second.exchanges(role="reviewer")[0]["parent_id"] == lead.call("GET", SELF)[1]["id"]


def test_marks_and_suspension_belong_to_the_family(family):
    (_, second), lead = family({"refusals": 3})
    reviewer = child(lead, second)

    assert [lead.get("/publish"), reviewer.get("/", "private.corp.test")] == ["200", "200"]
    assert [lead.get("/publish"), child(lead, second).get("/publish")] == ["denied"] * 2
    assert reviewer.get("/other") == "no_rule"
    wait_for(lambda: lead.get("/ok") == "sandbox_suspended", "the suspension")
    assert (
        lead.call("POST", CHILDREN, {"role": "reviewer"})[1]["error"]["code"] == "sandbox_suspended"
    )


def test_a_child_ends_when_its_parent_would(family):
    (first, _), _ = family([])
    create = ["sandbox", "create", "--role=lead", "--param=repo=app", "--ttl=1h"]
    parent = manage(first, *create)

    _, created = Agent(first, parent["token"]).call(
        "POST", CHILDREN, {"role": "reviewer", "ttl": "9h"}
    )

    assert created["expires_at"] == parent["expires_at"]


def test_depth_and_number_are_capped(family):
    (first, second), lead = family([])
    deepest = child(child(child(lead, first), second), first)
    assert (
        "generations" in deepest.call("POST", CHILDREN, {"role": "reviewer"})[1]["error"]["message"]
    )
    creators = [lead, child(lead, second)]

    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(
            lambda it: it.call("POST", CHILDREN, {"role": "reviewer"}), creators * 35
        )

    assert sum(status == 201 for status, _ in replies) == 60
    children = lead.call("GET", CHILDREN)[1]["items"]
    assert len(children) == 64
    assert deepest.call("DELETE", f"{CHILDREN}/{children[0]['id']}")[0] == 404
    assert lead.call("DELETE", f"{CHILDREN}/{children[0]['id']}")[0] == 200
    assert deepest.get("/ok") == "407" and child(lead, first).get("/ok") == "200"
