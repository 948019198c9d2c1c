"""`keystile connector`, between a gateway and a network that takes no inbound connection."""

import contextlib
import json
import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.agent import Agent
from harness.keys import assert_no_key, new_key
from harness.network import INSIDE_V4, OUTSIDE_V4, Namespace, Outside
from harness.origin import Response
from harness.pki import make_ca, make_leaf
from harness.process import Process, free_port
from harness.sandbox import CLIENTS

NO_INBOUND = """
table inet closed {
    chain input {
        type filter hook input priority 0;
        iif != lo ct state new meta l4proto tcp reject with tcp reset
    }
}"""


@pytest.fixture
def office(stack, tmp_path, start_gateway, key):
    """Starts gateways whose one service goes through the connector `office`, and connectors."""
    home, token = tmp_path / "office", new_key()
    home.mkdir()
    (home / "token").write_text(f"\ufeff{token}\r\n")

    def policy(service):
        via = service | {"secret": "key", "upstream": service["upstream"] | {"via": "office"}}
        return {
            "version": 1,
            "secrets": {"key": {"env": "REAL_KEY"}, "token": {"file": "token"}},
            "connectors": {"office": {"token": "token"}},
            "services": {"api": via},
        }

    def gateway(service, *flags, address="127.0.0.1:0", **options):
        flags += ("--connector-listen", address)
        started = start_gateway(policy(service), {"REAL_KEY": key}, flags, files={"token": token}, **options)
        started.url = "https://" + started.process.expect(r"connector listening on (\S+)\s")[1]
        return started

    def connector(gateway, *allow, flags=(), links=None):
        argv = [os.environ["KEYSTILE_BIN"], "connector", "--gateway", gateway.url, "--allow", *allow]
        env = {"KEYSTILE_NAME": "office", "KEYSTILE_TOKEN_FILE": "token", "KEYSTILE_CA_FILE": str(gateway.state / "ca.pem")}
        process = stack.enter_context(Process([*argv, *flags], home, env))
        stack.callback(lambda: assert_no_key(str(process)))
        if links is not None:
            process.until(lambda: gateway.metric("connectors") == links, "its link")
        return process

    return SimpleNamespace(gateway=gateway, connector=connector, home=home, policy=policy)


def failure(gateway, host="api.corp.test"):
    status, body = Agent(gateway).call("GET", f"{host}/v1/items")
    assert status == 502
    return body["error"]["message"]


def wait_for_links(gateway, count):
    gateway.process.until(lambda: gateway.metric("connectors") == count, f"{count} links")


def test_the_mcp_sdk_calls_a_server_that_takes_no_inbound_connection(office, stack, origin_ca, key):
    private = Namespace.new(stack, office.home)
    public = Outside(stack, office.home, private)
    (office.home / "rules").write_text(NO_INBOUND + "\n")
    private.run("nft", "-f", "rules")
    port, leaf = free_port(), make_leaf(origin_ca, ["mcp.corp.test"])
    with private.entered():
        script = [CLIENTS.parent / "servers/mcp_server.py", str(port), leaf.cert, leaf.key, "events"]
        server = stack.enter_context(Process(["python", *script], office.home, {"KEY": key}))
        stack.enter_context(socket.create_server((INSIDE_V4, 7000)))
    server.expect("Uvicorn running")
    service = {
        "hosts": "mcp.corp.test",
        "upstream": {"address": f"127.0.0.1:{port}", "ca_file": str(origin_ca.cert)},
        "allow": [{"request": "GET|POST|DELETE /mcp", "mcp": {"tools": ["get_issue"]}}],
    }

    def start_connector():
        with private.entered():
            process = office.connector(gateway, f"127.0.0.1:{port}")
        process.expect("connected to")
        wait_for_links(gateway, 1)
        return process

    def call():
        client = sandbox.run("python", CLIENTS / "mcp_client.py", "auto", "get_issue:a", "delete_repo:a")
        allowed, refused = json.loads(client.stdout)["results"]
        assert allowed == [False, "an issue of a"] and "Keystile" in refused[1]

    stack.enter_context(public.namespace.entered())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((INSIDE_V4, 7000))
    gateway = office.gateway(service, address=f"{OUTSIDE_V4}:0")
    sandbox, first = gateway.sandbox(), start_connector()
    call()

    first.signal(signal.SIGKILL)
    wait_for_links(gateway, 0)
    status, body = Agent(gateway).call("GET", "mcp.corp.test/mcp")
    assert status == 502 and "the connector `office` is not connected" in json.dumps(body)

    start_connector()
    call()
    assert server.stdout.count("called get_issue") == 2 and "delete_repo" not in server.stdout
    assert [it["action"] for it in gateway.audit("connector")] == ["connected", "disconnected", "connected"]
    assert public.names_asked == []


def test_rules_secrets_masking_and_the_origins_certificate_hold_as_usual(office, api, tmp_path):
    gateway = office.gateway(api.service)
    office.connector(gateway, api.origin.upstream["address"], links=1)

    status, body = Agent(gateway).call("GET", "api.corp.test/v1/items")
    assert (status, body["ok"]) == (200, True)
    assert_no_key(body["echo"])
    assert Agent(gateway).get("/v1/admin") == "denied"
    assert [it["secret"] for it in gateway.exchanges()] == ["key"]

    other = {"ca_file": str(make_ca(tmp_path, "/CN=Other").cert)}
    gateway.reload("keystile.yaml", office.policy(api.service | {"upstream": api.origin.upstream | other}))
    assert Agent(gateway).get("/v1/items") == "upstream_untrusted"
    assert api.origin.lines() == ["GET /v1/items"]


def test_the_connector_dials_only_what_its_own_list_has(office, api):
    gateway = office.gateway(api.service)
    assert "the connector `office` is not connected" in failure(gateway)
    closed = f"127.0.0.1:{free_port()}"
    connector = office.connector(gateway, closed, links=1)

    assert "`office` does not have this host and port in its `--allow` list" in failure(gateway)
    connector.expect(f"refused {api.origin.upstream['address']}")
    gateway.reload("keystile.yaml", office.policy(api.service | {"upstream": {"address": closed}}))
    assert "`office` could not reach the origin" in failure(gateway)
    assert api.origin.seen == []


def test_a_wrong_token_or_name_reaches_nothing_and_is_recorded(office, api):
    gateway, address = office.gateway(api.service), api.origin.upstream["address"]
    (office.home / "wrong").write_text(new_key())

    for flags in (["--token-file", "wrong"], ["--name", "stranger"]):
        office.connector(gateway, address, flags=flags).expect("no connector with this name and token")

    assert "is not connected" in failure(gateway)
    records = {(it["action"], it["connector"], it["reason"]) for it in gateway.audit("connector")}
    assert records == {("refused", "office", "wrong_token"), ("refused", None, "unknown_name")}


def test_a_gateway_that_is_not_trusted_gets_no_token(office, api, origin_ca):
    gateway, address = office.gateway(api.service), api.origin.upstream["address"]

    office.connector(gateway, address, flags=["--ca-file", origin_ca.cert]).expect("not trusted")

    assert gateway.audit("connector") == []
    leaf = make_leaf(origin_ca, ["127.0.0.1"])
    own = office.gateway(api.service, "--connector-tls-cert", leaf.cert, "--connector-tls-key", leaf.key)
    office.connector(own, address, flags=["--ca-file", origin_ca.cert], links=1)


def test_a_new_token_ends_the_link_until_the_connector_has_it_too(office, api):
    gateway = office.gateway(api.service)
    office.connector(gateway, api.origin.upstream["address"], links=1)
    assert Agent(gateway).get("/v1/items") == "200"

    gateway.write("token", token := new_key())
    gateway.command("secret", "refresh", "token", "--admin", gateway.admin)
    gateway.process.until(lambda: gateway.audit("connector", reason="revoked"), "the link's end")
    assert "is not connected" in failure(gateway)

    (office.home / "token").write_text(token)
    wait_for_links(gateway, 1)
    assert Agent(gateway).get("/v1/items") == "200"


def test_a_second_connector_takes_over_from_one_that_hangs(office, api):
    gateway, address = office.gateway(api.service), api.origin.upstream["address"]
    office.connector(gateway, address, links=1)
    newest = office.connector(gateway, address, links=2)

    newest.signal(signal.SIGSTOP)
    try:
        assert Agent(gateway).get("/v1/items") == "200"
        gateway.process.until(lambda: gateway.audit("connector", reason="silent"), "the link's end")
    finally:
        newest.signal(signal.SIGCONT)
    wait_for_links(gateway, 2)


def test_one_connector_serves_each_replica_and_outlasts_a_restart(office, api):
    address = f"127.0.0.1:{free_port()}"
    first = office.gateway(api.service, address=address)
    second = office.gateway(api.service)
    bundle = office.home / "both.pem"
    bundle.write_text("".join((it.state / "ca.pem").read_text() for it in (first, second)))
    by_name = second.url.replace("127.0.0.1", "localhost")
    flags = ["--gateway", by_name, "--ca-file", bundle]
    office.connector(first, api.origin.upstream["address"], flags=flags, links=1)

    first.process.stop()
    again = office.gateway(api.service, address=address, state=first.state)

    for gateway in (second, again):
        wait_for_links(gateway, 1)
        assert Agent(gateway).get("/v1/items") == "200"


def test_a_stalled_download_holds_up_no_other_stream(office, start_origin, key):
    large = random.Random(1).randbytes(24 << 20)
    origin = start_origin(["api.corp.test"], lambda it: Response(it.body or large), [f"Bearer {key}"])
    gateway = office.gateway({"hosts": "api.corp.test", "upstream": origin.upstream, "allow": ["GET|POST /**"]})
    office.connector(gateway, origin.upstream["address"], links=1)

    def begin(method, body=None):
        connection = Agent(gateway).connect()
        connection.request(method, "/", body)
        return connection, connection.getresponse()

    def echo(number):
        body = random.Random(number).randbytes(1 << 20)
        connection, response = begin("POST", body)
        with contextlib.closing(connection):
            return response.read() == body

    stalled = [begin("GET") for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(echo, range(16)))
    for connection, response in stalled:
        with contextlib.closing(connection):
            assert response.read() == large


def test_a_team_needs_the_grant_and_a_boundary_the_same_connector(office, api):
    gateway = office.gateway(api.service)
    policy = office.policy(api.service)
    service = {"hosts": "api.corp.test", "allow": ["GET /**"]}
    via = service | {"upstream": {"via": "office"}}

    def judge(policy, **files):
        for name, content in {"other": policy, **files}.items():
            gateway.write(f"{name}.yaml", content)
        done = gateway.offline("explain", "--policy", "other.yaml", "GET", "https://api.corp.test/v1/a")
        return done.status, done.stdout + done.stderr

    bound = policy | {"boundary": "outer.yaml", "services": {"api": via}}
    assert judge(bound, outer={"services": {"api": via}})[0] == 0
    status, said = judge(bound, outer={"services": {"api": service}})
    assert status == 1 and "`upstream.via` is not in the boundary" in said
    elsewhere = {"services": {"api": service | {"upstream": {"via": "office", "address": "10.9.9.9:80"}}}}
    assert judge(bound | elsewhere, outer={"services": {"api": via}})[0] == 1

    team = {"services": {"team": via}, "roles": {"team": {"services": ["team"]}}}
    teams = policy | {"services": {}}
    assert judge(teams | {"include": [{"file": "team.yaml", "connectors": ["office"]}]}, team=team)[0] == 0
    status, said = judge(teams | {"include": [{"file": "team.yaml", "may_set": ["upstream"]}]})
    assert status == 2 and "does not give this file such a connector" in said

    gateway.write("other.yaml", policy | {"services": {"api": {"secret": "key", **api.service}}})
    assert "`upstream.via` sends it" in gateway.offline("diff", "other.yaml", "keystile.yaml").stdout
