"""One sandbox abuses the gateway and hits its own quota, while another is served throughout."""

import asyncio
import select
import socket
import ssl
import time
from collections import Counter
from contextlib import closing, suppress

import pytest

from harness import frames
from harness.process import wait_for
from harness.stress import GIB, MIB, leave_block_unfinished, outcomes, send_until_blocked
from harness.wire import CLOSED, VERSIONS, Http1, Refused

# The most that a sandbox's HTTP/2 uploads may hold while they wait for their origins.
UPLOADS = 128 * MIB
# The most request body data that is kept per sandbox for retrying unprocessed requests.
KEPT = 64 * MIB
# One byte on the wire once it is in the header table of HTTP/2, and still 4 KB in memory. With the
# other fields it must fit in that table's 4,096 bytes.
BALLAST = {"x-ballast": "x" * 3900}


def is_readable(tcp):
    poll = select.poll()
    poll.register(tcp, select.POLLIN)
    return bool(poll.poll(0))


def open_streams(connection, path, count):
    requests = [connection.request(path, fields=BALLAST) for _ in range(count)]
    connection.send(b"".join(head for _, head in requests))
    return [response for response, _ in requests]


def test_a_send_that_fails_here_does_not_break_another_connection(start_stress):
    """Otherwise the tests below would blame the gateway for their own TLS library's error."""
    stress = start_stress("http/1.1")
    healthy, closed = stress.connect("h2"), stress.connect("http/1.1")
    stream = healthy.read_headers(healthy.start("/events/5"))

    socket.socket.shutdown(closed.socket, socket.SHUT_WR)
    with pytest.raises(BrokenPipeError):
        closed.socket.send(b"x")

    assert healthy.finish(stream).outcome == "200"


def test_idle_connections(start_stress, stack):
    stress = start_stress("http/1.1", "--max-per-sandbox=200", "--max-connections=1600")
    admitted, refused = [], Counter()

    with stress.watch(growth=32 * MIB):
        # Refused connections are kept open too. A batch is too small to push out the bystander's.
        for _ in range(8):
            for version in VERSIONS * 100:
                tcp = stack.enter_context(stress.suspect.dial())
                try:
                    stress.suspect.tunnel(tcp)
                    admitted.append(
                        stack.enter_context(closing(stress.suspect.secure(tcp, version)))
                    )
                except Refused as refusal:
                    refused[str(refusal)] += 1
            stress.others_are_served()
        assert (len(admitted), refused) == (200, {"overloaded": 1400})
        assert stress.gateway.metric("connections") < 200 + 400 + 50

    assert outcomes(connection.fetch("/ok") for connection in admitted) == {"200": 200}


def test_connections_that_never_log_in(start_stress, stack):
    stress = start_stress("http/1.1", "--max-connections=800", "--head-timeout=10m")
    anonymous = []

    with stress.watch(growth=48 * MIB):
        for _ in range(20):
            for _ in range(100):
                anonymous.append(stack.enter_context(stress.suspect.dial()))
                anonymous[-1].sendall(b"CONNECT api.corp.test:443 HTTP/1.1\r\nX: " + b"x" * 60_000)
            stress.others_are_served()
        wait_for(lambda: all(map(is_readable, anonymous[:-200])), "the oldest to be closed")
        assert not any(map(is_readable, anonymous[-100:]))


def test_slow_headers_and_handshakes(start_stress, stack):
    stress = start_stress("http/1.1", "--head-timeout=5s")
    suspect, unending = stress.suspect, b"GET /ok HTTP/1.1\r\nX: "

    def before_login():
        return Http1(suspect.dial()), unending

    def in_the_handshake():
        record, client_hello = b"\x16\x03\x01\x3f\x04", b"\x01\x00\x3f\x00"
        return Http1(suspect.tunnel(suspect.dial())), record + client_hello

    def in_a_tunnel():
        return suspect.connect("http/1.1"), unending

    def after_a_request():
        connection = suspect.connect("http/1.1")
        assert connection.fetch("/ok/first").outcome == "200"
        return connection, unending

    def has_ended(connection):
        """Each poll sends one byte. A response or a close ends the slow send."""
        connection.socket.setblocking(False)
        try:
            ends[connection] = connection.socket.recv(4096)
        except (BlockingIOError, ssl.SSLWantReadError):
            connection.send(b"x")
        except CLOSED:
            ends[connection] = b""
        return connection in ends

    ends, stages = {}, {}
    with stress.watch(growth=16 * MIB):
        for stage in [before_login, in_the_handshake, in_a_tunnel, after_a_request] * 10:
            connection, start = stage()
            stack.callback(connection.close)
            connection.send(start)
            stages[connection] = stage
        wait_for(lambda: all([c in ends or has_ended(c) for c in stages]), "the ends")  # noqa: C419

    for connection, stage in stages.items():
        expected = b"" if stage is in_the_handshake else b"HTTP/1.1 408"
        assert ends[connection][:12] == expected, stage.__name__
    assert len(stress.gateway.audit("request", code="bad_request")) == 30
    assert "/ok" not in stress.origin.seen


def test_endless_request_headers(start_stress):
    stress = start_stress("http/1.1")

    with stress.watch(growth=16 * MIB):
        for filler in [b"x" * 16, b"x: 0123456789a\r\n"]:
            connection = stress.connect("http/1.1")
            connection.send(b"GET /ok HTTP/1.1\r\nX: ")
            send_until_blocked(connection, filler * 4096, 32 * MIB)
            response = connection.finish(connection.expect())
            assert (response.status, response.outcome) == (431, "too_large")

        field = b"\x00\x01x\x7c" + b"x" * 0x7C
        for block in [field * 128, b""]:
            connection = stress.connect("h2", narrow=True)
            connection.send(frames.frame(frames.HEADERS, 0, 1, b"\x82"))
            more = frames.frame(frames.CONTINUATION, 0, 1, block)
            assert send_until_blocked(connection, more * 16, 64 * MIB) < 64 * MIB
            connection.read_until(lambda: False)

    assert "/ok" not in stress.origin.seen


@pytest.mark.parametrize("origin", VERSIONS)
def test_a_flood_of_streams(start_stress, origin):
    stress = start_stress(origin, "--max-per-sandbox=300")

    with stress.watch(growth=48 * MIB):
        first, second = stress.connect("h2"), stress.connect("h2")
        flood = open_streams(first, "/hold/flood", 500)
        assert {first.finish(response).reset for response in flood[256:]} == {frames.REFUSED_STREAM}
        wait_for(lambda: stress.origin.seen["/hold/flood"] == 256, "a connection's streams")

        more = [second.start("/hold/flood") for _ in range(256)]
        second.read_until(lambda: outcomes(more)["open"] <= 44)
        assert outcomes(more) == {"open": 44, "overloaded": 212}

        third = stress.connect("h2")
        excess = outcomes(map(third.finish, open_streams(third, "/hold/flood", 15_000)))
        assert set(excess) <= {"overloaded", "broken"}
        stress.others_are_served()

        stress.origin.release("flood")
        assert outcomes(map(first.finish, flood[:256])) == {"200": 256}
        assert outcomes(map(second.finish, more)) == {"200": 44, "overloaded": 212}

    assert stress.origin.seen["/hold/flood"] == 300


@pytest.mark.parametrize("origin", VERSIONS)
def test_streams_reset_at_once(start_stress, origin):
    stress = start_stress(origin, "--max-per-sandbox=300")

    with stress.watch(growth=32 * MIB):
        for _ in range(20):
            connection = stress.connect("h2")
            requests = [connection.request("/hold/reset", fields=BALLAST) for _ in range(1000)]
            connection.send(
                b"".join(head + connection.cancel(response) for response, head in requests)
            )
            connection.read_until(lambda: False)
            # The close can overtake the GOAWAY.
            assert connection.goaway in (frames.ENHANCE_YOUR_CALM, None)

    exchanges = stress.gateway.exchanges(sandbox="suspect")
    assert {exchange["code"] for exchange in exchanges} <= {"client_closed"}
    assert stress.origin.seen["/hold/reset"] <= len(exchanges)
    assert stress.suspect.fetch("h2", "/ok").outcome == "200"


@pytest.mark.parametrize("origin", VERSIONS)
def test_streams_reset_in_mid_response(start_stress, origin):
    stress = start_stress(origin, "--max-per-sandbox=200")

    with stress.watch(growth=64 * MIB):
        connection = stress.connect("h2")
        connection.granting = False
        for _ in range(4):
            responses = [connection.start(f"/bytes/{GIB}") for _ in range(50)]
            for response in responses:
                assert connection.read_headers(response).status == 200
                connection.send(connection.cancel(response))

    exchanges = stress.gateway.exchanges(sandbox="suspect")
    assert Counter(exchange["code"] for exchange in exchanges) == {"client_closed": 200}


def test_resets_do_not_break_a_shared_connection_to_a_distant_origin(start_stress):
    """Data that a distant origin sent before it saw a reset arrives after the reset."""
    stress = start_stress("h2")

    async def distant(call):
        await call.send_headers()
        try:
            await asyncio.Event().wait()
        finally:
            call.writer.write(frames.frame(frames.DATA, 0, call.stream, b"data: 1\n\n") * 5)

    stress.origin.scripts["distant"] = distant
    with stress.watch(growth=32 * MIB):
        connection = stress.connect("h2")
        for _ in range(16):
            responses = [connection.start("/distant") for _ in range(90)]
            assert {connection.read_headers(response).status for response in responses} == {200}
            connection.send(b"".join(map(connection.cancel, responses)))
            stress.others_are_served()


@pytest.mark.parametrize("kind", [frames.PING, frames.SETTINGS], ids=["ping", "settings"])
def test_frames_whose_answers_are_never_read(start_stress, kind):
    stress = start_stress("http/1.1")
    frame = frames.frame(kind, 0, 0, bytes(8 if kind == frames.PING else 0))

    with stress.watch(growth=16 * MIB):
        assert (
            send_until_blocked(stress.connect("h2", narrow=True), frame * 1000, 64 * MIB) < 64 * MIB
        )


@pytest.mark.parametrize("path", ["/bytes/2000", "/admin"])
def test_pipelined_requests_that_are_never_read(start_stress, path):
    stress = start_stress("http/1.1")

    with stress.watch(growth=16 * MIB):
        connection = stress.connect("http/1.1", narrow=True)
        assert send_until_blocked(connection, connection.request(path) * 1000, 64 * MIB) < 64 * MIB
        stress.origin_is_held_back()

    assert stress.origin.seen[path] <= len(
        stress.gateway.audit("request", path=path, verdict="allow")
    )
    assert connection.read_headers(connection.expect()).status == (403 if path == "/admin" else 200)


@pytest.mark.parametrize("origin", VERSIONS)
def test_responses_that_are_never_read(start_stress, origin):
    stress = start_stress(origin, "--max-per-sandbox=40")

    with stress.watch(growth=64 * MIB):
        for version in VERSIONS * 20:
            connection = stress.connect(version, narrow=True)
            assert connection.read_headers(connection.start(f"/bytes/{GIB}")).status == 200
        stress.origin_is_held_back()
        assert connection.fetch("/ok").outcome == "overloaded"


@pytest.mark.parametrize("client", VERSIONS)
def test_an_unread_response_is_aborted_when_it_has_been_idle(start_stress, client):
    stress = start_stress("http/1.1")

    with stress.watch(growth=16 * MIB):
        connection = stress.connect(client, "idle.corp.test", narrow=True)
        response = connection.read_headers(connection.start(f"/bytes/{GIB}"))
        [exchange] = stress.gateway.exchanges(sandbox="suspect")

    assert (exchange["status"], exchange["code"]) == (200, "upstream_timeout")
    assert connection.finish(response).outcome == "broken"


@pytest.mark.parametrize("origin", VERSIONS)
def test_unread_responses_on_many_streams(start_stress, origin):
    """Later streams get smaller buffers, so none needs to be refused."""
    stress = start_stress(origin, cap=512 * MIB)
    responses = []

    with stress.watch(growth=192 * MIB):
        for _ in range(4):
            connection = stress.connect("h2")
            connection.granting = False
            batch = [connection.start(f"/bytes/{GIB}") for _ in range(256)]
            responses += map(connection.read_headers, batch)
        stress.origin_is_held_back()

    assert outcomes(responses) == {"open": 1024}


def test_unread_responses_on_many_connections(start_stress):
    stress = start_stress("http/1.1", cap=512 * MIB)

    with stress.watch(growth=96 * MIB):
        for _ in range(400):
            connection = stress.connect("http/1.1", narrow=True)
            assert connection.read_headers(connection.start(f"/bytes/{GIB}")).status == 200
        stress.origin_is_held_back()


def test_unread_responses_that_are_small_enough_to_be_over(start_stress):
    """Each response leaves its origin at once, but counts as in flight until it is written."""
    stress, path = start_stress("h2", "--max-per-sandbox=300"), "/bytes/20000"

    with stress.watch(growth=48 * MIB):
        for number in range(1, 4):
            connection = stress.connect("h2", narrow=True)
            for _ in range(250):
                connection.start(path)
            wait_for(
                lambda: len(stress.gateway.audit("request", path=path)) >= 100 * number, "some"
            )
        stress.origin_is_held_back()

    assert stress.gateway.audit("request", code="overloaded")
    assert 300 <= stress.origin.seen[path] < 400


def test_unread_refusals(start_stress):
    """Refusals do not count as requests in flight, and each connection may have 256."""
    stress, connections = start_stress("http/1.1"), []

    with stress.watch(growth=96 * MIB):
        for _ in range(64):
            connections.append(connection := stress.connect("h2"))
            connection.send(frames.frame(frames.SETTINGS, 0, 0, b"\0\4\0\0\0\0"))
            requests = [connection.request("/admin") for _ in range(250)]
            connection.send(b"".join(head for _, head in requests))
            connection.read_until(lambda: all(response.status for response, _ in requests))

    assert connections[0].reusable and not connections[-1].reusable


@pytest.mark.parametrize("version", VERSIONS)
def test_unfinished_headers_on_many_connections(start_stress, version):
    stress = start_stress("http/1.1", "--head-timeout=10m")

    with stress.watch(growth=48 * MIB):
        for _ in range(400):
            connection = stress.connect(version)
            if version == "h2":
                leave_block_unfinished(connection)
            else:
                connection.send(b"GET /ok HTTP/1.1\r\nX: " + b"x" * 60_000)
        wait_for(lambda: stress.gateway.audit("request", code="overloaded"), "a refusal")
        wait_for(lambda: stress.gateway.metric("connections") < 250, "the rest to be closed")
        with closing(stress.bystander.connect("h2")) as honest:
            response, head = honest.request("/ok", fields={"x-large": "x" * 40_000})
            honest.send(head)
            assert honest.finish(response).outcome == "200"


def test_unfinished_header_blocks_time_out(start_stress):
    stress = start_stress("http/1.1", "--head-timeout=3s")
    silent, busy, halved, patient = connections = [stress.connect("h2") for _ in range(4)]
    assert outcomes(connection.fetch("/ok") for connection in connections) == {"200": 4}

    leave_block_unfinished(silent, 3)
    # A WINDOW_UPDATE inside the block would be a protocol error, and end it before its time.
    busy.granting = False
    busy.read_headers(busy.start("/stream/never"))
    busy.send(frames.frame(frames.HEADERS, 0, 5, b"\x82"))
    halved.send(halved.request("/ok")[1][:-1])

    for connection in [silent, busy, halved]:
        connection.read_until(lambda: False)
    refused = stress.gateway.audit("request", sandbox="suspect", code="bad_request")
    assert ["did not arrive in time" in record["message"] for record in refused] == [True] * 3
    assert patient.fetch("/ok").outcome == "200"


def test_many_requests_with_large_headers(start_stress):
    stress, responses = start_stress("http/1.1"), []
    fields = {f"x-{number}": "x" * 3000 for number in range(20)}

    with stress.watch(growth=96 * MIB):
        for _ in range(3):
            connection = stress.connect("h2")
            for _ in range(180):
                response, head = connection.request("/stream/never", fields=fields)
                connection.send(head)
                responses.append(connection.read_headers(response))

    assert set(Counter(response.status for response in responses)) == {200, 503}


def test_stalled_uploads_on_many_connections(start_stress):
    stress = start_stress("h2", cap=512 * MIB)

    with stress.watch(growth=96 * MIB):
        uploads = [stress.connect("http/1.1", narrow=True) for _ in range(400)]
        for connection in uploads:
            connection.start("/hold/uploads", MIB)
            connection.socket.setblocking(False)
        wait_for(lambda: stress.origin.seen["/hold/uploads"] == 400, "the uploads")
        for _ in range(10):
            for connection in uploads:
                with suppress(ssl.SSLWantWriteError):
                    connection.socket.send(bytes(65536))
            stress.others_are_served()


def test_uploads_that_the_origin_never_reads(start_stress):
    stress = start_stress("h2")

    with stress.watch(growth=64 * MIB):
        connection = stress.connect("h2")
        uploads = [connection.start("/hold/uploads", GIB) for _ in range(250)]
        sent = None
        while sent != 0:
            # A round trip brings whatever window the gateway has granted.
            assert connection.fetch("/ok").outcome == "200"
            data = [connection.codec.data(response.stream, bytes(65536))[0] for response in uploads]
            connection.send(b"".join(data))
            sent = sum(map(len, data))
        wait_for(lambda: stress.origin.seen["/hold/uploads"] == 250, "the uploads")
        assert stress.bystander.fetch("h2", "/ok", bytes(MIB)).body == b"%d" % MIB


@pytest.mark.parametrize("length", [GIB, None])
def test_such_uploads_on_many_connections(start_stress, length):
    stress = start_stress("h2", cap=512 * MIB)
    uploads = []

    with stress.watch(growth=UPLOADS + KEPT + 96 * MIB):
        for _ in range(56):
            connection = stress.connect("h2")
            batch = [connection.start("/hold/uploads", length) for _ in range(30)]
            for _ in range(3):
                # A round trip brings a window update. At the cap, only a refusal completes one.
                assert connection.fetch("/admin").outcome == "denied"
                for response in batch:
                    if response.outcome == "open":
                        connection.send(connection.codec.data(response.stream, bytes(MIB))[0])
            uploads += batch
        wait_for(lambda: stress.gateway.audit("response", code="overloaded"), "a cap")
        assert stress.bystander.fetch("h2", "/ok", bytes(MIB)).body == b"%d" % MIB

    assert set(outcomes(uploads)) <= {"open", "overloaded", "broken"}


def test_such_uploads_in_frames_of_one_byte(start_stress):
    """Each frame takes far more memory than it takes of the window."""
    stress = start_stress("h2", cap=512 * MIB)

    with stress.origin.frozen():
        for _ in range(150):
            connection = stress.connect("h2")
            stream = connection.start("/ok", GIB).stream
            connection.send(frames.frame(frames.DATA, 0, stream, b"x") * 4000)
        audit = stress.gateway.audit
        wait_for(
            lambda: any(audit(it, code="overloaded") for it in ["request", "response"]), "a cap"
        )

    assert stress.bystander.fetch("h2", "/ok", bytes(MIB)).body == b"%d" % MIB


@pytest.mark.parametrize("pieces", [[b"12345"], [b"12", b"345", b""]], ids=["whole", "in_pieces"])
def test_small_uploads_of_no_stated_length_count_for_little(start_stress, pieces):
    """gRPC calls have no stated length. Here they wait for the origin to accept a connection."""
    stress, calls = start_stress("h2"), []

    def body(stream):
        flags = [0] * (len(pieces) - 1) + [frames.END_STREAM]
        return b"".join(frames.frame(frames.DATA, f, stream, p) for f, p in zip(flags, pieces))

    with stress.origin.frozen():
        for connection in [stress.connect("h2") for _ in range(4)]:
            requests = [connection.request("/ok", None) for _ in range(100)]
            connection.send(b"".join(head + body(response.stream) for response, head in requests))
            calls += [(connection, response) for response, _ in requests]
        wait_for(lambda: len(stress.gateway.audit("request")) == 400, "the calls")

    assert Counter(connection.finish(response).body for connection, response in calls) == {
        b"5": 400
    }


@pytest.mark.parametrize(("abusers", "held"), [(1, 128), (2, 192)])
def test_unfinished_bodies_that_must_be_read_whole(start_stress, stack, abusers, held):
    stress = start_stress("http/1.1", cap=512 * MIB)

    with stress.watch(growth=held * MIB + 32 * MIB):
        for number in range(abusers):
            abuser, started = stress.sandbox(f"abuser-{number}"), []
            for _ in range(8):
                connection = stack.enter_context(closing(abuser.connect("h2")))
                started.append(connection.start("/json", 32 * MIB))
                for size in [MIB] * 31 + [MIB - 1]:
                    connection.upload(started[-1], bytes(size), end=False)
            assert set(outcomes(started)) == {"open", "overloaded"}
            assert outcomes(started)["open"] <= 4

    assert "/json" not in stress.origin.seen


def test_idle_connections_to_many_origins(start_stress):
    """Each burst is within the sandbox's cap, and leaves its connections in the pool."""
    stress = start_stress("http/1.1", files=512)

    with stress.watch(growth=48 * MIB):
        for name in "abcdefgh":
            connection, path = stress.connect("h2", f"{name}.corp.test"), f"/hold/{name}"
            responses = [connection.start(path) for _ in range(100)]

            def all_are_placed():
                connection.fetch("/admin")
                return stress.origin.seen[path] + sum(r.complete for r in responses) >= 100

            wait_for(all_are_placed, "each request to be held or refused")
            stress.others_are_served()
            stress.origin.release(name)
            assert set(outcomes(map(connection.finish, responses))) <= {"200", "overloaded"}

    assert "Too many open files" not in stress.gateway.process.stderr


def test_endless_new_hosts(start_stress):
    stress = start_stress("http/1.1")
    admitted, refused = 0, Counter()

    with stress.watch(growth=16 * MIB):
        began = time.monotonic()
        for number in range(2000):
            host = f"host-{number}.many.test"
            try:
                with stress.suspect.dial() as tcp:
                    stress.suspect.tunnel(tcp, host)
                    admitted += 1
                    # Handshakes slow the flood, so a slow machine must finish them first.
                    if admitted <= 100:
                        stress.suspect.secure(tcp, "http/1.1", host).close()
            except Refused as refusal:
                refused[str(refusal)] += 1
        assert 500 <= admitted <= 501 + 20 * (time.monotonic() - began)
        assert set(refused) == {"overloaded"}
        stress.bystander.connect("h2", "new.many.test").close()

    assert stress.suspect.fetch("h2", "/ok").outcome == "200"
    assert "many.test" not in stress.gateway.get("/metrics")


@pytest.mark.parametrize("client", VERSIONS)
def test_a_suspension_aborts_open_streams(start_stress, client):
    stress = start_stress("h2")
    prober = stress.sandbox("prober", "watched")

    with stress.watch(growth=16 * MIB), closing(prober.connect(client)) as connection:
        stream = connection.read_headers(connection.start("/stream/never"))
        assert [prober.fetch(client, "/admin").outcome for _ in range(3)] == ["denied"] * 3
        assert (stream.status, connection.finish(stream).outcome) == (200, "broken")
        assert prober.fetch(client, "/ok").outcome == "sandbox_suspended"

    [exchange] = stress.gateway.exchanges(sandbox="prober")
    assert (exchange["status"], exchange["code"]) == (200, "sandbox_suspended")
    assert len(stress.gateway.audit("sandbox", action="suspended", sandbox="prober")) == 1
