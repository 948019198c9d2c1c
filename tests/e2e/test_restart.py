"""A gateway that is told to stop answers every request that it has accepted."""

import itertools
import signal
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from harness.pki import make_ca
from harness.process import wait_for
from harness.scripted import EVENT, ScriptedOrigin
from harness.stress import MIB, stress_policy
from harness.valkey import Valkey
from harness.wire import HOST, VERSIONS, Caller, Http1, Http2

# A client that has been silent for this many seconds must expect to find its connection closed.
SILENCE = 0.5


@pytest.fixture
def origin(stack, origin_ca, key):
    return stack.enter_context(ScriptedOrigin(origin_ca, "h2", {f"Bearer {key}"}))


@pytest.fixture
def start(stack, tmp_path, start_gateway, origin, key):
    """Starts one more replica, and returns the same sandbox's client for it."""
    valkey, ca = stack.enter_context(Valkey(tmp_path)), make_ca(tmp_path, "/CN=Fleet")
    flags = ["--store", valkey.url, "--ca-cert", ca.cert, "--ca-key", ca.key]
    flags += ["--drain-timeout=10m", "--head-timeout=10m"]
    tokens = []

    def start():
        gateway = start_gateway(stress_policy(origin), {"REAL_KEY": key}, flags)
        if not tokens:
            tokens.append(gateway.api("POST", "/v1/sandboxes", {"role": "agent"})["token"])
        return Caller(gateway, tokens[0])

    return start


def begin_to_stop(caller):
    def is_closed():
        try:
            caller.dial().close()
        except ConnectionError:
            return True

    caller.gateway.process.signal(signal.SIGTERM)
    caller.gateway.process.signal(signal.SIGCONT)
    wait_for(is_closed, "the listener to close")


def assert_ended_well(gateway):
    if gateway.process.status is None:
        gateway.process.finish()
    assert {exchange["code"] for exchange in gateway.exchanges()} == {None}
    gateway.command("audit", "verify", gateway.home / "audit.jsonl")


# Each of these yields at the point where the gateway gets SIGTERM, and then yields its response.


def only_connected(caller, version):
    tcp = caller.dial()
    yield
    with closing(caller.secure(caller.tunnel(tcp), version)) as connection:
        yield connection.fetch("/ok")


def in_mid_connect(caller, version):
    tcp = caller.dial()
    tcp.sendall(caller.connect_head()[:20])
    yield
    with closing(caller.secure(caller.tunnel(tcp, sent=20), version)) as connection:
        yield connection.fetch("/ok")


def before_the_handshake(caller, version):
    tcp = caller.tunnel(caller.dial())
    yield
    with closing(caller.secure(tcp, version)) as connection:
        yield connection.fetch("/ok")


def in_mid_handshake(caller, version):
    tcp = caller.tunnel(caller.dial())
    tls = caller.trust[version].wrap_socket(tcp, False, False, server_hostname=HOST)
    timeout = tls.gettimeout()
    tls.setblocking(False)
    # While paused, the gateway cannot answer the ClientHello before this call times out.
    caller.gateway.process.signal(signal.SIGSTOP)
    with suppress(ssl.SSLWantReadError):
        tls.do_handshake()
    caller.gateway.process.signal(signal.SIGCONT)
    tls.settimeout(timeout)
    yield
    tls.do_handshake()
    with closing((Http2 if version == "h2" else Http1)(tls)) as connection:
        yield connection.fetch("/ok")


def before_the_first_request(caller, version):
    with closing(caller.connect(version)) as connection:
        yield
        yield connection.fetch("/ok")


def in_mid_headers_on_a_kept_connection(caller, version):
    with closing(caller.connect(version)) as connection:
        assert connection.fetch("/ok").outcome == "200"
        if version == "h2":
            response, head = connection.request("/ok")
        else:
            head, response = connection.request("/ok"), connection.expect()
        connection.send(head[:10])
        yield
        connection.send(head[10:])
        yield connection.finish(response)


def in_mid_upload(caller, version):
    with closing(caller.connect(version)) as connection:
        response = connection.start("/ok", 2 * MIB)
        connection.upload(response, bytes(MIB), end=False)
        yield
        connection.upload(response, bytes(MIB))
        assert connection.finish(response).body == b"%d" % (2 * MIB)
        yield response


def in_mid_download(caller, version):
    with closing(caller.connect(version, narrow=True)) as connection:
        response = connection.read_headers(connection.start(f"/bytes/{2 * MIB}"))
        yield
        # A reader that pauses near the end, when the rest has left the gateway for the kernel.
        connection.read_until(lambda: response.size > 2 * MIB - 60_000)
        time.sleep(1)
        assert connection.finish(response).size == 2 * MIB
        yield response


STAGES = [only_connected, in_mid_connect, before_the_handshake, in_mid_handshake]
STAGES += [before_the_first_request, in_mid_headers_on_a_kept_connection]
STAGES += [in_mid_upload, in_mid_download]


@pytest.mark.parametrize("stage", STAGES)
def test_a_request_is_served_from_any_stage(start, stage):
    caller = start()
    clients = [stage(caller, version) for version in VERSIONS]
    for client in clients:
        next(client)
    # Connections are accepted in order, so after this the gateway has them all.
    assert caller.fetch("h2", "/ok").outcome == "200"

    begin_to_stop(caller)

    assert [list(client)[0].outcome for client in clients] == ["200", "200"]  # noqa: RUF015
    assert_ended_well(caller.gateway)


def test_connections_in_the_listeners_queue_are_served(start, stack):
    """Connections in the listen queue look accepted to their clients."""
    caller = start()
    caller.gateway.process.signal(signal.SIGSTOP)
    stack.callback(caller.gateway.process.signal, signal.SIGCONT)
    queued = [stack.enter_context(closing(Http1(caller.dial()))) for _ in range(300)]
    login = {"proxy-authorization": caller.login}
    for connection in queued:
        connection.send(connection.request(f"https://{HOST}/ok", fields=login))

    begin_to_stop(caller)

    assert Counter(each.finish(each.expect()).outcome for each in queued) == {"200": 300}
    assert_ended_well(caller.gateway)


def test_idle_connections_do_not_hold_up_the_end(start, stack):
    caller, readers = start(), []
    for version in VERSIONS:
        connection = stack.enter_context(closing(caller.connect(version)))
        assert connection.fetch("/ok").outcome == "200"
        if version != "h2":
            connection.expect()
        reader = threading.Thread(target=connection.read_until, args=[lambda: False], daemon=True)
        reader.start()
        readers.append(reader)

    begin_to_stop(caller)

    # The drain's own deadline would end them too, and so is set beyond the test's.
    assert_ended_well(caller.gateway)
    wait_for(lambda: not any(reader.is_alive() for reader in readers), "each to see the close")


@pytest.mark.parametrize("cause", ["client_closed", "shutdown"])
def test_streams_that_end_with_the_drain_are_all_recorded(start, stack, cause):
    caller = start()
    connections = [stack.enter_context(closing(caller.connect("h2"))) for _ in range(4)]
    for connection in connections:
        streams = [connection.start("/stream/never") for _ in range(250)]
        connection.read_until(lambda: all(stream.size for stream in streams))

    begin_to_stop(caller)
    if cause == "shutdown":
        caller.gateway.process.signal(signal.SIGTERM)
    else:
        for connection in connections:
            connection.close()
    caller.gateway.process.finish()

    assert Counter(record["code"] for record in caller.gateway.audit("response")) == {cause: 1000}


def test_a_rolling_restart_under_load(start, origin):
    replicas, numbers, over = [start(), start()], itertools.count(), threading.Event()
    answered, lost = [], []

    def connect(version):
        """Like a load balancer, tries the next replica if one does not answer CONNECT."""
        while True:
            caller = replicas[next(numbers) % 2]
            with suppress(ConnectionError):
                tcp = caller.tunnel(caller.dial())
                break
        return caller.secure(tcp, version)

    def call(connection, kind):
        """No request is ever sent twice."""
        path = f"/{kind}/{next(numbers)}"
        response = connection.fetch(path, b"{}" if kind == "ok" else b"")
        if response.outcome == "200" and response.body in (b"2", 3 * EVENT):
            answered.append(path)
            return None
        return path, response

    def work(version, kind, per_connection):
        while not over.is_set():
            with closing(connect(version)) as connection:
                previous = None
                for _ in range(per_connection):
                    began = time.monotonic()
                    failure = call(connection, kind)
                    # A machine under strain can make any client fall silent.
                    if failure and not (previous and time.monotonic() - previous > SILENCE):
                        lost.append((version, failure))
                    if failure or not connection.reusable or over.wait(0.01):
                        break
                    previous = began

    def carry_load(caller):
        goal = len(caller.gateway.audit("response")) + 100

        def has_carried():
            assert not any(worker.done() and worker.result() for worker in workers)
            return len(caller.gateway.audit("response")) >= goal

        wait_for(has_carried, "load")

    kinds = [("ok", 1), ("ok", 1), ("ok", 50), ("ok", 50), ("ok", 50), ("events/3", 5)]
    with ThreadPoolExecutor(len(VERSIONS) * len(kinds)) as pool:
        workers = [pool.submit(work, version, *kind) for version in VERSIONS for kind in kinds]
        gateways = []
        try:
            for index, old in enumerate(list(replicas)):
                carry_load(old)
                old.gateway.process.signal(signal.SIGTERM)
                old.gateway.process.finish()
                replicas[index] = start()
                gateways += [old.gateway, replicas[index].gateway]
            carry_load(replicas[1])
        finally:
            over.set()
    for worker in workers:
        worker.result()

    assert lost == []
    for gateway in gateways[::2]:
        assert_ended_well(gateway)
    recorded = Counter(e["path"] for gateway in gateways for e in gateway.exchanges())
    assert Counter(answered) == origin.seen == recorded
