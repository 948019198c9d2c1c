"""Behind a parent proxy, the gateway's own resolver is slow or silent."""

import resource
import socket
import socketserver
import threading
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

import pytest

from harness.process import DEADLINE

BURST = 1000


class Parent(socketserver.ThreadingTCPServer):
    """Answers every request itself."""

    daemon_threads = True
    request_queue_size = BURST

    def finish_request(self, request, client_address):
        with request.makefile("rb") as lines:
            while lines.readline().strip():
                pass
            request.sendall(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")


class Resolver(socketserver.ThreadingUDPServer):
    """Holds all queries until `awake`. Then each name is 127.0.0.1, slowly and with a TTL of 0."""

    daemon_threads = True
    awake: threading.Event

    def finish_request(self, request, client_address):
        query, server = request
        if self.awake.is_set():
            time.sleep(0.6)
        self.awake.wait()
        end = query.index(0, 12) + 5
        is_a = query[end - 4 : end - 2] == b"\0\1"
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4\x7f\0\0\1" if is_a else b""
        counts = bytes([0, 1, 0, is_a, 0, 0, 0, 0])
        server.sendto(query[:2] + b"\x81\x80" + counts + query[12:end] + record, client_address)


def serving(stack, kind):
    server = stack.enter_context(kind(("127.0.0.1", 0), socketserver.BaseRequestHandler))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    return server


@pytest.fixture
def behind_parent(stack, start_gateway):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 16384), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    parent = serving(stack, Parent).server_address[1]

    def start(dns_port):
        service = {"hosts": ["http://a.corp.test"], "allow": ["GET /**"]}
        service["upstream"] = {"timeouts": {"connect": "15s"}}
        flags = [f"--dns=127.0.0.1:{dns_port}", f"--parent-proxy=http://127.0.0.1:{parent}"]
        return start_gateway({"services": {"a": service}}, flags=flags)

    return start


def send(gateway):
    connection = HTTPConnection(gateway.proxy, timeout=DEADLINE)
    connection.request("GET", "http://a.corp.test/")
    return connection


def outcome(connection):
    with closing(connection), connection.getresponse() as response:
        return response.getheader("Keystile-Refusal", str(response.status))


def test_a_name_is_vetted_again_once_its_late_answer_has_come(behind_parent, stack):
    resolver = serving(stack, Resolver)
    resolver.awake = threading.Event()
    gateway = behind_parent(resolver.server_address[1])
    assert outcome(send(gateway)) == "204"

    resolver.awake.set()

    # These may overtake the late answer.
    assert any(outcome(send(gateway)) == "private_address" for _ in range(10))
    assert [outcome(send(gateway)) for _ in range(2)] == ["private_address"] * 2


def test_a_burst_waits_for_a_silent_resolver_only_once(behind_parent, stack):
    silent = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    silent.bind(("127.0.0.1", 0))
    gateway = behind_parent(silent.getsockname()[1])

    connections = [send(gateway) for _ in range(BURST)]

    assert Counter(map(outcome, connections)) == {"204": BURST}
