"""`keystile login`: against oidc-provider and the MCP SDK, and against a server that misbehaves."""

import json
import os
import re
import signal
import urllib.parse
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.keys import new_key
from harness.login import MCP_URL, Browser, McpWithLogin
from harness.origin import Response, json_response
from harness.process import free_port, wait_for
from harness.project import Project
from harness.sandbox import CLIENTS


def policy(service, login=None, **secrets):
    notes = {"login": login or {"mcp": MCP_URL}}
    return {"secrets": {"notes": notes, **secrets}, "services": {"notes": service}}


def printed_url(login):
    return login.expect(r"\n  (https?://\S+)\n\n")[1]


def sign_in(project, ca, user="alice"):
    with project.start("login", "notes", "--no-browser") as login:
        browser = Browser(ca)
        browser.open(printed_url(login))
        assert "Close this page" in browser.consent(user)
        login.finish()


def call_tool(gateway, mcp, user="alice"):
    """Returns the token that the server saw, which the tool echoes and the sandbox must not get."""
    client = gateway.sandbox().run("python", CLIENTS / "mcp_client.py", "auto", "whoami:acme")
    [[failed, text]] = json.loads(client.stdout)["results"]
    assert not failed and text.startswith(f"{user} reads acme with ")
    assert not any(token in client.stdout + client.stderr for token in mcp.tokens())
    return re.findall(r"called with (\S+);", mcp.server.stdout)[-1]


def ping(gateway):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"})
    return gateway.sandbox().run("curl", "-si", "--json", body, MCP_URL).stdout


def test_a_login_outlives_its_token_and_the_gateway(stack, tmp_path, origin_ca):
    mcp = McpWithLogin(stack, tmp_path, origin_ca, ttl=5)
    (tools := tmp_path / "bin").mkdir()
    (tools / "xdg-open").write_text('#!/bin/sh\necho "$1" >"$0.new"; mv "$0.new" "$0.url"\n')
    (tools / "xdg-open").chmod(0o755)
    project = Project(tmp_path, policy(mcp.service), {"PATH": f"{tools}:{os.environ['PATH']}"})
    gateway = project.serve(stack)
    assert "keystile login notes" in ping(gateway)
    assert "keystile login notes" in project.run("check")
    assert "keystile login notes" in project.run("check", "--live", status=1)

    with project.start("login", "notes") as login:
        wait_for((tools / "xdg-open.url").exists, "the browser")
        url = (tools / "xdg-open.url").read_text().strip()
        assert url == printed_url(login)
        asked = dict(urllib.parse.parse_qsl(url.split("?")[1]))
        assert (asked["resource"], asked["scope"]) == (MCP_URL, "notes offline_access")
        browser = Browser(origin_ca)
        browser.open(url)
        browser.consent("alice")
        login.finish()

    first = call_tool(gateway, mcp)
    wait_for(lambda: len(mcp.tokens("access")) > mcp.tokens("access").index(first) + 2, "expiry")
    assert call_tool(gateway, mcp) != first
    gateway.process.stop()
    assert "secret `notes` (login): ok" in project.run("check", "--live")
    restarted = project.serve(stack)
    call_tool(restarted, mcp)

    assert "refused" not in mcp.provider.stdout
    shown = f"{login}{gateway.process}{restarted.process}{project.run('secret', 'list')}"
    written = project.state_bytes() + b"".join(map(Path.read_bytes, project.home.iterdir()))
    assert not any(token in shown or token.encode() in written for token in mcp.tokens())
    assert [record["action"] for record in gateway.audit("secret")] == ["login"]

    assert "revoked it" in project.run("logout", "notes")
    mcp.provider.expect("grant revoked")
    wait_for(lambda: "keystile login notes" in ping(restarted), "the logout")
    project.run("logout", "notes", status=1)


def test_a_device_code_and_a_login_that_the_server_ends(stack, tmp_path, origin_ca):
    mcp = McpWithLogin(stack, tmp_path, origin_ca, ttl=4)
    project = Project(tmp_path, policy(mcp.service))
    with project.start("login", "notes", "--device") as login:
        browser = Browser(origin_ca)
        browser.open(printed_url(login))
        browser.submit(user_code=login.expect(r"enter the code (\S+)\n")[1])
        browser.submit()
        browser.consent("bob")
        login.finish()
    gateway = project.serve(stack)
    call_tool(gateway, mcp, "bob")

    mcp.provider.signal(signal.SIGUSR2)

    refusal = wait_for(lambda: re.search(".*has expired.*", ping(gateway)), "the login's end")
    assert "keystile login notes" in refusal[0]
    assert "has expired" in project.run("check")
    assert json.loads(project.run("secret", "list", "--json"))[0]["state"] == "expired"
    sign_in(project, origin_ca)
    call_tool(gateway, mcp)


def test_a_given_client_and_a_login_that_the_user_cancels(stack, tmp_path, origin_ca):
    mcp = McpWithLogin(stack, tmp_path, origin_ca, ttl=600)
    login = {"mcp": MCP_URL, "issuer": mcp.issuer, "client_id": "fixed", "client_secret": "client"}
    project = Project(tmp_path, policy(mcp.service, login, client={"stored": True}))
    assert "keystile secret set client" in project.run("login", "notes", status=2)
    project.run("secret", "set", "client", stdin=mcp.client_secret)

    with project.start("login", "notes", "--no-browser") as cancelled:
        browser = Browser(origin_ca)
        browser.open(printed_url(cancelled))
        browser.cancel()
        assert cancelled.finish(check=False).status == 1
    assert "nothing was stored: the server refused: access_denied" in cancelled.stderr
    assert "\nnotes" not in project.run("secret", "list") and not mcp.tokens()

    sign_in(project, origin_ca)
    call_tool(project.serve(stack), mcp)


class Anything:
    def __contains__(self, _):
        return True


class Scripted:
    """An MCP server and its authorization server, whose documents a test can change."""

    def __init__(self, start_origin, tmp_path):
        self.token, self.refresh_token = new_key(), new_key()
        self.mcp, self.server = (
            start_origin([host], self.answer, [], header="Host")
            for host in ("mcp.corp.test", "127.0.0.1")
        )
        self.mcp.accepted = self.server.accepted = Anything()
        self.origin = f"https://{self.server.upstream['address']}"
        self.issuer = f"{self.origin}/tenant"
        self.challenge = 'Bearer scope="read"'
        self.resource = {"resource": MCP_URL, "authorization_servers": [self.issuer]}
        self.metadata = {
            "issuer": self.issuer,
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
        }
        for name in ("authorization", "device_authorization", "token", "registration"):
            self.metadata[f"{name}_endpoint"] = f"{self.origin}/{name}"
        self.device = {"device_code": "d", "user_code": "AB", "interval": 1, "expires_in": 600}
        self.device["verification_uri"] = f"{self.origin}/device"
        self.errors = []
        self.service = {"hosts": ["mcp.corp.test"], "secret": "notes", "allow": ["POST /mcp"]}
        self.service["upstream"] = self.mcp.upstream | {"networks": ["127.0.0.1/32"]}
        self.project = Project(tmp_path, policy(self.service))

    def answer(self, request):
        if request.line == "POST /mcp" and "Authorization" not in request.headers:
            return Response(status=401, headers={"WWW-Authenticate": self.challenge})
        if request.line == "POST /token" and self.errors:
            return json_response(self.errors.pop(0), 400)
        tokens = {"access_token": self.token, "refresh_token": self.refresh_token}
        document = {
            "POST /mcp": {"ok": True},
            "GET /.well-known/oauth-protected-resource": self.resource,
            "GET /tenant/.well-known/openid-configuration": self.metadata,
            "POST /registration": {"client_id": "new"},
            "POST /device_authorization": self.device,
            "POST /token": tokens | {"expires_in": 600},
            "POST /revocation": {"ok": True},
        }.get(request.line)
        return json_response(document) if document else Response(status=404)

    def redirect(self, ca, **changes):
        """Runs a login, whose browser comes back with these changes to a right answer."""
        with self.project.start("login", "notes", "--no-browser") as login:
            self.asked = dict(urllib.parse.parse_qsl(printed_url(login).split("?")[1]))
            answer = {"code": "c", "state": self.asked["state"], "iss": self.issuer} | changes
            query = urllib.parse.urlencode({k: v for k, v in answer.items() if v})
            Browser(ca).open(self.asked["redirect_uri"].replace("callback", "favicon.ico"))
            Browser(ca).open(f"{self.asked['redirect_uri']}?{query}")
            return login.finish(check=False)

    def stored(self):
        return json.loads(self.project.run("secret", "list", "--json"))


@pytest.fixture
def scripted(start_origin, tmp_path):
    return Scripted(start_origin, tmp_path)


def test_discovery_tries_the_well_known_urls_in_order(scripted, origin_ca):
    assert scripted.redirect(origin_ca).status == 0

    assert scripted.mcp.lines() == [
        "POST /mcp",
        "GET /.well-known/oauth-protected-resource/mcp",
        "GET /.well-known/oauth-protected-resource",
    ]
    assert scripted.server.lines() == [
        "GET /.well-known/oauth-authorization-server/tenant",
        "GET /.well-known/openid-configuration/tenant",
        "GET /tenant/.well-known/openid-configuration",
        "POST /registration",
        "POST /token",
    ]
    assert scripted.asked["scope"] == "read"
    assert dict(urllib.parse.parse_qsl(scripted.server.seen[-1].body))[b"resource"] == MCP_URL.encode()
    assert "no revocation endpoint" in scripted.project.run("logout", "notes")


@pytest.mark.parametrize(
    ("document", "changes", "why"),
    [
        ("resource", {"resource": "https://other.corp.test/mcp"}, "is for the resource"),
        ("resource", {"authorization_servers": []}, "names no authorization server"),
        ("resource", {"authorization_servers": ["http://127.0.0.1:1"]}, "not an https URL"),
        ("metadata", {"issuer": "https://a.corp.test\x1b[2J"}, "a.corp.test\\u{1b}[2J"),
        ("metadata", {"token_endpoint": "http://127.0.0.1:1/token"}, "not an https URL"),
        ("metadata", {"authorization_endpoint": "file:///absent"}, "not an https URL"),
        ("metadata", {"code_challenge_methods_supported": ["plain"]}, "PKCE with S256"),
        ("metadata", {"code_challenge_methods_supported": None}, "PKCE with S256"),
        ("metadata", {"registration_endpoint": None}, "put its id in `client_id`"),
    ],
)
def test_metadata_that_is_not_believed(document, changes, why, scripted):
    getattr(scripted, document).update(changes)

    output = scripted.project.run("login", "notes", "--no-browser", status=2)

    assert why in output and "\x1b" not in output
    assert "POST /registration" not in scripted.server.lines() and not scripted.stored()


def test_a_discovered_server_is_under_the_address_guard(scripted):
    scripted.project.write(policy(scripted.service | {"upstream": scripted.mcp.upstream}))
    for challenge in ("Bearer", f'Bearer resource_metadata="{scripted.origin}/x"'):
        scripted.challenge = challenge
        output = scripted.project.run("login", "notes", "--no-browser", status=2)
        assert "is not a public address" in output
    assert not scripted.server.seen


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"state": "forged"}, "wrong `state`"),
        ({"state": None}, "wrong `state`"),
        ({"iss": "https://other.corp.test", "error": "unseen"}, "`iss` is not"),
        ({"iss": None}, "lacks the `iss`"),
        ({"error": "access_denied", "error_description": "no\x1b[2J"}, "denied: no\\u{1b}[2J"),
    ],
)
def test_a_bad_redirect_stores_nothing(changes, why, scripted, origin_ca):
    login = scripted.redirect(origin_ca, **changes)

    assert login.status == 1 and why in login.stderr
    assert "\x1b" not in login.stderr and "unseen" not in login.stderr
    assert "POST /token" not in scripted.server.lines() and not scripted.stored()


def test_an_abandoned_login_keeps_the_one_before(scripted, origin_ca):
    scripted.redirect(origin_ca)
    before = scripted.stored()

    output = scripted.project.run("login", "notes", "--no-browser", "--timeout=50ms", status=1)
    assert "nobody completed the login" in output
    with scripted.project.start("login", "notes", "--no-browser") as login:
        printed_url(login)
        login.signal(signal.SIGINT)
        assert "nothing was stored: it was interrupted" in login.finish(check=False).stderr

    assert scripted.stored() == before != []


@pytest.mark.parametrize(("error", "why"), [("access_denied",) * 2, ("expired_token", "expired")])
def test_a_device_code_that_is_not_accepted(error, why, scripted):
    scripted.device["user_code"] = "AB\x1b[2J"
    scripted.errors = [{"error": "authorization_pending"}, {"error": error}]

    output = scripted.project.run("login", "notes", "--device", status=1)

    assert why in output and "\x1b" not in output and not scripted.stored()


def test_a_changed_policy_gets_no_token(scripted, stack, origin_ca, start_origin):
    port = free_port()
    named = {
        "authorization_url": f"{scripted.origin}/authorization?access_type=offline",
        "token_url": f"{scripted.origin}/token",
        "revocation_url": f"{scripted.origin}/revocation",
        "redirect_url": f"http://localhost:{port}/callback",
        "client_id": "own",
        "ca_file": str(origin_ca.cert),
    }
    scripted.project.write(policy(scripted.service, named))
    assert scripted.redirect(origin_ca).status == 0
    assert scripted.asked["redirect_uri"] == named["redirect_url"]
    assert scripted.asked["access_type"] == "offline"
    with ExitStack() as first:
        assert '{"ok": true}' in ping(scripted.project.serve(first))

    other = start_origin(["127.0.0.1", "mcp.corp.test"], lambda _: Response(), [])
    url = f"https://{other.upstream['address']}/token"
    for changed in (
        policy(scripted.service | {"upstream": other.upstream}, named),
        policy(scripted.service, named | {"token_url": url, "revocation_url": url}),
    ):
        scripted.project.write(changed)
        assert "keystile login notes" in ping(scripted.project.serve(stack))
    scripted.project.run("logout", "notes")

    assert not other.seen
    assert scripted.refresh_token.encode() in scripted.server.seen[-1].body
    assert scripted.server.lines()[-1] == "POST /revocation"


@pytest.mark.parametrize(
    ("login", "hosts", "why"),
    [
        ({"mcp": MCP_URL}, ["mcp.corp.test", "api.corp.test"], "sends it to `api.corp.test`"),
        ({"mcp": MCP_URL}, ["*.corp.test"], "is issued for https://mcp.corp.test alone"),
        ({"mcp": "http://localhost/mcp"}, ["mcp.corp.test"], "over https only"),
        ({"scopes": ["read"]}, ["mcp.corp.test"], "give `mcp`"),
        ({"mcp": MCP_URL, "client_id": "a", "client_secret": "b"}, ["mcp.corp.test"], "`issuer`"),
        ({"mcp": MCP_URL, "redirect_url": "https://a.corp.test/"}, ["mcp.corp.test"], "loopback"),
    ],
)
def test_a_policy_that_is_refused(login, hosts, why, tmp_path):
    service = {"hosts": hosts, "secret": "notes", "allow": ["POST /mcp"]}
    assert why in Project(tmp_path, policy(service, login)).run("check", status=2)
