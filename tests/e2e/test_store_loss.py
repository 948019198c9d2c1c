"""A real Valkey comes back empty or older: what was ended stays ended."""

import json
import os
import shutil
import signal
import sqlite3
import urllib.error
from contextlib import closing

import pytest

from harness.agent import Agent, manage
from harness.keys import new_key
from harness.process import Process, free_port, run, wait_for
from harness.valkey import Valkey

BIN = os.environ["KEYSTILE_BIN"]


@pytest.fixture
def valkey(stack, tmp_path):
    return stack.enter_context(Valkey(tmp_path, ["--repl-diskless-sync-delay", "0"]))


@pytest.fixture
def tokens():
    return {"revoked": new_key(), "spender": new_key()}


@pytest.fixture
def start(start_gateway, api, key, valkey, tokens):
    """Starts a replica, in a copy of the state folder of `after` if that is given."""

    def start(after=None, roles=True):
        policy = {
            "secrets": {"key": {"env": "key"}, **{name: {"env": name} for name in tokens}},
            "services": {"api": api.service | {"secret": "key", "ask": "GET /pay"}},
            "approvals": {"hold": "1ms"},
        }
        if roles:
            identify = [{"token": name} for name in tokens]
            role = {"services": "api", "identify": identify, "limits": {"requests": 2}}
            policy["roles"] = {"agent": role}
        within = ["sh", "-c", 'cp -a "$0" state && exec "$@"', after.state] if after else []
        env, flags = {"key": key, **tokens}, ["--store", valkey.url]
        return start_gateway(policy, env, flags, within, ready=False)

    return start


def operate(gateway, *args):
    return gateway.command(*args, "--admin", gateway.admin)


def create(gateway, name):
    return manage(gateway, "sandbox", "create", "--role=agent", f"--name={name}")["token"]


def get(gateway, token, path="/v1/a"):
    return Agent(gateway, token).get(path)


def readiness(gateway):
    try:
        return gateway.get("/readyz")
    except urllib.error.HTTPError as error:
        with error:
            return error.read().decode()


def wait_for_loss(gateway):
    wait_for(lambda: gateway.audit("store", action="lost"), "the loss to be noticed")
    assert "lost data" in readiness(gateway)


def emptied(valkey, *_):
    return lambda: valkey.cli("flushall")


def restored(valkey, _, tmp_path):
    valkey.process.stop()
    backup = shutil.copytree(valkey.data, tmp_path / "backup")
    valkey.start()

    def restore():
        valkey.process.stop()
        shutil.rmtree(valkey.data)
        shutil.copytree(backup, valkey.data)
        valkey.start()

    return restore


def failed_over(valkey, stack, tmp_path):
    replica = stack.enter_context(Valkey(tmp_path))
    replica.cli("replicaof", "127.0.0.1", str(valkey.port))
    wait_for(lambda: "master_link_status:up" in replica.cli("info"), "the replica")
    valkey.cli("wait", "1", "0")
    replica.cli("replicaof", "127.0.0.1", str(free_port()))

    def take_over():
        valkey.process.stop()
        replica.cli("replicaof", "no", "one")
        replica.cli("config", "set", "port", str(valkey.port))

    return take_over


def end_things(gateway, tokens, issued):
    """Returns a check that all of it is still ended."""
    assert get(gateway, tokens["revoked"]) == "200"
    operate(gateway, "sandbox", "revoke", "agent:token:revoked")
    operate(gateway, "sandbox", "revoke", "issued")
    operate(gateway, "block", "add", "b.corp.test")
    assert [get(gateway, tokens["spender"]) for _ in range(3)] == ["200", "200", "budget_spent"]

    def check(gateway):
        wait_for(lambda: readiness(gateway) == "ready\n", "readiness")
        assert [get(gateway, tokens["revoked"]), get(gateway, issued)] == ["407", "407"]
        assert get(gateway, tokens["spender"]) == "budget_spent"
        assert [block["host"] for block in manage(gateway, "block", "list")] == ["b.corp.test"]

    return check


@pytest.mark.parametrize("loss", [emptied, restored, failed_over])
def test_every_replica_refuses_until_one_accepts(loss, start, valkey, tokens, stack, tmp_path):
    first, second = start(), start()
    issued = create(first, "issued")
    lose = loss(valkey, stack, tmp_path)
    wait_for(lambda: get(first, issued) == "200", "the store")
    check = end_things(first, tokens, issued)

    lose()

    assert {get(first, token) for token in [issued, *tokens.values()]}.isdisjoint({"200"})
    wait_for_loss(first)
    newcomer = start()
    for gateway in (second, newcomer):
        wait_for_loss(gateway)
        assert get(gateway, tokens["spender"]) == "503"

    assert "accepted" in operate(newcomer, "store", "accept")

    for gateway in (newcomer, first, second):
        check(gateway)
    assert get(second, create(first, "fresh")) == "200"
    assert newcomer.audit("store", action="accept", operator="admin")
    assert "no loss" in operate(first, "store", "accept")


def test_a_state_folder_notices_though_another_replica_has_written_since(
    start, valkey, tokens, stack, tmp_path
):
    gateway = start()
    issued = create(gateway, "issued")
    lose = restored(valkey, stack, tmp_path)
    wait_for(lambda: get(gateway, issued) == "200", "the store")
    check = end_things(gateway, tokens, issued)
    gateway.process.stop()
    lose()
    unaware = start()
    assert get(unaware, tokens["spender"]) == get(unaware, tokens["revoked"]) == "200"

    restarted = start(after=gateway)

    wait_for_loss(restarted)
    wait_for_loss(unaware)
    restarted.process.stop()
    assert "accepted" in restarted.command("store", "accept", "--store", valkey.url)
    check(unaware)
    check(start(after=gateway))


def test_restoring_the_latest_data_needs_no_accept_and_loses_no_token(
    start, valkey, stack, tmp_path
):
    gateway = start()
    issued = create(gateway, "issued")
    restore = restored(valkey, stack, tmp_path)
    valkey.cli("flushall")
    wait_for_loss(gateway)

    restore()

    wait_for(lambda: get(gateway, issued) == "200", "the sandbox")


def test_a_used_approval_does_not_come_back(start, valkey, api, stack, tmp_path):
    gateway = start(roles=False)
    assert get(gateway, None, "/pay") == "approval_pending"
    operate(gateway, "approvals", "approve", manage(gateway, "approvals", "list")[0]["id"])
    lose = restored(valkey, stack, tmp_path)
    wait_for(lambda: get(gateway, None, "/pay") == "200", "the approved request")

    lose()

    wait_for_loss(gateway)
    assert get(gateway, None, "/pay") == "store_unavailable"
    operate(gateway, "store", "accept")
    assert get(gateway, None, "/pay") == "approval_pending"
    assert api.origin.lines() == ["GET /pay"]


def test_without_roles_requests_go_on_and_blocks_hold_and_can_be_added(start, valkey):
    gateway = start(roles=False)
    operate(gateway, "block", "add", "b.corp.test")
    valkey.cli("flushall")
    wait_for_loss(gateway)
    assert get(gateway, None) == "200"

    operate(gateway, "block", "add", "api.corp.test")

    gateway.process.stop()
    valkey.cli("flushall")
    assert get(start(after=gateway, roles=False), None) in ("blocked", "403")


def test_during_an_outage_a_revocation_holds_and_reaches_the_others_later(start, valkey):
    first, second = start(), start()
    issued = create(first, "issued")
    valkey.process.signal(signal.SIGSTOP)
    try:
        wait_for(lambda: "cannot be read" in readiness(first), "the outage to show")
        argv = [BIN, "sandbox", "revoke", "issued", "--admin", first.admin]
        revoked = Process([*argv, "--state-dir", first.state], first.home).finish()
    finally:
        valkey.process.signal(signal.SIGCONT)

    assert "other replicas lack it" in revoked.stderr
    wait_for(lambda: get(second, issued) == "407", "the other replica")
    assert get(first, issued) in ("407", "503")


def test_the_counts_of_revoked_sandboxes_leave_the_store(start, valkey):
    gateway = start()
    names = [f"job-{number}" for number in range(30)]
    for name in [*names, "stays"]:
        token = gateway.api("POST", "/v1/sandboxes", {"role": "agent", "name": name})["token"]
        assert get(gateway, token) == "200"
    assert valkey.cli("hlen", "keystile:records:count") == "31"

    for name in names:
        gateway.api("DELETE", f"/v1/sandboxes/{name}")

    wait_for(lambda: valkey.cli("hlen", "keystile:records:count") == "1", "the counts to go")


BLOCK = json.dumps({"host": "api.corp.test", "operator": "admin", "created_at": "2030-01-01"})


def test_data_as_the_first_release_wrote_it_is_used_and_guarded(start, valkey):
    valkey.cli("hset", "keystile:history", "format", "1", "first", "5", "latest", "7")
    valkey.cli("hset", "keystile:records:block", "api.corp.test", f"7  {BLOCK}")
    valkey.cli("zadd", "keystile:changes:block", "7", "api.corp.test")

    gateway = start(roles=False)

    assert readiness(gateway) == "ready\n" and get(gateway, None) in ("blocked", "403")
    assert valkey.cli("hget", "keystile:history", "format") == "1"
    valkey.cli("flushall")
    wait_for_loss(gateway)


def test_the_embedded_store_is_moved_away(start_gateway, api, key):
    policy = {"secrets": {"key": {"env": "key"}}}
    policy["services"] = {"api": api.service | {"secret": "key", "limits": {"requests": 1}}}
    gateway = start_gateway(policy, {"key": key})
    assert get(gateway, None) == "200"
    gateway.process.stop()
    with closing(sqlite3.connect(gateway.state / "store.db")) as store:
        assert store.execute("PRAGMA user_version").fetchone() == (1,)
    (gateway.state / "store.db").unlink()

    within = ["sh", "-c", 'cp -a "$0" state && exec "$@"', gateway.state]
    gateway = start_gateway(policy, {"key": key}, within=within, ready=False)

    assert get(gateway, None) == "store_unavailable"
    run(BIN, "store", "accept", "--state-dir", gateway.state, home=gateway.home)
    assert get(gateway, None) == "budget_spent"
