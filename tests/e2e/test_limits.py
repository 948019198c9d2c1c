"""The model vendors' SDKs are charged what the origin reports, and stop at a spent budget."""

import json

import pytest

from harness.origin import Response
from harness.sandbox import CLIENTS
from harness.valkey import Valkey

# Every stream reports 40 tokens of fresh input, 60 from the cache and 400 of output.
TOKENS = 500
PRICES = {"test": {"input": 3, "output": 15, "cache_read": 0.3}}
SPEND = 0.006138


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def anthropic_messages(_):
    usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "test", "content": []}
    yield event("message_start", message=message | {"usage": usage})
    yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    yield event("content_block_delta", index=0, delta={"type": "text_delta", "text": "hello"})
    yield event("content_block_stop", index=0)
    yield event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 400})
    yield event("message_stop")


def openai_chat(call):
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "test"}
    choice = {"index": 0, "delta": {"content": "hello"}, "finish_reason": "stop"}
    yield f"data: {json.dumps(chunk | {'choices': [choice], 'usage': None})}\n\n"
    if call.get("stream_options", {}).get("include_usage"):
        usage = {"prompt_tokens": 100, "completion_tokens": 400, "total_tokens": 500}
        usage["prompt_tokens_details"] = {"cached_tokens": 60}
        yield f"data: {json.dumps(chunk | {'choices': [], 'usage': usage})}\n\n"
    yield "data: [DONE]\n\n"


def openai_responses(_):
    response = {"id": "r", "object": "response", "model": "test", "output": []}
    usage = {"input_tokens": 100, "output_tokens": 400, "total_tokens": 500}
    usage["input_tokens_details"] = {"cached_tokens": 60}
    yield event("response.created", response=response | {"usage": None})
    yield event("response.output_text.delta", delta="hello")
    yield event("response.completed", response=response | {"usage": usage})


# Preset: host, and the key's header and its prefix.
VENDORS = {
    "anthropic": ("api.anthropic.com", "X-Api-Key", ""),
    "openai": ("api.openai.com", "Authorization", "Bearer "),
}


# Each budget has room for two calls, even while both are only reserved, and none for a third.
@pytest.mark.parametrize(
    ("store", "limit"),
    [("embedded", {"tokens": 1450}), ("valkey", {"spend": 0.018, "per": "1d"})],
    ids=["tokens-embedded", "spend-valkey"],
)
@pytest.mark.parametrize("api", [anthropic_messages, openai_chat, openai_responses])
def test_sdk_is_charged_to_the_token_and_stops_at_the_budget(
    api, store, limit, stack, tmp_path, start_origin, start_gateway, key
):
    preset = api.__name__.split("_")[0]
    host, header, prefix = VENDORS[preset]

    def model(request):
        events = map(str.encode, api(json.loads(request.body)))
        return Response(events, headers={"Content-Type": "text/event-stream"})

    origin = start_origin([host], model, [prefix + key], header)
    service = {"preset": preset, "secret": "key", "upstream": origin.upstream, "limits": limit}
    policy = {"secrets": {"key": {"env": "KEY"}}, "services": {"llm": service}, "prices": PRICES}
    if store == "valkey":
        store = stack.enter_context(Valkey(tmp_path)).url
    gateway = start_gateway(policy, {"KEY": key}, ["--store", store])

    script = CLIENTS / "chat_until_refused.py"
    client = gateway.sandbox().run("python", script, api.__name__, check=False)

    assert client.stdout.split() == ["hello"] * 2, client
    assert "RateLimitError" in client.stderr
    assert "Keystile egress gateway refused this request: the limit of" in client.stderr
    charges = [(record["tokens"], record["spend"]) for record in gateway.exchanges(host=host)]
    assert charges == [(TOKENS, SPEND)] * 2
    codes = [record["code"] for record in gateway.audit("request", host=host)]
    assert codes == [None, None, "budget_spent"]
    assert len(origin.seen) == 2
