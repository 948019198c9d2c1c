"""Responses that the vendors' SDK tests recorded are charged by the published formula.

The counts are read by the SDKs' own code, and not as the gateway reads them.
"""

import ast
import base64
import json
import os
import struct
import zlib
from pathlib import Path

import anthropic
import httpx2
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response as OpenAiResponse

from harness.origin import Response

SOURCES = Path(os.environ["E2E_SOURCES"])
JSON, EVENTS = "application/json", "text/event-stream"

# Far above any real price, so that one token more or less shows in the cents.
INPUT, OUTPUT, CACHE_READ, SEARCH = 3, 15, 0.3, 0.01
PRICES = {"*": {"input": INPUT * 10**6, "output": OUTPUT * 10**6, "cache_read": 300_000}}
BUDGET = {"spend": 10**8}
CALL = {"model": "recorded", "max_tokens": 1024, "messages": [{"role": "user", "content": "Hi"}]}


def anthropic_recordings():
    [tests] = SOURCES.glob("anthropic-*/tests")
    for path in sorted(tests.glob("**/__inline_snapshot__/**/*.json")):
        for exchange in json.loads(path.read_text()):
            response = exchange["response"]
            if response["status_code"] == 200:
                streams = isinstance(response["body"], str)
                body = response["body"] if streams else json.dumps(response["body"])
                yield exchange["request"]["body"], EVENTS if streams else JSON, body
    for path in sorted([*tests.glob("lib/streaming/fixtures/*"), *tests.glob("fixtures/*/*.sse")]):
        yield CALL, EVENTS, path.read_text() + "\n\n"


def anthropic_bill(media_type, body):
    if media_type == EVENTS:
        # One recording has a tool call that the SDK is meant to stop at.
        body = "\n\n".join(event for event in body.split("\n\n") if "input_json_delta" not in event)
    response = httpx2.Response(200, headers={"content-type": media_type}, text=body)
    transport = httpx2.MockTransport(lambda _: response)
    client = anthropic.Anthropic(api_key="none", http_client=httpx2.Client(transport=transport))
    if media_type == JSON:
        message = client.beta.messages.create(**CALL)
    else:
        with client.beta.messages.stream(**CALL) as stream:
            message = stream.get_final_message()
    usage = message.usage
    if message.stop_reason == "refusal" and usage.output_tokens == 0:
        assert message.stop_details.category == "cyber"
        return 0
    assert usage.speed != "fast" and usage.inference_geo != "us"
    cost = SEARCH * (usage.server_tool_use.web_search_requests if usage.server_tool_use else 0)
    for step in usage.iterations or [usage]:
        long = step.cache_creation.ephemeral_1h_input_tokens if step.cache_creation else 0
        short = (step.cache_creation_input_tokens or 0) - long
        cost += INPUT * (step.input_tokens + 1.25 * short + 2 * long)
        cost += CACHE_READ * (step.cache_read_input_tokens or 0) + OUTPUT * step.output_tokens
    return cost


def openai_recordings():
    [tests] = SOURCES.glob("openai-*/tests")
    for name in ["lib/chat/test_completions.py", "lib/responses/test_responses.py"]:
        for node in ast.walk(ast.parse((tests / name).read_text())):
            if isinstance(node, ast.Constant) and str(node.value).startswith('{"id": '):
                yield CALL, JSON, node.value


def openai_bill(_, body):
    response = json.loads(body)
    if response["object"] == "response":
        usage = OpenAiResponse.construct(**response).usage
        sent, details, output = usage.input_tokens, usage.input_tokens_details, usage.output_tokens
    else:
        usage = ChatCompletion.construct(**response).usage
        sent, details = usage.prompt_tokens, usage.prompt_tokens_details
        output = usage.completion_tokens
    assert response.get("service_tier", "default") == "default"
    cached = details.cached_tokens if details else 0
    return INPUT * (sent - cached) + CACHE_READ * cached + OUTPUT * output


VENDORS = {
    "anthropic": ("api.anthropic.com", "X-Api-Key", "", anthropic_recordings, anthropic_bill, 40),
    "openai": ("api.openai.com", "Authorization", "Bearer ", openai_recordings, openai_bill, 15),
}


@pytest.mark.parametrize("preset", VENDORS)
def test_recorded_responses_are_charged_to_the_cent(preset, start_origin, start_gateway, key):
    host, header, prefix, read_recordings, bill, at_least = VENDORS[preset]
    recordings = list(read_recordings())
    assert len(recordings) >= at_least
    responses = (
        Response(body.encode(), 200, {"Content-Type": kind}) for _, kind, body in recordings
    )
    origin = start_origin([host], lambda _: next(responses), [prefix + key], header)
    service = {"preset": preset, "secret": "key", "upstream": origin.upstream, "limits": BUDGET}
    policy = {"secrets": {"key": {"env": "KEY"}}, "services": {"llm": service}, "prices": PRICES}
    gateway = start_gateway(policy, {"KEY": key})
    sandbox = gateway.sandbox()

    for call, _, body in recordings:
        is_chat = '"chat.completion"' in body
        path = (
            "messages" if preset == "anthropic" else "chat/completions" if is_chat else "responses"
        )
        url = f"https://{host}/v1/{path}"
        assert sandbox.run("curl", "--silent", "--json", json.dumps(call), url).stdout == body

    charged = [record["spend"] for record in gateway.exchanges(host=host)]
    assert charged == pytest.approx([bill(kind, body) for _, kind, body in recordings], abs=0.001)


def aws_event(kind, payload):
    fields = {":message-type": "event", ":event-type": kind, ":content-type": JSON}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def bedrock(request):
    if request.target.endswith("/converse-stream"):
        usage = {"inputTokens": 40, "outputTokens": 400, "cacheReadInputTokens": 60}
        events = [aws_event("messageStop", {"stopReason": "end_turn"})]
        events.append(aws_event("metadata", {"usage": usage}))
    else:
        cache = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100}
        usage = {"input_tokens": 40, "output_tokens": 1, "cache_creation_input_tokens": 100}
        chunks = [
            {"type": "message_start", "message": {"usage": usage | {"cache_creation": cache}}},
            {"type": "message_delta", "usage": {"output_tokens": 400}},
        ]
        encoded = [base64.b64encode(json.dumps(chunk).encode()).decode() for chunk in chunks]
        events = [aws_event("chunk", {"bytes": text}) for text in encoded]
    return Response(iter(events), headers={"Content-Type": "application/vnd.amazon.eventstream"})


BOTO3 = """
import boto3
client = boto3.client("bedrock-runtime")
model = "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-x-v1:0"
print(len(list(client.converse_stream(modelId=model, messages=[])["stream"])))
print(len(list(client.invoke_model_with_response_stream(modelId=model, body="{}")["body"])))
"""


def test_bedrock_streams_are_charged(start_origin, start_gateway, key):
    host = "bedrock-runtime.eu-west-1.amazonaws.com"
    # test_aws.py has servers that check the signature.
    origin = start_origin([host], bedrock, [host], "Host")
    secrets = {
        "id": {"env": "ID"},
        "key": {"env": "KEY"},
        "aws": {"aws": {"access_key_id": "id", "secret_access_key": "key"}},
    }
    service = {
        "preset": "bedrock",
        "hosts": host,
        "secret": "aws",
        "inject": {"sigv4": {"service": "bedrock", "region": "eu-west-1"}},
        "upstream": origin.upstream,
        "limits": BUDGET,
    }
    policy = {"secrets": secrets, "services": {"llm": service}, "prices": PRICES}
    gateway = start_gateway(policy, {"ID": "REALKEYID0123456", "KEY": key})

    assert gateway.sandbox().run("python", "-c", BOTO3).stdout.split() == ["2", "2"]

    charges = [(record["tokens"], record["spend"]) for record in gateway.exchanges(host=host)]
    assert charges == [(500, 120 + 18 + 6000), (540, 120 + 600 + 6000)]
