"""The audit log under crashes, rotation and a full disk, and its copy at a collector."""

import hashlib
import http.client
import itertools
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.process import DEADLINE, Process, wait_for

BIN = os.environ["KEYSTILE_BIN"]


@pytest.fixture
def origin(stack, tmp_path):
    """Serves as the API and as the collector."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append((self.path, body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_POST = do_GET

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    upstream = {"address": f"127.0.0.1:{server.server_port}"}
    service = {"hosts": ["http://a.test"], "upstream": upstream, "allow": ["GET /**"]}
    policy = {"version": 1, "services": {"api": service}}
    (tmp_path / "keystile.yaml").write_text(json.dumps(policy))
    return server


@pytest.fixture
def start(stack, tmp_path, origin):
    def start(*flags, within=()):
        argv = [*within, BIN, "serve", "--state-dir", tmp_path / "state", *flags]
        argv += ["--policy=keystile.yaml", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
        process = stack.enter_context(Process(argv, tmp_path))
        process.proxy = process.expect(r"proxy listening on ([\d.]+:\d+)\D")[1]
        process.admin = process.expect(r"admin listening on ([\d.]+:\d+)\D")[1]
        return process

    return start


def get(address, target):
    connection = http.client.HTTPConnection(address, timeout=DEADLINE)
    try:
        connection.request("GET", target)
        return connection.getresponse().status
    finally:
        connection.close()


def verify(folder, *args):
    argv = [BIN, "audit", "verify", "--json", "--state-dir", folder / "state", *args]
    done = subprocess.run(argv, capture_output=True, check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    return report


def test_no_kill_loses_a_record_or_breaks_the_chain(start, origin, tmp_path):
    numbers = itertools.count()

    def load(proxy):
        with suppress(OSError, http.client.HTTPException):
            while True:
                get(proxy, f"http://a.test/{next(numbers)}")

    for _ in range(20):
        gateway, goal = start(), len(origin.seen) + 20
        with ThreadPoolExecutor(4) as pool:
            pool.map(load, [gateway.proxy] * 4)
            try:
                wait_for(lambda goal=goal: len(origin.seen) >= goal, "load")
            finally:
                gateway.signal(signal.SIGKILL)
        gateway.finish(check=False)
        log = (tmp_path / "state/audit.jsonl").read_text()
        assert all(f'"path":"{path}"' in log for path, _ in origin.seen)
        report = verify(tmp_path)
        assert (report["fault"], report["chains"]) == (None, 1)
    start().stop()
    assert verify(tmp_path)["unsigned"] == report["unsigned"] > 0


def test_rehashing_and_cutting_are_seen(start, tmp_path):
    gateway = start()
    assert get(gateway.proxy, "http://a.test/true") == 200
    gateway.stop()
    lines = (tmp_path / "state/audit.jsonl").read_bytes().splitlines(keepends=True)

    def rehash(lines):
        digest = bytes(32)
        for line in lines:
            body = line.rpartition(b',"hash":"')[0]
            digest = hashlib.sha256(digest + body).digest()
            yield body + b',"hash":"%s"}\n' % digest.hex().encode()

    assert list(rehash(lines)) == lines
    copy, kept = tmp_path / "copy", tmp_path / "kept"
    copy.write_bytes(b"".join(rehash(line.replace(b"/true", b"/false") for line in lines)))
    assert verify(tmp_path, copy)["fault"]["kind"] == "changed"
    copy.write_bytes(b"".join(lines[:-2]))
    kept.write_bytes(lines[-1])
    assert verify(tmp_path, copy)["ok"]
    assert verify(tmp_path, copy, "--checkpoint", kept)["fault"]["kind"] == "cut"


def test_rotation_keeps_the_chain(start, tmp_path):
    gateway = start("--audit-max-size", "4KiB", "--audit-keep", "2")
    for _ in range(40):
        assert get(gateway.proxy, "http://a.test/") == 200
    gateway.stop()
    assert len(list((tmp_path / "state").glob("audit.jsonl.*"))) == 2
    report = verify(tmp_path)
    assert (report["fault"], [n["kind"] for n in report["notices"]]) == (None, ["head"])


def test_two_gateways_share_a_file_and_follow_its_move(start, tmp_path):
    gateways, log = [start(), start()], tmp_path / "state/audit.jsonl"
    log.rename(log.with_suffix(".jsonl.1"))

    def followed():
        assert [get(gateway.proxy, "http://a.test/") for gateway in gateways] == [200, 200]
        return log.exists() and log.read_text().count('"continue"') == 2

    wait_for(followed, "both to reopen the log")
    for gateway in gateways:
        gateway.stop()
    report = verify(tmp_path)
    assert (report["fault"], report["chains"], report["notices"]) == (None, 2, [])


def test_a_full_disk_refuses_and_leaves_no_hole(start, origin, tmp_path):
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=96k none disk && head -c 81920 /dev/zero >disk/pad && exec "$@"'
    gateway = start("--audit-log", "disk/log", within=["unshare", "-m", "sh", "-c", mount, "sh"])
    disk = f"/proc/{gateway.pid}/cwd/disk"
    numbers = itertools.count()
    wait_for(lambda: get(gateway.proxy, f"http://a.test/{next(numbers)}") == 503, "a full disk")
    assert get(gateway.admin, "/readyz") == 503
    os.unlink(f"{disk}/pad")
    wait_for(lambda: get(gateway.admin, "/readyz") == 200, "recovery")
    assert get(gateway.proxy, "http://a.test/after") == 200
    with open(f"{disk}/log") as file:
        log = file.read()
    assert all(f'"path":"{path}"' in log for path, _ in origin.seen)
    assert verify(tmp_path, f"{disk}/log")["fault"] is None


def test_a_collector_gets_every_record_and_a_span(start, origin, tmp_path):
    gateway = start("--otlp-endpoint", f"http://127.0.0.1:{origin.server_port}")
    assert get(gateway.proxy, "http://a.test/x") == 200

    def sent(signal, *keys):
        bodies = [json.loads(body) for path, body in origin.seen if path == f"/v1/{signal}"]
        return [item for body in bodies for item in body[keys[0]][0][keys[1]][0][keys[2]]]

    [span] = wait_for(lambda: sent("traces", "resourceSpans", "scopeSpans", "spans"), "a span")
    assert {"key": "http.response.status_code", "value": {"intValue": "200"}} in span["attributes"]

    def logs_with_the_exchange():
        """Each signal is sent on its own, so the span may come first."""
        logs = sent("logs", "resourceLogs", "scopeLogs", "logRecords")
        return [log["traceId"] for log in logs].count(span["traceId"]) >= 2 and logs

    logs = wait_for(logs_with_the_exchange, "the exchange's records")
    lines = (tmp_path / "state/audit.jsonl").read_text().splitlines()
    assert [log["body"]["stringValue"] for log in logs] == lines[: len(logs)]
    assert [log["traceId"] for log in logs].count(span["traceId"]) == 2
