"""`keystile doctor`, with and without network isolation."""

import json
import os
import socket
import threading

import pytest

from harness.keys import assert_no_key
from harness.process import Process


@pytest.fixture
def targets(stack):
    """Flags that name a TCP server and a name server, both running."""
    tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    udp.bind(("127.0.0.1", 0))

    def no_such_name():
        query, client = udp.recvfrom(512)
        udp.sendto(query[:2] + b"\x81\x83" + query[4:], client)

    answering = threading.Thread(target=no_such_name, daemon=True)
    answering.start()
    # If no query came, this one ends the thread before its socket is closed.
    stack.callback(answering.join)
    stack.callback(udp.sendto, bytes(12), udp.getsockname())
    tcp_port, udp_port = tcp.getsockname()[1], udp.getsockname()[1]
    return [f"--direct=127.0.0.1:{tcp_port}", f"--direct-dns=127.0.0.1:{udp_port}"]


def results(done):
    return {check["check"]: check["result"] for check in json.loads(done.stdout)["checks"]}


def doctor(sandbox, *flags, before=()):
    return sandbox.run(*before, os.environ["KEYSTILE_BIN"], "doctor", "--json", *flags, check=False)


def test_every_check_passes_under_run(user, api, targets, key):
    user.policy({"api": api.service})
    user.write(".netrc", f"password {key}")
    done = user.run(f"keystile doctor --json {' '.join(targets)}")
    names = "gateway trust direct dns environment processes files sockets".split()
    assert results(done) == dict.fromkeys(names, "pass")


def test_it_says_what_it_could_not_test(user):
    report = user.run("keystile doctor").stdout
    assert "untested  direct" in report and "untested  dns" in report
    assert report.endswith("6 passed, 0 failed, 2 untested\n")


def test_variables_alone_do_not_isolate(serve, api, targets):
    done = doctor(serve(api.service).sandbox(), *targets)
    assert done.status == 1
    expected = {"gateway": "pass", "trust": "pass", "direct": "fail", "dns": "fail"}
    # The gateway is a process of the same user.
    assert (expected | {"processes": "fail"}).items() <= results(done).items()


def test_an_untrusted_or_absent_gateway_is_a_finding(serve, api):
    gateway = serve(api.service)
    sandbox = gateway.sandbox()
    untrusted = results(doctor(sandbox, before=["env", "-u", "SSL_CERT_FILE"]))
    assert (untrusted["gateway"], untrusted["trust"]) == ("pass", "fail")
    other = results(doctor(sandbox, f"--proxy=http://{gateway.admin}"))
    assert (other["gateway"], other["trust"]) == ("fail", "untested")


def test_secrets_and_sockets_are_named_but_not_shown(tmp_path, key, stack):
    home = tmp_path / "home"
    home.mkdir()
    (home / ".netrc").write_text(f"machine a.test login me password {key}\n")
    stack.enter_context(socket.socket(socket.AF_UNIX)).bind(str(tmp_path / "agent"))
    env = {"SERVICE_TOKEN": key, "SSH_AUTH_SOCK": str(tmp_path / "agent")}

    def report(*flags):
        argv = [os.environ["KEYSTILE_BIN"], "doctor", *flags]
        done = Process(argv, home, env).finish(check=False)
        assert done.status == 1
        assert_no_key(done.stdout + done.stderr)
        return done.stdout

    findings = ["SERVICE_TOKEN holds", ".netrc holds", "agent is open", "HTTPS_PROXY is not set"]
    whole, narrowed = report(), report("--ignore=SERVICE_TOKEN", "--ignore=.netrc")
    assert [finding for finding in findings if finding in whole] == findings
    assert [finding for finding in findings if finding in narrowed] == findings[2:]
