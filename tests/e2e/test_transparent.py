"""The other ways in and out: the firewall's redirect, SOCKS5 and a parent proxy."""

import json
import os
import re
import socket
import sys
from types import SimpleNamespace

import pytest

from harness.keys import assert_no_key, new_key
from harness.network import (
    INSIDE_V4,
    NETWORK_V4,
    OUTSIDE_V4,
    OUTSIDE_V6,
    WAYS_OUT,
    Namespace,
    Outside,
)
from harness.origin import json_response
from harness.process import DEADLINE, Process
from harness.sandbox import CLIENTS
from harness.squid import Squid

KEYSTILE = os.environ["KEYSTILE_BIN"]
AGENT, OTHER, UNNAMED, GATEWAY = 41001, 41002, 41003, 31280
URL = "https://api.corp.test/v1/items"


@pytest.fixture
def host(stack, tmp_path):
    """A machine, in the form of a namespace, and the world outside it."""
    home = tmp_path / "host"
    home.mkdir()
    inside = Namespace.new(stack, home)
    outside = Outside(stack, home, inside)

    def start(uid, *argv):
        # The capability only lets it read the test's programs and files, which are root's.
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        with inside.entered():
            return stack.enter_context(Process([*become, *argv], home))

    def try_ways(uid, *ways):
        script = [sys.executable, "-I", CLIENTS / "ways_out.py", OUTSIDE_V4, OUTSIDE_V6]
        start(uid, *script, *ways).finish()

    def firewall(*flags):
        inside.run(KEYSTILE, "firewall", "--apply", *flags)

    return SimpleNamespace(
        inside=inside, outside=outside, start=start, try_ways=try_ways, firewall=firewall, home=home
    )


def test_applying_replaces_our_table_and_no_other(host):
    def ruleset():
        return host.inside.run("nft", "list", "ruleset")

    host.inside.run("nft", "add", "table", "inet", "theirs")
    (host.home / "rules").write_text(host.inside.run(KEYSTILE, "firewall"))
    assert "keystile" not in ruleset()
    host.inside.run("nft", "-f", "rules")
    printed = ruleset()

    host.firewall("--agent-uid=7,8", "--dns-port=5300", "--transparent-port=5301")
    assert all(part in ruleset() for part in ("{ 7, 8 }", ":5300", ":5301"))
    host.firewall()
    host.firewall()

    assert ruleset() == printed and "theirs" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "CAP_NET_ADMIN"),
        (["--gateway-uid=0"], "--gateway-uid"),
        (["--agent-uid="], "--agent-uid"),
        (["--agent-uid=5", "--gateway-uid=6"], "cannot be used with"),
        (["--local-port=8080"], "--agent-uid"),
        (["--dns-port=0"], "--dns-port"),
        (["--dns-port=3129"], "must differ"),
    ],
)
def test_a_failed_apply_says_why_and_changes_nothing(host, flags, message):
    host.firewall("--agent-uid=7")
    before = host.inside.run("nft", "list", "ruleset")

    failed = host.start(OTHER, KEYSTILE, "firewall", "--apply", *flags).finish(check=False)

    assert failed.status == 2 and message in failed.stderr
    assert host.inside.run("nft", "list", "ruleset") == before


def test_only_the_gateways_uid_gets_out_and_its_flows_cannot_be_taken_over(host):
    ways = [way for way in WAYS_OUT if way != "bound"] + ["sameport"]
    host.firewall()

    host.try_ways(GATEWAY, *ways)
    host.outside.expect_leaks(ways)
    host.try_ways(AGENT, *WAYS_OUT, "sameport")
    host.try_ways(0, *WAYS_OUT, "sameport")

    assert host.outside.leaks() == set()


def test_what_the_gateway_sent_before_closing_still_arrives(host):
    """Once a socket is closed, its packets have no owner."""
    size = 60_000
    host.firewall()
    with host.outside.namespace.entered(), socket.create_server((OUTSIDE_V4, 7001)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        script = f"""
import socket
with socket.create_connection(("{OUTSIDE_V4}", 7001)) as out:
    out.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
    out.sendall(bytes({size}))
"""
        host.start(GATEWAY, sys.executable, "-Ic", script).finish()
        with server.accept()[0] as peer:
            peer.settimeout(DEADLINE)
            assert len(peer.makefile("rb").read()) == size


def test_the_agent_answers_callers_only_on_an_inbound_port(host):
    host.firewall("--inbound-port=8001")
    script = """
import socket
servers = [socket.create_server(("", port)) for port in (8000, 8001)]
print("listening", flush=True)
servers[1].accept()[0].sendall(b"hello")
input()
"""
    host.start(AGENT, sys.executable, "-Ic", script).expect("listening")

    with host.outside.namespace.entered(), socket.socket() as closed:
        closed.setblocking(False)
        closed.connect_ex((INSIDE_V4, 8000))
        with socket.create_connection((INSIDE_V4, 8001), DEADLINE) as opened:
            assert opened.recv(5) == b"hello"
        # It called first, so it would have been answered by now.
        with pytest.raises(OSError, match="not connected"):
            closed.getpeername()


def test_a_pods_own_servers_stay_open_but_for_dockers_name_server(host):
    host.firewall()
    with host.inside.entered(), socket.create_server(("", 8000)):
        for address in ("127.0.0.1", INSIDE_V4):
            socket.create_connection((address, 8000), DEADLINE).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.11", 8000), DEADLINE)


def test_one_user_of_a_shared_host_is_confined(host, stack, start_origin, serve, key):
    with host.outside.namespace.entered():
        hosts, accepted = ["api.corp.test"], [f"Bearer {key}"]
        origin = start_origin(hosts, lambda _: json_response({}), accepted, address=("::", 8443))
    service = {"hosts": "api.corp.test:8443", "inject": "bearer", "allow": "GET /v1/**"}
    service["upstream"] = {"networks": NETWORK_V4, "ca_file": origin.upstream["ca_file"]}
    flags = ["--transparent=127.0.0.1:3129,[::1]:3129", "--dns-listen=127.0.0.1:3153,[::1]:3153"]
    with host.inside.entered():
        gateway = serve(service, flags=[*flags, f"--dns={OUTSIDE_V4}", f"--agent-uid={AGENT}"])
    host.firewall(f"--agent-uid={AGENT},{UNNAMED}", f"--local-port={gateway.proxy.split(':')[1]}")

    def curl(uid, *args):
        argv = ["curl", "-sS", "--fail", "--cacert", gateway.state / "ca.pem", *args]
        return host.start(uid, *argv).finish(check=False).status

    assert curl(AGENT, "https://api.corp.test:8443/v1/redirected") == 0
    assert curl(AGENT, "--proxy", gateway.proxy, "https://api.corp.test:8443/v1/proxied") == 0
    assert curl(UNNAMED, "https://api.corp.test:8443/v1/redirected") == 22
    assert origin.lines() == ["GET /v1/redirected", "GET /v1/proxied"] and not origin.rejected
    assert gateway.exchanges(path="/v1/redirected")[0]["port"] == 8443

    # The admin port stands for any other service of the host.
    assert curl(AGENT, f"http://{gateway.admin}/healthz") == 7
    assert curl(OTHER, f"http://{gateway.admin}/healthz") == 0

    ways = [way for way in WAYS_OUT if way != "bound"]
    host.try_ways(OTHER, *ways)
    host.outside.expect_leaks(ways)
    host.try_ways(AGENT, *WAYS_OUT)
    assert host.outside.leaks() == set()


def test_curl_logs_in_over_socks5(api, start_gateway, key):
    token = new_key()
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}, "login": {"env": "LOGIN"}},
        "services": {"api": {"secret": "key", **api.service}},
        "roles": {"coder": {"services": "api", "identify": {"token": "login"}}},
    }
    gateway = start_gateway(policy, {"REAL_KEY": key, "LOGIN": token})

    def curl(login, url):
        argv = ["curl", "-sS", "--cacert", gateway.state / "ca.pem", url]
        argv += ["--proxy", f"socks5h://{login}{gateway.proxy}"]
        return Process(argv, gateway.home).finish(check=False)

    allowed = curl(f"agent:{token}@", URL)
    denied = curl(f"agent:{token}@", "https://api.corp.test/v1/admin")
    refused = [curl("agent:wrong@", URL), curl("", URL)]

    assert json.loads(allowed.stdout)["ok"]
    assert_no_key(allowed.stdout)
    assert json.loads(denied.stdout)["error"]["code"] == "denied"
    assert [client.status for client in refused] == [97, 97]  # CURLE_PROXY
    assert api.origin.lines() == ["GET /v1/items"] and not api.origin.rejected
    assert [record["role"] for record in gateway.exchanges()] == ["coder"]
    assert len(gateway.audit("request", code="unauthenticated")) == 2


@pytest.fixture
def squid(stack, tmp_path):
    return Squid(stack, tmp_path, connect_ports="1025-65535")


def test_traffic_goes_through_squid_and_never_round_it(api, serve, squid, key):
    gateway = serve(api.service, flags=squid.flags())
    sandbox = gateway.sandbox()

    sandbox.run("curl", "--fail", URL)
    squid.process.stop()
    without_parent = sandbox.run("curl", URL)

    assert [seen.headers["Authorization"] for seen in api.origin.seen] == [f"Bearer {key}"]
    tunnel = rf"TCP_TUNNEL\w*/200 \d+ CONNECT {api.origin.upstream['address']} gateway "
    assert re.search(tunnel, squid.log.read_text())
    assert json.loads(without_parent.stdout)["error"]["code"] == "upstream_failed"


def test_a_wrong_login_at_squid_reaches_nothing(api, serve, squid):
    gateway = serve(api.service, flags=squid.flags("wrong"))

    error = json.loads(gateway.sandbox().run("curl", URL).stdout)["error"]

    assert error["code"] == "upstream_failed"
    gateway.process.expect("the parent proxy answered 407")
    assert api.origin.seen == []


def test_an_exception_goes_round_squid(api, serve, squid):
    flags = [*squid.flags("wrong"), "--parent-proxy-except=127.0.0.0/8"]

    serve(api.service, flags=flags).sandbox().run("curl", "--fail", URL)

    assert api.origin.lines() == ["GET /v1/items"]
