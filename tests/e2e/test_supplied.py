"""Each user's own token, given when the sandbox is created: two users on two replicas."""

import base64
import json
import os
import sqlite3
import urllib.error
from contextlib import closing

import pytest

from harness.agent import Agent, manage
from harness.gateway import Gateway
from harness.keys import assert_no_key, new_key
from harness.oauth2 import Provider, records, token_endpoint
from harness.origin import Response
from harness.pki import make_ca
from harness.process import Process, wait_for
from harness.valkey import Valkey

LEASE_KEY = "one lease key for all the replicas of these tests"


class Fleet:
    """Replicas in front of an API that shows each caller every token that it has seen."""

    def __init__(self, stack, folder, start_origin):
        self.origin = start_origin(["api.corp.test"], self._all_tokens, [])
        api = {"hosts": "api.corp.test", "upstream": self.origin.upstream, "secret": "user"}
        self.policy = {
            "secrets": {"user": {"supplied": True}},
            "services": {"api": api | {"allow": "GET|POST /items", "leak_guard": "refuse"}},
            "roles": {"agent": {"services": "api"}},
        }
        self.env = {}
        self.valkey = stack.enter_context(Valkey(folder))
        ca = make_ca(folder, "/CN=Fleet")
        self._flags = ["--store", self.valkey.url, "--ca-cert", ca.cert, "--ca-key", ca.key]
        self._stack, self._folder = stack, folder

    def _all_tokens(self, _):
        return Response(" ".join(sorted(set(self.tokens()))).encode())

    def tokens(self):
        return [request.headers["Authorization"].split()[1] for request in self.origin.seen]

    def derive(self, oauth2):
        """Makes the service send an access token that is made from the supplied value."""
        self.policy["secrets"]["access"] = oauth2
        self.policy["services"]["api"]["secret"] = "access"

    def start(self, lease_key=LEASE_KEY):
        install = 'mkdir -m 700 state; echo "$0" > state/lease-key; exec "$@"'
        within = ["sh", "-ec", install, lease_key]
        gateway = Gateway(self._folder, self.policy, self.env, self._flags, within)
        return self._stack.enter_context(gateway)


@pytest.fixture
def fleet(stack, tmp_path, start_origin):
    return Fleet(stack, tmp_path, start_origin)


def create(gateway, name, value=None, **more):
    """Returns the sandbox's token."""
    secrets = {"secrets": {"user": value}} if value else {}
    body = {"role": "agent", "name": name, **secrets, **more}
    return gateway.api("POST", "/v1/sandboxes", body)["token"]


def create_command(gateway, *args):
    argv = [os.environ["KEYSTILE_BIN"], "sandbox", "create", "--role=agent", "--json", *args]
    argv += ["--state-dir", gateway.state, "--admin", gateway.admin]
    return Process(argv, gateway.home)


def call(gateway, token, body=None):
    with closing(Agent(gateway, token).connect()) as connection:
        connection.request("POST" if body else "GET", "/items", body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def assert_all_masked(gateway, token, count):
    status, text = call(gateway, token)
    assert (status, [set(word) for word in text.split()]) == (200, [{"*"}] * count)


def copied(gateway, kind):
    """The records of a kind in the state folder's copy of the store."""
    [file] = wait_for(lambda: list(gateway.state.glob("store-copy*.db")), "the first copy")
    with closing(sqlite3.connect(file)) as copy:
        query = "SELECT value FROM records WHERE kind = ? AND value IS NOT NULL"
        return copy.execute(query, [kind]).fetchall()


def test_two_users_on_two_replicas(fleet, tmp_path):
    first, second = fleet.start(), fleet.start()
    alice_key, bob_key = new_key(), new_key()
    fleet.origin.accepted = {f"Bearer {alice_key}", f"Bearer {bob_key}"}
    (file := tmp_path / "alice.txt").write_text(f"{alice_key}\r\n", encoding="utf-16")
    from_file = create_command(first, "--name=alice", f"--secret=user={file}").finish()
    from_input = create_command(second, "--name=bob", "--secret=user=-")
    from_input.send(bob_key)
    alice, bob = (json.loads(it.finish().stdout)["token"] for it in [from_file, from_input])

    # The second replica has never served Alice when the origin shows it her token.
    assert_all_masked(first, alice, 1)
    assert_all_masked(second, bob, 2)
    assert_all_masked(second, alice, 2)
    assert_all_masked(first, bob, 2)
    assert fleet.tokens() == [alice_key, bob_key] * 2

    pages = ["/v1/sandboxes", "/v1/sandboxes/alice", "/v1/secrets"]
    shown = [json.dumps(first.api("GET", page)) for page in pages]
    stored = [path.read_text(errors="replace") for path in first.state.iterdir() if path.is_file()]
    stored += [path.read_text(errors="replace") for path in fleet.valkey.data.iterdir()]
    assert_no_key("".join([*shown, *stored, from_file.stdout, first.get("/metrics")]))

    first.process.stop()
    second.process.stop()
    restarted = fleet.start()
    assert_all_masked(restarted, bob, 2)
    assert fleet.tokens()[-1] == bob_key

    restarted.api("DELETE", "/v1/sandboxes/alice")
    wait_for(lambda: records(fleet.valkey, "supplied").count("sealed") == 1, "her value to go")
    assert_all_masked(restarted, bob, 2)


def test_a_value_does_not_decrypt_for_another_sandbox(fleet, key):
    gateway = fleet.start()
    create(gateway, "alice", key)
    mallory = create(gateway, "mallory")
    ids = {it["name"]: it["id"] for it in manage(gateway, "sandbox", "list")}
    table = "keystile:records:supplied"
    fleet.valkey.cli("HSET", table, ids["mallory"], fleet.valkey.cli("HGET", table, ids["alice"]))
    fleet.valkey.cli("ZADD", "keystile:changes:supplied", "1", ids["mallory"])

    assert Agent(fleet.start(), mallory).get("/items") == "secret_unavailable"
    assert fleet.origin.seen == []


def test_a_sandbox_without_its_value_is_refused_alone(fleet, key):
    fleet.origin.accepted = {f"Bearer {key}"}
    gateway = fleet.start()
    without, alice = create(gateway, "without"), create(gateway, "alice", key)

    status, text = call(gateway, without)

    assert status == 403
    assert all(part in text for part in ["secret_missing", "`user`", "Do not retry"])
    assert_all_masked(gateway, alice, 1)
    assert gateway.metric("leases_failing") == 0


def test_a_supplied_value_does_not_stop_the_requests_of_others(fleet, key):
    commit = "9fceb02d0ae598e95dc970b74767f19372d61af8"
    fleet.origin.accepted = {f"Bearer {key}"}
    gateway = fleet.start()
    create(gateway, "odd", commit)

    assert call(gateway, create(gateway, "alice", key), f"revert {commit}")[0] == 200


def test_a_word_inside_a_supplied_value_is_not_masked_for_others(fleet):
    login = base64.b64encode(b"alice@example.com:true").decode()
    fleet.origin.accepted = {f"Bearer {login}"}
    gateway = fleet.start()
    assert_all_masked(gateway, create(gateway, "alice", login), 1)

    fleet.origin.accepted = {f"Bearer {(other := 'true-' + new_key())}"}
    bob = create(gateway, "bob", other)
    assert_all_masked(gateway, bob, 2)
    with closing(Agent(gateway, bob).connect()) as connection:
        connection.request("GET", "/true")
        connection.getresponse().read()
    assert gateway.audit("request")[-1]["path"] == "/true"


def test_bad_values_get_clear_errors_and_create_nothing(fleet, tmp_path, key):
    gateway = fleet.start()
    for secrets, error in [
        ({"other": key}, "the policy has `user`"),
        ({key: "user"}, "the policy has `user`"),
        (key, "an object with a string"),
        ({"user": None}, "an object with a string"),
        ({"user": " "}, "it is empty"),
        ({"user": "true"}, "shorter than 16"),
        ({"user": "application/json"}, "ordinary text"),
        ({"user": f"Bearer {key}"}, "without a scheme"),
        ({"user": key * 300}, "longer than 8 KiB"),
    ]:
        with pytest.raises(urllib.error.HTTPError) as refused:
            gateway.api("POST", "/v1/sandboxes", {"role": "agent", "secrets": secrets})
        with refused.value as response:
            text = response.read().decode()
            assert (response.code, error in text) == (400, True)
        assert_no_key(text)
    (file := tmp_path / "key.txt").write_text(key)
    for args, error in [
        ([key], "takes NAME=FILE"),
        ([f"user={key}"], "never the value itself"),
        (["user=/dev/zero"], "larger than the limit"),
        (["user=-"], "it is empty"),
        (["user=-", "other=-"], "only one"),
        ([f"user={file}"] * 2, "twice"),
    ]:
        command = create_command(gateway, *(f"--secret={arg}" for arg in args)).finish(False)
        assert (command.status, error in command.stderr) == (2, True), command
        assert_no_key(command.stdout + command.stderr)

    assert manage(gateway, "sandbox", "list") == []


def test_replicas_with_different_lease_keys_take_no_value(fleet, key):
    first, _ = fleet.start(), fleet.start(LEASE_KEY.upper())

    with pytest.raises(urllib.error.HTTPError) as refused:
        create(first, "alice", key)

    with refused.value as response:
        assert "the same `lease-key`" in response.read().decode()
    assert manage(first, "sandbox", "list") == []
    wait_for(lambda: not records(fleet.valkey, "supplied"), "the value to go")


def test_each_user_s_refresh_token_rotates_and_goes_with_the_sandbox(stack, tmp_path, fleet):
    fleet.origin.accepted = provider = Provider(stack, tmp_path, ttl=3600)
    oauth2 = provider.settings | {"client_secret": "client", "refresh_token": "user"}
    fleet.derive({"oauth2": oauth2, "ttl": "2s"})
    fleet.policy["secrets"]["client"] = {"env": "CLIENT"}
    fleet.env["CLIENT"] = provider.secret
    first, second = fleet.start(), fleet.start()
    alice, twin = (create(first, it, provider.refresh_tokens["alice"]) for it in ["alice", "twin"])
    bob = create(second, "bob", provider.refresh_tokens["bob"], ttl="6s")

    def user_of(gateway, token):
        status, text = call(gateway, token)
        assert (status, set(text) - {" "}) == (200, {"*"})
        return provider.introspect(fleet.tokens()[-1])["sub"]

    # The second replica masks Alice's access tokens without having served her.
    assert [user_of(first, alice), user_of(second, bob)] == ["alice", "bob"]
    assert [user_of(second, twin), user_of(first, bob)] == ["alice", "bob"]
    wait_for(lambda: len(copied(first, "refresh_token")) == 2, "both rotated tokens")

    # Bob's sandbox expires. Alice's grant lasts while one of her sandboxes does.
    first.api("DELETE", "/v1/sandboxes/alice")
    wait_for(lambda: records(fleet.valkey, "supplied").count("sealed") == 1, "two values to go")
    refreshes = provider.refreshes
    wait_for(lambda: provider.refreshes > refreshes, "another refresh")
    assert user_of(first, twin) == "alice"
    second.api("DELETE", "/v1/sandboxes/twin")

    kinds = ["supplied", "refresh_token", "access_token"]
    wait_for(lambda: not any(records(fleet.valkey, it) for it in kinds), "every record to go")
    copies = [(gateway, kind) for gateway in [first, second] for kind in kinds]
    wait_for(lambda: not any(copied(*it) for it in copies), "the local copies to go")
    assert provider.refusals == 0


def test_a_subject_token_is_exchanged_for_its_own_sandbox(
    fleet, origin_ca, start_origin, start_gateway, key
):
    forms, subjects = [], [new_key(), new_key()]
    url = token_endpoint(start_origin, key, forms.append)
    oauth2 = {"token_url": url, "token_exchange": {"subject_token": "user"}}
    fleet.derive({"oauth2": oauth2 | {"ca_file": str(origin_ca.cert)}})
    fleet.origin.accepted = {f"Bearer {key}"}
    gateway = start_gateway(fleet.policy)

    for number, subject in enumerate(subjects):
        assert_all_masked(gateway, create(gateway, f"user-{number}", subject), 1)

    assert Agent(gateway, create(gateway, "without")).get("/items") == "secret_missing"
    assert [form["subject_token"] for form in forms] == subjects
    assert "skipped: its value is given when" in gateway.command("check", "--live")
