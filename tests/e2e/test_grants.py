"""One OAuth2 grant, shared by replicas on Valkey and by processes on one state folder."""

import base64
import hashlib
import hmac
import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from harness.agent import Agent, manage
from harness.gateway import Gateway
from harness.keys import assert_no_key
from harness.oauth2 import GitHubProvider, Provider, records
from harness.origin import Response
from harness.pki import make_ca
from harness.process import Process, free_port, run, wait_for
from harness.valkey import Valkey


class Neighbour(Gateway):
    """Another process with the policy and the state folder of `first`."""

    def __init__(self, first, env):
        self.home, self.state = first.home, first.state
        self._audit_log = self.home / f"audit-{free_port()}.jsonl"
        argv = [os.environ["KEYSTILE_BIN"], "serve", "--state-dir", self.state]
        argv += ["--policy=keystile.yaml"]
        argv += ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--audit-log", self._audit_log]
        self.process = Process(argv, self.home, env)


class Fleet:
    """Replicas on one Valkey, in front of an API that takes the provider's tokens."""

    def __init__(self, stack, folder, start_origin, provider, secret={}, roles={}):
        self.provider, self.last_token = provider, b""
        self.origin = start_origin(["api.corp.test"], self._echo, [])
        self.origin.accepted = provider
        oauth2 = provider.settings | {"client_secret": "client", "refresh_token": "seed"}
        api = {"hosts": "api.corp.test", "upstream": self.origin.upstream, "secret": "token"}
        self.policy = {
            "secrets": {
                "token": {"oauth2": oauth2, **secret},
                "client": {"env": "CLIENT"},
                "seed": {"env": "SEED"},
            },
            "services": {"api": api | {"allow": "GET|POST /items"}},
            **roles,
        }
        self.env = {"CLIENT": provider.secret, "SEED": provider.refresh_token}
        self.valkey = stack.enter_context(Valkey(folder))
        ca = make_ca(folder, "/CN=Fleet")
        self._flags = ["--store", self.valkey.url, "--ca-cert", ca.cert, "--ca-key", ca.key]
        self._stack, self._folder = stack, folder

    def _echo(self, request):
        self.last_token = request.headers["Authorization"].encode()
        return Response(self.last_token)

    def gateway(self):
        return Gateway(self._folder, self.policy, self.env, self._flags)

    def start(self):
        return self._stack.enter_context(self.gateway())


@pytest.fixture
def github(start_origin):
    return GitHubProvider(start_origin, ttl=3)


@pytest.fixture
def fleet(stack, tmp_path, start_origin):
    return lambda *args, **options: Fleet(stack, tmp_path, start_origin, *args, **options)


@contextmanager
def load(agents):
    """Four clients for each agent send GETs and uploads. Every request must succeed, masked."""
    done = threading.Event()

    def client(agent, body):
        statuses = Counter()
        with closing(agent.connect()) as connection:
            while not done.wait(0.005):
                connection.request("POST" if body else "GET", "/items", body)
                response = connection.getresponse()
                echo = response.read().decode()
                assert_no_key(echo)
                statuses[response.status, set(echo.removeprefix("Bearer ")) == {"*"}] += 1
        return statuses

    with ThreadPoolExecutor(4 * len(agents)) as pool:
        bodies = [None, None, b"x" * 100, b"x" * 100_000]
        clients = [pool.submit(client, agent, body) for agent in agents for body in bodies]
        try:
            yield
        finally:
            done.set()
    for statuses in clients:
        assert list(statuses.result()) == [(200, True)]


def more_refreshes(provider, count):
    wanted = provider.refreshes + count
    wait_for(lambda: provider.refreshes >= wanted, f"{count} refreshes")


@pytest.mark.parametrize("kind", ["oidc-provider", "github"])
def test_two_replicas_under_load_lose_no_request(kind, stack, tmp_path, github, fleet):
    provider = github if kind == "github" else Provider(stack, tmp_path, ttl=5)
    fleet = fleet(provider, {"ttl": "2s"})
    replicas = [fleet.start(), fleet.start()]

    with load([Agent(gateway) for gateway in replicas]):
        more_refreshes(provider, 4)
        # One that comes and goes takes nothing from the others.
        with fleet.gateway() as third:
            assert Agent(third).get("/items") == "200"
        more_refreshes(provider, 2)

    assert (provider.refusals, fleet.origin.rejected) == (0, [])
    for gateway in replicas:
        assert "WARN" not in gateway.process.stderr
    access, refresh = (records(fleet.valkey, it) for it in ["access_token", "refresh_token"])
    assert access
    assert refresh
    stored = access + refresh
    assert fleet.last_token.split()[1].decode() not in stored
    assert_no_key(stored)


def test_sandboxes_with_a_lease_each_share_the_grant(github, fleet):
    fleet = fleet(github, {"per": "sandbox"}, {"roles": {"agent": {"services": "api"}}})
    first, second = fleet.start(), fleet.start()

    def agent(gateway, name):
        created = manage(gateway, "sandbox", "create", "--role=agent", "--name", name)
        return Agent(gateway, created["token"])

    with load([agent(first, "a"), agent(first, "b"), agent(second, "c")]):
        assert agent(second, "brief").get("/items") == "200"
        second.command("sandbox", "revoke", "brief", "--admin", second.admin)
        more_refreshes(github, 2)

    assert (github.refusals, fleet.origin.rejected) == (0, [])


def test_processes_on_one_state_folder_share_it_across_restarts(
    stack, github, fleet, start_gateway
):
    fleet = fleet(github)
    first = start_gateway(fleet.policy, fleet.env)
    second = stack.enter_context(Neighbour(first, fleet.env))

    with load([Agent(first), Agent(second)]):
        more_refreshes(github, 3)
    first.process.stop()
    second.process.stop()

    assert Agent(stack.enter_context(Neighbour(first, fleet.env))).get("/items") == "200"
    assert (github.refusals, fleet.origin.rejected) == (0, [])


def test_a_replica_masks_a_token_that_it_has_never_sent(start_origin, fleet):
    github = GitHubProvider(start_origin, ttl=3600)
    fleet = fleet(github)
    # The same host shows the last token to anyone, on another port and with no key.
    page = start_origin(["api.corp.test"], lambda _: Response(fleet.last_token), ["1"], "X-Page")
    public = {"hosts": "api.corp.test:8443", "upstream": page.upstream, "allow": "GET /**"}
    fleet.policy["services"]["public"] = public
    busy, idle = fleet.start(), fleet.start()

    def shown_by(gateway):
        curl = ["curl", "-sSf", "-HX-Page: 1", "https://api.corp.test:8443/"]
        return gateway.sandbox().run(*curl).stdout

    assert Agent(busy).get("/items") == "200"

    masked = "Bearer " + "*" * len(github.access_token)
    assert shown_by(idle) == shown_by(fleet.start()) == masked
    assert github.refreshes == 1


def test_a_token_that_the_provider_ended_is_replaced_once_for_all(start_origin, fleet):
    github = GitHubProvider(start_origin, ttl=3600)
    fleet = fleet(github)
    agents = [Agent(fleet.start()), Agent(fleet.start())]
    assert [agent.get("/items") for agent in agents] == ["200"] * 2

    github.access_token = "ended"

    wait_for(lambda: [agent.get("/items") for agent in agents] == ["200"] * 2, "a new token")
    assert (github.refreshes, github.refusals) == (2, 0)


def test_the_old_token_is_sent_while_the_provider_is_down(start_origin, fleet):
    github = GitHubProvider(start_origin, ttl=12)
    fleet = fleet(github)
    replicas = [fleet.start(), fleet.start()]

    with load([Agent(gateway) for gateway in replicas]):
        wait_for(lambda: github.refreshes, "the first token")
        github.is_down = True
        wait_for(lambda: len(github.server.seen) >= 3, "two failed refreshes")
        github.is_down = False
        more_refreshes(github, 1)
        seen = len(fleet.origin.seen)
        wait_for(lambda: len(fleet.origin.seen) > seen + 50, "requests with the new token")

    assert any("answered 503" in gateway.process.stderr for gateway in replicas)


def test_a_killed_replica_does_not_hold_up_the_other(stack, github, fleet):
    fleet = fleet(github)
    doomed, survivor = fleet.gateway(), fleet.start()
    stack.callback(doomed.process.stop)
    doomed.__enter__()
    assert Agent(survivor).get("/items") == "200"

    doomed.process.signal(signal.SIGKILL)

    with load([Agent(survivor)]):
        more_refreshes(github, 2)


def test_a_refresh_token_that_the_first_release_stored_is_used(github, fleet):
    """The record's name and encryption, computed here from their description."""
    fleet = fleet(github)
    gateway = fleet.start()

    def derive(label):
        return hmac.digest(github.refresh_token.encode(), label, hashlib.sha256)

    github.latest = "rotated-before-the-upgrade"
    seal = """const [key, text] = process.argv.slice(1), nonce = crypto.randomBytes(12);
        const c = crypto.createCipheriv("aes-256-gcm", Buffer.from(key, "hex"), nonce);
        c.setAAD(Buffer.from("refresh_token"));
        const parts = [nonce, c.update(text), c.final(), c.getAuthTag()];
        console.log(Buffer.concat(parts).toString("hex"));"""
    sealed = run("node", "-e", seal, derive(b"cipher").hex(), github.latest, home=gateway.home)
    record = json.dumps(base64.b64encode(bytes.fromhex(sealed)).decode())
    fleet.valkey.cli("HSET", "keystile:records:refresh_token", derive(b"name refresh_token").hex(), f"1  {record}")

    assert Agent(gateway).get("/items") == "200"
    assert github.refusals == 0
