"""grpcurl calls a real gRPC server, over HTTP/2 on both sides."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue

from harness.keys import assert_no_key
from harness.pki import make_leaf
from harness.sandbox import CLIENTS

GRPCURL = ["grpcurl", "-import-path", CLIENTS, "-proto", "echo.proto", "-connect-timeout", "120"]
GRPCURL += ["-expand-headers", "-H", "authorization: Bearer ${API_KEY}"]
SERVER = "rpc.corp.test:443"


class Echo:
    """The service of clients/echo.proto."""

    def __init__(self, key):
        self.key = key
        self.seen = []

    def handler(self):
        codec = (StringValue.FromString, StringValue.SerializeToString)
        methods = {
            "Once": grpc.unary_unary_rpc_method_handler(self.once, *codec),
            "Chat": grpc.stream_stream_rpc_method_handler(self.chat, *codec),
            "Fail": grpc.unary_stream_rpc_method_handler(self.fail, *codec),
            "Erase": grpc.unary_unary_rpc_method_handler(self.once, *codec),
        }
        return grpc.method_handlers_generic_handler("test.Echo", methods)

    def once(self, request, context):
        self.admit(context)
        return StringValue(value=request.value.upper())

    def chat(self, requests, context):
        self.admit(context)
        for request in requests:
            yield StringValue(value=request.value.upper())

    def fail(self, _, context):
        self.admit(context)
        # After a message, the status can only travel in trailers.
        yield StringValue(value=f"your key is {self.key}")
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{self.key} is out of credit")

    def admit(self, context):
        offered = [
            value for name, value in context.invocation_metadata() if name == "authorization"
        ]
        self.seen.append(offered)
        if offered != [f"Bearer {self.key}"]:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong key")


@pytest.fixture
def echo(key):
    return Echo(key)


@pytest.fixture
def gateway(echo, origin_ca, serve, stack):
    leaf = make_leaf(origin_ca, ["rpc.corp.test"])
    tls = grpc.ssl_server_credentials([(leaf.key.read_bytes(), leaf.cert.read_bytes())])
    server = grpc.server(ThreadPoolExecutor(4), [echo.handler()])
    port = server.add_secure_port("127.0.0.1:0", tls)
    server.start()
    stack.callback(lambda: server.stop(grace=None).wait())
    return serve(
        {
            "hosts": ["rpc.corp.test"],
            "inject": "bearer",
            "placeholder": {"env": "API_KEY"},
            "upstream": {"address": f"127.0.0.1:{port}", "ca_file": str(origin_ca.cert)},
            "leak_guard": "refuse",
            "allow": ["POST /test.Echo/*"],
            "deny": [
                {"request": "POST /test.Echo/Erase", "message": "Erasing is 100% verboten, señor"}
            ],
        }
    )


def test_unary_call(gateway, echo, key):
    client = gateway.sandbox().run(*GRPCURL, "-d", '"hello"', SERVER, "test.Echo/Once")

    assert json.loads(client.stdout) == "HELLO"
    assert echo.seen == [[f"Bearer {key}"]]
    [record] = gateway.exchanges(path="/test.Echo/Once", secret="key")
    assert record["status"] == 200


def test_two_way_stream_answers_each_message_before_the_next(gateway, echo, key):
    with gateway.sandbox().start(*GRPCURL, "-d", "@", SERVER, "test.Echo/Chat") as client:
        for word in ["one", "two", "three"]:
            client.send(json.dumps(word))
            client.expect(word.upper())
        assert client.finish().stdout.split() == ['"ONE"', '"TWO"', '"THREE"']

    assert echo.seen == [[f"Bearer {key}"]]
    assert len(gateway.exchanges(path="/test.Echo/Chat")) == 1


def test_error_status_arrives_in_trailers_and_is_masked(gateway):
    client = gateway.sandbox().run(*GRPCURL, "-d", '""', SERVER, "test.Echo/Fail", check=False)

    assert json.loads(client.stdout).startswith("your key is ")
    assert "Code: FailedPrecondition" in client.stderr
    assert "is out of credit" in client.stderr
    assert_no_key(client.stdout + client.stderr)
    [record] = gateway.exchanges(path="/test.Echo/Fail")
    assert record["masked"] == 2


def test_compressed_messages_pass_the_leak_guard_unless_they_hold_a_key(gateway):
    def call(text):
        return gateway.sandbox().run("python", CLIENTS / "grpc_gzip.py", "Once", text).stdout

    assert call("hello " * 99) == "HELLO " * 99 + "\n"
    assert "github_token" in call("hello " * 99 + "ghp_" + "aB3" * 12)
    assert [record["kind"] for record in gateway.audit("leak")] == ["github_token"]


def test_refusal_is_a_grpc_status(gateway, echo):
    client = gateway.sandbox().run(*GRPCURL, "-d", '""', SERVER, "test.Echo/Erase", check=False)

    assert "Code: PermissionDenied" in client.stderr
    assert "Erasing is 100% verboten, señor" in client.stderr
    assert [record["code"] for record in gateway.audit("request")] == ["denied"]
    assert echo.seen == []
