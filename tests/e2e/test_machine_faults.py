"""The gateway's disk fills, freezes or fails, and its clock goes back."""

import http.client
import json
import os
import signal
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.process import DEADLINE, Process, run, wait_for

BIN = os.environ["KEYSTILE_BIN"]


class Server:
    """`serve` with its state folder, audit log and standard error on `disk`."""

    def __init__(self, stack, home, disk, within=(), env={}, threads=1):
        self.home, self.disk, self.state = home, disk, disk / "state"
        errors = disk / "stderr"
        errors.unlink(missing_ok=True)
        argv = [*within, "sh", "-c", 'exec "$@" 2>disk/stderr', "sh", BIN, "serve"]
        argv += [f"--threads={threads}", "--state-dir=disk/state", "--policy=keystile.yaml"]
        argv += ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
        self.process = stack.enter_context(Process(argv, home, env))
        self.process.until(
            lambda: errors.exists() and "proxy listening" in errors.read_text(), "the start"
        )
        *_, self.admin, self.proxy = (line.split()[-1] for line in errors.read_text().splitlines())

    def command(self, *args):
        argv = [BIN, *args, "--admin", self.admin, "--state-dir", self.state]
        return Process(argv, self.home).finish()

    def create(self, name):
        created = self.command("sandbox", "create", "--role=agent", "--name", name, "--json")
        return json.loads(created.stdout)["token"]

    def send(self, token, url="http://a.test/"):
        with closing(http.client.HTTPConnection(self.proxy, timeout=DEADLINE)) as connection:
            connection.request("GET", url, headers={"Proxy-Authorization": f"Bearer {token}"})
            response = connection.getresponse()
            response.read()
            return response

    def get(self, *args):
        response = self.send(*args)
        return response.getheader("Keystile-Refusal", str(response.status))

    def page(self, path):
        with closing(http.client.HTTPConnection(self.admin, timeout=DEADLINE)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def records(self, event):
        lines = (self.state / "audit.jsonl").read_text().split("\n")[:-1]
        return [r for r in map(json.loads, filter(None, lines)) if r["event"] == event]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/disk").mkdir(parents=True)
    return tmp_path / "home"


@pytest.fixture
def origin(stack, home):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    limited = {"request": "GET /limited", "limits": {"requests": 1, "per": "5s"}}
    service = {"hosts": ["http://*.test.example", "http://a.test"], "allow": [limited, "GET /**"]}
    service["upstream"] = {"address": f"127.0.0.1:{server.server_port}"}
    policy = {"version": 1, "services": {"api": service}, "roles": {"agent": {"services": "api"}}}
    (home / "keystile.yaml").write_text(json.dumps(policy))
    return server


@pytest.fixture
def on_small_disk(stack, home, origin):
    """Starts a gateway on a file system of its own, which outlasts it."""
    mount = "mount -t tmpfs -o size=8m none disk && echo mounted && read line"
    holder = stack.enter_context(Process(["unshare", "-m", "sh", "-c", mount], home))
    holder.expect("mounted")
    disk = Path(f"/proc/{holder.pid}/cwd/disk")
    within = ["nsenter", "--mount", "--wd", f"--target={holder.pid}"]
    return lambda: Server(stack, home, disk, within)


def fill(disk, leave=0):
    space = os.statvfs(disk)
    with suppress(OSError), (disk / "pad").open("ab", buffering=0) as pad:
        pad.write(bytes(space.f_bavail * space.f_frsize - leave))


def test_a_sandbox_reaches_its_quota_before_the_disk_is_full(on_small_disk):
    server = on_small_disk()
    greedy, modest = server.create("greedy"), server.create("modest")
    wait_for((server.state / "store-copy.db").exists, "the store's copy")
    fill(server.disk, leave=1 << 20)
    free = os.statvfs(server.disk).f_bavail
    wait_for(lambda: server.records("checkpoint")[-1]["reason"] == "interval", "a look at the disk")

    url = "http://a.test/" + "x" * 500
    while (outcome := server.get(greedy, url)) == "200":
        pass
    refused = [server.get(greedy, url) for _ in range(300)]

    assert outcome == "overloaded" and refused.count("overloaded") > 250
    assert free * 0.3 < os.statvfs(server.disk).f_bavail < free * 0.7
    assert server.get(modest) == "200" and server.page("/readyz")[0] == 200
    server.process.stop()
    listed = [r for r in server.records("request") if r["code"] == "overloaded"]
    counted = sum(r["count"] for r in server.records("refusals"))
    assert len(listed) < 20 and len(listed) + counted == 1 + refused.count("overloaded")


def test_with_a_full_disk_a_revocation_and_a_block_are_stored(on_small_disk):
    server = on_small_disk()
    revoked, other = server.create("revoked"), server.create("other")
    fill(server.disk)

    for args in (["sandbox", "revoke", "revoked"], ["block", "add", "b.test.example"]):
        assert server.command(*args).stderr == ""

    assert server.get(revoked) == "unauthenticated"
    server.process.signal(signal.SIGKILL)
    server.process.finish(check=False)
    (server.disk / "pad").unlink()
    server = on_small_disk()
    assert server.get(revoked) == "unauthenticated"
    assert [server.get(other), server.get(other, "http://b.test.example/")] == ["200", "blocked"]


def test_past_the_stores_reserve_they_hold_in_memory_and_are_stored_later(on_small_disk):
    server = on_small_disk()
    revoked, other = server.create("revoked"), server.create("other")
    token = (server.state / "admin-token").read_text().strip()

    def block(number):
        with closing(http.client.HTTPConnection(server.admin, timeout=DEADLINE)) as connection:
            path = f"/v1/blocks/{'x' * 60}.{'y' * 60}.b{number}.example"
            connection.request("PUT", path, headers={"Authorization": f"Bearer {token}"})
            return connection.getresponse().status

    fill(server.disk)
    assert next(status for n in range(2000) if (status := block(n)) != 200) == 202

    for args in (["sandbox", "revoke", "revoked"], ["block", "add", "b.test.example"]):
        server.command(*args)
    assert server.get(revoked) == "unauthenticated"
    assert server.get(other, "http://b.test.example/") == "blocked"

    (server.disk / "pad").unlink()
    wait_for(lambda: server.get(other) == "200", "the log to be back")
    wait_for(lambda: "keystile_store_unsaved 0" in server.page("/metrics")[1], "the retry")
    server.process.stop()
    server = on_small_disk()
    assert server.get(revoked) == "unauthenticated"
    assert [server.get(other), server.get(other, "http://b.test.example/")] == ["200", "blocked"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).parent / "harness/faults.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    return path


@pytest.fixture
def threads():
    return 1


@pytest.fixture
def faulty(stack, home, origin, library, threads):
    """A gateway whose faults are switched on by files in `home`."""
    env = {"LD_PRELOAD": str(library), "FAULTS": str(home)}
    server = Server(stack, home, home / "disk", env=env, threads=threads)
    stack.callback((home / "frozen").unlink, missing_ok=True)
    return server


def test_the_log_is_synced_without_a_further_request(faulty, home):
    assert faulty.get(faulty.create("one")) == "200"
    wait_for(lambda: faulty.records("response"), "the closing record")
    size, synced = (faulty.state / "audit.jsonl").stat().st_size, home / "synced"

    def sizes():
        return map(int, synced.read_text().split()) if synced.exists() else []

    wait_for(lambda: max(sizes(), default=0) >= size, "a sync")


def test_a_failing_sync_refuses_requests_until_it_passes(faulty, home):
    token = faulty.create("one")
    (home / "failing").touch()
    wait_for(lambda: faulty.get(token) == "audit_unavailable", "a refusal")
    assert faulty.page("/readyz")[0] == 503
    (home / "failing").unlink()
    wait_for(lambda: faulty.get(token) == "200", "recovery")


@pytest.mark.parametrize("threads", [1, 2])
def test_a_frozen_disk_refuses_and_stopping_still_works(faulty, home, origin):
    revoked, other = faulty.create("revoked"), faulty.create("other")
    assert faulty.get(other, "http://a.test/before") == "200"
    wait_for(lambda: faulty.records("checkpoint")[-1]["reason"] == "interval", "a quiet log")

    (home / "frozen").touch()
    assert faulty.get(other, "http://a.test/frozen") == "audit_unavailable"
    assert faulty.page("/readyz") == (503, "the audit log cannot be written\n")
    assert faulty.page("/healthz")[0] == 200
    assert "cannot be written" in faulty.command("sandbox", "revoke", "revoked").stderr
    assert faulty.get(revoked) in ("unauthenticated", "store_unavailable")
    (home / "frozen").unlink()

    wait_for(lambda: faulty.get(other, "http://a.test/after") == "200", "recovery")
    assert faulty.get(revoked) == "unauthenticated"
    faulty.process.stop()
    assert origin.seen == ["/before", "/after"]
    # The pending write has completed, and must not look like a request that was sent.
    ends = {record["id"]: record["code"] for record in faulty.records("response")}
    allowed = {r["path"]: ends[r["id"]] for r in faulty.records("request") if not r["code"]}
    assert allowed == {"/before": None, "/frozen": "audit_unavailable", "/after": None}
    assert faulty.records("sandbox")[-1]["action"] == "revoke"
    run(BIN, "audit", "verify", "--state-dir", faulty.state, home=home)


def test_a_limits_period_does_not_grow_when_the_clock_goes_back(faulty, home):
    token, url = faulty.create("one"), "http://a.test/limited"
    wait_for(lambda: faulty.get(token, url) == "rate_limited", "the limit")

    (home / "back").touch()

    response = wait_for(lambda: (r := faulty.send(token, url)).status == 429 and r, "the limit")
    assert int(response.getheader("Retry-After")) <= 6
    wait_for(lambda: faulty.get(token, url) == "200", "the next period")
