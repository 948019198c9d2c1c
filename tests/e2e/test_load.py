"""Heavy traffic all succeeds, and one sandbox's use of an origin does not affect another."""

import resource
import socket
import ssl
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count, cycle
from types import SimpleNamespace

import pytest

from harness import frames
from harness.process import DEADLINE, wait_for
from harness.scripted import ScriptedOrigin
from harness.servers import FILE_SIZE, haproxy, nginx, resolver_that_drops_aaaa
from harness.stress import (
    GIB,
    MIB,
    StressTest,
    leave_block_unfinished,
    outcomes,
    send_until_blocked,
)
from harness.wire import CLOSED, VERSIONS, Caller, Refused

FILES = 16384
# The sandbox `first` is known by this address, as a redirected connection must be.
FIRST = "127.0.0.2"
NGINX, HAPROXY, TUNNEL, NAMED, LARGE = (
    f"{name}.corp.test" for name in ["nginx", "haproxy", "tunnel", "named", "large"]
)


@pytest.fixture
def site(stack, tmp_path, origin_ca, start_gateway, key):
    """A gateway under a cap of 512 MiB, with every kind of origin and two sandboxes."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], FILES), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)

    def start(nginx_settings=""):
        origin = stack.enter_context(ScriptedOrigin(origin_ca, "http/1.1", {f"Bearer {key}"}))
        address = origin.upstream["address"]
        files = stack.enter_context(nginx(origin_ca, tmp_path, nginx_settings))
        front = stack.enter_context(haproxy(origin_ca, tmp_path, address))

        def service(host, upstream, **more):
            reads = {"request": "POST /json/**", "json": {"/admin": True}}
            rules = {"allow": "GET|POST /**", "deny": [reads], "ask": "POST /ok/asked"}
            upstream = upstream | {"timeouts": {"connect": "2m"}}
            return {"hosts": host, "secret": "key", "upstream": upstream, **rules, **more}

        by_name = {"address": address.replace("127.0.0.1", "origin.corp.test")}
        to_tunnel = {"address": address, "timeouts": {"connect": "2m"}}
        services = {
            "api": service([f"{n}.corp.test" for n in ["api", *"abcdefgh"]], origin.upstream),
            "nginx": service(NGINX, files.upstream),
            "haproxy": service(HAPROXY, front.upstream),
            "named": service(NAMED, origin.upstream | by_name),
            "large": service(LARGE, origin.upstream, max_body="1GiB"),
            "tunnel": {"hosts": f"{TUNNEL}:443", "tunnel": True, "upstream": to_tunnel},
        }
        policy = {
            "secrets": {"key": {"env": "REAL_KEY"}},
            "services": services,
            "approvals": {"hold": "15m"},
            "roles": {
                "agent": {"services": list(services)},
                "local": {"services": list(services), "identify": {"network": f"{FIRST}/32"}},
            },
        }
        flags = ["--threads=2", "--drain-timeout=1s", "--max-per-sandbox=4096"]
        flags += ["--head-timeout=10m", "--transparent=127.0.0.1:0"]
        flags += ["--dns", stack.enter_context(resolver_that_drops_aaaa())]
        within = ["prlimit", f"--data={512 * MIB}", f"--nofile={FILES}", "--core=0"]
        gateway = start_gateway(policy, {"REAL_KEY": key}, flags, within)
        first = Caller(gateway, None, FIRST)
        return SimpleNamespace(
            gateway=gateway,
            origin=origin,
            nginx=files,
            first=first,
            second=StressTest(stack, gateway, origin).bystander,
            connect=lambda *args, **more: stack.enter_context(
                closing(first.connect(*args, **more))
            ),
            stack=stack,
        )

    return start


def stall_an_upload(site, host, chunked=False):
    connection = site.connect("http/1.1", host)
    if chunked:
        head = connection.request("/hold/stalled", fields={"transfer-encoding": "chunked"})
        connection.send(head.replace(b"GET", b"POST") + b"%x\r\n" % GIB)
    else:
        connection.start("/hold/stalled", GIB)
    assert send_until_blocked(connection, bytes(65536), 256 * MIB) < 256 * MIB


def in_parallel(caller, host, paths, body=b""):
    """Sends all the requests, on 250 streams of each connection, and then reads promptly."""

    def finish(batch):
        connection, responses = batch
        return [connection.finish(response) for response in responses]

    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        batches, messages = [], []
        for at in range(0, len(paths), 250):
            connection = stack.enter_context(closing(caller.connect("h2", host)))
            # Data past the window that the gateway has announced would end the connection.
            connection.read_until(lambda: connection.codec.room() >= 250 * len(body))
            requests = [connection.request(path, len(body)) for path in paths[at : at + 250]]
            batches.append((connection, [response for response, _ in requests]))
            messages.append(b"".join(head + whole_body(r, body) for r, head in requests))
        for (connection, _), message in zip(batches, messages):
            connection.send(message)
        return [response for responses in pool.map(finish, batches) for response in responses]


def whole_body(response, body):
    return frames.frame(frames.DATA, frames.END_STREAM, response.stream, body) if body else b""


def open_tunnels(site, number):
    """Opens redirected connections. Returns how many of them reached the origin."""
    port = int(site.gateway.process.expect(r"transparent listening on [\d.]+:(\d+)\D")[1])
    hello = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        client = site.first.trust["http/1.1"]
        client.wrap_bio(ssl.MemoryBIO(), hello, server_hostname=TUNNEL).do_handshake()
    greeting, tunnels, answered = hello.read(), [], 0
    for _ in range(number):
        tcp = socket.create_connection(("127.0.0.1", port), DEADLINE, (FIRST, 0))
        tunnels.append(site.stack.enter_context(tcp))
        tcp.sendall(greeting)
    for tcp in tunnels:
        with suppress(*CLOSED):
            answered += tcp.recv(1) == b"\x16"
    return answered


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_that_stalls_in_haproxy_holds_up_no_other_sandbox(site, chunked):
    site = site()
    assert site.second.fetch("h2", "/ok", host=HAPROXY).outcome == "200"

    stall_an_upload(site, HAPROXY, chunked)

    for caller in [site.second, site.first]:
        for version in VERSIONS:
            assert caller.fetch(version, "/ok", bytes(MIB), HAPROXY).body == b"%d" % MIB


@pytest.mark.parametrize("settings", ["", "keepalive_requests 100;"], ids=["default", "100"])
def test_3000_parallel_posts_to_nginx_all_arrive_once(site, settings):
    site, paths = site(settings), [f"/{number}" for number in range(3000)]
    # By default nginx ends a connection after 1,000 requests, and the burst is to cross that.
    for number in [1, 49] + [50] * 18:
        assert outcomes(in_parallel(site.first, NGINX, ["/early"] * number)) == {"200": number}

    responses = in_parallel(site.first, NGINX, paths, bytes(2000))

    assert outcomes(responses) == {"200": 3000}
    wait_for(lambda: site.nginx.logged().total() >= 3950, "nginx's log")
    posts = Counter(f"POST {path} 2000" for path in paths)
    assert site.nginx.logged() == posts + Counter({"GET /early -": 950})
    assert len(site.gateway.exchanges(method="POST")) == 3000


def test_1000_parallel_downloads_from_nginx_all_succeed(site):
    responses = in_parallel(site().first, NGINX, ["/file"] * 1000)

    assert Counter((response.outcome, response.size) for response in responses) == {
        ("200", FILE_SIZE): 1000
    }


def test_1200_redirected_connections_to_a_tunnel_all_get_through(site):
    """These are also the sandbox's first requests, so it is not yet in the store."""
    site = site()

    assert open_tunnels(site, 1200) == 1200
    assert len(site.gateway.audit("request", role="local", verdict="allow")) == 1200
    assert not site.gateway.audit("response")


def test_parallel_uploads_that_wait_for_their_origin_are_not_refused(start_stress):
    """Each upload could fill its stream window, but together they exceed the connection's."""
    stress = start_stress("h2")
    connections = [stress.connect("h2") for _ in range(4)]

    with stress.origin.frozen():
        uploads = [c.start("/ok", FILE_SIZE) for c in connections for _ in range(250)]
        wait_for(lambda: len(stress.gateway.audit("request")) == 1000, "the requests")
    wait_for(
        lambda: stress.origin.seen["/ok"] + len(stress.gateway.audit("response")) >= 1000, "all"
    )

    assert stress.origin.seen["/ok"] == len(uploads)


def goaway(last, code=frames.NO_ERROR):
    return frames.frame(frames.GOAWAY, 0, 0, last.to_bytes(4) + code.to_bytes(4))


REFUSALS = {
    "refused_stream": lambda call: frames.reset(call.stream, frames.REFUSED_STREAM),
    "goaway": lambda call: goaway(max(call.stream - 2, 0)),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_request_that_the_origin_never_began_is_sent_again(start_stress, refusal):
    stress, attempts = start_stress("h2"), Counter()

    async def twice(call):
        attempts[call.path] += 1
        # The first refusal comes before the body's end, and the second after it.
        if attempts[call.path] > 1:
            await call.read()
        if attempts[call.path] < 3:
            return await call.raw(REFUSALS[refusal](call))
        await call.send_headers()
        await call.send(b"%d" % call.checksum)
        await call.end()

    stress.origin.scripts["twice"] = twice
    for version in VERSIONS:
        for size in [0, 10, MIB]:
            body = (bytes(range(251)) * 5000)[:size]
            response = stress.suspect.fetch(version, f"/twice/{version[-1]}-{size}", body)
            assert (response.outcome, response.body) == ("200", b"%d" % zlib.crc32(body))

    assert set(attempts.values()) == {3}
    assert [it["bytes_up"] for it in stress.gateway.exchanges()] == [0, 10, MIB] * 2


@pytest.mark.parametrize("end", ["reset", "goaway", "angry_goaway", "close"])
def test_a_post_that_may_have_been_begun_is_not_sent_again(start_stress, end):
    stress = start_stress("h2")

    async def fail(call):
        await call.read()
        if end == "reset":
            return await call.raw(frames.reset(call.stream, frames.INTERNAL_ERROR))
        if end != "close":
            code = frames.NO_ERROR if end == "goaway" else frames.REFUSED_STREAM
            await call.raw(goaway(call.stream, code))
        call.writer.close()

    stress.origin.scripts["fail"] = fail
    connection = stress.connect("h2")
    assert connection.fetch("/ok").outcome == "200"

    assert connection.fetch("/fail", b"{}").outcome == "upstream_failed"
    assert stress.origin.seen["/fail"] == 1


@pytest.mark.parametrize(("size", "sendings"), [(10, 10), (5 * MIB, 1)])
def test_sending_again_has_its_limits(start_stress, size, sendings):
    stress = start_stress("h2")

    async def refuse(call):
        await call.read()
        await call.raw(frames.reset(call.stream, frames.REFUSED_STREAM))

    stress.origin.scripts["refuse"] = refuse
    response = stress.suspect.fetch("http/1.1", "/refuse", bytes(size))

    assert response.outcome == "upstream_failed" and b"safe to send again" in response.body
    assert stress.origin.seen["/refuse"] == sendings


def test_an_http2_connection_serves_one_sandbox_at_a_time(start_stress):
    stress = start_stress("h2")
    origin, suspect = stress.origin, stress.connect("h2")

    def connection_of(caller, path):
        assert caller.fetch("h2", path).outcome == "200"
        stress.gateway.exchanges(path=path)
        return origin.connections[path]

    idle = connection_of(stress.bystander, "/ok/1")
    stream = suspect.read_headers(suspect.start("/stream/open"))
    assert origin.connections["/stream/open"] is idle
    assert connection_of(stress.suspect, "/ok/2") is idle
    assert connection_of(stress.bystander, "/ok/3") is not idle

    # The origin counts resets per connection, so one with a reset is not given to another sandbox.
    suspect.send(suspect.cancel(stream))
    stress.gateway.exchanges()
    assert connection_of(stress.bystander, "/ok/4") is not idle


def test_a_sandbox_that_fills_the_idle_pool_leaves_room_for_others(start_stress):
    stress = start_stress("http/1.1", files=512)
    for name in "abcd":
        connection, path = stress.connect("h2", f"{name}.corp.test"), f"/hold/{name}"
        responses = [connection.start(path) for _ in range(20)]
        wait_for(lambda: stress.origin.seen[path] == 20, "the requests")
        stress.origin.release(name)
        assert outcomes(map(connection.finish, responses)) == {"200": 20}

    paths = [f"/ok/{number}" for number in range(10)]
    for path in paths:
        assert stress.bystander.fetch("h2", path).outcome == "200"
        stress.gateway.exchanges(path=path)

    assert len({stress.origin.connections[path] for path in paths}) == 1


def test_a_sandbox_that_fills_the_name_server_leaves_room_for_others(start_stress, stack):
    gateway = start_stress("http/1.1", "--dns-listen=127.0.0.1:0").gateway
    server = ("127.0.0.1", int(gateway.process.expect(r"dns listening on [\d.]+:(\d+)\D")[1]))
    for _ in range(100):
        stack.enter_context(socket.create_connection(server, DEADLINE, (FIRST, 0)))

    query = b"id\1\0\0\1" + bytes(6) + b"\1a\4test\0\0\1\0\1"
    # Queued behind those connections, this query would wait half a minute.
    with socket.create_connection(server, 20) as other:
        other.sendall(len(query).to_bytes(2) + query)
        assert other.recv(4)[2:] == b"id"


def work(caller, is_over):
    """Mixed requests, on kept connections and new ones, until 2,500 are made and `is_over`."""
    kinds = [
        ("api.corp.test", "/ok", b"", 1),
        ("api.corp.test", "/json", b'{"admin":false}', 2),
        ("api.corp.test", "/bytes/50000", b"", 50_000),
        (NGINX, "/second", bytes(500), 2),
        (HAPROXY, "/ok", bytes(20_000), 5),
        (HAPROXY, "/bytes/1000", b"", 1000),
        (NAMED, "/ok", b"", 1),
    ]
    kept = {}
    for made, (host, path, body, size), version in zip(count(), cycle(kinds), cycle(VERSIONS)):
        if made >= 2500 and is_over.wait(0.05):
            break
        if (host, version) in kept and made % 25 == 0:
            kept.pop((host, version)).close()
        if (host, version) not in kept:
            kept[host, version] = caller.connect(version, host)
        response = kept[host, version].fetch(path, body)
        assert (response.outcome, response.size) == ("200", size), (host, path, response)
    for connection in kept.values():
        connection.close()
    return made


def test_10000_requests_succeed_beside_every_abuse_at_once(site):
    site, is_over = site("keepalive_requests 100;"), threading.Event()
    first, seen = site.first, site.origin.seen

    # Background load for the bursts below. First, uploads that stall in HAProxy and a plain origin.
    stall_an_upload(site, HAPROXY, chunked=True)
    stall_an_upload(site, "api.corp.test")
    held = site.connect("h2")
    held.upload(held.start("/ok/asked", 2), b"{}")
    wait_for(lambda: site.gateway.audit("approval", action="requested"), "the question")
    large = site.connect("http/1.1", LARGE)
    large.upload(large.start("/json", 129 * MIB), b" " * (129 * MIB - 1))
    for name in "abcdefgh":
        responses = in_parallel(first, f"{name}.corp.test", ["/events/2"] * 100)
        assert outcomes(responses) == {"200": 100}
    unread = site.connect("h2", NGINX)
    unread.granting = False
    for response in [unread.start("/file") for _ in range(250)]:
        unread.read_headers(response)
    assert open_tunnels(site, 1200) == 1200

    def send_unfinished_blocks():
        for _ in range(4096):
            with suppress(Refused, *CLOSED):
                leave_block_unfinished(site.connect("h2"))

    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(work, site.second, is_over) for _ in range(4)]
        try:
            blocks = pool.submit(send_unfinished_blocks)
            bursts = [
                pool.submit(in_parallel, first, NGINX, ["/first"] * 3000, bytes(2000)),
                pool.submit(in_parallel, first, NGINX, ["/file"] * 1000),
                pool.submit(in_parallel, first, NAMED, ["/events/20"] * 100),
            ]
            flows = outcomes(response for burst in bursts for response in burst.result())
            blocks.result()
        finally:
            is_over.set()
        made = sum(worker.result() for worker in workers)

    print(f"{made} requests beside {flows}; at most {site.gateway.memory()['VmHWM'] // MIB} MiB")
    assert made >= 10_000
    # Together they are past the abuser's own cap on requests.
    assert set(flows) <= {"200", "overloaded"} and flows["200"] >= 2000
    assert seen["/hold/stalled"] == 2 and seen["/ok/asked"] == 0
    assert site.gateway.audit("request", role="local", code="overloaded", method=None)
