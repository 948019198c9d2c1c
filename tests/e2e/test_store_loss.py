"""A real Valkey comes back empty or older: revocations and blocks stay in force."""

import base64
import json
import os
import shutil
import signal
import sqlite3
import time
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
    """Returns a function that checks that all the restrictions are still in force."""
    assert get(gateway, tokens["revoked"]) == "200"
    operate(gateway, "sandbox", "revoke", "agent:token:revoked")
    operate(gateway, "sandbox", "revoke", "issued")
    operate(gateway, "block", "add", "b.corp.test")
    assert [get(gateway, tokens["spender"]) for _ in range(3)] == ["200", "200", "budget_spent"]

    def check(gateway, spender="budget_spent"):
        wait_for(lambda: readiness(gateway) == "ready\n", "readiness")
        assert [get(gateway, tokens["revoked"]), get(gateway, issued)] == ["407", "407"]
        assert get(gateway, tokens["spender"]) == spender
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
    # The sandbox has used its budget under two ids.
    check(unaware, spender="407")
    last = start(after=gateway)
    check(last, spender="407")
    wait_for(lambda: valkey.cli("hlen", "keystile:records:accept") == "0", "the accept's record")
    assert any(replica.audit("store", action="accept") for replica in (unaware, last))


def test_a_second_id_does_not_bring_a_second_budget(start, valkey, tokens):
    gateway = start()
    assert get(gateway, tokens["spender"]) == "200"
    gateway.process.stop()
    valkey.cli("flushall")
    unaware = start()
    assert [get(unaware, tokens["spender"]) for _ in range(3)] == ["200", "200", "budget_spent"]

    restarted = start(after=gateway)
    wait_for_loss(unaware)
    operate(restarted, "store", "accept")

    wait_for(lambda: readiness(restarted) == readiness(unaware) == "ready\n", "readiness")
    assert get(restarted, tokens["spender"]) == "407"
    wait_for(lambda: get(unaware, tokens["spender"]) == "407", "the revocation")
    assert "`agent:token:spender` has had two ids" in restarted.process.stderr
    operate(restarted, "sandbox", "reinstate", "agent:token:spender")
    assert get(restarted, tokens["spender"]) == "200"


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


@pytest.fixture
def jwt(tmp_path):
    """A JWT, and the rule that accepts it."""

    def encode(data):
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    home = tmp_path / "issuer"
    home.mkdir()
    run("openssl", "genrsa", "-out", "key", "2048", home=home)
    modulus = run("openssl", "rsa", "-in", "key", "-noout", "-modulus", home=home).split("=")[1]
    public = {"kty": "RSA", "kid": "k", "e": "AQAB", "n": encode(bytes.fromhex(modulus))}
    (home / "jwks").write_text(json.dumps({"keys": [public]}))
    claims = {"iss": "https://id.test", "aud": "keystile", "sub": "job"}
    parts = [{"alg": "RS256", "kid": "k"}, claims | {"exp": int(time.time()) + 3600}]
    signed = ".".join(encode(json.dumps(part).encode()) for part in parts)
    (home / "signed").write_text(signed)
    run("openssl", "dgst", "-sha256", "-sign", "key", "-out", "signature", "signed", home=home)
    (home / "jwt").write_text(f"{signed}.{encode((home / 'signature').read_bytes())}")
    rule = {"issuer": claims["iss"], "audience": "keystile", "subject": "job"}
    return home / "jwt", rule | {"jwks_file": str(home / "jwks")}


@pytest.fixture
def embedded(start_gateway, api, key, tokens, jwt):
    """Starts a gateway on the embedded store, in a copy of the state folder of `after`."""

    def start(after=None):
        identify = [{"token": "revoked"}, {"jwt": jwt[1]}, {"network": "127.0.0.1/32"}]
        policy = {
            "secrets": {"key": {"env": "key"}, "revoked": {"env": "revoked"}},
            "services": {"api": api.service | {"secret": "key"}},
            "roles": {"agent": {"services": "api", "identify": identify}},
        }
        within = ["sh", "-c", 'cp -a "$0" state && exec "$@"', after.state] if after else []
        return start_gateway(policy, {"key": key, **tokens}, within=within, ready=False)

    return start


def take_store(gateway, to):
    gateway.process.stop()
    return (gateway.state / "store.db").rename(to)


def test_what_is_ended_during_a_loss_outlasts_a_restore_between_two_starts(
    embedded, tokens, tmp_path
):
    gateway = embedded()
    issued, kept = create(gateway, "issued"), create(gateway, "kept")
    assert {get(gateway, token) for token in (issued, kept, tokens["revoked"])} == {"200"}
    latest = take_store(gateway, tmp_path / "latest.db")
    gateway = embedded(after=gateway)
    wait_for_loss(gateway)
    operate(gateway, "block", "add", "b.corp.test")
    operate(gateway, "sandbox", "revoke", "agent:token:revoked")
    operate(gateway, "sandbox", "revoke", "issued")
    gateway.process.stop()

    latest.rename(gateway.state / "store.db")
    gateway = embedded(after=gateway)

    outcomes = [get(gateway, token) for token in (issued, tokens["revoked"], kept)]
    assert outcomes == ["407", "407", "200"]
    assert [block["host"] for block in manage(gateway, "block", "list")] == ["b.corp.test"]
    operate(gateway, "block", "remove", "b.corp.test")
    gateway.process.stop()
    gateway = embedded(after=gateway)
    assert manage(gateway, "block", "list") == []
    assert gateway.audit("store") == []


def test_a_backup_does_not_bring_back_a_reinstated_sandboxs_tokens(embedded, jwt, tmp_path):
    gateway = embedded()
    exchanged = manage(gateway, "sandbox", "create", "--jwt-file", str(jwt[0]))
    assert get(gateway, exchanged["token"]) == "200"
    gateway.process.stop()
    backup = shutil.copy(gateway.state / "store.db", tmp_path)
    gateway = embedded(after=gateway)
    operate(gateway, "sandbox", "revoke", exchanged["id"])
    operate(gateway, "sandbox", "reinstate", exchanged["id"])
    gateway.process.stop()

    shutil.copy(backup, gateway.state / "store.db")
    gateway = embedded(after=gateway)
    assert "accepted" in operate(gateway, "store", "accept")

    assert get(gateway, exchanged["token"]) == "407"
    assert get(gateway, jwt[0].read_text()) == "200"


def test_an_address_with_two_ids_is_not_forgotten(embedded, tmp_path):
    gateway = embedded()
    assert get(gateway, None) == "200"
    gateway.process.stop()
    backup = shutil.copy(gateway.state / "store.db", tmp_path)
    gateway = embedded(after=gateway)
    operate(gateway, "sandbox", "revoke", "agent:network:127.0.0.1")
    operate(gateway, "sandbox", "reinstate", "agent:network:127.0.0.1")
    assert get(gateway, None) == "200"
    gateway.process.stop()

    shutil.copy(backup, gateway.state / "store.db")
    gateway = embedded(after=gateway)
    operate(gateway, "store", "accept")

    assert get(gateway, None) == "407"
    gateway.process.stop()
    with closing(sqlite3.connect(gateway.state / "store.db")) as store:
        expiries = store.execute("SELECT expires FROM records WHERE kind = 'sandbox'").fetchall()
    assert expiries == [(None,)]


def test_an_accept_without_a_gateway_is_recorded_by_the_next_one(embedded, tmp_path):
    gateway = embedded()
    create(gateway, "issued")
    take_store(gateway, tmp_path / "lost.db")
    assert "accepted the embedded store" in gateway.command("store", "accept")

    gateway = embedded(after=gateway)

    [record] = wait_for(lambda: gateway.audit("store"), "its record")
    assert (record["action"], record["operator"], record["uid"]) == ("accept", None, os.geteuid())
    assert record["accepted_at"]
