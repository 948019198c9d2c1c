"""The past, through `/v1/requests`, `audit show` and `audit report`."""

import json
import signal
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.agent import Agent, manage, new_agent, outcome
from harness.gateway import Gateway
from harness.logs import write_fleet_log
from harness.origin import Response
from harness.process import DEADLINE, wait_for


def search(gateway, query):
    """Every page, oldest first."""
    items, after = [], ""
    while after is not None:
        page = gateway.api("GET", f"/v1/requests?{query}&after={after}&limit=170")
        items, after = items + page["items"], page["next"]
    return items[::-1]


@pytest.fixture
def policy(api):
    return {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": api.service | {"secret": "key", "ask": "POST /v1/pay"}},
        "roles": {role: {"services": "api"} for role in ("coder", "tester")},
    }


def test_a_search_equals_audit_show_across_rotation_a_kill_and_damage(
    policy, start_origin, key, tmp_path
):
    over = threading.Event()
    slow = lambda request: (request.target != "/v1/slow" or over.wait(DEADLINE)) and Response(b"ok")
    origin = start_origin(["api.corp.test"], slow, [f"Bearer {key}"])
    policy["services"]["api"]["upstream"] = origin.upstream
    state = tmp_path / "kept"

    def start():
        return Gateway(
            tmp_path, policy, {"REAL_KEY": key}, ["--audit-max-size=900KiB"], state=state
        )

    def compare(gateway):
        for query in [
            "sandbox=a",
            "role=tester",
            "label=batch=7",
            "verdict=deny",
            "host=api.corp.test",
            f"since={middle}",
            f"sandbox=b&until={middle}",
        ]:
            flags = [f"--{part}" for part in query.split("&")]
            shown = json.loads(gateway.offline("audit", "show", state, "--json", *flags).stdout)
            assert search(gateway, query) == shown != [], query

    first = start().__enter__()
    with first.process, ThreadPoolExecutor() as pool:
        agents = [
            new_agent(first, "coder", name="a", labels={"batch": "7"}),
            new_agent(first, "tester", name="b"),
        ]
        held = pool.submit(agents[0].get, "/v1/slow")
        for agent in agents * 2:
            with closing(agent.connect()) as connection:
                assert {outcome(connection, f"/v1/items/{n}") for n in range(600)} == {"200"}
            assert agent.get("/other") == "no_rule"
        over.set()
        assert held.result() == "200"
        wait_for(lambda: search(first, "sandbox=a")[0]["status"] == 200, "the slow response")
        middle = search(first, "sandbox=b")[700]["time"]
        assert list(state.glob("audit.jsonl.2*"))
        compare(first)
        first.process.signal(signal.SIGKILL)

    with (state / "audit.jsonl").open("a") as log:
        log.write('{"v":1,"instance":"0","seq":1,"ti')
    indexes = [path for path in state.glob("history-index/*/*") if path.stat().st_size]
    assert indexes
    for index in indexes:
        index.write_bytes(index.read_bytes()[:-5] + b"xxxxx")
    second = start().__enter__()
    with second.process:
        compare(second)
        assert "is damaged; it is rebuilt" in second.process.stderr
        assert second.api("GET", "/v1/requests")["skipped_lines"] == 1
        assert "1 lines could not be read" in second.offline("audit", "report", state).stdout


def test_records_say_what_was_sent_told_and_tried_after_revocation(policy, key, start_gateway):
    policy["services"]["api"]["allow"] = [
        "GET /v1/**",
        {"request": "POST /mcp", "mcp": {"tools": "read"}},
    ]
    gateway = start_gateway(policy, {"REAL_KEY": key})
    created = gateway.api("POST", "/v1/sandboxes", {"role": "coder"})
    agent = Agent(gateway, created["token"])

    assert agent.get(f"/v1/items?{'x' * 40_000}") == "200"
    _, reply = agent.call("GET", "api.corp.test/v1/admin")
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "from-the`body"}}
    assert "from-the" in json.dumps(agent.call("POST", "api.corp.test/mcp", call))
    gateway.api("DELETE", f"/v1/sandboxes/{created['id']}")
    assert agent.get("/v1/items") == "407"

    sent, refused, tool, late = search(gateway, f"sandbox={created['id']}")
    assert sent["bytes_head"] > 40_000 and sent["bytes_up"] == 0
    assert refused["message"] == reply["error"]["message"]
    assert "from-the" not in tool["message"] and "body" not in tool["message"]
    assert (late["code"], late["sandbox"]) == ("unauthenticated", None)
    assert gateway.metric("sent_bytes_total") == sent["bytes_head"]
    other = new_agent(gateway, "coder", name="other")
    assert other.get(f"/{'a' * 180}{key}") == "no_rule"
    assert "message" not in search(gateway, "sandbox=other")[0]
    for query in ("verdict=maybe", "since=soon", "after=x", "host=a/b", "sandbx=a"):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            gateway.api("GET", f"/v1/requests?{query}")


def test_planted_sandboxes_head_the_reports_tables(start_gateway, tmp_path):
    write_fleet_log(tmp_path / "fleet.jsonl")
    gateway = start_gateway({})

    report = json.loads(
        gateway.offline("audit", "report", tmp_path / "fleet.jsonl", "--json").stdout
    )

    assert report["senders"][0]["sandbox"] == "uploader"
    assert [row["sandbox"] for row in report["unusual"]] == ["uploader"]
    assert [(row["host"], row["sandbox"]) for row in report["new_hosts"]] == [
        ("new.corp.test", "caller")
    ]


def test_audit_show_merges_logs_by_time(start_gateway, tmp_path):
    lines = write_fleet_log(tmp_path / "fleet.jsonl")[:400]
    pairs = list(zip(lines[::2], lines[1::2], strict=True))
    for name, part in [("odd.jsonl", pairs[1::2]), ("even.jsonl", pairs[::2])]:
        (tmp_path / name).write_text("".join(map("".join, part)))

    shown = start_gateway({}).offline(
        "audit", "show", tmp_path / "odd.jsonl", tmp_path / "even.jsonl", "--json"
    )

    assert [row["id"] for row in json.loads(shown.stdout)] == [
        json.loads(a)["id"] for a, _ in pairs
    ]


def test_the_queue_is_fair_and_grants_can_be_ended(policy, key, start_gateway, api):
    gateway = start_gateway(policy | {"approvals": {"hold": "0s"}}, {"REAL_KEY": key})
    busy, quiet = (new_agent(gateway, "coder", name=name) for name in ("busy", "quiet"))

    def pay(agent, number):
        return agent.call("POST", "api.corp.test/v1/pay", {"n": number})[0]

    def run(*args):
        return gateway.command("approvals", *args, "--admin", gateway.admin)

    assert [pay(busy, 1), pay(busy, 2), pay(busy, 3), pay(quiet, 1)] == [403] * 4
    waiting = manage(gateway, "approvals", "list")
    assert [each["sandbox"] for each in waiting] == ["busy", "quiet", "busy", "busy"]
    page = gateway.api("GET", "/v1/approvals?limit=3")
    assert gateway.api("GET", f"/v1/approvals?after={page['next']}") == {
        "items": waiting[3:],
        "next": None,
    }
    assert run("reject", "--sandbox=busy").count("rejected") == 3

    run("approve", waiting[1]["id"], "--for=8h")
    assert (
        pay(quiet, 2) == 200
        and "approved by admin" in gateway.offline("audit", "show", "audit.jsonl").stdout
    )
    (grant,) = manage(gateway, "approvals", "grants")
    run("end", grant["id"])
    assert [pay(quiet, 1), pay(quiet, 3)] == [403, 403] and len(api.origin.seen) == 1
    assert manage(gateway, "approvals", "grants") == []
    assert gateway.audit("approval", action="grant_ended", operator="admin")

    gateway.api("DELETE", "/v1/sandboxes/quiet")
    wait_for(lambda: not gateway.api("GET", "/v1/approvals")["items"], "the end of its approvals")


def test_explain_gives_the_gateways_verdict_on_a_body(api, serve):
    gateway = serve(api.service | {"allow": {"request": "POST /v1/a", "json": {"/n": 1}}})
    body = json.dumps({"n": 1, "padding": "x" * 70_000})

    for headers, code in [({}, "unreadable_body"), ({"Content-Type": "application/json"}, None)]:
        question = {"method": "POST", "url": "https://api.corp.test/v1/a", "data": body}
        explained = gateway.api("POST", "/v1/explain", question | {"headers": [*headers.items()]})
        with closing(Agent(gateway).connect()) as connection:
            connection.request("POST", "/v1/a", body, headers)
            refusal = connection.getresponse().getheader("Keystile-Refusal")
        assert explained["code"] == refusal == code
