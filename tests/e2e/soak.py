"""Mixed traffic, reloads, lease rotation and sandbox churn on one gateway.

Exits 1 if a request fails, or if memory, descriptors or tasks grow. Start it with scripts/soak.
"""

import argparse
import itertools
import json
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from hashlib import sha256
from pathlib import Path

from harness.gateway import Gateway
from harness.keys import new_key
from harness.origin import Origin, Request, Response, json_response
from harness.pki import Certificate, make_ca
from harness.process import wait_for
from harness.scripted import EVENT, ScriptedOrigin
from harness.vault import Vault
from harness.wire import HOST, VERSIONS, Caller, ClientResponse, Refused

KIB = 1024
# Served in HTTP/2 with one lease for all, and in HTTP/1.1 with a lease for each sandbox.
SHARED, OWN = HOST, "own.corp.test"
LEASE_SECONDS, LOGIN_SECONDS = 15, 45
# How far the median of the last fifth may lie above that of the one before. Memory rises by design
# for the first five minutes, which is how long an ended lease stays masked.
SLACK = {"private KiB": 2048, "descriptors": 8, "tasks": 8}

# Yields the name of each completed step. A task that fails raises, and is restarted.
type Work = Callable[[], Iterator[str]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="at least 30 (default: 600)")
    seconds = parser.parse_args().seconds
    if seconds < 30:
        parser.error("--seconds must be at least 30")

    # As for Ctrl-C, so that the gateway and Vault are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="keystile-soak-"))
    print(f"Logs are in {folder}, which is kept if the soak fails.", flush=True)
    with ExitStack() as stack:
        soak = Soak(stack, folder)
        samples = soak.run(seconds)
        faults = soak.failures + growth(samples) + soak.finish()
    for what, count in sorted(soak.done.items()):
        print(f"{count:8} {what}")
    for fault, count in Counter(faults).most_common(20):
        print(f"FAILED ({count}x): {fault}")
    if faults:
        return 1
    print("Passed.")
    shutil.rmtree(folder)
    return 0


def growth(samples: list[dict[str, int]]) -> list[str]:
    fifth, faults = len(samples) // 5, []
    for name, slack in SLACK.items():
        values = [sample[name] for sample in samples]
        before = statistics.median_high(values[-2 * fifth : -fifth])
        after = statistics.median_high(values[-fifth:])
        print(f"{name}: {before} in the fourth fifth, {after} in the last, {max(values)} at most")
        if after > before + slack:
            faults.append(f"{name} grew from {before} to {after}")
    return faults


class Soak:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self.done: Counter[str] = Counter()
        self.failures: list[str] = []
        self._over, self._counting = threading.Event(), threading.Lock()
        ca = make_ca(folder, "/CN=Soak origins")
        self._live_keys: set[str] = set()
        env = start_vault(stack, folder, ca, self._live_keys)
        self._origins = {
            host: stack.enter_context(ScriptedOrigin(ca, version, self._live_keys))
            for host, version in [(SHARED, "h2"), (OWN, "http/1.1")]
        }
        self._gateway = Gateway(folder, self._policy(0), env, ["--audit-max-size=0"]).__enter__()
        stack.callback(self._gateway.process.stop)
        if not self._gateway.metric("tasks"):
            raise RuntimeError("this binary has no metric keystile_tasks")

    def run(self, seconds: int) -> list[dict[str, int]]:
        caller = self._sandbox("steady")
        paced: list[tuple[float, Work]] = [(3, self._reloads), (1, self._churn)]
        for version, host in itertools.product(VERSIONS, [SHARED, OWN]):
            paced += [(0.05, partial(kept_alive, caller, version, host))]
            paced += [(0.5, partial(short_lived, caller, version, host))]
            paced += [(0.2, partial(streams, caller, version, host))]
        workers = [threading.Thread(target=self._repeat, args=each, daemon=True) for each in paced]
        for worker in workers:
            worker.start()

        samples, began = [], time.monotonic()
        print(f"{'seconds':>8}", *(f"{name:>12}" for name in [*SLACK, "done", "failed"]))
        for number in range(1, 121):
            time.sleep(max(0, began + seconds * number / 120 - time.monotonic()))
            samples.append(self._sample())
            if number % 10 == 0:
                with self._counting:
                    row = [*samples[-1].values(), self.done.total(), len(self.failures)]
                print(f"{time.monotonic() - began:8.0f}", *(f"{n:12}" for n in row), flush=True)
        self._over.set()
        for worker in workers:
            worker.join()
        return samples

    def finish(self) -> list[str]:
        gateway = self._gateway
        wait_for(lambda: gateway.metric("connections") == 0, "every connection to be let go")
        # This checks that the gateway exits cleanly, and prints all of its output.
        with (gateway.home / "output").open("w") as output, redirect_stdout(output):
            gateway.__exit__()
        gateway.command("audit", "verify", gateway.home / "audit.jsonl")
        leases = Counter(record["secret"] for record in gateway.audit("lease", action="issued"))
        self.done.update({f"leases of {secret}": count for secret, count in leases.items()})
        checks = {
            "the shared lease never rotated": leases["shared"] < 2,
            "leases outlived the gateway": self._live_keys,
        }
        return [fault for fault, found in checks.items() if found]

    def _sample(self) -> dict[str, int]:
        gateway = self._gateway
        assert gateway.process.status is None, f"the gateway has ended:\n{gateway.process}"
        values = gateway.memory()["RssAnon"] // KIB, gateway.descriptors(), gateway.metric("tasks")
        return dict(zip(SLACK, map(int, values), strict=True))

    def _repeat(self, pause: float, work: Work) -> None:
        while not self._over.wait(pause):
            try:
                for what in work():
                    with self._counting:
                        self.done[what] += 1
                    if self._over.wait(pause):
                        return
            except Exception as error:  # noqa: BLE001
                self.failures.append(repr(error))

    def _reloads(self) -> Iterator[str]:
        file = self._gateway.home / "keystile.yaml"
        for number in itertools.count(1):
            text = json.dumps(self._policy(number)).encode()
            file.with_suffix(".new").write_bytes(text)
            file.with_suffix(".new").replace(file)
            self._gateway.process.signal(signal.SIGHUP)
            wait_for(lambda: sha256(text).hexdigest() in self._gateway.get("/metrics"), "a reload")
            yield "reloads"

    def _churn(self) -> Iterator[str]:
        for number in itertools.count():
            name, version = f"job-{time.monotonic_ns()}", VERSIONS[number % 2]
            caller = self._sandbox(name)
            expect(caller.fetch(version, "/ok", host=SHARED), "200")
            with closing(caller.connect(version, OWN)) as connection:
                stream = connection.read_headers(connection.start("/events/2000"))
                self._gateway.api("DELETE", f"/v1/sandboxes/{name}")
                if stream.status != 200:
                    expect(connection.finish(stream), "200")
                expect(connection.finish(stream), "broken")
            try:
                with caller.dial() as tcp:
                    caller.tunnel(tcp)
            except Refused:
                yield "sandboxes created, used, and revoked in mid-stream"
            else:
                raise AssertionError("a revoked sandbox logged in")

    def _sandbox(self, name: str) -> Caller:
        created = self._gateway.api("POST", "/v1/sandboxes", {"role": "agent", "name": name})
        return Caller(self._gateway, created["token"])

    def _policy(self, number: int) -> dict[str, object]:
        """Each reload adds a rule. Every fifth changes upstream settings, and so the pools."""
        deny = ["ANY /admin", {"request": f"POST /json/{{a,{number}}}", "json": {"/admin": True}}]
        timeouts = {"idle": f"{600 + number // 5}s"}
        services = {
            secret: {
                "hosts": host,
                "secret": secret,
                "upstream": self._origins[host].upstream | {"timeouts": timeouts},
                "allow": "GET|POST /**",
                "deny": deny,
            }
            for host, secret in [(SHARED, "shared"), (OWN, "own")]
        }
        lease = {"vault": {"path": "nomad/creds/agent", "field": "secret_id"}}
        secrets = {"shared": lease, "own": lease | {"per": "sandbox"}, "login": {"env": "LOGIN"}}
        return {
            "vault": {"auth": {"approle": {"role_id": "gateway", "secret_id": "login"}}},
            "secrets": secrets,
            "services": services,
            "roles": {"agent": {"services": list(services), "limits": {"concurrent": 100}}},
        }


def kept_alive(caller: Caller, version: str, host: str) -> Iterator[str]:
    with closing(caller.connect(version, host)) as connection:
        while True:
            for _ in range(30):
                expect(connection.fetch("/ok"), "200", b"0")
                yield f"small requests in {version}"
            expect(connection.fetch("/json/a", b'{"admin":false}'), "200", b"15")
            yield "bodies read for a verdict"
            expect(connection.fetch("/admin"), "denied")
            yield "refusals"
            expect(connection.fetch("/ok", bytes(256 * KIB)), "200", b"%d" % (256 * KIB))
            yield "uploads"
            expect(response := connection.fetch(f"/bytes/{512 * KIB}"), "200")
            assert response.size == 512 * KIB, f"a download had {response.size} bytes"
            yield "downloads"


def short_lived(caller: Caller, version: str, host: str) -> Iterator[str]:
    for number in itertools.cycle(range(10)):
        expect(caller.fetch(version, "/ok", host=host), "200", b"0")
        yield f"new connections in {version}"
        expect(caller.fetch(version, "/ok", host=f"{number}.unlisted.test"), "no_rule")
        yield "refusals"


def streams(caller: Caller, version: str, host: str) -> Iterator[str]:
    while True:
        expect(caller.fetch(version, "/events/40", host=host), "200", 40 * EVENT)
        yield "event streams"
        with closing(caller.connect(version, host)) as connection:
            response = connection.read_headers(connection.start("/events/40"))
            assert response.status == 200, f"a stream began with {response}"
        yield "event streams left by their client"


def expect(response: ClientResponse, outcome: str, body: bytes | None = None) -> None:
    got = f"{response.outcome}, status {response.status}, {response.body[:200]!r}"
    assert response.outcome == outcome and body in (None, response.body), f"not {outcome} but {got}"


def start_vault(stack: ExitStack, folder: Path, ca: Certificate, live: set[str]) -> dict[str, str]:
    """Starts Vault, whose Nomad engine keeps leased keys in `live`. Returns login variables."""
    keys: dict[str, str] = {}
    numbers = itertools.count()

    def nomad(request: Request) -> Response:
        if request.method == "DELETE":
            live.discard(f"Bearer {keys[request.target.rpartition('/')[2]]}")
            return Response()
        keys[accessor := str(next(numbers))] = new_key()
        live.add(f"Bearer {keys[accessor]}")
        return json_response({"AccessorID": accessor, "SecretID": keys[accessor]})

    server = stack.enter_context(Origin(ca, ["127.0.0.1"], nomad, ["admin"], "X-Nomad-Token"))
    vault = stack.enter_context(Vault(folder))
    access = {"address": f"https://{server.upstream['address']}", "token": "admin"}
    vault.write("sys/mounts/nomad", {"type": "nomad"})
    vault.write("nomad/config/access", access | {"ca_cert": ca.cert.read_text()})
    vault.write("nomad/config/lease", {"ttl": LEASE_SECONDS, "max_ttl": LEASE_SECONDS})
    vault.write("nomad/role/agent", {"policies": "agent"})
    rights = {"nomad/creds/agent": ["read"], "sys/leases/revoke": ["update"]}
    rules = {"path": {path: {"capabilities": each} for path, each in rights.items()}}
    vault.write("sys/policies/acl/gateway", {"policy": json.dumps(rules)})
    vault.write("sys/auth/approle", {"type": "approle"})
    life = {"token_ttl": LOGIN_SECONDS, "token_max_ttl": LOGIN_SECONDS}
    vault.write(
        "auth/approle/role/gateway", {"role_id": "gateway", "token_policies": "gateway", **life}
    )
    vault.write("auth/approle/role/gateway/custom-secret-id", {"secret_id": (login := new_key())})
    return {"VAULT_ADDR": vault.url, "LOGIN": login}


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        sys.exit(1 if isinstance(error, AssertionError) else 2)
