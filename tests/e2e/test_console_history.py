"""The console after an incident, in Chromium, on a desktop and on a small phone."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.agent import Agent, new_agent
from harness.gateway import Gateway
from harness.keys import new_key
from harness.logs import write_fleet_log
from harness.process import Process, free_port, wait_for
from harness.sandbox import CLIENTS
from harness.valkey import Valkey

VIEWER = "viewer-token-0123456789"
sizes = pytest.mark.parametrize("width", [1280, 320])


def browse(gateway, scene, width, token=None):
    (home := gateway.home / "browser").mkdir()
    token = token or (gateway.state / "admin-token").read_text().strip()
    argv = ["node", CLIENTS / "incident.cjs", os.environ["E2E_NODE_MODULES"], scene]
    return Process([*argv, f"http://{gateway.admin}/console/", str(width), token], home)


@pytest.fixture
def policy(api):
    limits = [{"refusals": 2}, {"upload": "50MiB"}, {"spend": 0.004}]
    return {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": api.service | {"secret": "key", "ask": "POST /v1/pay"}},
        "roles": {"coder": {"services": "api", "limits": limits}},
        "approvals": {"hold": "2m"},
    }


@sizes
def test_an_operator_finds_the_odd_one_out(policy, key, start_gateway, tmp_path, width):
    (state := tmp_path / "kept").mkdir(mode=0o700)
    write_fleet_log(state / "audit.jsonl.1")
    gateway = start_gateway(policy, {"REAL_KEY": key}, state=state)
    for number in range(99):
        gateway.api("POST", "/v1/sandboxes", {"role": "coder", "name": f"{number:a<125}"})
    suspended, revoked = (
        new_agent(gateway, "coder", name=f"{n}-one") for n in ("suspended", "revoked")
    )
    assert [suspended.get("/v1/admin") for _ in range(3)][-1] == "sandbox_suspended"
    assert revoked.get("/v1/admin") == "denied"
    gateway.api("DELETE", "/v1/sandboxes/revoked-one")
    assert revoked.get("/v1/items") == "407"

    browse(gateway, "history", width).finish()


@sizes
def test_an_operator_answers_and_ends_a_grant(policy, key, start_gateway, stack, width):
    gateway = start_gateway(policy, {"REAL_KEY": key})
    agent = new_agent(gateway, "coder", name="job")

    def pay(body):
        return agent.call("POST", "api.corp.test/v1/pay", body)[0]

    with closing(agent.connect()) as leaving:
        leaving.request("POST", "/v1/pay", b"\x89PNG\x00\xff")
        wait_for(lambda: gateway.api("GET", "/v1/approvals")["items"], "the held request")
    with ThreadPoolExecutor() as pool, browse(gateway, "approvals", width) as operator:
        large = pool.submit(pay, {"large": [0] * 30_000})
        operator.expect("ended")
        assert list(pool.map(pay, [1, 2])) == [403, 403] and large.result() == 200
        operator.finish()

    assert gateway.audit("approval", action="rejected", reason="not this")
    assert len(gateway.audit("approval", action="grant_ended")) == 1


@sizes
def test_the_console_says_what_is_wrong(policy, key, vault, stack, tmp_path, width):
    valkey = stack.enter_context(Valkey(tmp_path))
    operators = [{"name": "auditor", "rights": ["view"], "token": VIEWER}]
    vault.write("secret/data/api", {"data": {"key": key}})
    env = vault.admit(new_key(), "secret/data/api")
    policy["secrets"]["key"] = {"vault": {"path": "secret/api", "field": "key"}, "ttl": "2s"}
    admin = f"127.0.0.1:{free_port()}"

    def start(name, **options):
        flags = ["--store", valkey.url, "--gateway-name", name, "--operators=operators.yaml"]
        gateway = Gateway(
            tmp_path, policy, env, flags, files={"operators.yaml": operators}, **options
        )
        stack.callback(gateway.process.stop)
        return gateway.__enter__()

    start("second")
    first = start("first", state=tmp_path / "kept", admin=admin)
    token = first.api("POST", "/v1/sandboxes", {"role": "coder"})["token"]
    assert Agent(first, token).get("/v1/before") == "200"
    operator = stack.enter_context(browse(first, "faults", width, VIEWER))

    operator.expect("restart")
    operator.signal(signal.SIGSTOP)
    first.process.stop()
    first = start("first", state=first.state, admin=admin)
    assert {Agent(first, token).get("/v1/after") for _ in range(30)} == {"200"}
    operator.signal(signal.SIGCONT)
    operator.expect("hang")
    first.process.signal(signal.SIGSTOP)
    try:
        operator.expect("stop the vault")
    finally:
        first.process.signal(signal.SIGCONT)
    vault.process.stop()
    valkey.process.stop()
    operator.expect("remove the token")
    first.write("operators.yaml", [])
    operator.finish()
