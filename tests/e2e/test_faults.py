"""An origin misbehaves: memory stays bounded, and a truncated response never looks complete."""

import asyncio
import gzip
import itertools
from contextlib import closing

import pytest

from harness import frames
from harness.scripted import PIECE
from harness.stress import MIB
from harness.wire import VERSIONS

GROWTH = 12 * MIB
VOLUME = 2 * GROWTH
HTTP1, HTTP2 = VERSIONS


def call_faulty(stress, script, host="faulty.corp.test", args=("",)):
    """Each kind of client calls `script` with each argument. Returns responses and records."""
    stress.origin.scripts["fault"] = script
    with stress.watch(GROWTH):
        responses = []
        for version, arg in itertools.product(VERSIONS, args):
            with closing(stress.suspect.connect(version, host)) as connection:
                responses.append(connection.fetch(f"/fault/{arg}"))
    return list(zip(responses, stress.gateway.exchanges(sandbox="suspect"), strict=True))


def assert_refused(results, status, code):
    for response, record in results:
        assert (response.status, response.outcome) == (status, code)
        assert (record["status"], record["code"], record["bytes_down"]) == (status, code, 0)


def assert_aborted(results, code):
    """An early failure may become a refusal, if the gateway has not yet forwarded the headers."""
    for response, record in results:
        assert record["code"] == code
        assert (record["status"], response.outcome) in [(200, "broken"), (502, code)]
        assert response.reset != frames.NO_ERROR
        if record["status"] == 200:
            assert response.size <= record["bytes_down"]
        if record["path"] == f"/fault/{VOLUME}":
            assert response.status == 200


async def stall(call):
    await asyncio.Event().wait()


@pytest.mark.parametrize("origin", VERSIONS)
def test_a_stall_before_the_headers_end(start_stress, origin):
    async def script(call):
        if origin == HTTP1:
            await call.raw(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n")
        await stall(call)

    assert_refused(
        call_faulty(start_stress(origin), script, "mute.corp.test"), 504, "upstream_timeout"
    )


@pytest.mark.parametrize("origin", VERSIONS)
def test_a_stall_in_mid_body(start_stress, origin):
    async def script(call):
        await call.send_headers()
        await call.fill(int(call.arg))
        await stall(call)

    assert_aborted(
        call_faulty(start_stress(origin), script, "idle.corp.test", [VOLUME]), "upstream_timeout"
    )


async def tcp_reset(call):
    call.drop(reset=True)


async def tcp_close(call):
    call.drop(reset=False)


async def tls_close(call):
    call.writer.close()


async def stream_reset(call):
    await call.raw(frames.reset(call.stream, frames.INTERNAL_ERROR))


async def stream_reset_with_no_error(call):
    await call.raw(frames.reset(call.stream, frames.NO_ERROR))


async def polite_goaway(call):
    await call.raw(frames.frame(frames.GOAWAY, 0, 0, call.stream.to_bytes(4) + bytes(4)))
    call.writer.close()


async def early_end(call):
    await call.end()


async def bad_chunk(call):
    await call.raw(b"not a size\r\n")


FRAMINGS = {
    "length": {"content-length": str(2 * VOLUME)},
    "streamed": {},
    "until-close": {"connection": "close"},
}
BREAKS = [
    (HTTP1, "length", tcp_reset),
    (HTTP1, "length", tls_close),
    (HTTP1, "streamed", tcp_reset),
    (HTTP1, "streamed", tls_close),
    (HTTP1, "streamed", bad_chunk),
    (HTTP1, "until-close", tcp_reset),
    (HTTP2, "length", early_end),
    (HTTP2, "streamed", tcp_reset),
    (HTTP2, "streamed", stream_reset),
    (HTTP2, "streamed", stream_reset_with_no_error),
    (HTTP2, "streamed", polite_goaway),
]


@pytest.mark.parametrize(("origin", "framing", "end"), BREAKS)
def test_a_body_that_breaks_off(start_stress, origin, framing, end):
    async def script(call):
        await call.send_headers(FRAMINGS[framing])
        await call.fill(int(call.arg))
        await end(call)

    # The volume shows that nothing is held, which does not depend on how the body ends.
    sizes = [0, 1000, VOLUME if (framing, end) == ("streamed", tcp_reset) else MIB]
    assert_aborted(call_faulty(start_stress(origin), script, args=sizes), "upstream_failed")


def test_a_body_with_no_length_ends_with_its_connection_as_in_a_browser(start_stress):
    async def script(call):
        await call.send_headers(FRAMINGS["until-close"])
        await call.fill(1000)
        await tcp_close(call)

    for response, record in call_faulty(start_stress(HTTP1), script):
        assert (response.outcome, response.size, record["code"]) == ("200", 1000, None)


def test_a_body_whose_end_comes_after_its_last_byte_is_recorded_as_whole(start_stress):
    async def script(call):
        await call.send_headers({"content-length": "1000"})
        await call.fill(1000)
        await asyncio.sleep(0.1)
        await call.end()

    for response, record in call_faulty(start_stress(HTTP2), script):
        assert (response.outcome, response.size, record["code"]) == ("200", 1000, None)


async def endlessly(call, data):
    while True:
        await call.raw(data)


async def endless_fields(call, flags=0):
    """A block of fields that never ends: one long field, or many."""
    if call.arg == "long":
        start, more = b"\x00\x01x\x7f\xff\xff\xff\x7f", b"x" * frames.MAX_PAYLOAD
    else:
        start, more = b"", (b"\x00\x01x\x7c" + b"x" * 0x7C) * 128
    status = b"" if flags else b"\x88"
    await call.raw(frames.frame(frames.HEADERS, flags, call.stream, status + start))
    await endlessly(call, frames.frame(frames.CONTINUATION, 0, call.stream, more))


ENDLESS_LINES = {"long": b"x" * len(PIECE), "many": b"x: 0123456789a\r\n" * 4096}


@pytest.mark.parametrize("origin", VERSIONS)
def test_endless_headers(start_stress, origin):
    async def script(call):
        if origin == HTTP2:
            await endless_fields(call)
        await call.raw(b"HTTP/1.1 200 OK\r\nX: ")
        await endlessly(call, ENDLESS_LINES[call.arg])

    assert_refused(
        call_faulty(start_stress(origin), script, args=["long", "many"]), 502, "upstream_failed"
    )


@pytest.mark.parametrize("origin", VERSIONS)
def test_endless_trailers(start_stress, origin):
    async def script(call):
        await call.send_headers()
        await call.fill(MIB)
        if origin == HTTP2:
            await endless_fields(call, frames.END_STREAM)
        await call.raw(b"0\r\nX: ")
        await endlessly(call, ENDLESS_LINES[call.arg])

    assert_aborted(
        call_faulty(start_stress(origin), script, args=["long", "many"]), "upstream_failed"
    )


@pytest.mark.parametrize("origin", VERSIONS)
def test_endless_interim_responses(start_stress, origin):
    async def script(call):
        await call.send_headers({"link": "x" * 4000}, 103)
        if origin == HTTP1:
            hint = b"HTTP/1.1 103 \r\nlink: %s\r\n\r\n" % (b"x" * 4000)
        else:
            hint = call.codec.headers(call.stream, {":status": "103", "link": "x" * 4000})
        for _ in range(VOLUME // 400_000):
            await call.raw(hint * 100)
        await stall(call)

    for response, record in call_faulty(start_stress(origin), script, "mute.corp.test"):
        assert (response.status, response.outcome) == (record["status"], record["code"])
        assert response.outcome in ("upstream_timeout", "upstream_failed")


@pytest.fixture(scope="module")
def bomb():
    packed = gzip.compress(b"\n" * VOLUME)
    assert 1000 * len(packed) < VOLUME
    return packed


def inflating(body, sized):
    async def script(call):
        length = {"content-length": str(len(body))} if sized else {}
        await call.send_headers({"content-encoding": "gzip", **length})
        await call.send(body)
        await call.end()

    return script


@pytest.mark.parametrize(("origin", "sized"), [(HTTP1, True), (HTTP2, False)])
def test_a_response_that_inflates_a_thousandfold_passes_as_it_came(
    start_stress, bomb, origin, sized
):
    for response, record in call_faulty(start_stress(origin), inflating(bomb, sized)):
        assert (response.outcome, response.body) == ("200", bomb)
        assert (record["code"], record["bytes_down"]) == (None, len(bomb))


@pytest.mark.parametrize(("origin", "sized"), [(HTTP1, False), (HTTP2, True)])
def test_a_secret_at_the_end_of_such_a_response(start_stress, key, origin, sized):
    body = gzip.compress(b"\n" * VOLUME + key.encode())

    results = call_faulty(start_stress(origin), inflating(body, sized))

    assert_aborted(results, "upstream_failed")
    assert [record["masked"] for _, record in results] == [1, 1]
