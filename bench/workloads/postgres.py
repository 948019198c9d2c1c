"""CPU per pgbench transaction, beside PgBouncer. Both reach PostgreSQL over TLS."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness import HOST, LOOPBACK, SECRET, Failure
from harness.machine import LOAD_CORE, PROXY_CORE
from harness.peers import KEYSTILE
from harness.server import PORTS, START_SECONDS, Command, Server, configure, serve
from harness.testbed import TURNS, Testbed
from report.results import Row, beside_peers

CLIENTS = 32
PGBOUNCER = "pgbouncer"
# Neither server runs as root.
NOBODY = 65534
UNPRIVILEGED = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
BECOME = UNPRIVILEGED if os.geteuid() == 0 else []
ACCESS = "host all postgres 127.0.0.1/32 trust\nhostssl all bench 127.0.0.1/32 scram-sha-256\n"


@dataclass(frozen=True)
class Load:
    title: str
    clients: int
    flags: tuple[str, ...]
    at_most: float | None = None


LOADS = [
    Load("CPU per pgbench transaction, µs", CLIENTS, (), at_most=1.5),
    Load("The same with prepared statements, µs", CLIENTS, ("--protocol=prepared",)),
    Load("CPU per transaction of one SELECT, µs", CLIENTS, ("--select-only",)),
    Load("CPU per pgbench transaction with one client, µs", 1, ()),
]


def transactions(testbed: Testbed) -> list[Row]:
    samples: list[dict[str, list[float]]] = [{KEYSTILE: [], PGBOUNCER: []} for _ in LOADS]
    # A turn is counted in transactions, and is long enough to dwarf its logins.
    count, turns = int(1000 * testbed.settings.seconds), testbed.settings.scaled(TURNS)
    with database(testbed) as server_port:
        for _ in range(testbed.settings.runs):
            with ExitStack() as stack:
                proxies = {
                    KEYSTILE: stack.enter_context(keystile(testbed, server_port)),
                    PGBOUNCER: stack.enter_context(pgbouncer(testbed, server_port)),
                }
                for load, costs in zip(LOADS, samples, strict=True):
                    for name, (proxy, port) in list(proxies.items()) * turns:
                        costs[name].append(cost(proxy, port, load, count))
                log = (proxies[KEYSTILE][0].folder / "requests.log").read_text()
                if log.count('"event":"statement"') < len(LOADS) * turns * count:
                    raise Failure("Keystile did not record the statements")
    rows = [
        beside_peers(load.title, costs, load.at_most, of=(PGBOUNCER,), charted=False)
        for load, costs in zip(LOADS, samples, strict=True)
    ]
    return [replace(row, table="postgres") for row in rows]


def cost(proxy: Server, port: int, load: Load, count: int) -> float:
    """Microseconds for a transaction. The cost of the logins is taken off."""
    each = -(-count // load.clients)

    def spend(transactions: int) -> float:
        before = proxy.cpu()
        flags = [f"--client={load.clients}", f"--transactions={transactions}", *load.flags]
        said = client("pgbench", port, "bench", "--no-vacuum", *flags)
        if not re.search(rf"actually processed: {transactions * load.clients}/", said):
            raise Failure(f"pgbench lost transactions:\n{said}")
        return proxy.cpu() - before

    spend(1)  # Fills PgBouncer's pool.
    logins = spend(1)
    return (spend(each + 1) - logins) / (each * load.clients) * 1e6


def program(name: str) -> Path:
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if not found:
        raise Failure(f"there is no {name} in /usr/lib/postgresql")
    return found[-1]


def client(name: str, port: int, user: str, *flags: str) -> str:
    env = {"PGHOST": LOOPBACK, "PGPORT": str(port), "PGUSER": user, "PGDATABASE": user}
    env |= {"PGPASSWORD": SECRET, "PGSSLMODE": "require" if "--initialize" in flags else "disable"}
    done = subprocess.run(
        [program(name), *flags], env=env, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise Failure(f"{name} failed:\n{done.stderr[-1500:]}")
    return done.stdout


def own_folder(testbed: Testbed, port: int) -> Path:
    folder = testbed.folder / str(port)
    folder.mkdir()
    if BECOME:
        os.chown(folder, NOBODY, NOBODY)
    return folder


def wait_until_ready(port: int) -> None:
    """The server listens a moment before it takes logins."""
    probe = [str(program("pg_isready")), "--quiet", f"--host={LOOPBACK}", f"--port={port}"]
    deadline = time.monotonic() + START_SECONDS
    while subprocess.run([*probe, "--username=postgres"], check=False).returncode:
        if time.monotonic() > deadline:
            raise Failure("PostgreSQL did not start")


@contextmanager
def database(testbed: Testbed) -> Iterator[int]:
    port = next(PORTS)
    folder = own_folder(testbed, port)
    initdb = [*BECOME, str(program("initdb")), "--no-sync", "--username=postgres", "data"]
    subprocess.run(initdb, cwd=folder, check=True, capture_output=True)
    (folder / "data/pg_hba.conf").write_text(ACCESS)
    leaf = Path(shutil.copy(testbed.origin_authority.leaf, folder))
    leaf.chmod(0o600)
    os.chown(leaf, folder.stat().st_uid, folder.stat().st_gid)
    settings = {"port": port, "listen_addresses": LOOPBACK, "unix_socket_directories": ""}
    settings |= {"ssl": "on", "ssl_cert_file": leaf, "ssl_key_file": leaf}
    settings |= {"fsync": "off", "synchronous_commit": "off", "max_connections": 200}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with serve(
        Command([*BECOME, program("postgres"), "-D", "data", *flags]), port, LOAD_CORE, folder
    ):
        wait_until_ready(port)
        setup = [
            f"create role bench login password '{SECRET}'",
            "create database bench owner bench",
        ]
        client("psql", port, "postgres", *(f"--command={command}" for command in setup))
        # A branch for each client would take long to fill, and ten keep them from queueing for one.
        client("pgbench", port, "bench", "--initialize", f"--scale={testbed.settings.scaled(10)}")
        yield port
    shutil.rmtree(folder)


@contextmanager
def keystile(testbed: Testbed, server_port: int) -> Iterator[tuple[Server, int]]:
    port, job = next(PORTS), testbed.job(server_port)
    service = job.service(HOST, [], postgres={"databases": ["bench"], "user": "bench"})
    del service["allow"]
    policy: dict[str, object] = {"secrets": {"key": {"env": "KEY"}}, "services": {"db": service}}
    job = replace(job, policy=policy, env={"KEYSTILE_POSTGRES_LISTEN": f"{LOOPBACK}:{port}"})
    with testbed.start(KEYSTILE, job) as proxy:
        yield proxy.server, port


@contextmanager
def pgbouncer(testbed: Testbed, server_port: int) -> Iterator[tuple[Server, int]]:
    port, trust = next(PORTS), testbed.origin_authority.cert
    folder = own_folder(testbed, port)
    values = {"port": port, "server_port": server_port, "trust": trust, "secret": SECRET}
    command = Command([*BECOME, PGBOUNCER, configure("pgbouncer.ini", folder, **values)])
    with serve(command, port, PROXY_CORE, folder) as server:
        yield server, port
