"""The OTLP export under OpenTelemetry's variables, decoded with that project's own messages."""

import gzip
import os
import ssl
import time

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb

from harness.keys import new_key
from harness.origin import Response
from harness.pki import make_client, make_leaf
from harness.process import Process, wait_for

URL = "https://api.corp.test/v1/items"
PROTOBUF = "application/x-protobuf"
MESSAGES = {
    "logs": (logs_pb.ExportLogsServiceRequest, logs_pb.ExportLogsServiceResponse),
    "traces": (trace_pb.ExportTraceServiceRequest, trace_pb.ExportTraceServiceResponse),
}


class Collector:
    """Wants a login. `script` maps a signal to its first answers, as functions of the request."""

    def __init__(self, start_origin):
        self.key, self.script, self.arrivals = new_key(), {}, []
        self.origin = start_origin(["127.0.0.1"], self.answer, [f"Bearer {self.key}"])
        self.url = f"https://{self.origin.upstream['address']}"
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{self.key}",
            "OTEL_EXPORTER_OTLP_CERTIFICATE": self.origin.upstream["ca_file"],
        }

    def answer(self, request):
        self.arrivals.append((time.monotonic(), request))
        answers = self.script.get(request.target.rsplit("/", 1)[1])
        return answers.pop(0)(request) if answers else Response()

    def requests(self, signal):
        return [request for request in self.origin.seen if request.target.endswith(signal)]

    def resources(self, signal):
        found = []
        for request in self.requests(signal):
            is_gzip = request.headers["Content-Encoding"] == "gzip"
            body = gzip.decompress(request.body) if is_gzip else request.body
            message = MESSAGES[signal][0]()
            if request.headers["Content-Type"] == PROTOBUF:
                message.ParseFromString(body)
            else:
                # Its ids are hex and read here as base64, so only their presence counts.
                json_format.Parse(body, message)
            found += message.resource_logs if signal == "logs" else message.resource_spans
        return found

    def spans(self):
        return [span for it in self.resources("traces") for span in it.scope_spans[0].spans]

    def logs(self):
        return [log for it in self.resources("logs") for log in it.scope_logs[0].log_records]


@pytest.fixture
def collector(start_origin):
    return Collector(start_origin)


@pytest.fixture
def export(api, key, start_gateway, collector):
    """Starts a gateway whose environment describes the collector."""

    def start(*flags, **variables):
        service = api.service | {"secret": "key", "ask": "POST /v1/pay"}
        policy = {"secrets": {"key": {"env": "REAL_KEY"}}, "services": {"api": service}}
        return start_gateway(policy, {"REAL_KEY": key} | collector.variables | variables, flags)

    return start


def attributes(item):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in item.attributes}


def test_the_variables_describe_the_export(export, collector):
    gateway = export(
        "--otlp",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.url}/other/traces",
        OTEL_SERVICE_NAME="egress",
        OTEL_RESOURCE_ATTRIBUTES="team=a%2Cb",
    )
    gateway.sandbox().run("curl", "--fail", URL)
    gateway.sandbox().run("curl", "https://api.corp.test/v1/admin")
    gateway.process.stop()

    lines = (gateway.home / "audit.jsonl").read_text().splitlines()
    assert [log.body.string_value for log in collector.logs()] == lines
    allowed, denied = sorted(collector.spans(), key=lambda span: span.start_time_unix_nano)
    record = gateway.audit("request")[0]
    assert (allowed.trace_id.hex(), allowed.span_id.hex()) == (record["id"], record["id"][16:])
    assert (allowed.name, allowed.kind, allowed.status.code) == ("GET api", 3, 0)
    assert abs(allowed.start_time_unix_nano / 1e9 - time.time()) < 3600
    assert attributes(allowed)["http.response.status_code"] == 200
    assert (denied.status.code, denied.status.message) == (2, "denied")
    [refusal] = [log for log in collector.logs() if log.severity_number == 13]
    assert (refusal.event_name, refusal.trace_id) == ("keystile.request", denied.trace_id)
    resource = attributes(collector.resources("traces")[0].resource)
    assert (resource["service.name"], resource["team"]) == ("egress", "a,b")
    assert set(collector.origin.lines()) == {"POST /v1/logs", "POST /other/traces"}
    forms = {(it.headers["Content-Type"], it.headers["Content-Encoding"]) for it in collector.origin.seen}
    assert (forms, collector.origin.rejected) == ({(PROTOBUF, "gzip")}, [])


def test_replicas_are_distinct_resources(export, collector):
    for gateway in [export("--otlp"), export("--otlp-endpoint", collector.url)]:
        gateway.process.stop()

    resources = [attributes(it.resource) for it in collector.resources("logs")]
    assert len({resource["service.instance.id"] for resource in resources}) == 2
    assert {resource["service.name"] for resource in resources} == {"keystile"}


@pytest.mark.parametrize(
    ("flags", "variables", "said"),
    [([], {}, "pass --otlp"), (["--otlp"], {"OTEL_SDK_DISABLED": "true"}, "OTEL_SDK_DISABLED")],
)
def test_nothing_is_exported_unasked(flags, variables, said, export, collector):
    gateway = export(*flags, **variables)
    gateway.sandbox().run("curl", "--fail", URL)
    gateway.process.stop()

    assert collector.origin.seen == []
    assert said in gateway.process.stderr


def test_run_leaves_a_shells_variables_alone(user, collector):
    user.env |= collector.variables | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}

    done = user.run("env")

    assert "OTEL" not in done.stdout + done.stderr
    assert collector.origin.seen == []


def test_one_collectors_key_does_not_go_to_another(export, collector, start_origin):
    other = Collector(start_origin)
    ca_file = other.origin.upstream["ca_file"]

    export("--otlp-endpoint", other.url, "--otlp-ca-file", ca_file).process.stop()

    assert {request.headers["Authorization"] for request in other.origin.seen} == {None}
    assert collector.origin.seen == []


def test_a_client_certificate_is_shown(export, collector, origin_ca):
    tls = collector.origin._server.socket.context
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(origin_ca.cert)

    client = make_client(origin_ca, "gateway")
    export(
        "--otlp",
        OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=str(client.cert),
        OTEL_EXPORTER_OTLP_CLIENT_KEY=str(client.key),
    ).process.stop()

    assert collector.logs()[-1].event_name == "keystile.checkpoint"


def test_run_hides_the_client_key(user, collector, origin_ca):
    leaf = make_leaf(origin_ca, ["client.test"])
    user.env |= collector.variables | {
        "OTEL_EXPORTER_OTLP_CERTIFICATE": str(user.write("ca.pem", origin_ca.cert.read_text())),
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": str(user.write("c.pem", leaf.cert.read_text())),
        "OTEL_EXPORTER_OTLP_CLIENT_KEY": str(user.write("app/client", leaf.key.read_text())),
    }

    assert "PRIVATE KEY" not in user.run("cat client; true", "--otlp").stdout
    assert collector.logs()


@pytest.mark.parametrize("protocol", ["http/json", "http/protobuf"])
def test_a_partial_success_is_counted_and_not_sent_again(protocol, export, collector):
    def partial(signal, **fields):
        message = MESSAGES[signal][1](partial_success=fields)
        is_json = protocol == "http/json"
        body = json_format.MessageToJson(message).encode() if is_json else message.SerializeToString()
        return [lambda _: Response(body)]

    collector.script = {
        "logs": partial("logs", rejected_log_records=1, error_message="too old"),
        "traces": partial("traces", rejected_spans=1, error_message=f"bad key {collector.key}"),
    }
    gateway = export("--otlp", OTEL_EXPORTER_OTLP_PROTOCOL=protocol)
    gateway.sandbox().run("curl", "--fail", URL)

    wait_for(lambda: gateway.metric("otlp_dropped_total") == 2, "two rejected items")
    gateway.process.stop()
    assert "too old" in gateway.process.stderr
    assert collector.key not in gateway.process.stderr
    bodies = [request.body for request in collector.origin.seen]
    assert len(bodies) == len(set(bodies))


def test_retry_after_is_honoured_and_delays_only_its_signal(export, collector):
    collector.script = {
        "logs": [lambda _: Response(status=429, headers={"Retry-After": "3"})],
        "traces": [lambda _: Response(status=500)],
    }
    gateway = export("--otlp")
    gateway.sandbox().run("curl", "--fail", URL)

    wait_for(lambda: gateway.metric("otlp_dropped_total") == 1, "a dropped span")
    wait_for(lambda: len(collector.requests("logs")) > 1, "a second attempt")
    (refused_at, first), (retried_at, second), *_ = [
        arrival for arrival in collector.arrivals if arrival[1].target == "/v1/logs"
    ]
    assert first.body == second.body
    assert retried_at - refused_at >= 3
    assert (len(collector.requests("traces")), gateway.metric("otlp_dropped_total")) == (1, 1)


def test_an_attempt_ends_at_the_timeout(export, collector):
    def until_retried(_):
        wait_for(lambda: len(collector.requests("logs")) > 1, "a second attempt")
        return Response()

    collector.script = {"logs": [until_retried]}
    export("--otlp", OTEL_EXPORTER_OTLP_TIMEOUT="500")

    wait_for(lambda: len(collector.requests("logs")) > 1, "a second attempt")
    first, second, *_ = collector.requests("logs")
    assert first.body == second.body


def test_an_approved_requests_span_is_whole(export, collector, stack):
    gateway = export("--otlp")
    pay = ["curl", "--fail", "https://api.corp.test/v1/pay", "-d", "amount=5"]
    agent = stack.enter_context(gateway.sandbox().start(*pay))
    [held] = wait_for(lambda: gateway.api("GET", "/v1/approvals")["items"], "a held request")
    gateway.api("POST", f"/v1/approvals/{held['id']}/approve", {})
    agent.finish()

    [span] = wait_for(collector.spans, "a span")
    found = attributes(span)
    assert (found["keystile.verdict"], found["keystile.approval"]) == ("ask", held["id"])
    assert (found["http.response.status_code"], found["keystile.bytes_up"]) == (200, 8)


def test_grpc_is_refused_with_the_way_round_it(collector, tmp_path):
    variables = collector.variables | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    argv = [os.environ["KEYSTILE_BIN"], "serve", "--preset", "github-downloads", "--otlp"]

    done = Process(argv, tmp_path, variables).finish(check=False)

    assert done.status == 2
    assert "OTEL_EXPORTER_OTLP_PROTOCOL: gRPC is not supported; use `http/protobuf`" in done.stderr
