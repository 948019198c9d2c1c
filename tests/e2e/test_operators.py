"""Operators whose rights cover one role, who sign in at a real OpenID Connect server."""

import json
import os
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest

from harness.agent import manage, new_agent
from harness.keys import new_key
from harness.login import SERVERS, Browser
from harness.pki import make_leaf
from harness.process import DEADLINE, Process, free_port, run
from harness.sandbox import CLIENTS

KEYSTILE = os.environ["KEYSTILE_BIN"]
KEY_HASH = "openssl x509 -pubkey -noout -in $0 | openssl pkey -pubin -outform DER"
KEY_HASH += " | openssl dgst -sha256 -binary | base64"


@pytest.fixture
def company(api, key, start_gateway, origin_ca, stack, tmp_path):
    """Each of two roles has a sandbox that has made a request."""
    leaf, port, secret = make_leaf(origin_ca, ["localhost"]), free_port(), new_key()
    issuer = f"https://localhost:{port}"
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": api.service | {"secret": "key"}},
        "roles": {role: {"services": "api"} for role in ("payments", "search")},
    }
    groups = [
        {"group": "payments", "rights": ["manage", "approve"], "roles": ["payments"]},
        {"group": "security", "rights": ["view"]},
    ]
    flags = ["--operators=operators.yaml", f"--oidc-issuer={issuer}", "--oidc-client-id=gateway"]
    flags += ["--oidc-client-secret-file=client-secret", "--oidc-ca-file", origin_ca.cert]
    files = {"operators.yaml": groups, "client-secret": f"{secret}\n"}
    gateway = start_gateway(policy, {"REAL_KEY": key}, flags, files=files)
    console = gateway.process.expect(r"console at (\S+) ")[1]
    argv = ["node", SERVERS / "oidc_groups.cjs", os.environ["E2E_NODE_MODULES"], str(port)]
    server = Process([*argv, leaf.cert, leaf.key, console], tmp_path, {"CLIENT_SECRET": secret})
    stack.enter_context(server).expect("listening")
    agents = {role: new_agent(gateway, role, name=f"{role}-job") for role in policy["roles"]}
    assert [agent.get(f"/v1/of-{role}") for role, agent in agents.items()] == ["200"] * 2
    trust = {
        "ISSUER": issuer,
        "ISSUER_KEY": run("sh", "-c", KEY_HASH, leaf.cert, home=tmp_path).strip(),
    }
    return SimpleNamespace(gateway=gateway, console=console, agents=agents, trust=trust)


def sign_in(gateway, ca, account):
    argv = [KEYSTILE, "sign-in", "--no-browser", "--admin", gateway.admin]
    with Process(argv, gateway.home) as command:
        browser = Browser(ca)
        browser.open(command.expect(r"Sign in at (\S+)\n")[1])
        browser.consent(account)
        return command.finish(check=False)


def call(gateway, token, line, body=None):
    method, path = line.split()
    data = None if body is None else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {token}"}
    request = urllib.request.Request(f"http://{gateway.admin}{path}", data, headers, method=method)
    try:
        response = urllib.request.urlopen(request, timeout=DEADLINE)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def test_a_browser_signs_in_and_sees_and_stops_only_one_role(company, tmp_path):
    (home := tmp_path / "browser").mkdir()
    argv = ["node", CLIENTS / "operator.cjs", os.environ["E2E_NODE_MODULES"], "singleSignOn"]

    Process([*argv, company.console], home, company.trust).finish()

    assert [agent.get("/v1/items") for agent in company.agents.values()] == ["407", "200"]
    assert company.gateway.audit("operator", action="sign_in", operator="oidc:payments-lead")
    (revoked,) = company.gateway.audit("sandbox", action="revoke")
    assert (revoked["role"], revoked["operator"]) == ("payments", "oidc:payments-lead")


def test_the_api_keeps_an_operator_to_their_roles(company, origin_ca):
    gateway = company.gateway
    token = sign_in(gateway, origin_ca, "payments-lead").stdout.strip()

    for path in ("sandboxes", "traffic", "roles", "requests?event=all", "requests/summary"):
        status, text = call(gateway, token, f"GET /v1/{path}")
        assert status == 200 and "payments" in text and "search" not in text, path
    for line, body, status in [
        ("GET /v1/sandboxes/search-job", None, 404),
        ("DELETE /v1/sandboxes/search-job", None, 404),
        ("DELETE /v1/sandboxes?role=search", None, 404),
        ("POST /v1/sandboxes", {"role": "search"}, 403),
        ("POST /v1/explain", {"role": "search", "method": "GET", "url": "https://a.test/"}, 403),
        ("PUT /v1/blocks/api.corp.test", None, 403),
        ("POST /v1/secrets/key/refresh", None, 403),
        ("POST /v1/store/accept", None, 403),
        ("POST /v1/sandboxes", {"role": "payments"}, 201),
    ]:
        assert call(gateway, token, line, body)[0] == status, line
    assert company.agents["search"].get("/v1/items") == "200"

    auditor = sign_in(gateway, origin_ca, "security-auditor").stdout.strip()
    assert "search-job" in call(gateway, auditor, "GET /v1/sandboxes")[1]
    assert call(gateway, auditor, "DELETE /v1/sandboxes/search-job")[0] == 403
    forged = ".".join(auditor.split(".")[:2] + token.split(".")[2:])
    assert call(gateway, forged, "GET /v1/sandboxes")[0] == 401
    outsider = sign_in(gateway, origin_ca, "sales-lead")
    assert outsider.status == 2 and "in no group" in outsider.stderr and not outsider.stdout


def test_a_role_or_a_label_is_listed_and_revoked_at_once(company):
    gateway = company.gateway
    for name, role, batch in [("a", "search", 1), ("b", "payments", 1), ("c", "search", 2)]:
        manage(
            gateway, "sandbox", "create", "--role", role, "--name", name, f"--label=batch={batch}"
        )
    labelled = new_agent(gateway, "search", name="d", labels={"batch": "1"})

    def names(*args):
        return [each["name"] for each in manage(gateway, "sandbox", "list", *args)]

    assert labelled.get("/v1/items") == "200"
    assert gateway.exchanges(sandbox="d")[0]["labels"] == {"batch": "1"}
    assert names("--label=batch=1", "--role=search") == ["a", "d"]
    gateway.command("sandbox", "revoke", "--label=batch=1", "--admin", gateway.admin)
    assert names() == ["c", "payments-job", "search-job"] and labelled.get("/v1/items") == "407"
    gateway.command("sandbox", "revoke", "--role=search", "--admin", gateway.admin)
    assert names() == ["payments-job"]
