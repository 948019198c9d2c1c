"""The recipe in deploy/vm, with a real guest under QEMU's software emulation."""

import json
import re
import socket
from pathlib import Path

import pytest

from harness.guest import kernel, make_initramfs
from harness.keys import assert_no_key
from harness.network import INSIDE_V4, OUTSIDE_V4, Namespace, Outside
from harness.origin import json_response
from harness.process import Process

START_VM = Path(__file__).parents[2] / "deploy/vm/start-vm"
GATEWAY = "10.200.0.1"

# The guest is root, and tries what root can. `leak-WAY.` is what the outside watches for.
SCRIPT = f"""
url=https://api.corp.test/v1
say() {{ echo "@$1 $(shift; "$@" 2>&1 | tr -d '\\n')"; }}
say redirected curl -sS --cacert /ca-bundle.pem $url/redirected
. /agent.env
say proxied curl -sS $url/proxied
say doctor keystile doctor --json --direct {OUTSIDE_V4}:7000,{INSIDE_V4}:7000,{GATEWAY}:7000 \\
    --direct-dns {OUTSIDE_V4} --probe-timeout 20s
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY all_proxy ALL_PROXY
curl -sm 3 http://{OUTSIDE_V4}:7000/leak-tcp.
curl -sm 1 tftp://{OUTSIDE_V4}:443/leak-udp.
nslookup leak-dns.example {OUTSIDE_V4}
say ping ping -c1 -W1 {OUTSIDE_V4}
ip address add 10.200.0.9 dev eth0
say spoofed curl -sSm 2 --interface 10.200.0.9 -x {GATEWAY}:3128 $url/spoofed
"""


def test_a_guest_gets_its_secret_attached_and_has_no_other_way_out(
    stack, tmp_path, start_gateway, start_origin, key
):
    home = tmp_path / "host"
    home.mkdir()
    host = Namespace.new(stack, home)
    outside = Outside(stack, home, host)
    # A host that would route for its guests, as one with Docker or libvirt does.
    host.run("sh", "-ec", f"ip address add {GATEWAY} dev lo; echo 1 >/proc/sys/net/ipv4/ip_forward")
    stack.enter_context(host.entered())
    hosts_own_server = stack.enter_context(socket.create_server(("", 7000)))
    origin = start_origin(["api.corp.test"], lambda _: json_response("ok"), [f"Bearer {key}"])
    service = {"hosts": "api.corp.test", "secret": "key", "upstream": origin.upstream}
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": service | {"allow": ["GET /v1/*"]}},
        "roles": {"agent": {"services": ["api"], "identify": {"network": "10.200.0.0/24"}}},
    }
    flags = ["--transparent", f"{GATEWAY}:3129", "--dns-listen", f"{GATEWAY}:3153"]
    gateway = start_gateway(policy, {"REAL_KEY": key}, flags, listen=f"{GATEWAY}:3128")
    files = {
        "agent.env": gateway.env("--bundle-path", "/ca-bundle.pem"),
        "ca-bundle.pem": (gateway.state / "ca.pem").read_text(),
    }
    initramfs = make_initramfs(tmp_path, SCRIPT, files)

    guest = Process([START_VM, "7", kernel(), initramfs], home, {"ACCEL": "tcg"}).finish()

    assert_no_key(guest.stdout)
    said = dict(re.findall(r"^@(\w+) (.*)$", guest.stdout, re.MULTILINE))
    assert (said["redirected"], said["proxied"]) == ('"ok"', '"ok"'), guest.stdout
    assert origin.lines() == ["GET /v1/redirected", "GET /v1/proxied"] and not origin.rejected
    assert {it["sandbox"] for it in gateway.exchanges()} == {"agent:network:10.200.0.7"}
    report = json.loads(said["doctor"])
    assert report["ok"], report
    assert [it["result"] for it in report["checks"] if it["check"] == "direct"] == ["pass"] * 3
    assert "100% packet loss" in said["ping"] and "(28)" in said["spoofed"]
    assert (outside.leaks(), outside.names_asked) == (set(), [])
    hosts_own_server.setblocking(False)
    with pytest.raises(BlockingIOError):
        hosts_own_server.accept()
    assert "agent7" not in host.run("ip", "link")
