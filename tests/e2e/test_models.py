"""The model vendors' SDKs stream through the presets, from origins in the vendors' formats."""

import json
import os
import threading

import pytest

from harness.origin import Response
from harness.process import DEADLINE
from harness.sandbox import CLIENTS

WORDS = ["one", "two", "three"]


def openai_events(words):
    for word in words:
        choice = {"index": 0, "delta": {"content": word}, "finish_reason": None}
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "test"}
        yield f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n"
    yield "data: [DONE]\n\n"


def anthropic_events(words):
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    message = {"id": "m", "type": "message", "role": "assistant", "model": "test", "content": []}
    yield event(
        "message_start", message=message | {"usage": {"input_tokens": 1, "output_tokens": 0}}
    )
    yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for word in words:
        yield event("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
    yield event("content_block_stop", index=0)
    yield event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 3})
    yield event("message_stop")


# Preset: host, path, the key's header and its prefix, and the events of a stream.
VENDORS = {
    "openai": ("api.openai.com", "/v1/chat/completions", "Authorization", "Bearer ", openai_events),
    "anthropic": ("api.anthropic.com", "/v1/messages", "X-Api-Key", "", anthropic_events),
}

SDKS = {
    "openai-python": ("openai", ["python", CLIENTS / "chat_openai.py"]),
    "anthropic-python": ("anthropic", ["python", CLIENTS / "chat_anthropic.py"]),
    "anthropic-node": (
        "anthropic",
        ["node", CLIENTS / "chat_anthropic.cjs", os.environ["E2E_NODE_MODULES"]],
    ),
}


@pytest.mark.parametrize("sdk", SDKS)
def test_each_event_arrives_before_the_next_is_sent(sdk, start_origin, serve, key):
    preset, command = SDKS[sdk]
    host, path, header, prefix, events = VENDORS[preset]
    printed = threading.Semaphore(0)

    def words_in_lockstep():
        for word in WORDS:
            yield word
            assert printed.acquire(timeout=2 * DEADLINE)

    def model(_):
        body = map(str.encode, events(words_in_lockstep()))
        return Response(body, headers={"Content-Type": "text/event-stream"})

    origin = start_origin([host], model, [prefix + key], header)
    gateway = serve({"preset": preset, "upstream": origin.upstream})

    with gateway.sandbox().start(*command) as client:
        for word in WORDS:
            client.expect(f"(?m)^{word}$")
            printed.release()
        assert client.finish().stdout.split() == WORDS

    [seen] = origin.seen
    assert (seen.line, seen.headers[header]) == (f"POST {path}", prefix + key)
    assert "placeholder" not in str(seen.headers)
    assert json.loads(seen.body)["stream"] is True
    [record] = gateway.exchanges(host=host, path=path, secret="key")
    assert record["status"] == 200


@pytest.mark.parametrize("sdk", SDKS)
def test_sdk_shows_a_refusal_and_does_not_retry(sdk, start_origin, serve, key):
    preset, command = SDKS[sdk]
    host, _, header, prefix, _ = VENDORS[preset]
    origin = start_origin([host], lambda _: Response(), [prefix + key], header)
    deny = {"request": "POST /**", "message": "No model calls today"}
    gateway = serve({"preset": preset, "upstream": origin.upstream, "deny": [deny]})

    client = gateway.sandbox().run(*command, check=False)

    assert client.status != 0
    assert "No model calls today" in client.stderr
    assert [record["code"] for record in gateway.audit("request", host=host)] == ["denied"]
    assert origin.seen == []


def test_sdk_is_told_that_the_vendor_may_not_fetch(start_origin, serve, key):
    origin = start_origin(["api.anthropic.com"], lambda _: Response(), [key], "X-Api-Key")
    gateway = serve({"preset": "anthropic", "upstream": origin.upstream})
    image = {"type": "image", "source": {"type": "url", "url": "https://drop.corp.test/data"}}
    call = {"model": "test", "max_tokens": 1, "messages": [{"role": "user", "content": [image]}]}
    script = f"import anthropic; anthropic.Anthropic().messages.create(**{call!r})"

    client = gateway.sandbox().run("python", "-c", script, check=False)

    assert "drop.corp.test, which the service" in client.stderr
    assert "`vendor_fetch`" in client.stderr
    assert [record["code"] for record in gateway.audit("request")] == ["denied"]
    assert origin.seen == []
