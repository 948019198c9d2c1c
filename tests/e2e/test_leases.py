"""Dynamic secrets from a real Vault."""

import json
import signal
import time
import urllib.error
import urllib.request

import pytest

from harness.agent import Agent
from harness.keys import new_key
from harness.origin import Response, json_response
from harness.process import DEADLINE, Process, free_port, run, wait_for
from harness.sandbox import CLIENTS, Sandbox

URL = "https://api.corp.test/v1/items"


def allow(vault, path):
    """Writes the policy `gateway`, with the rights that docs/secrets.md names."""
    rights = {path: ["read", "update"], "sys/leases/revoke": ["update"]}
    rules = {"path": {path: {"capabilities": each} for path, each in rights.items()}}
    vault.write("sys/policies/acl/gateway", {"policy": json.dumps(rules)})


def status_of(call):
    try:
        call()
    except urllib.error.HTTPError as error:
        return error.code
    return 200


@pytest.fixture
def front(vault, start_origin):
    """Vault behind TLS with a private CA. `front.responses` holds all its responses."""

    def relay(request):
        headers = {k: v for k, v in request.headers.items() if k.lower().startswith("x-vault")}
        onward = urllib.request.Request(vault.url + request.target, request.body or None, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(onward, timeout=DEADLINE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            body = response.read()
        origin.responses.append(json.loads(body or "{}"))
        return Response(body, response.status)

    origin = start_origin(["127.0.0.1"], relay, ["true"], header="X-Vault-Request")
    origin.responses = []
    return origin


@pytest.mark.parametrize("method", ["kubernetes", "jwt"])
def test_kubectl_with_a_lease_that_ends_with_its_sandbox(
    method, tmp_path, vault, front, kubernetes, start_gateway
):
    namespace, ca = kubernetes.namespace(), kubernetes.ca_file.read_text()
    kubernetes.service_account(namespace, "keystile")
    kubernetes.kubectl("-n", namespace, "run", "web", "--image=web")
    (tmp_path / "token").write_text(kubernetes.token(namespace, "keystile", audience="vault"))

    cluster = {"kubernetes_host": kubernetes.url, "kubernetes_ca_cert": ca}
    cluster["disable_local_ca_jwt"] = True
    vault.write(f"sys/auth/{method}", {"type": method})
    if method == "kubernetes":
        config = cluster | {"token_reviewer_jwt": kubernetes.admin_token}
        role = {"bound_service_account_names": "keystile", "audience": "vault"}
        role["bound_service_account_namespaces"] = namespace
    else:
        key = run("openssl", "pkey", "-in", "accounts.key", "-pubout", home=kubernetes.home)
        config = {"jwt_validation_pubkeys": [key]}
        role = {"role_type": "jwt", "user_claim": "sub", "bound_audiences": "vault"}
    vault.write(f"auth/{method}/config", config)
    vault.write(f"auth/{method}/role/keystile", role | {"token_policies": "gateway"})
    vault.write("sys/mounts/kubernetes", {"type": "kubernetes"})
    vault.write("kubernetes/config", cluster | {"service_account_jwt": kubernetes.admin_token})
    rules = {"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]}
    viewer = {"allowed_kubernetes_namespaces": namespace, "token_default_ttl": "1h"}
    vault.write("kubernetes/roles/viewer", viewer | {"generated_role_rules": json.dumps(rules)})
    allow(vault, "kubernetes/creds/viewer")

    source = {"path": "kubernetes/creds/viewer", "field": "service_account_token"}
    source["data"] = {"kubernetes_namespace": "${namespace}"}
    service = {
        "hosts": ["kubernetes.default.svc"],
        "secret": "cluster",
        "placeholder": {"env": "KUBE_TOKEN"},
        "upstream": {"address": kubernetes.address, "ca_file": str(kubernetes.ca_file)},
        "allow": ["GET /**"],
    }
    gateway = start_gateway(
        {
            "vault": {
                "address": f"https://{front.upstream['address']}",
                "ca_file": front.upstream["ca_file"],
                "auth": {method: {"role": "keystile", "token_file": str(tmp_path / "token")}},
            },
            "secrets": {"cluster": {"vault": source, "per": "sandbox"}},
            "services": {"cluster": service},
            "roles": {"ops": {"services": ["cluster"], "params": ["namespace"]}},
        }
    )
    create = ["create", "--role=ops", "--name=one", f"--param=namespace={namespace}"]
    exports = gateway.command("sandbox", *create, "--format=shell", "--admin", gateway.admin)
    sandbox = Sandbox(tmp_path, exports)

    login = ["--server=https://kubernetes.default.svc", f"--token={sandbox.variable('KUBE_TOKEN')}"]
    pods = sandbox.run("kubectl", *login, "-n", namespace, "get", "pods", "-o", "name")

    assert pods.stdout == "pod/web\n"
    [lease] = [response for response in front.responses if response.get("lease_id")]
    token, lease_id = lease["data"]["service_account_token"], {"lease_id": lease["lease_id"]}

    def list_pods():
        return kubernetes.call(f"/api/v1/namespaces/{namespace}/pods", token=token)

    assert list_pods()["items"] and vault.write("sys/leases/lookup", lease_id)

    gateway.command("sandbox", "revoke", "one", "--admin", gateway.admin)

    wait_for(lambda: gateway.audit("lease", action="revoked", **lease_id), "the revocation")
    assert status_of(lambda: vault.write("sys/leases/lookup", lease_id)) == 400
    # For some seconds the API server still knows whose token it was, and answers 403.
    wait_for(lambda: status_of(list_pods) == 401, "the API server to reject the token")
    assert token not in exports + str(gateway.process) + json.dumps(gateway.audit("lease"))


@pytest.fixture
def minted(vault, api, start_origin, origin_ca):
    """Keys for `api`, which Vault's Nomad engine creates and deletes as their leases say."""
    keys = []

    def nomad(request):
        if request.method == "DELETE":
            api.origin.accepted.discard(f"Bearer {keys[int(request.target.rpartition('/')[2])]}")
            return Response()
        keys.append(key := new_key())
        api.origin.accepted.add(f"Bearer {key}")
        return json_response({"AccessorID": str(keys.index(key)), "SecretID": key})

    server = start_origin(["127.0.0.1"], nomad, ["admin"], header="X-Nomad-Token")
    access = {"address": f"https://{server.upstream['address']}", "token": "admin"}
    vault.write("sys/mounts/nomad", {"type": "nomad"})
    vault.write("nomad/config/access", access | {"ca_cert": origin_ca.cert.read_text()})
    vault.write("nomad/role/agent", {"policies": "agent"})
    allow(vault, "nomad/creds/agent")
    api.origin.accepted.clear()
    return keys


def policy(api):
    return {
        "secrets": {"key": {"vault": {"path": "nomad/creds/agent", "field": "secret_id"}}},
        "services": {"api": api.service | {"secret": "key"}},
    }


def with_approle(vault, api, start_gateway, **role):
    vault.write("sys/auth/approle", {"type": "approle"})
    role |= {"role_id": "gateway", "token_policies": "gateway"}
    vault.write("auth/approle/role/gateway", role)
    vault.write("auth/approle/role/gateway/custom-secret-id", {"secret_id": (secret := new_key())})
    rules = policy(api)
    rules["secrets"]["login"] = {"env": "SECRET_ID"}
    rules["vault"] = {"auth": {"approle": {"role_id": "gateway", "secret_id": "login"}}}
    return start_gateway(rules, {"VAULT_ADDR": vault.url, "SECRET_ID": secret})


def steps(gateway, action, secret="key"):
    return len(gateway.audit("lease", action=action, secret=secret))


def test_five_second_leases_under_traffic(vault, api, minted, start_gateway):
    life, clients = 5, 50
    vault.write("nomad/config/lease", {"ttl": life, "max_ttl": life})
    gateway = with_approle(vault, api, start_gateway, token_ttl=20, token_max_ttl=20)
    sandbox, began = gateway.sandbox(), time.monotonic()

    with sandbox.start("python", CLIENTS / "traffic.py", URL, str(clients)) as traffic:
        traffic.until(lambda: steps(gateway, "issued") >= 3, "a third lease")
        vault.process.signal(signal.SIGSTOP)
        # The next refresh falls in the pause.
        time.sleep(life * 0.75)
        vault.process.signal(signal.SIGCONT)
        traffic.until(lambda: time.monotonic() > began + 60, "a minute's traffic")
        statuses = json.loads(traffic.finish().stdout)

    assert api.origin.rejected == []
    assert statuses == {"200": len(api.origin.seen)}
    assert len({request.headers["X-Client"] for request in api.origin.seen}) == clients
    logins = steps(gateway, "issued", "vault:token")
    assert logins >= 3
    # A lease is replaced at 60% of its life at the soonest, or when its token is about to end.
    assert len(minted) <= (time.monotonic() - began) / (life * 0.6) + 2 * logins
    gateway.process.stop()
    assert (steps(gateway, "issued"), steps(gateway, "failed")) == (len(minted), 0)
    assert api.origin.accepted == set()


def test_a_long_lease_ends_with_its_short_token(vault, api, minted, start_gateway):
    vault.write("nomad/config/lease", {"ttl": 60, "max_ttl": 60})
    gateway = with_approle(vault, api, start_gateway, token_ttl=10, token_max_ttl=10)

    with gateway.sandbox().start("python", CLIENTS / "traffic.py", URL, "2") as traffic:
        traffic.until(lambda: len(minted) > len(api.origin.accepted) + 1, "two tokens' ends")
        statuses = json.loads(traffic.finish().stdout)

    assert statuses == {"200": len(api.origin.seen)}


@pytest.mark.parametrize("login", ["approle", "token"])
def test_lease_and_token_are_renewed(login, vault, api, minted, start_gateway):
    vault.write("nomad/config/lease", {"ttl": 10, "max_ttl": 3600})
    if login == "approle":
        gateway = with_approle(vault, api, start_gateway, token_ttl=12, token_max_ttl=3600)
    else:
        created = vault.write("auth/token/create", {"policies": ["gateway"], "ttl": "12s"})
        access = {"VAULT_ADDR": vault.url, "VAULT_TOKEN": created["auth"]["client_token"]}
        gateway = start_gateway(policy(api), access)
    sandbox = gateway.sandbox()
    sandbox.run("curl", "-sS", "--fail", URL)

    later = time.monotonic() + 15
    wait_for(lambda: time.monotonic() > later, "the first terms of both to be over")

    sandbox.run("curl", "-sS", "--fail", URL)
    assert len(minted) == 1 and steps(gateway, "renewed") >= 2
    gateway.process.stop()
    assert api.origin.accepted == set()


def test_each_sandbox_has_its_own_lease_behind_a_caching_agent(
    vault, api, minted, start_gateway, stack, tmp_path
):
    free_port()  # Vault has taken the port after its own, for its cluster.
    address, home = f"127.0.0.1:{free_port()}", tmp_path / "agent"
    home.mkdir()
    settings = {
        "vault": {"address": vault.url},
        "cache": {},
        "api_proxy": {"use_auto_auth_token": "force"},
        "listener": [{"type": "tcp", "address": address, "tls_disable": True}],
    }
    vault.write("sys/auth/approle", {"type": "approle"})
    vault.write("auth/approle/role/agent", {"role_id": "agent", "token_policies": "gateway"})
    vault.write("auth/approle/role/agent/custom-secret-id", {"secret_id": (secret := new_key())})
    (home / "role").write_text("agent")
    (home / "secret").write_text(secret)
    login = {"role_id_file_path": "role", "secret_id_file_path": "secret"}
    settings["auto_auth"] = {"method": [{"type": "approle", "config": login}]}
    (home / "agent.json").write_text(json.dumps(settings))
    agent = stack.enter_context(Process(["vault", "agent", "-config=agent.json"], home))
    agent.expect("authentication successful")
    rules = policy(api) | {"roles": {"agent": {"services": "api"}}}
    rules["secrets"]["key"]["per"] = "sandbox"
    gateway = start_gateway(rules, {"VAULT_ADDR": f"http://{address}", "VAULT_TOKEN": "unused"})
    one, two = (
        Agent(gateway, gateway.api("POST", "/v1/sandboxes", {"role": "agent", "name": n})["token"])
        for n in ("one", "two")
    )

    assert [one.get("/v1/a"), two.get("/v1/a")] == ["200", "200"]

    assert len(minted) == 2
    gateway.api("DELETE", "/v1/sandboxes/one")
    wait_for(lambda: steps(gateway, "revoked") == 1, "the revocation")
    assert two.get("/v1/a") == "200" and api.origin.accepted == {f"Bearer {minted[1]}"}
