"""Fixtures. Whatever they start is stopped when the test ends, last started first."""

import json
import os
import resource
import ssl
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

pytest.register_assert_rewrite("harness")

from harness.gateway import Gateway
from harness.git import AUTHOR, git_backend
from harness.keys import basic, new_key
from harness.kubernetes import Kubernetes
from harness.origin import Origin, Request, Response, json_response
from harness.pki import Certificate, make_ca
from harness.process import run
from harness.scripted import ScriptedOrigin
from harness.stress import MIB, StressTest, stress_policy
from harness.tls import TidySocket
from harness.user import User
from harness.vault import Vault

ssl.SSLContext.sslsocket_class = TidySocket


def pytest_sessionstart() -> None:
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if [link["ifname"] for link in links if link] != ["lo"]:
        raise pytest.UsageError("these tests need a network of loopback alone: use scripts/e2e")


@pytest.fixture
def stack() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def origin_ca(tmp_path_factory: pytest.TempPathFactory) -> Certificate:
    """Signs the origins' certificates. Gateways trust it and clients do not."""
    return make_ca(tmp_path_factory.mktemp("pki"), "/CN=Test origins")


@pytest.fixture
def key() -> str:
    return new_key()


@pytest.fixture
def start_origin(stack: ExitStack, origin_ca: Certificate) -> Callable[..., Origin]:
    """Takes the arguments of `Origin` after `ca`."""
    return lambda *args, **options: stack.enter_context(Origin(origin_ca, *args, **options))


@pytest.fixture
def start_gateway(stack: ExitStack, tmp_path: Path) -> Callable[..., Gateway]:
    """Takes the arguments of `Gateway` after `folder`."""
    return lambda *args, **options: stack.enter_context(Gateway(tmp_path, *args, **options))


@pytest.fixture
def serve(start_gateway: Callable[..., Gateway], key: str) -> Callable[..., Gateway]:
    """Starts a gateway with one service, `api`, whose secret is `key`."""

    def serve(service: dict[str, object], **options: Any) -> Gateway:
        policy = {
            "secrets": {"key": {"env": "REAL_KEY"}},
            "services": {"api": {"secret": "key", **service}},
        }
        return start_gateway(policy, {"REAL_KEY": key}, **options)

    return serve


@dataclass(frozen=True)
class Api:
    origin: Origin
    service: dict[str, object]


@pytest.fixture
def api(start_origin: Callable[..., Origin], key: str) -> Api:
    """An API at api.corp.test that wants `key` and echoes it, and a service block for it."""

    def echo(request: Request) -> Response:
        return json_response({"ok": True, "echo": request.headers["Authorization"]})

    origin = start_origin(["api.corp.test"], echo, [f"Bearer {key}"])
    service: dict[str, object] = {
        "hosts": ["api.corp.test"],
        "inject": "bearer",
        "placeholder": {"env": "API_KEY"},
        "upstream": origin.upstream,
        "allow": ["GET|POST /v1/**"],
        "deny": [{"name": "no-admin", "request": "ANY /v1/admin", "message": "Admins only"}],
    }
    return Api(origin, service)


@pytest.fixture
def remote(tmp_path: Path) -> Callable[..., str]:
    """Runs git in the repository behind GITHUB_URL, which starts with one commit."""
    seed = tmp_path / "seed"
    seed.mkdir()
    (seed / "README").write_text("hello\n")
    bare = tmp_path / "repositories/acme/app.git"
    run("git", "init", "--initial-branch", "main", home=seed)
    run("git", "add", "README", home=seed)
    run("git", *AUTHOR, "commit", "-m", "Start", home=seed)
    run("git", "clone", "--bare", ".", bare, home=seed)
    return lambda *args: run("git", "-C", bare, *args, home=seed)


@pytest.fixture
def git_host(
    remote: Callable[..., str], start_origin: Callable[..., Origin], tmp_path: Path, key: str
) -> Origin:
    """An origin at github.com that serves the repository of `remote` and requires `key`."""
    backend = git_backend(tmp_path / "repositories")
    return start_origin(["github.com"], backend, [basic("x-access-token", key)])


@pytest.fixture
def start_stress(
    stack: ExitStack, origin_ca: Certificate, start_gateway: Callable[..., Gateway], key: str
) -> Callable[..., StressTest]:
    """Starts an origin of this HTTP version, and a gateway that dies if it allocates past `cap`."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 8192), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)

    def start_stress(
        version: str, *flags: str, cap: int = 192 * MIB, files: int = 8192
    ) -> StressTest:
        origin = stack.enter_context(ScriptedOrigin(origin_ca, version, {f"Bearer {key}"}))
        # Each thread's stack counts against the cap.
        flags += ("--threads=2", "--drain-timeout=1s")
        within = ["prlimit", f"--data={cap}", f"--nofile={files}", "--core=0"]
        gateway = start_gateway(stress_policy(origin), {"REAL_KEY": key}, flags, within)
        return StressTest(stack, gateway, origin)

    return start_stress


@pytest.fixture
def user(key: str) -> Iterator[User]:
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        yield User(Path(root), key)


@pytest.fixture
def vault(stack: ExitStack, tmp_path: Path) -> Vault:
    return stack.enter_context(Vault(tmp_path))


@pytest.fixture(scope="session")
def kubernetes(
    tmp_path_factory: pytest.TempPathFactory, origin_ca: Certificate
) -> Iterator[Kubernetes]:
    """Slow to start, so it lasts for the whole run."""
    with Kubernetes(tmp_path_factory.mktemp("cluster"), origin_ca) as cluster:
        yield cluster
