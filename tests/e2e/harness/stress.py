"""A gateway under a memory cap, with a sandbox under test and a well-behaved bystander."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

from harness import frames
from harness.gateway import Gateway
from harness.process import DEADLINE
from harness.scripted import EVENT, ScriptedOrigin
from harness.wire import CLOSED, HOST, VERSIONS, Caller, ClientResponse, Connection

MIB = 1 << 20
GIB = 1 << 30


def outcomes(responses: Iterable[ClientResponse]) -> Counter[str]:
    return Counter(response.outcome for response in responses)


def send_until_blocked(connection: Connection, data: bytes, most: int) -> int:
    """Sends `data` repeatedly without reading. Returns the bytes sent before it blocked."""
    sent = 0
    connection.socket.settimeout(2)
    with suppress(TimeoutError, *CLOSED):
        while sent < most:
            connection.socket.sendall(data)
            sent += len(data)
    connection.socket.settimeout(DEADLINE)
    return sent


def leave_block_unfinished(connection: Connection, stream: int = 1) -> None:
    """Sends 112 KiB of HTTP/2 headers, and not their end."""
    fields = (b"\x00\x01x\x7c" + b"x" * 0x7C) * 128
    more = frames.frame(frames.CONTINUATION, 0, stream, fields)
    connection.send(frames.frame(frames.HEADERS, 0, stream, fields) + more * 6)


def stress_policy(origin: ScriptedOrigin) -> dict[str, object]:
    """Bodies sent to /json are read whole. Only `mute` and `idle` have short timeouts."""

    def service(hosts: list[str], **timeouts: str) -> dict[str, object]:
        reads = {"request": "POST /json/**", "json": {"/admin": True}}
        rules = {"allow": "GET|POST /**", "deny": [reads, "ANY /admin"]}
        upstream = origin.upstream | {"timeouts": {"connect": "2m", **timeouts}}
        return {"hosts": hosts, "secret": "key", "upstream": upstream, **rules}

    services = {
        "api": service([HOST, "faulty.corp.test", *(f"{n}.corp.test" for n in "abcdefgh")]),
        "mute": service(["mute.corp.test"], response="2s"),
        "idle": service(["idle.corp.test"], idle="2s"),
        "many": service(["*.many.test"]),
    }
    return {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": services,
        "roles": {
            "agent": {"services": list(services)},
            "watched": {"services": "api", "limits": {"refusals": 3}},
        },
    }


class StressTest:
    def __init__(self, stack: ExitStack, gateway: Gateway, origin: ScriptedOrigin) -> None:
        self.gateway, self.origin, self._stack = gateway, origin, stack
        self.suspect, self.bystander = self.sandbox("suspect"), self.sandbox("bystander")
        self._rounds, self._changed = 0, threading.Condition()
        self._over, self._goal = False, 0

    def sandbox(self, name: str, role: str = "agent") -> Caller:
        created = self.gateway.api("POST", "/v1/sandboxes", {"role": role, "name": name})
        return Caller(self.gateway, created["token"])

    def connect(self, version: str, host: str = HOST, narrow: bool = False) -> Connection:
        """Opens a connection as the suspect sandbox, which lasts until the test ends."""
        return self._stack.enter_context(closing(self.suspect.connect(version, host, narrow)))

    @contextmanager
    def watch(self, growth: int) -> Iterator[None]:
        """Throughout, the bystander is served and private memory grows by under `growth` bytes."""
        with closing(self.bystander.connect("h2")) as lasting, ThreadPoolExecutor(1) as pool:
            stream = lasting.read_headers(lasting.start("/stream/bystander"))
            self._work = pool.submit(self._keep_calling)
            self._work.add_done_callback(lambda _: self._count_round())
            try:
                self.others_are_served()
                before = self.gateway.memory()["RssAnon"]
                yield
                self.others_are_served()
            finally:
                self._over = True
            self._work.result()
            self.origin.release("bystander")
            assert (lasting.finish(stream).outcome, stream.body) == ("200", 2 * EVENT)
        # The kernel records only the total peak. File-backed pages stay once they are read.
        memory = self.gateway.memory()
        grown = memory["VmHWM"] - memory["RssFile"] - memory["RssShmem"] - before
        print(f"private memory grew by {grown / MIB:.1f} MiB of {growth / MIB:.0f} allowed")
        assert grown < growth

    def others_are_served(self) -> None:
        """Waits for a whole round of the bystander's requests, from now."""
        with self._changed:
            self._goal = self._rounds + 2
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._rounds >= self._goal or self._work.done())
        if self._work.done():
            self._work.result()

    def origin_is_held_back(self) -> None:
        """Waits until the origin sends no more than what the bystander asks for."""
        calm = 0
        while calm < 3:
            before = self.origin.sent
            time.sleep(0.05)
            self.others_are_served()
            calm = calm + 1 if self.origin.sent - before < 8192 else 0

    def _keep_calling(self) -> None:
        with ExitStack() as stack:
            kept = [stack.enter_context(closing(self.bystander.connect(v))) for v in VERSIONS]
            while not self._over:
                responses = [connection.fetch("/json/bystander", b"{}") for connection in kept]
                responses += [self.bystander.fetch(v, "/ok/bystander") for v in VERSIONS]
                outcomes = [response.outcome for response in responses]
                assert outcomes == ["200"] * 4, f"the bystander got {responses}"
                self._count_round()
                with self._changed:
                    self._changed.wait_for(lambda: self._rounds < self._goal, timeout=0.1)

    def _count_round(self) -> None:
        with self._changed:
            self._rounds += 1
            self._changed.notify_all()
