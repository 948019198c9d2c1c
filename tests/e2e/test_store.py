"""The store on a real Valkey: the shared suite, logins, outages and other versions' data."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness.agent import Agent
from harness.gateway import NAMED_POLICY
from harness.keys import new_key
from harness.pki import make_ca, make_client, make_leaf
from harness.process import Process, wait_for
from harness.valkey import Valkey


@pytest.fixture
def valkey(stack, tmp_path):
    return stack.enter_context(Valkey(tmp_path))


def failed_start(tmp_path, url, env={}):
    home = tmp_path / "failing"
    home.mkdir(exist_ok=True)
    (home / "keystile.yaml").write_text("version: 1\n")
    argv = [os.environ["KEYSTILE_BIN"], "serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
    serve = Process(argv, home, {"KEYSTILE_STORE": url, **NAMED_POLICY, **env}).finish(check=False)
    assert serve.status == 2, serve
    return serve.stderr


@pytest.mark.parametrize("suite", ["store::tests::conformance", "limits::tests"])
def test_the_suite_of_the_embedded_store_passes_on_valkey(suite, valkey):
    tests = subprocess.run(
        ["cargo", "test", "--frozen", "--lib", suite],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KEYSTILE_TEST_STORE": valkey.url},
        capture_output=True,
        text=True,
        check=False,
    )
    assert tests.returncode == 0, tests.stdout + tests.stderr
    assert re.search(r"ok\. [1-9]\d* passed", tests.stdout)
    assert valkey.cli("keys", "test-*:history")


def test_tls_and_a_login_with_the_documented_rights(stack, tmp_path, origin_ca, serve, api):
    password, wrong = new_key(), new_key()
    leaf = make_leaf(origin_ca, ["127.0.0.1"])
    valkey = stack.enter_context(Valkey(tmp_path, ["--tls-auth-clients", "no"], leaf))
    rights = "~keystile:* +@read +@write +@scripting +@connection +time".split()
    assert valkey.cli("acl", "setuser", "keystile", "on", f">{password}", *rights) == "OK"
    untrusted = valkey.url.replace("//", "//keystile@")
    url = f"{untrusted}/2?ca_file={origin_ca.cert}"
    (tmp_path / "password").write_text(f"\ufeff{password}\r\n")

    store = f"{url}&password_file={tmp_path / 'password'}"
    gateway = serve(api.service | {"limits": {"requests": 1}}, flags=["--store", store])
    assert [Agent(gateway).get("/v1/a") for _ in range(2)] == ["200", "budget_spent"]
    assert valkey.cli("-n", "2", "hlen", "keystile:records:count") == "1"

    for bad_url, given, words in [
        (url, wrong, "WRONGPASS"),
        (url.replace("keystile@", f"keystile:{wrong}@"), "", "WRONGPASS"),
        (url.replace("keystile@", f"keystile:{wrong}/@"), "", "percent-encode"),
        (url, "", "KEYSTILE_STORE_PASSWORD"),
        (untrusted, password, "certificate"),
    ]:
        said = failed_start(tmp_path, bad_url, {"KEYSTILE_STORE_PASSWORD": given})
        assert words in said
        assert password not in said and wrong not in said


def test_valkey_asks_for_a_client_certificate_by_default(stack, tmp_path, origin_ca, serve, api):
    clients, leaf = make_ca(tmp_path, "/CN=Clients"), make_leaf(origin_ca, ["127.0.0.1"])
    valkey = stack.enter_context(Valkey(tmp_path, ["--tls-ca-cert-file", clients.cert], leaf))
    own, stranger = make_client(clients, "gateway"), make_client(origin_ca, "stranger")
    bare = f"{valkey.url}?ca_file={origin_ca.cert}"

    store = f"{bare}&client_cert={own.cert}&client_key={own.key}"
    gateway = serve(api.service | {"limits": {"requests": 1}}, flags=["--store", store])
    assert [Agent(gateway).get("/v1/a") for _ in range(2)] == ["200", "budget_spent"]
    assert valkey.cli("hlen", "keystile:records:count") == "1"

    for options, words in [
        ("", "add client_cert=FILE and client_key=FILE"),
        (f"&client_cert={stranger.cert}&client_key={stranger.key}", "may not trust"),
        (f"&client_cert={own.cert}&client_key={stranger.key}", "does not go with"),
        (f"&client_cert={own.cert}", "give both"),
    ]:
        assert words in failed_start(tmp_path, bare + options)


def test_data_of_a_newer_version_stops_the_start_and_is_kept(valkey, tmp_path):
    valkey.cli("hset", "keystile:history", "format", "2")
    assert "newer Keystile (format 2)" in failed_start(tmp_path, valkey.url)
    assert valkey.cli("hgetall", "keystile:history").split() == ["format", "2"]


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
def test_an_outage_refuses_only_what_needs_the_store_and_passes(fault, valkey, serve, api):
    rules = ["GET /v1/free", {"request": "GET /v1/counted", "limits": {"requests": 10}}]
    agent = Agent(serve(api.service | {"allow": rules}, flags=["--store", valkey.url]))
    assert agent.get("/v1/counted") == "200"

    if fault == "stopped":
        valkey.process.stop()
    else:
        valkey.process.signal(signal.SIGSTOP)
    outcomes = [agent.get("/v1/counted"), agent.get("/v1/free")]
    if fault == "stopped":
        valkey.start()
    else:
        valkey.process.signal(signal.SIGCONT)

    assert outcomes == ["store_unavailable", "200"]
    wait_for(lambda: agent.get("/v1/counted") == "200", "recovery")
    assert [agent.get("/v1/counted") for _ in range(9)] == ["200"] * 8 + ["budget_spent"]
