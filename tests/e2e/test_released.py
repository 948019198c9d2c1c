"""What each release stored opens whole. record_release.py made the data."""

import json
import os
import shutil

import pytest

from harness.agent import Agent
from harness.process import run
from harness.released import FOLDER, deployment
from harness.valkey import Valkey

STORES = sorted(path.parent for path in FOLDER.glob("*/*/tokens.json"))
POLICIES = sorted(FOLDER.glob("*/policy-examples/*.yaml"))


def name(path):
    return str(path.relative_to(FOLDER))


def test_the_data_is_there():
    assert {"0.1.0/embedded", "0.1.0/valkey"} <= set(map(name, STORES))
    assert len(POLICIES) >= 6


@pytest.mark.parametrize("kept", STORES, ids=name)
def test_the_state_folder_the_store_and_the_log_go_on(kept, origin_ca, stack, tmp_path):
    state, flags = shutil.copytree(kept / "state", tmp_path / "state"), []
    if kept.name == "valkey":
        dump = shutil.copy(kept / "dump.rdb", tmp_path)
        load = ["--appendonly", "no", "--dir", os.path.dirname(dump)]
        flags = ["--store", stack.enter_context(Valkey(tmp_path, load)).url]
    old_log = (state / "audit.jsonl").read_text()

    with deployment(tmp_path, origin_ca, state, flags) as started:
        gateway, tokens = started.gateway, json.loads((kept / "tokens.json").read_text())
        agents = {name: Agent(gateway, token) for name, token in tokens.items()}
        assert {name: agent.get("/teams/blue") for name, agent in agents.items()} == {
            "kept": "200",
            "revoked": "407",
            "marked": "denied",
            "suspended": "sandbox_suspended",
        }
        agent = agents["kept"]
        assert agent.get("/teams/red") == "no_rule"
        assert agent.get("/once") == "budget_spent"
        assert agent.get("/teams/blue", "blocked.corp.test") == "blocked"
        assert started.presented == ["refresh-token-rotated"]
        assert gateway.api("GET", "/v1/requests?sandbox=suspended")["items"]

    for file in ("ca.pem", "ca-key.pem", "audit.key", "audit.pub", "admin-token"):
        assert (state / file).read_bytes() == (kept / "state" / file).read_bytes(), file
    log = (state / "audit.jsonl").read_text()
    assert log.startswith(old_log)
    assert len({json.loads(line)["instance"] for line in log.splitlines()}) == 1
    gateway.command("audit", "verify")
    assert gateway.command("audit", "show").count("/once") == 2


@pytest.mark.parametrize("policy", POLICIES, ids=name)
def test_the_example_policies_pass_their_own_tests(policy, tmp_path):
    assert "pass" in run(os.environ["KEYSTILE_BIN"], "check", "--policy", policy, home=tmp_path)
