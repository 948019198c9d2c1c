"""`keystile run`: published ports, clients without proxy support, and the sandbox's own servers."""

import csv
import http.server
import json
import os
import resource
import shutil
import socket
import socketserver
import threading
from pathlib import Path

import pytest
import yaml

from harness.process import DEADLINE, free_port, run, wait_for
from harness.user import PYTHON, SYSTEM_PATH

WAIT = "echo ready; read line"
LOOPBACK = {"networks": ["127.0.0.1/32"]}

# Greets, then echoes in upper case once the client has finished sending.
ECHO = """
import socket, sys, threading
host, port = sys.argv[1], int(sys.argv[2])
server = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
def serve(client):
    with client:
        client.sendall(b"hello")
        client.sendall(client.makefile("rb").read().upper())
print("listening", flush=True)
while True:
    threading.Thread(target=serve, args=[server.accept()[0]]).start()
"""

DIAL = """
import socket, sys
def dial(host, port):
    try:
        with socket.create_connection((host, port)) as server:
            greeting = server.recv(100)
            server.sendall(b"ping")
            server.shutdown(socket.SHUT_WR)
            return (greeting + server.makefile("rb").read()).decode()
    except OSError as error:
        return type(error).__name__
for target in sys.argv[1:]:
    host, port = target.rsplit(":", 1)
    print(dial(host, int(port)), flush=True)
"""

# Answers a WebSocket's first frame, which must be short, with the same text.
WEBSOCKET = """
import { createHash } from "node:crypto";
import { createServer } from "node:http";
createServer().on("upgrade", (request, socket) => {
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  socket.write("HTTP/1.1 101 OK\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n" +
    `Sec-WebSocket-Accept: ${createHash("sha1").update(key).digest("base64")}\\r\\n\\r\\n`);
  socket.on("error", () => {}).once("data", (frame) => {
    const text = frame.subarray(6).map((byte, n) => byte ^ frame[2 + (n % 4)]);
    socket.write(Buffer.from([0x81, text.length, ...text]));
  });
}).listen(3001, "localhost", () => console.log("upgrading"));
"""


def policy(user, services=(), **more):
    """Writes a policy outside the working folder, and returns the flags for a run under it."""
    path = user.write(
        "policy.yaml", yaml.safe_dump({"version": 1, "services": dict(services), **more})
    )
    user.write("app/echo.py", ECHO)
    user.write("app/dial.py", DIAL)
    return ["--policy", path, "--audit-log", user.home / "audit.jsonl"]


def records(user, event):
    lines = (user.home / "audit.jsonl").read_text().split("\n")[:-1]
    return [record for record in map(json.loads, lines) if record["event"] == event]


def keystile(user, *args):
    return run(user.binary, *args, user.home / "audit.jsonl", home=user.home)


def with_tools(user, *names):
    """Puts the folders of these programs on the user's PATH."""
    folders = [str(Path(shutil.which(name)).resolve().parent) for name in names]
    user.env["PATH"] = ":".join([SYSTEM_PATH, *folders])


def start(stack, server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return server.server_address[1]


@pytest.fixture
def database(stack):
    """Starts a server of the host that speaks first, and returns its port."""

    def start_one(name):
        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                self.wfile.write(f"{name}:".encode())
                self.wfile.write(self.rfile.read())

        server = socketserver.ThreadingTCPServer(("127.0.0.1", free_port()), Handler)
        server.daemon_threads = True
        return start(stack, server)

    return start_one


@pytest.fixture
def site(stack):
    """Starts a web server of the host, and returns its port and the paths that it was asked for."""

    def start_one():
        seen = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                seen.append(self.path)
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"host\n")

        class Server(http.server.ThreadingHTTPServer):
            # The default of 5 drops connections that come at once.
            request_queue_size = 256

        return start(stack, Server(("127.0.0.1", free_port()), Handler)), seen

    return start_one


def tunnel(host, port):
    return {"hosts": [host], "tunnel": True, "upstream": {"address": f"127.0.0.1:{port}"}}


def connect(port, host="127.0.0.1"):
    return socket.create_connection((host, port), timeout=DEADLINE)


def is_reset(port):
    try:
        with connect(port) as client:
            client.recv(1)
    except ConnectionResetError:
        return True
    return False


def test_a_browser_on_the_host_opens_a_dev_server_inside(user, stack):
    page, socket_port = free_port(), free_port()
    user.write(
        "app/index.html", "<p id=out></p><script>out.textContent = 'built ' + 'inside'</script>"
    )
    user.write("app/socket.mjs", WEBSOCKET)
    with_tools(user, "node")
    flags = policy(user, run={"publish": [page]})
    script = f"node socket.mjs & {PYTHON} -u -m http.server -b 127.0.0.1 {page} & {WAIT}"
    sandbox = stack.enter_context(user.start(script, *flags, f"--publish={socket_port}:3001"))
    sandbox.expect("Serving HTTP")
    sandbox.expect("upgrading")

    browser = ["chromium", "--headless", "--no-sandbox", "--dump-dom", f"http://localhost:{page}/"]
    (user.root / "browser").mkdir()
    assert "built inside" in run(*browser, home=user.root / "browser")
    client = f"""
        const socket = new WebSocket("ws://localhost:{socket_port}");
        socket.onopen = () => socket.send("reload");
        socket.onmessage = ({{ data }}) => {{ console.log(data); process.exit() }};"""
    assert run("node", "-e", client, home=user.home) == "reload\n"


@pytest.mark.parametrize("inside", ["127.0.0.1", "::1", "0.0.0.0", "::"])
def test_a_published_connection_is_recorded_first_and_half_closes(user, stack, inside):
    port = free_port()
    script = f"{WAIT}; {PYTHON} echo.py {inside} 3000 & read line"
    sandbox = stack.enter_context(user.start(script, *policy(user), f"--publish={port}:3000"))
    sandbox.expect("ready")
    assert is_reset(port)
    sandbox.send("")
    sandbox.expect("listening")

    for count, outside in enumerate(["127.0.0.1", "::1"], 2):
        with connect(port, outside) as client:
            assert client.recv(5) == b"hello"
            assert [r["action"] for r in records(user, "inbound")].count("opened") == count
            client.sendall(b"x" * 300_000)
            client.shutdown(socket.SHUT_WR)
            assert client.makefile("rb").read() == b"X" * 300_000
    with pytest.raises(ConnectionRefusedError):
        connect(port, "127.0.0.2")
    wait_for(lambda: len(records(user, "inbound")) == 6, "the closing records")
    sandbox.send("")
    sandbox.finish()

    closed = [r for r in records(user, "inbound") if r["action"] == "closed"]
    ends = [(r["code"], r["bytes_up"], r["bytes_down"]) for r in closed]
    assert ends == [("upstream_failed", 0, 0), *[(None, 300_005, 300_000)] * 2]
    report = json.loads(keystile(user, "audit", "report", "--json"))
    [row] = report["published"]
    assert (row["host_port"], row["port"]) == (str(port), "3000")
    assert (row["connections"], row["failed"], row["bytes_down"]) == (3, 1, 600_000)
    assert (report["total"]["requests"], report["total"]["bytes_down"]) == (0, 0)


def test_a_port_that_cannot_be_published_stops_the_run_before_the_command(user, stack):
    def refusal(*flags):
        done = user.run("touch started", *flags, status=2)
        assert not (user.app / "started").exists()
        return done.stderr

    for family, host in [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]:
        port = free_port()
        stack.enter_context(socket.create_server((host, port), family=family))
        flags = policy(user, run={"publish": [port]})
        why = refusal(*flags)
        assert f"port {port} of this machine is taken" in why
        user.run("true", *flags, "--publish", why.split("--publish ")[1].split()[0])

    flags = policy(user, {"db": tunnel("localhost:5432", 1)})
    port = free_port()
    for inside in [31280, 5432]:
        assert "is the gateway's" in refusal(*flags, f"--publish={port}:{inside}")
    assert "its own host port" in refusal(*flags, f"--publish={port}:1,{port}:2")
    assert "HOST_PORT:PORT" in refusal(*flags, "--publish=0.0.0.0:80:80")
    assert "--no-isolation" in refusal(*flags, "--no-isolation", f"--publish={port}")


def test_published_connections_are_capped_and_need_the_log(user, stack):
    port = free_port()
    script = f"{PYTHON} echo.py 127.0.0.1 {port} & read line"
    # A write past the limit on file sizes then fails, as on a full disk.
    before = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]
    sandbox = stack.enter_context(
        user.start(script, *policy(user), f"--publish={port}", before=before)
    )
    sandbox.expect("listening")
    clients = []
    for _ in range(256):
        clients.append(stack.enter_context(connect(port)))
        assert clients[-1].recv(5) == b"hello"

    assert is_reset(port)
    wait_for(lambda: records(user, "inbound")[-1]["code"] == "overloaded", "the refusal's record")
    clients.pop().close()
    wait_for(lambda: not is_reset(port), "a free slot")

    for client in clients:
        client.close()
    wait_for(
        lambda: sum(r["action"] == "closed" for r in records(user, "inbound")) == 257, "the ends"
    )
    limit = f"--fsize={(user.home / 'audit.jsonl').stat().st_size}:{resource.RLIM_INFINITY}"
    run(*user.argv("prlimit", f"--pid={sandbox.pid}", limit), home=user.home)
    assert is_reset(port)


def test_a_suspended_sandbox_loses_its_published_connections(user, stack):
    port = free_port()
    role = {"services": ["db"], "limits": [{"refusals": 1, "per": "1h"}]}
    flags = policy(user, {"db": tunnel("db.corp.test:5432", 1)}, roles={"agent": role})
    refused = "curl -s https://unlisted.test/a https://unlisted.test/b https://unlisted.test/c"
    script = f"{PYTHON} echo.py 127.0.0.1 {port} & read line; {refused}; read line"
    sandbox = stack.enter_context(user.start(script, *flags, f"--publish={port}"))
    sandbox.expect("listening")
    client = stack.enter_context(connect(port))
    assert client.recv(5) == b"hello"

    sandbox.send("")

    with pytest.raises(ConnectionResetError):
        client.recv(1)
    assert is_reset(port)
    wait_for(lambda: len(records(user, "inbound")) == 3, "the records")
    assert [r["code"] for r in records(user, "inbound")] == [None, *["sandbox_suspended"] * 2]


def test_a_client_without_proxy_support_dials_what_its_role_lists(user, stack, database):
    local = database("local")
    listed = ["one.corp.test:5432", "two.corp.test:5432", "git.corp.test:22", "printer.local:631"]
    listed += ["10.20.0.5:5432", "[fd00:20::5]:5432", "127.0.0.9:5432", "db.localhost:6379"]
    services = {f"s{n}": tunnel(host, database(f"s{n}")) for n, host in enumerate(listed)}
    services["local"] = {"hosts": [f"localhost:{local}"], "tunnel": True, "upstream": LOOPBACK}
    services["wild"] = tunnel("*.shards.test:7000", database("wild"))
    roles = {"agent": {"services": list(services)}, "other": {"services": ["other"]}}
    services["other"] = tunnel("other.corp.test:5432", database("other"))
    upstream_dns = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    upstream_dns.bind(("127.0.0.1", 0))
    flags = [*policy(user, services, roles=roles), "--role=agent"]
    flags.append(f"--dns=127.0.0.1:{upstream_dns.getsockname()[1]}")
    expected = {
        host.replace("[", "").replace("]", ""): f"s{n}:ping" for n, host in enumerate(listed)
    }
    expected |= {f"localhost:{local}": "local:ping", "a.shards.test:7000": "wild:ping"}
    allowed = list(expected)
    expected |= {
        "one.corp.test:22": "ConnectionResetError",
        "one.corp.test:23": "ConnectionRefusedError",
        "other.corp.test:5432": "gaierror",
        "a.b.shards.test:7000": "gaierror",
        "unlisted.test:5432": "gaierror",
    }

    done = user.run(f"{PYTHON} dial.py {' '.join(expected)}", *flags)

    assert dict(zip(expected, done.stdout.split(), strict=True)) == expected
    seen = [(f"{r['host']}:{r['port']}", r["code"]) for r in records(user, "request")]
    assert seen == [*((target, None) for target in allowed), ("one.corp.test:22", "no_rule")]
    assert {r["bytes_up"] for r in records(user, "response")} == {4}
    with pytest.raises(BlockingIOError):
        upstream_dns.recv(512, socket.MSG_DONTWAIT)


def test_a_program_without_the_proxys_variables_gets_the_secret_and_the_rules(user, api, key):
    user.policy({"api": api.service | {"allow": ["GET /v1/x"]}})
    curl = 'env -i SSL_CERT_FILE="$SSL_CERT_FILE" /usr/bin/curl -sS https://api.corp.test'

    done = user.run(f"{curl}/v1/x {curl[curl.index('https') :]}/v1/y", "--policy=keystile.yaml")

    assert '"ok": true' in done.stdout and "no_rule" in done.stdout
    assert [seen.headers["Authorization"] for seen in api.origin.seen] == [f"Bearer {key}"]


def test_a_server_inside_can_have_the_port_of_a_listed_name(user, database):
    flags = policy(user, {"db": tunnel("db.corp.test:5432", database("db"))})
    script = f"""
        {PYTHON} dial.py db.corp.test:5432
        mkfifo /tmp/up; {PYTHON} echo.py 0.0.0.0 5432 >/tmp/up & read line </tmp/up
        {PYTHON} dial.py db.corp.test:5432 localhost:5432"""

    assert user.run(script, *flags).stdout.split() == ["db:ping", "db:ping", "helloPING"]


def test_a_reload_adds_and_removes_names(user, stack, database):
    flags = policy(user, {"old": tunnel("old.corp.test:5432", database("old"))})
    code = """
import socket
old = socket.create_connection(("old.corp.test", 5432))
address = old.getpeername()[0]
print(old.recv(100).decode(), flush=True)
try:
    old.recv(100)
except ConnectionResetError:
    print(address + ":5432")
"""
    user.write("app/hold.py", code)
    script = (
        f"{PYTHON} hold.py | tee /tmp/out; {PYTHON} dial.py $(tail -1 /tmp/out) new.corp.test:6000"
    )
    sandbox = stack.enter_context(user.start(script, *flags))
    sandbox.expect("old:")

    policy(user, {"new": tunnel("new.corp.test:6000", database("new"))})

    assert sandbox.finish().stdout.split()[2:] == ["ConnectionResetError", "new:ping"]


CLIENTS = {
    "curl": "curl -gsS",
    "curl through the proxy": "curl -gsS --noproxy ''",
    "curl by CONNECT": "curl -gsS --noproxy '' --proxytunnel",
    "curl by SOCKS": "curl -gsS --noproxy '' --proxy socks5h://127.0.0.1:31280",
    "python": f"{PYTHON} get.py",
    "node": "node get.mjs",
    "go": "./get",
    "java": "java Get.java",
}
SOURCES = {
    "get.py": """
import sys, urllib.request
for url in sys.argv[1:]:
    print(urllib.request.urlopen(url).read().decode(), end="")
""",
    "get.mjs": "for (const url of process.argv.slice(2)) process.stdout.write(await (await fetch(url)).text());",
    "get.go": """
package main
import ("io"; "net/http"; "os")
func main() {
    for _, url := range os.Args[1:] {
        response, err := http.Get(url)
        if err != nil { panic(err) }
        io.Copy(os.Stdout, response.Body)
    }
}
""",
    "Get.java": """
class Get {
    public static void main(String[] urls) throws Exception {
        for (var url : urls) java.net.URI.create(url).toURL().openStream().transferTo(System.out);
    }
}
""",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_own_servers_stay_the_sandboxs_beside_a_listed_port_of_the_host(user, site, client):
    (listed, _), (own, reached_host) = site(), site()
    services = {
        "model": {
            "hosts": [f"http://localhost:{listed}"],
            "upstream": LOOPBACK,
            "allow": ["GET /"],
        },
        "web": {
            "hosts": [f"http://**:{own}"],
            "upstream": {"networks": ["127.0.0.0/8"]},
            "allow": ["GET /**"],
        },
    }
    flags = policy(user, services)
    for name, source in (SOURCES | {"index.html": "own\n"}).items():
        user.write(f"app/{name}", source)
    if client == "go":
        build = ["go", "build", "-C", user.app, "get.go"]
        run(*build, home=user.home, env={"CGO_ENABLED": "0", "GOCACHE": str(user.root / "go")})
    with_tools(user, "node")
    names = [
        "localhost",
        "app.localhost",
        "127.0.0.1",
        "127.8.9.10",
        "[::1]",
        "0.0.0.0",
        os.uname().nodename,
    ]
    urls = [f"http://{name}:{own}/" for name in names] + [f"http://localhost:{listed}/"]
    script = f"""set -f
        mkfifo /tmp/up; {PYTHON} -u -m http.server -b :: {own} >/tmp/up & read line </tmp/up
        {CLIENTS[client]} {" ".join(urls)}"""

    assert user.run(script, *flags).stdout.split() == ["own"] * len(names) + ["host"]

    assert reached_host == []
    assert [(r["port"], r["service"]) for r in records(user, "request")] == [(listed, "model")]


def test_the_hosts_aliases_for_loopback_are_the_sandboxs_own(user, site, database):
    own, reached_host = site()
    lines = (
        "127.0.0.1 localhost MyApp.test db.test # not.test\n127.0.0.7 seven.test\n::1 six.test\n"
    )
    cover = f'mount --bind {user.write("hosts", lines)} /etc/hosts && exec "$@"'
    user.become = ["unshare", "--mount", "sh", "-c", cover, "sh", *user.become]
    flags = policy(user, {"db": tunnel("db.test:5432", database("db"))})
    user.write("app/index.html", "own\n")
    urls = " ".join(f"http://{name}.test:{own}/" for name in ["myapp", "seven", "six"])
    script = f"""
        mkfifo /tmp/up; {PYTHON} -u -m http.server -b :: {own} >/tmp/up & read line </tmp/up
        curl -sS {urls} http://db.test:{own}/; curl -sS --proxytunnel {urls}
        curl -sS --noproxy '*' {urls}
        {PYTHON} dial.py db.test:5432
        curl -s -o /dev/null -w '%{{http_code}}' http://not.test:{own}/"""

    assert user.run(script, *flags).stdout.split() == ["own"] * 10 + ["db:ping", "403"]

    assert reached_host == []
    assert [r["host"] for r in records(user, "request")] == ["db.test", "not.test"]


def test_a_closed_port_inside_is_not_looked_for_on_the_host(user, site):
    port, seen = site()
    flags = policy(user, unmatched="observe")

    response = user.run(f"curl -sS --noproxy '' http://localhost:{port}/", *flags).stdout

    assert "the sandbox itself" in response and seen == []


def test_each_request_names_its_program_and_never_its_arguments(user, site, key):
    port, _ = site()
    web = {"hosts": ["http://web.test"], "upstream": {"address": f"127.0.0.1:{port}"}}
    web |= {"secret": "key", "inject": "bearer", "insecure_http": True}
    web |= {"allow": ["GET /{curl,python,copy,direct}"]}
    flags = policy(user, {"web": web}, secrets={"key": {"env": "REAL_KEY"}})
    (user.app / "bin").mkdir()
    shutil.copy("/usr/bin/curl", user.app / f"bin/get-{key}")
    many = """
import http.client, os
proxy = os.environ["http_proxy"].split("//")[1].rstrip("/")
connections = [http.client.HTTPConnection(proxy) for _ in range(100)]
for connection in connections:
    connection.request("GET", "http://web.test/python")
print(sum(connection.getresponse().status == 200 for connection in connections))
"""
    user.write("app/many.py", many)
    script = f"""set -e
        curl -s -A an-argument http://web.test/curl http://web.test/refused >/dev/null
        curl -s --noproxy '*' http://web.test/direct >/dev/null
        bin/get-* -s http://web.test/copy >/dev/null
        {PYTHON} many.py"""

    assert user.run(script, *flags).stdout == "100\n"

    programs = {(r["path"], r.get("program")) for r in records(user, "request")}
    [copy] = [program for path, program in programs if path == "/copy"]
    assert copy.startswith(f"{user.app}/bin/get-") and key not in copy
    python = os.path.realpath(PYTHON)
    by_curl = {(path, "/usr/bin/curl") for path in ["/curl", "/refused", "/direct"]}
    assert programs == by_curl | {("/python", python), ("/copy", copy)}
    assert "an-argument" not in (user.home / "audit.jsonl").read_text()

    assert "GET http://web.test/curl by /usr/bin/curl\n" in keystile(user, "audit", "show")
    sheet = csv.DictReader(keystile(user, "audit", "report", "--format=csv").splitlines())
    rows = {row["program"]: row for row in sheet if row["table"] == "programs"}
    assert (rows["/usr/bin/curl"]["requests"], rows["/usr/bin/curl"]["refused"]) == ("3", "1")
    assert rows[python]["requests"] == "100"
    assert rows["/usr/bin/curl"]["starts"] == "2"
    assert "/usr/bin" not in keystile(user, "learn")
    keystile(user, "audit", "verify")


def test_the_collector_gets_the_program_under_opentelemetrys_name(user, stack):
    bodies = {}

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            bodies.setdefault(self.path, []).append(json.loads(body))
            self.send_response(200)
            self.end_headers()

    def programs(path, *keys):
        items = [
            item for body in bodies.get(path, []) for item in body[keys[0]][0][keys[1]][0][keys[2]]
        ]
        return {
            (item.get("eventName"), attribute["value"]["stringValue"])
            for item in items
            for attribute in item["attributes"]
            if attribute["key"] == "process.executable.path"
        }

    port = start(stack, http.server.ThreadingHTTPServer(("127.0.0.1", free_port()), Collector))
    flags = [*policy(user), f"--otlp-endpoint=http://127.0.0.1:{port}"]
    sandbox = stack.enter_context(user.start("curl -s https://unlisted.test; read line", *flags))

    spans = sandbox.until(
        lambda: programs("/v1/traces", "resourceSpans", "scopeSpans", "spans"), "a span"
    )
    assert spans == {(None, "/usr/bin/curl")}
    # Logs have a sender of their own, and may come after the spans.
    logs = {("keystile.program", "/usr/bin/curl"), ("keystile.request", "/usr/bin/curl")}
    sandbox.until(
        lambda: logs <= programs("/v1/logs", "resourceLogs", "scopeLogs", "logRecords"), "the logs"
    )


def test_a_run_without_connections_starts_no_network_helper(user, api, stack):
    def helpers():
        tasks = Path(f"/proc/{sandbox.pid}/task").iterdir()
        children = [pid for task in tasks for pid in (task / "children").read_text().split()]
        return sum(
            b"--stage\0network" in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children
        )

    user.policy({"api": api.service})
    script = f"getent hosts app.localhost; {WAIT}; curl -s https://api.corp.test/v1/x; read line"
    sandbox = stack.enter_context(user.start(script))
    sandbox.expect("app.localhost\nready")
    assert helpers() == 0

    sandbox.send("")
    sandbox.expect('"ok": true')
    assert helpers() == 1
