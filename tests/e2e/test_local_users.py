"""Without roles, a loopback listener serves only the gateway's own user."""

import signal
import sys

import pytest

from harness.gateway import Gateway
from harness.process import Process, wait_for
from harness.user import UID

OWNER, OTHER_USER = 41001, 41002
URL = "https://api.corp.test/v1/items"

# Execs its arguments under the seccomp filter of a systemd unit that lacks AF_NETLINK.
NO_NETLINK = """
import ctypes, errno, os, socket, struct, sys
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
steps = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 3, {"x86_64": 41, "aarch64": 198}[os.uname().machine]),
    (LOAD, 0, 0, 16),
    (JUMP_IF_EQUAL, 0, 1, socket.AF_NETLINK),
    (RETURN, 0, 0, 0x50000 | errno.EAFNOSUPPORT),
    (RETURN, 0, 0, 0x7FFF0000),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
WITHOUT_NETLINK = ["setpriv", "--no-new-privs", sys.executable, "-Ic", NO_NETLINK]


def become(uid):
    # The capability only lets it use the test's programs and files, which are root's.
    rights = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *rights]


def curl(uid, proxy, home):
    argv = ["curl", "-sko/dev/null", "-w%{http_connect} %{http_code}", "--proxy", proxy, URL]
    return Process([*become(uid), *argv], home).finish(check=False).stdout


def test_only_the_gateways_user_and_root_are_served(serve, api):
    gateway = serve(api.service, within=become(OWNER))
    # Java reaches an IPv4 address through an IPv6 socket.
    mapped = "[::ffff:127.0.0.1]:" + gateway.proxy.split(":")[1]

    for proxy in (gateway.proxy, mapped):
        outcomes = [curl(uid, proxy, gateway.home) for uid in (OWNER, 0, OTHER_USER)]
        assert outcomes == ["200 200", "200 200", "407 000"]
    socks = f"socks5h://{gateway.proxy}"
    assert [curl(uid, socks, gateway.home) for uid in (OWNER, OTHER_USER)] == ["000 200", "000 000"]

    assert len(api.origin.seen) == 5
    assert len(gateway.audit("request", code="unauthenticated")) == 3


@pytest.mark.parametrize(
    ("flags", "env", "served"),
    [
        (["--allow-anonymous"], {}, [OWNER, OTHER_USER]),
        ([f"--agent-uid=7,{OWNER}"], {}, [OWNER]),
        # As the systemd unit has it, before and after the agents' uids are filled in.
        ([], {"KEYSTILE_ALLOW_ANONYMOUS": "true", "KEYSTILE_AGENT_UID": ""}, [OWNER, OTHER_USER]),
        ([], {"KEYSTILE_ALLOW_ANONYMOUS": "true", "KEYSTILE_AGENT_UID": str(OWNER)}, [OWNER]),
    ],
)
def test_the_operator_lets_others_in(serve, api, flags, env, served):
    within = ["env", *(f"{name}={value}" for name, value in env.items())]
    gateway = serve(api.service, flags=flags, within=within)

    outcomes = {uid: curl(uid, gateway.proxy, gateway.home) for uid in (OWNER, OTHER_USER)}

    assert [uid for uid, outcome in outcomes.items() if outcome == "200 200"] == served


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({}, "with --allow-anonymous\n"),
        (
            {"KEYSTILE_ALLOW_ANONYMOUS": "true", "KEYSTILE_AGENT_UID": str(OWNER)},
            "neither --agent-uid nor KEYSTILE_AGENT_UID\n",
        ),
    ],
)
def test_a_gateway_that_cannot_tell_users_apart_does_not_start(tmp_path, env, advice):
    process = Gateway(tmp_path, {}, env, within=WITHOUT_NETLINK).process.finish(check=False)

    assert process.status == 2
    assert "AF_NETLINK" in process.stderr and advice in process.stderr


def test_the_ways_out_work_without_netlink(serve, start_gateway, api, key):
    anonymous = serve(api.service, flags=["--allow-anonymous"], within=WITHOUT_NETLINK)
    policy = {
        "secrets": {"key": {"env": "KEY"}},
        "services": {"api": api.service | {"secret": "key"}},
        "roles": {"agent": {"services": "api", "identify": {"network": "127.0.0.1/32"}}},
    }
    with_roles = start_gateway(policy, {"KEY": key}, within=WITHOUT_NETLINK)

    for gateway in (anonymous, with_roles):
        assert curl(OTHER_USER, gateway.proxy, gateway.home) == "200 200"


def test_a_socket_that_is_closed_already_does_not_pass_for_roots(serve, api):
    gateway = serve(api.service)
    script = f"""
import socket
with socket.create_connection(("127.0.0.1", {gateway.proxy.split(":")[1]})) as out:
    out.sendall(b"GET {URL} HTTP/1.1\\r\\nHost: api.corp.test\\r\\n\\r\\n")
"""
    gateway.process.signal(signal.SIGSTOP)
    Process([*become(OTHER_USER), sys.executable, "-Ic", script], gateway.home).finish(check=False)
    gateway.process.signal(signal.SIGCONT)

    [record] = wait_for(lambda: gateway.audit("request"), "its record")
    assert record["code"] == "unauthenticated"


def test_the_gateway_of_a_run_without_isolation_is_its_users_alone(user, api):
    user.policy({"api": api.service})
    script = 'echo "proxy $HTTPS_PROXY"; read line'

    with user.start(script, "--no-isolation") as run:
        proxy = run.expect(r"proxy (http\S+)\n")[1]
        assert [curl(uid, proxy, user.home) for uid in (UID, OTHER_USER)] == ["200 200", "407 000"]
