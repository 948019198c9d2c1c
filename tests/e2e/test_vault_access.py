"""Reaching Vault as its own client does: TLS settings, the saved token, an agent, and retries."""

import os
import shutil
import threading

import pytest
import yaml

from harness.agent import Agent
from harness.keys import assert_no_key, new_key
from harness.origin import json_response
from harness.pki import make_ca, make_client, make_leaf
from harness.podman import ROOT
from harness.process import Process, free_port, run, wait_for
from harness.vault import Vault

PATH = "secret/data/api"
NAME = "vault.corp.test"


def policy(api, path=PATH, **block):
    rules = {"secrets": {"key": {"vault": {"path": path, "field": "token"}}}, "vault": block}
    return rules | {"services": {"api": api.service | {"secret": "key"}}}


def check_live(tmp_path, rules, env):
    home = tmp_path / "check"
    home.mkdir(exist_ok=True)
    (home / "policy.yaml").write_text(yaml.safe_dump({"version": 1, **rules}))
    argv = [os.environ["KEYSTILE_BIN"], "check", "--live", "--policy=policy.yaml"]
    check = Process(argv, home, env).finish(check=False)
    assert_no_key(str(check))
    return check.stdout + check.stderr


@pytest.fixture
def clients(tmp_path):
    return make_ca(tmp_path, "/CN=Clients")


@pytest.fixture
def secured(stack, tmp_path, origin_ca, clients, key):
    """A Vault whose certificate is for NAME alone, and that requires one of its clients.

    Returns it with the variables that its own client needs.
    """
    leaf, own = make_leaf(origin_ca, [NAME]), make_client(clients, "gateway")
    address = f"127.0.0.1:{free_port()}"
    free_port()  # For its cluster.
    listener = {"address": address, "tls_cert_file": str(leaf.cert), "tls_key_file": str(leaf.key)}
    listener |= {"tls_client_ca_file": str(clients.cert)}
    listener["tls_require_and_verify_client_cert"] = "true"
    vault = stack.enter_context(Vault(tmp_path, listener))
    vault.write(PATH, {"data": {"token": key}})
    (tmp_path / "cas/inner").mkdir(parents=True)
    shutil.copy(origin_ca.cert, tmp_path / "cas/inner")
    return vault, vault.admit(new_key(), PATH) | {
        "VAULT_ADDR": f"https://{address}",
        "VAULT_CAPATH": str(tmp_path / "cas"),
        "VAULT_TLS_SERVER_NAME": NAME,
        "VAULT_CLIENT_CERT": str(own.cert),
        "VAULT_CLIENT_KEY": str(own.key),
    }


def test_the_variables_of_vaults_own_client(secured, api, start_gateway, tmp_path):
    _, env = secured
    run("vault", "read", "-field=metadata", PATH, home=tmp_path, env=env)

    assert Agent(start_gateway(policy(api), env)).get("/v1/a") == "200"

    for blank, words in [
        (["VAULT_CAPATH"], "UnknownIssuer"),
        (["VAULT_TLS_SERVER_NAME"], "not valid for name"),
        (["VAULT_CLIENT_KEY"], "set both"),
        (["VAULT_CLIENT_CERT", "VAULT_CLIENT_KEY"], "(vault): failed"),
        (["VAULT_TOKEN"], "run `vault login`"),
    ]:
        assert words in check_live(tmp_path, policy(api), env | dict.fromkeys(blank, ""))


def test_a_certificate_login_after_the_files_are_renewed(
    secured, clients, api, origin_ca, start_gateway
):
    vault, env = secured
    vault.write("sys/auth/cert", {"type": "cert"})
    role = {"certificate": clients.cert.read_text(), "token_policies": "gateway"}
    vault.write("auth/cert/certs/gateway", role)
    files = make_client(origin_ca, "stranger")
    block = {"address": env["VAULT_ADDR"], "ca_file": str(origin_ca.cert), "tls_server_name": NAME}
    block |= {"client_cert": str(files.cert), "client_key": str(files.key)}
    agent = Agent(start_gateway(policy(api, auth={"cert": {"role": "gateway"}}, **block)))
    assert agent.get("/v1/a") == "secret_unavailable"

    shutil.copy(env["VAULT_CLIENT_CERT"], files.cert)
    shutil.copy(env["VAULT_CLIENT_KEY"], files.key)

    wait_for(lambda: agent.get("/v1/a") == "200", "a login with the new certificate")


def test_run_uses_the_saved_token_and_hides_it_with_the_clients_key(secured, api, user, origin_ca):
    _, env = secured
    user.write(".vault-token", env.pop("VAULT_TOKEN"))
    user.write("app/cas/ca.pem", origin_ca.cert.read_text())
    for name in ["CERT", "KEY"]:
        with open(env[f"VAULT_CLIENT_{name}"]) as file:
            env[f"VAULT_CLIENT_{name}"] = str(user.write(f"app/tls/{name}", file.read()))
    user.env |= env | {"VAULT_CAPATH": "cas"}
    user.policy({"api": api.service}, {"vault": {"path": PATH, "field": "token"}})

    shown = user.outside(user.binary, "trust")
    assert ".vault-token" in str(shown) and "tls/KEY" in str(shown)
    allowed = ["curl --fail https://api.corp.test/v1/a", "cat tls/CERT"]
    refused = ["cat ~/.vault-token", "cat tls/KEY", "echo >>tls/CERT", "touch cas/more.pem"]
    assert user.succeeding(allowed + refused, "--read", user.home) == allowed
    assert "cannot hide" in user.run("true", "--read", user.home / ".vault-token", status=2).stderr


def test_an_agents_address_wins_and_needs_no_token(vault, api, start_gateway, stack, key):
    vault.write(PATH, {"data": {"token": key}})
    vault.admit(new_key(), PATH)
    address = f"127.0.0.1:{free_port()}"
    agent = stack.enter_context(
        vault.add_agent({"address": address, "tls_disable": True}, "gateway")
    )
    agent.expect("authentication successful")
    env = {"VAULT_ADDR": vault.url, "VAULT_AGENT_ADDR": f"http://{address}"}

    assert Agent(start_gateway(policy(api), env)).get("/v1/a") == "200"


@pytest.fixture
def mock(start_origin, key):
    """A Vault with the engine `db/`, and KV version 2 in the namespace `org/team`.

    A path in `failures` first answers with those statuses.
    """

    def answer(request):
        path = request.target.removeprefix("/v1/")
        if statuses := origin.failures.get(path):
            return json_response({"errors": ["not now"]}, statuses.pop(0))
        stored = {"path": "org/team/kv/", "type": "kv", "options": {"version": "2"}}
        data = {
            "auth/token/lookup-self": {"ttl": 0},
            "sys/internal/ui/mounts/team/kv/api": stored,
            "team/kv/data/api": {"data": {"token": key}, "metadata": {"version": 1}},
            "sys/internal/ui/mounts/db/creds": {"path": "db/", "type": "database"},
            "db/creds": {"token": key},
            "sys/leases/revoke": {},
        }.get(path)
        lease = {"lease_id": "db/1", "lease_duration": 3600} if path == "db/creds" else {}
        return json_response({"data": data} | lease, 404 if data is None else 200)

    origin = start_origin(["127.0.0.1"], answer, ["org"], header="X-Vault-Namespace")
    origin.failures = {}
    origin.env = {"VAULT_ADDR": f"https://{origin.upstream['address']}", "VAULT_NAMESPACE": "org"}
    origin.env |= {"VAULT_CACERT": origin.upstream["ca_file"], "VAULT_TOKEN": new_key()}
    return origin


@pytest.mark.parametrize(
    ("path", "called", "statuses", "calls", "outcome"),
    [
        ("team/kv/api", "team/kv/data/api", [], 1, "ok"),
        ("team/kv/api", "team/kv/data/api", [412, 502], 3, "ok"),
        ("team/kv/api", "team/kv/data/api", [500, 500, 500], 3, "failed"),
        ("db/creds", "db/creds", [412, 503], 3, "ok"),
        # Vault may have made a lease that nobody knows of.
        ("db/creds", "db/creds", [504], 1, "failed"),
    ],
)
def test_a_call_is_retried_unless_that_could_make_a_second_lease(
    path, called, statuses, calls, outcome, mock, api, tmp_path
):
    mock.failures[called] = statuses

    assert f"(vault): {outcome}" in check_live(tmp_path, policy(api, path), mock.env)

    assert mock.lines().count(f"GET /v1/{called}") == calls


def test_the_sidecar_revokes_its_lease_with_a_request_still_open(
    mock, api, start_origin, start_gateway, stack, key
):
    released = threading.Event()
    stack.callback(released.set)
    slow = start_origin(
        ["api.corp.test"], lambda _: json_response(released.wait()), [f"Bearer {key}"]
    )
    pod = yaml.safe_load((ROOT / "deploy/kubernetes/sidecar/job.yaml").read_text())
    (sidecar,) = (c for c in pod["spec"]["template"]["spec"]["initContainers"] if "ports" in c)
    flags = [arg for arg in sidecar["args"] if arg.startswith("--drain-timeout")]
    # The kubelet may allow only 2 s between SIGTERM and SIGKILL.
    assert flags == ["--drain-timeout=0s"]
    rules = policy(api, "db/creds")
    rules["services"]["api"]["upstream"] = slow.upstream
    gateway = start_gateway(rules, mock.env, flags)

    with gateway.sandbox().start("curl", "https://api.corp.test/v1/a") as client:
        client.until(lambda: slow.seen, "the request")
        gateway.process.stop()

    assert "POST /v1/sys/leases/revoke" in mock.lines()
    assert gateway.audit("lease", action="revoked", lease_id="db/1")
    assert len(gateway.exchanges()) == 1
