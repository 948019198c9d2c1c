"""Brotli and zstd from their reference encoders, both ways, with curl as the client."""

import gzip
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import brotli
import pytest

from harness.origin import Response, json_response
from harness.process import DEADLINE

MIB = 1 << 20
URL = "https://api.corp.test/x"
JSON = {"Content-Type": "application/json"}
EVENTS = {"Content-Type": "text/event-stream"}
ENCODERS = {
    "gzip": gzip.compress,
    "br": lambda data: brotli.compress(data, quality=4, lgwin=24),
    "zstd": lambda data: subprocess.check_output(["zstd", "--quiet"], input=data),
}
codings = pytest.mark.parametrize("coding", ["br", "zstd"])


def encoded(coding, data, headers=JSON):
    return Response(ENCODERS[coding](data), 200, {"Content-Encoding": coding, **headers})


@pytest.fixture
def start(start_origin, serve, key):
    """Starts an origin with an app, and a gateway with more keys for its service."""

    def start(app, **keys):
        origin = start_origin(["api.corp.test"], app, [f"Bearer {key}"])
        service = {"hosts": "api.corp.test", "upstream": origin.upstream, "allow": "ANY /**"}
        return origin, serve(service | keys)

    return start


def curl(sandbox, *args):
    return sandbox.run("curl", "--silent", "--compressed", *args).stdout


def post(sandbox, coding, data, url=URL):
    (sandbox.home / "body").write_bytes(ENCODERS[coding](data))
    headers = ["-H", f"Content-Encoding: {coding}", "-H", "Content-Type: application/json"]
    return curl(sandbox, *headers, "--data-binary", "@body", url)


@codings
def test_an_echo_is_masked_and_a_clean_reply_keeps_its_bytes(start, key, coding):
    clean = encoded(coding, b'"clean"' * 99)
    echo = encoded(coding, json.dumps([key] * 9).encode())
    origin, gateway = start(lambda request: echo if "echo" in request.target else clean)
    sandbox = gateway.sandbox()

    assert json.loads(curl(sandbox, URL + "?echo")) == ["*" * len(key)] * 9
    curl(sandbox, "--raw", "--output", "raw", URL)

    assert (sandbox.home / "raw").read_bytes() == clean.body
    assert coding in origin.seen[0].headers["Accept-Encoding"]
    assert [record["masked"] for record in gateway.exchanges()] == [9, 0]


@codings
def test_a_large_reply_is_cut_before_an_echo(start, key, coding):
    text = b"".join(b"line %d\n" % n for n in range(300_000))
    _, gateway = start(lambda _: encoded(coding, text + key.encode() + text))

    client = gateway.sandbox().run("curl", "--silent", "--compressed", URL, check=False)

    assert text.startswith(client.stdout.encode()) or "holds a secret" in client.stdout
    [record] = gateway.exchanges()
    assert (record["masked"], record["code"]) == (1, "upstream_failed")


@pytest.mark.parametrize("keys", [{}, {"mask_fields": ["token"]}])
def test_each_brotli_event_arrives_before_the_next_is_written(start, keys):
    seen = threading.Semaphore(0)

    def events():
        encoder = brotli.Compressor()
        for n in range(20):
            yield encoder.process(b"data: event %d of many\n\n" % n) + encoder.flush()
            assert seen.acquire(timeout=DEADLINE)
        yield encoder.finish()

    _, gateway = start(
        lambda _: Response(events(), 200, {"Content-Encoding": "br", **EVENTS}), **keys
    )

    with gateway.sandbox().start("curl", "--silent", "--no-buffer", "--compressed", URL) as client:
        for n in range(20):
            client.expect(f"event {n} of many\n\n")
            seen.release()
        client.finish()


@codings
def test_a_bomb_costs_only_its_window_in_either_direction(start, coding):
    bomb = encoded(coding, b"\n" * (200 * MIB))
    assert len(bomb.body) < 200 * MIB / 1000
    origin, gateway = start(lambda _: bomb, leak_guard="refuse")
    sandbox = gateway.sandbox()
    (sandbox.home / "body").write_bytes(bomb.body)
    before = gateway.memory()["VmHWM"]

    upload = ["-H", f"Content-Encoding: {coding}", "--data-binary", "@body"]
    curl(sandbox, *upload, "--raw", "--output", "raw", URL)

    assert origin.seen[0].body == (sandbox.home / "raw").read_bytes() == bomb.body
    assert gateway.memory()["VmHWM"] - before < 64 * MIB


def test_under_load_a_client_that_takes_gzip_is_not_offered_large_windows(start):
    together = threading.Barrier(12, timeout=DEADLINE)

    def app(_):
        together.wait()
        return json_response("ok")

    origin, gateway = start(app)
    sandbox = gateway.sandbox()

    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(lambda _: curl(sandbox, URL), range(12))) == {'"ok"'}

    offers = {request.headers["Accept-Encoding"] for request in origin.seen}
    assert offers == {"deflate, gzip, br, zstd", "deflate, gzip"}


@codings
def test_fields_are_masked_and_tools_filtered(start, coding):
    result = {"token": "abc", "tools": [{"name": "search"}, {"name": "drop"}]}
    reply = encoded(coding, json.dumps({"result": result}).encode())
    rule = {"request": "POST /x", "mcp": {"tools": "search"}}
    _, gateway = start(lambda _: reply, allow=rule, mask_fields=["token"])

    listing = post(gateway.sandbox(), coding, b'{"id":1,"method":"tools/list"}')

    assert json.loads(listing)["result"] == {"token": "***", "tools": [{"name": "search"}]}


@codings
def test_rules_and_the_leak_guard_read_a_request(start, key, coding):
    deny = {"request": "POST /**", "json": {"/admin": True}}
    origin, gateway = start(lambda _: json_response("ok"), deny=deny, leak_guard="refuse")
    sandbox = gateway.sandbox()

    def outcome(value):
        reply = json.loads(post(sandbox, coding, json.dumps(value).encode()))
        return reply if reply == "ok" else reply["error"]["code"]

    assert outcome({"admin": False}) == "ok"
    assert outcome({"admin": True}) == "denied"
    assert outcome({"note": [key] * 9}) == "leak_detected"
    assert [request.body for request in origin.seen] == [ENCODERS[coding](b'{"admin": false}')]


@codings
def test_a_model_call_is_metered(start, coding):
    usage = {"usage": {"prompt_tokens": 10, "completion_tokens": 7}}
    reply = encoded(coding, json.dumps(usage).encode())
    _, gateway = start(lambda _: reply, meter="openai", limits=[{"tokens": 100_000}])

    call = b'{"model":"m","max_tokens":50}'
    answer = post(gateway.sandbox(), coding, call, "https://api.corp.test/v1/chat/completions")

    assert json.loads(answer) == usage
    assert [record["tokens"] for record in gateway.exchanges()] == [17]


def test_an_unknown_coding_is_named_unless_it_holds_a_secret(start, key):
    labels = iter(["none", "xz", f"x,{key}"])
    _, gateway = start(lambda _: Response(key.encode(), 200, {"Content-Encoding": next(labels)}))
    sandbox = gateway.sandbox()

    none, named, unnamed = (sandbox.run("curl", "--silent", URL).stdout for _ in range(3))

    assert none == "*" * len(key)
    assert "Content-Encoding `xz`" in named and "Accept-Encoding: identity" in named
    assert "Content-Encoding" in unnamed and "later" not in named + unnamed
