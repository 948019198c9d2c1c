"""Secrets from a real Vault's KV engines, read with a token that can do nothing else."""

import json
import time
from functools import partial

import pytest

from harness.keys import new_key
from harness.origin import json_response
from harness.process import wait_for
from harness.sandbox import CLIENTS

URL = "https://api.corp.test/v1/items"


def policy(api, path, ttl):
    return {
        "secrets": {"key": {"vault": {"path": path, "field": "token"}, "ttl": ttl}},
        "services": {"api": api.service | {"secret": "key"}},
    }


def store(vault, key):
    vault.write("secret/data/team/api", {"data": {"token": key, "other": "unused"}})


def curl(sandbox, url=URL):
    body, status = sandbox.run("curl", "-sS", "-w", "\\n%{http_code}", url).stdout.rsplit("\n", 1)
    return int(status), json.loads(body)


@pytest.mark.parametrize("path", ["secret/team/api", "secret/data/team/api"])
def test_kv2_by_either_spelling(path, vault, api, start_gateway, key):
    store(vault, key)
    gateway = start_gateway(policy(api, path, "1h"), vault.admit(new_key(), "secret/data/team/api"))

    assert curl(gateway.sandbox())[0] == 200

    assert [seen.headers["Authorization"] for seen in api.origin.seen] == [f"Bearer {key}"]
    assert len(gateway.exchanges(secret="key")) == 1


def test_kv1(vault, api, start_gateway, key):
    vault.write("sys/mounts/old/kv", {"type": "kv", "options": {"version": "1"}})
    # In version 1, `data` is a folder like any other.
    path = "old/kv/data/api"
    vault.write(path, {"token": key})
    gateway = start_gateway(policy(api, path, "1h"), vault.admit(new_key(), path))

    assert curl(gateway.sandbox())[0] == 200

    assert [seen.headers["Authorization"] for seen in api.origin.seen] == [f"Bearer {key}"]


def test_rotation_under_traffic_fails_no_request(vault, api, start_gateway, key):
    clients = 8
    store(vault, key)
    access = vault.admit(new_key(), "secret/data/team/api")
    gateway = start_gateway(policy(api, "secret/team/api", "2s"), access)
    origin = api.origin

    def all_clients_use(key):
        users = {r.headers["X-Client"] for r in origin.seen if key in r.headers["Authorization"]}
        return len(users) == clients

    with gateway.sandbox().start("python", CLIENTS / "traffic.py", URL, str(clients)) as traffic:
        traffic.until(partial(all_clients_use, key), "the first key")
        for _ in range(3):
            # As a provider does it: both keys work until the old one has fallen out of use.
            key = new_key()
            origin.accepted.add(f"Bearer {key}")
            store(vault, key)
            traffic.until(partial(all_clients_use, key), "the new key")
            origin.accepted = {f"Bearer {key}"}
        statuses = json.loads(traffic.finish().stdout)

    assert origin.rejected == []
    assert statuses == {"200": len(origin.seen)}
    # The origin echoes each key, so this covers masking on both sides of each change.
    assert [record["masked"] for record in gateway.exchanges()] == [1] * len(origin.seen)


def test_vault_down(vault, api, start_origin, start_gateway, key):
    ttl, token, other_key = 10, new_key(), new_key()
    store(vault, key)
    other = start_origin(["other.corp.test"], lambda _: json_response({}), [f"Bearer {other_key}"])
    rules = policy(api, "secret/team/api", f"{ttl}s")
    rules["secrets"]["lasting"] = {
        "vault": {"path": "secret/team/api", "field": "token"},
        "ttl": "1h",
    }
    rules["secrets"]["other"] = {"env": "OTHER_KEY"}
    rules["services"]["lasting"] = {
        "hosts": ["api.corp.test"],
        "secret": "lasting",
        "inject": "bearer",
        "upstream": api.origin.upstream,
        "allow": ["GET /lasting"],
    }
    rules["services"]["other"] = {
        "hosts": ["other.corp.test"],
        "secret": "other",
        "inject": "bearer",
        "upstream": other.upstream,
        "allow": ["GET /"],
    }
    access = vault.admit(token, "secret/data/team/api")
    before_first_read = time.monotonic()
    gateway = start_gateway(rules, access | {"OTHER_KEY": other_key})
    sandbox = gateway.sandbox()
    assert curl(sandbox)[0] == 200
    assert curl(sandbox, "https://api.corp.test/lasting")[0] == 200

    vault.process.stop()

    def failure():
        status, body = curl(sandbox)
        return status != 200 and (status, body["error"]["code"])

    assert wait_for(failure, "the cached key's end") == (503, "secret_unavailable")
    # A failed re-read must not shorten the value's life. Slowness cannot break a lower bound.
    assert time.monotonic() - before_first_read >= ttl
    served = len(api.origin.seen)
    assert curl(sandbox)[0] == 503
    assert len(api.origin.seen) == served
    last = gateway.exchanges()[-1]
    assert (last["status"], last["code"]) == (503, "secret_unavailable")
    assert curl(sandbox, "https://api.corp.test/lasting")[0] == 200
    assert curl(sandbox, "https://other.corp.test/")[0] == 200

    vault.start()
    store(vault, key)
    vault.admit(token, "secret/data/team/api")

    wait_for(lambda: curl(sandbox)[0] == 200, "recovery")
    assert api.origin.rejected == []
