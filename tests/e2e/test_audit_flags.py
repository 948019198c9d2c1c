"""The audit log away from its defaults: a given key, an excerpt, a collector that wants a login."""

import json
import os

import pytest

from harness.keys import new_key
from harness.origin import json_response
from harness.process import Process, run, wait_for

URL = "https://api.corp.test/v1/items"


def verify(home, *args):
    """The report of a machine that has no state folder."""
    argv = [os.environ["KEYSTILE_BIN"], "audit", "verify", "--json", *args]
    process = Process(argv, home).finish(check=False)
    report = json.loads(process.stdout)
    assert process.status == (0 if report["ok"] else 1)
    return report


def make_key(folder, name):
    private, public = folder / f"{name}.key", folder / f"{name}.pub"
    run("openssl", "genpkey", "-algorithm", "ed25519", "-out", private, home=folder)
    run("openssl", "pkey", "-in", private, "-pubout", "-out", public, home=folder)
    return private, public


def log_of(gateway):
    gateway.sandbox().run("curl", "--fail", URL)
    gateway.process.stop()
    return gateway.home / "audit.jsonl"


def test_replicas_sign_with_one_key_from_openssl(api, serve, tmp_path):
    (private, public), (_, other) = make_key(tmp_path, "fleet"), make_key(tmp_path, "other")
    logs = [log_of(serve(api.service, flags=["--audit-key", private])) for _ in range(2)]

    report = verify(tmp_path, "--public-key", public, *logs)

    assert (report["fault"], report["chains"], report["notices"]) == (None, 2, [])
    assert verify(tmp_path, "--public-key", other, *logs)["fault"]["kind"] == "unknown_key"
    assert verify(tmp_path, "--public-key", other, "--public-key", public, *logs)["ok"]


def test_an_excerpt_needs_partial_and_must_still_be_true(api, serve, tmp_path):
    gateway = serve(api.service)
    lines = log_of(gateway).read_text().splitlines(keepends=True)
    excerpt, keys = tmp_path / "excerpt", ["--public-key", gateway.state / "audit.pub"]
    excerpt.write_text("".join(lines[1:]))

    assert verify(tmp_path, *keys, excerpt)["fault"]["kind"] == "missing"
    report = verify(tmp_path, *keys, "--partial", excerpt)
    # Nothing proves that the excerpt's first record is genuine.
    assert (report["fault"], report["unsigned"]) == (None, 1)
    assert [notice["kind"] for notice in report["notices"]] == ["head", "unsigned"]

    excerpt.write_text(excerpt.read_text().replace("/v1/items", "/v1/other"))
    assert verify(tmp_path, *keys, "--partial", excerpt)["fault"]["kind"] == "changed"


@pytest.mark.parametrize("source", ["file", "variable"])
def test_a_collector_gets_its_headers(source, start_origin, start_gateway, tmp_path):
    login = f"Bearer {new_key()}"
    collector = start_origin(["127.0.0.1"], lambda _: json_response({}), [login])
    flags = ["--otlp-endpoint", f"https://{collector.upstream['address']}"]
    flags += ["--otlp-ca-file", collector.upstream["ca_file"]]
    headers = f"Authorization: {login}\r\n\r\nX-Tenant: team:a\r\n"
    if source == "file":
        (tmp_path / "headers").write_text(f"\ufeff{headers}")
        gateway = start_gateway({}, {}, [*flags, "--otlp-headers-file", tmp_path / "headers"])
    else:
        gateway = start_gateway({}, {"KEYSTILE_OTLP_HEADERS": headers}, flags)

    gateway.sandbox().run("curl", URL)

    signals = {"POST /v1/logs", "POST /v1/traces"}
    wait_for(lambda: set(collector.lines()) == signals, "records and a span")
    assert collector.rejected == []
    assert {request.headers["X-Tenant"] for request in collector.seen} == {"team:a"}
