"""One sandbox abuses the gateway and meets its own cap, while another is served throughout."""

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
from harness.siege import GIB, MIB, leave_block_unfinished, outcomes, pour
from harness.wire import CLOSED, VERSIONS, Http1, Refused

# The most that a sandbox's HTTP/2 uploads may hold while they wait for their origins.
UPLOADS = 128 * MIB
# The most of its bodies that is kept, in case the origin says that it never began them.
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
    return [reply for reply, _ in requests]


def test_a_send_that_fails_here_does_not_break_another_connection(besiege):
    """Or the tests below would blame the gateway for what their own TLS library did."""
    siege = besiege("http/1.1")
    healthy, closed = siege.connect("h2"), siege.connect("http/1.1")
    stream = healthy.head(healthy.start("/events/5"))

    socket.socket.shutdown(closed.socket, socket.SHUT_WR)
    with pytest.raises(BrokenPipeError):
        closed.socket.send(b"x")

    assert healthy.finish(stream).outcome == "200"


def test_idle_connections(besiege, stack):
    siege = besiege("http/1.1", "--max-per-sandbox=200", "--max-connections=1600")
    admitted, refused = [], Counter()

    with siege.watch(growth=32 * MIB):
        # Refused connections are kept open too. A batch is too small to push out the bystander's.
        for _ in range(8):
            for version in VERSIONS * 100:
                tcp = stack.enter_context(siege.suspect.dial())
                try:
                    siege.suspect.tunnel(tcp)
                    admitted.append(
                        stack.enter_context(closing(siege.suspect.secure(tcp, version)))
                    )
                except Refused as refusal:
                    refused[str(refusal)] += 1
            siege.others_are_served()
        assert (len(admitted), refused) == (200, {"overloaded": 1400})
        assert siege.gateway.metric("connections") < 200 + 400 + 50

    assert outcomes(connection.fetch("/ok") for connection in admitted) == {"200": 200}


def test_connections_that_never_log_in(besiege, stack):
    siege = besiege("http/1.1", "--max-connections=800", "--head-timeout=10m")
    strangers = []

    with siege.watch(growth=48 * MIB):
        for _ in range(20):
            for _ in range(100):
                strangers.append(stack.enter_context(siege.suspect.dial()))
                strangers[-1].sendall(b"CONNECT api.corp.test:443 HTTP/1.1\r\nX: " + b"x" * 60_000)
            siege.others_are_served()
        wait_for(lambda: all(map(is_readable, strangers[:-200])), "the oldest to be closed")
        assert not any(map(is_readable, strangers[-100:]))


def test_dribbled_heads_and_handshakes(besiege, stack):
    siege = besiege("http/1.1", "--head-timeout=5s")
    suspect, unending = siege.suspect, b"GET /ok HTTP/1.1\r\nX: "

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
        """A byte goes out at each look. The first of a reply, or of a close, ends the dribble."""
        connection.socket.setblocking(False)
        try:
            ends[connection] = connection.socket.recv(4096)
        except (BlockingIOError, ssl.SSLWantReadError):
            connection.send(b"x")
        except CLOSED:
            ends[connection] = b""
        return connection in ends

    ends, stages = {}, {}
    with siege.watch(growth=16 * MIB):
        for stage in [before_login, in_the_handshake, in_a_tunnel, after_a_request] * 10:
            connection, start = stage()
            stack.callback(connection.close)
            connection.send(start)
            stages[connection] = stage
        wait_for(lambda: all([c in ends or has_ended(c) for c in stages]), "the ends")  # noqa: C419

    for connection, stage in stages.items():
        expected = b"" if stage is in_the_handshake else b"HTTP/1.1 408"
        assert ends[connection][:12] == expected, stage.__name__
    assert len(siege.gateway.audit("request", code="bad_request")) == 30
    assert "/ok" not in siege.origin.seen


def test_endless_request_heads(besiege):
    siege = besiege("http/1.1")

    with siege.watch(growth=16 * MIB):
        for filler in [b"x" * 16, b"x: 0123456789a\r\n"]:
            connection = siege.connect("http/1.1")
            connection.send(b"GET /ok HTTP/1.1\r\nX: ")
            pour(connection, filler * 4096, 32 * MIB)
            reply = connection.finish(connection.expect())
            assert (reply.status, reply.outcome) == (431, "too_large")

        field = b"\x00\x01x\x7c" + b"x" * 0x7C
        for block in [field * 128, b""]:
            connection = siege.connect("h2", narrow=True)
            connection.send(frames.frame(frames.HEADERS, 0, 1, b"\x82"))
            more = frames.frame(frames.CONTINUATION, 0, 1, block)
            assert pour(connection, more * 16, 64 * MIB) < 64 * MIB
            connection.read_until(lambda: False)

    assert "/ok" not in siege.origin.seen


@pytest.mark.parametrize("origin", VERSIONS)
def test_a_flood_of_streams(besiege, origin):
    siege = besiege(origin, "--max-per-sandbox=300")

    with siege.watch(growth=48 * MIB):
        first, second = siege.connect("h2"), siege.connect("h2")
        flood = open_streams(first, "/hold/flood", 500)
        assert {first.finish(reply).reset for reply in flood[256:]} == {frames.REFUSED_STREAM}
        wait_for(lambda: siege.origin.seen["/hold/flood"] == 256, "a connection's streams")

        more = [second.start("/hold/flood") for _ in range(256)]
        second.read_until(lambda: outcomes(more)["open"] <= 44)
        assert outcomes(more) == {"open": 44, "overloaded": 212}

        third = siege.connect("h2")
        excess = outcomes(map(third.finish, open_streams(third, "/hold/flood", 15_000)))
        assert set(excess) <= {"overloaded", "broken"}
        siege.others_are_served()

        siege.origin.release("flood")
        assert outcomes(map(first.finish, flood[:256])) == {"200": 256}
        assert outcomes(map(second.finish, more)) == {"200": 44, "overloaded": 212}

    assert siege.origin.seen["/hold/flood"] == 300


@pytest.mark.parametrize("origin", VERSIONS)
def test_streams_reset_at_once(besiege, origin):
    siege = besiege(origin, "--max-per-sandbox=300")

    with siege.watch(growth=32 * MIB):
        for _ in range(20):
            connection = siege.connect("h2")
            requests = [connection.request("/hold/reset", fields=BALLAST) for _ in range(1000)]
            connection.send(b"".join(head + connection.cancel(reply) for reply, head in requests))
            connection.read_until(lambda: False)
            # The close can overtake the GOAWAY.
            assert connection.goaway in (frames.ENHANCE_YOUR_CALM, None)

    exchanges = siege.gateway.exchanges(sandbox="suspect")
    assert {exchange["code"] for exchange in exchanges} <= {"client_closed"}
    assert siege.origin.seen["/hold/reset"] <= len(exchanges)
    assert siege.suspect.fetch("h2", "/ok").outcome == "200"


@pytest.mark.parametrize("origin", VERSIONS)
def test_streams_reset_in_mid_reply(besiege, origin):
    siege = besiege(origin, "--max-per-sandbox=200")

    with siege.watch(growth=64 * MIB):
        connection = siege.connect("h2")
        connection.granting = False
        for _ in range(4):
            replies = [connection.start(f"/bytes/{GIB}") for _ in range(50)]
            for reply in replies:
                assert connection.head(reply).status == 200
                connection.send(connection.cancel(reply))

    exchanges = siege.gateway.exchanges(sandbox="suspect")
    assert Counter(exchange["code"] for exchange in exchanges) == {"client_closed": 200}


def test_resets_do_not_break_a_shared_connection_to_a_distant_origin(besiege):
    """What such an origin sent before it saw a reset arrives after it."""
    siege = besiege("h2")

    async def distant(call):
        await call.head()
        try:
            await asyncio.Event().wait()
        finally:
            call.writer.write(frames.frame(frames.DATA, 0, call.stream, b"data: 1\n\n") * 5)

    siege.origin.scripts["distant"] = distant
    with siege.watch(growth=32 * MIB):
        connection = siege.connect("h2")
        for _ in range(16):
            replies = [connection.start("/distant") for _ in range(90)]
            assert {connection.head(reply).status for reply in replies} == {200}
            connection.send(b"".join(map(connection.cancel, replies)))
            siege.others_are_served()


@pytest.mark.parametrize("kind", [frames.PING, frames.SETTINGS], ids=["ping", "settings"])
def test_frames_whose_answers_are_never_read(besiege, kind):
    siege = besiege("http/1.1")
    frame = frames.frame(kind, 0, 0, bytes(8 if kind == frames.PING else 0))

    with siege.watch(growth=16 * MIB):
        assert pour(siege.connect("h2", narrow=True), frame * 1000, 64 * MIB) < 64 * MIB


@pytest.mark.parametrize("path", ["/bytes/2000", "/admin"])
def test_pipelined_requests_that_are_never_read(besiege, path):
    siege = besiege("http/1.1")

    with siege.watch(growth=16 * MIB):
        connection = siege.connect("http/1.1", narrow=True)
        assert pour(connection, connection.request(path) * 1000, 64 * MIB) < 64 * MIB
        siege.origin_is_held_back()

    assert siege.origin.seen[path] <= len(
        siege.gateway.audit("request", path=path, verdict="allow")
    )
    assert connection.head(connection.expect()).status == (403 if path == "/admin" else 200)


@pytest.mark.parametrize("origin", VERSIONS)
def test_replies_that_are_never_read(besiege, origin):
    siege = besiege(origin, "--max-per-sandbox=40")

    with siege.watch(growth=64 * MIB):
        for version in VERSIONS * 20:
            connection = siege.connect(version, narrow=True)
            assert connection.head(connection.start(f"/bytes/{GIB}")).status == 200
        siege.origin_is_held_back()
        assert connection.fetch("/ok").outcome == "overloaded"


@pytest.mark.parametrize("client", VERSIONS)
def test_an_unread_reply_is_cut_when_it_has_been_idle(besiege, client):
    siege = besiege("http/1.1")

    with siege.watch(growth=16 * MIB):
        connection = siege.connect(client, "idle.corp.test", narrow=True)
        reply = connection.head(connection.start(f"/bytes/{GIB}"))
        [exchange] = siege.gateway.exchanges(sandbox="suspect")

    assert (exchange["status"], exchange["code"]) == (200, "upstream_timeout")
    assert connection.finish(reply).outcome == "broken"


@pytest.mark.parametrize("origin", VERSIONS)
def test_unread_replies_on_many_streams(besiege, origin):
    """Later ones get smaller buffers, so none need be refused."""
    siege = besiege(origin, cap=512 * MIB)
    replies = []

    with siege.watch(growth=192 * MIB):
        for _ in range(4):
            connection = siege.connect("h2")
            connection.granting = False
            batch = [connection.start(f"/bytes/{GIB}") for _ in range(256)]
            replies += map(connection.head, batch)
        siege.origin_is_held_back()

    assert outcomes(replies) == {"open": 1024}


def test_unread_replies_on_many_connections(besiege):
    siege = besiege("http/1.1", cap=512 * MIB)

    with siege.watch(growth=96 * MIB):
        for _ in range(400):
            connection = siege.connect("http/1.1", narrow=True)
            assert connection.head(connection.start(f"/bytes/{GIB}")).status == 200
        siege.origin_is_held_back()


def test_unread_replies_that_are_small_enough_to_be_over(besiege):
    """Each leaves its origin at once, and is still a request in flight until it is written."""
    siege, path = besiege("h2", "--max-per-sandbox=300"), "/bytes/20000"

    with siege.watch(growth=48 * MIB):
        for number in range(1, 4):
            connection = siege.connect("h2", narrow=True)
            for _ in range(250):
                connection.start(path)
            wait_for(lambda: len(siege.gateway.audit("request", path=path)) >= 100 * number, "some")
        siege.origin_is_held_back()

    assert siege.gateway.audit("request", code="overloaded")
    assert 300 <= siege.origin.seen[path] < 400


def test_unread_refusals(besiege):
    """They are no requests in flight, and each connection may have 256."""
    siege, connections = besiege("http/1.1"), []

    with siege.watch(growth=96 * MIB):
        for _ in range(64):
            connections.append(connection := siege.connect("h2"))
            connection.send(frames.frame(frames.SETTINGS, 0, 0, b"\0\4\0\0\0\0"))
            requests = [connection.request("/admin") for _ in range(250)]
            connection.send(b"".join(head for _, head in requests))
            connection.read_until(lambda: all(reply.status for reply, _ in requests))

    assert connections[0].reusable and not connections[-1].reusable


@pytest.mark.parametrize("version", VERSIONS)
def test_unfinished_headers_on_many_connections(besiege, version):
    siege = besiege("http/1.1", "--head-timeout=10m")

    with siege.watch(growth=48 * MIB):
        for _ in range(400):
            connection = siege.connect(version)
            if version == "h2":
                leave_block_unfinished(connection)
            else:
                connection.send(b"GET /ok HTTP/1.1\r\nX: " + b"x" * 60_000)
        wait_for(lambda: siege.gateway.audit("request", code="overloaded"), "a refusal")
        wait_for(lambda: siege.gateway.metric("connections") < 250, "the rest to be closed")
        with closing(siege.bystander.connect("h2")) as honest:
            reply, head = honest.request("/ok", fields={"x-large": "x" * 40_000})
            honest.send(head)
            assert honest.finish(reply).outcome == "200"


def test_unfinished_header_blocks_time_out(besiege):
    siege = besiege("http/1.1", "--head-timeout=3s")
    silent, busy, halved, patient = connections = [siege.connect("h2") for _ in range(4)]
    assert outcomes(connection.fetch("/ok") for connection in connections) == {"200": 4}

    leave_block_unfinished(silent, 3)
    busy.head(busy.start("/stream/never"))
    busy.send(frames.frame(frames.HEADERS, 0, 5, b"\x82"))
    halved.send(halved.request("/ok")[1][:-1])

    for connection in [silent, busy, halved]:
        connection.read_until(lambda: False)
    assert len(siege.gateway.audit("request", sandbox="suspect", code="bad_request")) == 3
    assert patient.fetch("/ok").outcome == "200"


def test_many_requests_with_large_headers(besiege):
    siege, replies = besiege("http/1.1"), []
    fields = {f"x-{number}": "x" * 3000 for number in range(20)}

    with siege.watch(growth=96 * MIB):
        for _ in range(3):
            connection = siege.connect("h2")
            for _ in range(180):
                reply, head = connection.request("/stream/never", fields=fields)
                connection.send(head)
                replies.append(connection.head(reply))

    assert set(Counter(reply.status for reply in replies)) == {200, 503}


def test_stalled_uploads_on_many_connections(besiege):
    siege = besiege("h2", cap=512 * MIB)

    with siege.watch(growth=96 * MIB):
        uploads = [siege.connect("http/1.1", narrow=True) for _ in range(400)]
        for connection in uploads:
            connection.start("/hold/uploads", MIB)
            connection.socket.setblocking(False)
        wait_for(lambda: siege.origin.seen["/hold/uploads"] == 400, "the uploads")
        for _ in range(10):
            for connection in uploads:
                with suppress(ssl.SSLWantWriteError):
                    connection.socket.send(bytes(65536))
            siege.others_are_served()


def test_uploads_that_the_origin_never_reads(besiege):
    siege = besiege("h2")

    with siege.watch(growth=64 * MIB):
        connection = siege.connect("h2")
        uploads = [connection.start("/hold/uploads", GIB) for _ in range(250)]
        sent = None
        while sent != 0:
            # A round trip brings whatever window the gateway has granted.
            assert connection.fetch("/ok").outcome == "200"
            data = [connection.codec.data(reply.stream, bytes(65536))[0] for reply in uploads]
            connection.send(b"".join(data))
            sent = sum(map(len, data))
        wait_for(lambda: siege.origin.seen["/hold/uploads"] == 250, "the uploads")
        assert siege.bystander.fetch("h2", "/ok", bytes(MIB)).body == b"%d" % MIB


@pytest.mark.parametrize("length", [GIB, None])
def test_such_uploads_on_many_connections(besiege, length):
    siege = besiege("h2", cap=512 * MIB)
    uploads = []

    with siege.watch(growth=UPLOADS + KEPT + 96 * MIB):
        for _ in range(56):
            connection = siege.connect("h2")
            batch = [connection.start("/hold/uploads", length) for _ in range(30)]
            for _ in range(3):
                # A round trip brings the gateway's window. At the cap, only a refusal is sure to.
                assert connection.fetch("/admin").outcome == "denied"
                for reply in batch:
                    if reply.outcome == "open":
                        connection.send(connection.codec.data(reply.stream, bytes(MIB))[0])
            uploads += batch
        wait_for(lambda: siege.gateway.audit("response", code="overloaded"), "a cap")
        assert siege.bystander.fetch("h2", "/ok", bytes(MIB)).body == b"%d" % MIB

    assert set(outcomes(uploads)) <= {"open", "overloaded", "broken"}


def test_such_uploads_in_frames_of_one_byte(besiege):
    """Each frame takes far more memory than it takes of the window."""
    siege = besiege("h2", cap=512 * MIB)

    with siege.origin.frozen():
        for _ in range(150):
            connection = siege.connect("h2")
            stream = connection.start("/ok", GIB).stream
            connection.send(frames.frame(frames.DATA, 0, stream, b"x") * 4000)
        audit = siege.gateway.audit
        wait_for(lambda: any(audit(it, code="overloaded") for it in ["request", "response"]), "a cap")

    assert siege.bystander.fetch("h2", "/ok", bytes(MIB)).body == b"%d" % MIB


@pytest.mark.parametrize("pieces", [[b"12345"], [b"12", b"345", b""]], ids=["whole", "in_pieces"])
def test_small_uploads_of_no_stated_length_count_for_little(besiege, pieces):
    """As gRPC calls are. They wait here for their origin to answer a dial."""
    siege, calls = besiege("h2"), []

    def body(stream):
        flags = [0] * (len(pieces) - 1) + [frames.END_STREAM]
        return b"".join(frames.frame(frames.DATA, f, stream, p) for f, p in zip(flags, pieces))

    with siege.origin.frozen():
        for connection in [siege.connect("h2") for _ in range(4)]:
            requests = [connection.request("/ok", None) for _ in range(100)]
            connection.send(b"".join(head + body(reply.stream) for reply, head in requests))
            calls += [(connection, reply) for reply, _ in requests]
        wait_for(lambda: len(siege.gateway.audit("request")) == 400, "the calls")

    assert Counter(connection.finish(reply).body for connection, reply in calls) == {b"5": 400}


@pytest.mark.parametrize(("abusers", "held"), [(1, 128), (2, 192)])
def test_unfinished_bodies_that_must_be_read_whole(besiege, stack, abusers, held):
    siege = besiege("http/1.1", cap=512 * MIB)

    with siege.watch(growth=held * MIB + 32 * MIB):
        for number in range(abusers):
            abuser, started = siege.sandbox(f"abuser-{number}"), []
            for _ in range(8):
                connection = stack.enter_context(closing(abuser.connect("h2")))
                started.append(connection.start("/json", 32 * MIB))
                for size in [MIB] * 31 + [MIB - 1]:
                    connection.upload(started[-1], bytes(size), end=False)
            assert set(outcomes(started)) == {"open", "overloaded"}
            assert outcomes(started)["open"] <= 4

    assert "/json" not in siege.origin.seen


def test_idle_connections_to_many_origins(besiege):
    """Each burst is within the sandbox's cap, and leaves its connections in the pool."""
    siege = besiege("http/1.1", files=512)

    with siege.watch(growth=48 * MIB):
        for name in "abcdefgh":
            connection, path = siege.connect("h2", f"{name}.corp.test"), f"/hold/{name}"
            replies = [connection.start(path) for _ in range(100)]

            def all_are_placed():
                connection.fetch("/admin")
                return siege.origin.seen[path] + sum(r.complete for r in replies) >= 100

            wait_for(all_are_placed, "each request to be held or refused")
            siege.others_are_served()
            siege.origin.release(name)
            assert set(outcomes(map(connection.finish, replies))) <= {"200", "overloaded"}

    assert "Too many open files" not in siege.gateway.process.stderr


def test_endless_new_hosts(besiege):
    siege = besiege("http/1.1")
    admitted, refused = 0, Counter()

    with siege.watch(growth=16 * MIB):
        began = time.monotonic()
        for number in range(2000):
            host = f"host-{number}.many.test"
            try:
                with siege.suspect.dial() as tcp:
                    siege.suspect.tunnel(tcp, host)
                    admitted += 1
                    # Handshakes slow the flood, so on a slow machine they must end for it to bite.
                    if admitted <= 100:
                        siege.suspect.secure(tcp, "http/1.1", host).close()
            except Refused as refusal:
                refused[str(refusal)] += 1
        assert 500 <= admitted <= 501 + 20 * (time.monotonic() - began)
        assert set(refused) == {"overloaded"}
        siege.bystander.connect("h2", "new.many.test").close()

    assert siege.suspect.fetch("h2", "/ok").outcome == "200"
    assert "many.test" not in siege.gateway.get("/metrics")


@pytest.mark.parametrize("client", VERSIONS)
def test_a_suspension_cuts_open_streams(besiege, client):
    siege = besiege("h2")
    prober = siege.sandbox("prober", "watched")

    with siege.watch(growth=16 * MIB), closing(prober.connect(client)) as connection:
        stream = connection.head(connection.start("/stream/never"))
        assert [prober.fetch(client, "/admin").outcome for _ in range(3)] == ["denied"] * 3
        assert (stream.status, connection.finish(stream).outcome) == (200, "broken")
        assert prober.fetch(client, "/ok").outcome == "sandbox_suspended"

    [exchange] = siege.gateway.exchanges(sandbox="prober")
    assert (exchange["status"], exchange["code"]) == (200, "sandbox_suspended")
    assert len(siege.gateway.audit("sandbox", action="suspended", sandbox="prober")) == 1
