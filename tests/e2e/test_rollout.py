"""Report-only roles, `replay`, and deciders."""

import json
import socket
from collections import Counter

import pytest

from harness.agent import Agent, new_agent
from harness.keys import new_key
from harness.podman import ROOT
from harness.process import Process, free_port


def test_replay_foretells_what_enforcing_a_role_refuses(api, key, start_gateway):
    conditional = {"request": "GET /search", "query": {"scope": "public"}}
    service = api.service | {"secret": "key", "allow": ["GET /v1/**", conditional]}
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": service},
        "roles": {"old": {"services": "api", "enforce": False}, "new": {"services": "api"}},
        "tests": [{"request": "GET https://api.corp.test/v2/a", "role": "old", "expect": "deny"}],
    }
    gateway = start_gateway(policy, {"REAL_KEY": key})
    agents = {role: new_agent(gateway, role) for role in ("old", "new")}
    paths = ["/v1/items", "/v2/a", "/v2/a", "/v2/b", "/v1/admin", "/search?scope=public"]

    def outcomes():
        return [(role, path, agent.get(path)) for role, agent in agents.items() for path in paths]

    before = outcomes()
    assert [code for _, _, code in before[:6]] == ["200", "401", "401", "401", "denied", "200"]
    assert [request.headers["Authorization"] for request in api.origin.rejected] == [None] * 3
    assert [r["secret"] for r in gateway.audit("request", verdict="observe")] == [None] * 3
    assert gateway.offline("replay", "audit.jsonl").status == 0

    del policy["roles"]["old"]["enforce"]
    gateway.write("candidate.yaml", policy)
    replayed = gateway.offline("replay", "audit.jsonl", "--policy=candidate.yaml", "--json")
    text = gateway.offline("replay", "audit.jsonl", "--policy=candidate.yaml").stdout
    gateway.reload("keystile.yaml", policy)

    refused = Counter(
        (role, f"GET api.corp.test{path}")
        for (role, path, code), old in zip(outcomes(), before, strict=True)
        if code != old[2] and code == "no_rule"
    )
    report = json.loads(replayed.stdout)
    (change,) = report["changes"]
    assert replayed.status == 1 and (change["old"], change["new"]) == ("observe", "deny")
    assert {(change["role"], line): n for line, n in change["requests"].items()} == refused
    assert refused.total() == 3 and "role old, no rule: observe -> deny (3)" in text
    doubts = {line for group in report["cannot_judge"] for line in group["requests"]}
    assert doubts == {"GET api.corp.test/search"}


@pytest.fixture
def with_decider(api, key, start_gateway):
    def start(port, hook_key):
        rule = {"request": "POST /v1/jobs", "decide": "risk"}
        policy = {
            "secrets": {name: {"env": name.upper()} for name in ("key", "url", "hook")},
            "deciders": {"risk": {"url": "url", "secret": "hook", "send": "body", "timeout": "2s"}},
            "services": {"api": api.service | {"secret": "key", "allow": [rule, "GET /v1/**"]}},
        }
        url = f"http://127.0.0.1:{port}/v1/data/keystile/jobs"
        return start_gateway(policy, {"KEY": key, "URL": url, "HOOK": hook_key})

    return start


def test_the_example_decider_agrees_or_refuses(with_decider, api, key, stack, tmp_path):
    port, hook_key = free_port(), new_key()
    argv = ["python", ROOT / "examples/decider/server.py", str(port)]
    server = stack.enter_context(Process(argv, tmp_path, {"HOOK_KEY": hook_key}))
    server.expect("listening")
    gateway = with_decider(port, hook_key)

    def post(body, path="jobs", gateway=gateway):
        return Agent(gateway).call("POST", f"api.corp.test/v1/{path}", body)

    assert post({"replicas": 2})[0] == 200
    status, reply = post({"replicas": 9})
    assert status == 403 and "at most 3 replicas" in reply["error"]["message"]
    assert post({"replicas": 1}, "other")[1]["error"]["code"] == "no_rule"
    assert post({"replicas": 1, "note": key})[1]["error"]["code"] == "leak_detected"
    assert post({"replicas": 1}, "jobs?_method=GET")[1]["error"]["code"] == "ambiguous_path"
    assert len(gateway.audit("decide", decider="risk")) == server.stderr.count("POST") == 2
    unsigned = post({"replicas": 1}, gateway=with_decider(port, new_key()))
    assert unsigned[1]["error"]["code"] == "decider_unavailable"
    assert [json.loads(request.body) for request in api.origin.seen] == [{"replicas": 2}]


def test_a_silent_decider_refuses_only_what_depends_on_it(with_decider, api, key):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        agent = Agent(with_decider(silent.getsockname()[1], new_key()))
        status, reply = agent.call("POST", "api.corp.test/v1/jobs", {"replicas": 1})
        with silent.accept()[0] as connection:
            asked = connection.recv(65536).decode()

    assert (status, reply["error"]["code"]) == (503, "decider_unavailable")
    assert "keystile-signature" in asked.lower() and key not in asked
    assert agent.get("/v1/items") == "200" and api.origin.lines() == ["GET /v1/items"]
