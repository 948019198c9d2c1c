"""`serve --postgres-listen` with a real PostgreSQL, whose users a real Vault makes."""

import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import yaml

from harness.agent import manage
from harness.postgres import HOST, VAULT_SECRET, Database, Postgres
from harness.process import DEADLINE, Process, free_port, run, wait_for


@pytest.fixture(scope="module")
def server(origin_ca):
    with Postgres(origin_ca) as server:
        yield server


@pytest.fixture
def db(server, key):
    return Database(server, key)


class Listener:
    """A gateway whose one role may use one database."""

    def __init__(self, start_gateway, db, secret, env, service):
        self.db, self.port = db, free_port()
        self.policy = {
            "secrets": {"db": secret},
            "services": {"orders": service},
            "roles": {"agent": {"services": ["orders"]}},
        }
        self.gateway = start_gateway(
            self.policy, env, ["--postgres-listen", f"127.0.0.1:{self.port}"]
        )

    def token(self, name="one"):
        return manage(self.gateway, "sandbox", "create", "--role=agent", f"--name={name}")["token"]

    def connect(self, token, **options):
        options = {"dbname": self.db.name, "user": "anyone", "password": token} | options
        return psycopg.connect(host="127.0.0.1", port=self.port, autocommit=True, **options)


@pytest.fixture
def with_vault(start_gateway, db, vault):
    return lambda **role: Listener(
        start_gateway, db, VAULT_SECRET, db.in_vault(vault, **role), db.service()
    )


@pytest.fixture
def with_password(start_gateway, db):
    def start(user=db.user, password=db.password, tls=True, **more):
        service = db.service(user=user, tls=tls) | more
        return Listener(start_gateway, db, {"env": "REAL_KEY"}, {"REAL_KEY": password}, service)

    return start


def one(connection, query):
    return connection.execute(query).fetchone()[0]


def test_two_sandboxes_are_two_users_and_revoking_one_drops_its_user(db, with_vault):
    listener = with_vault()
    gateway, tokens = listener.gateway, [listener.token("one"), listener.token("two")]
    with listener.connect(tokens[0]) as first, listener.connect(tokens[1]) as second:
        names = [one(it, "select current_user") for it in (first, second)]
        assert sorted(names) == sorted(db.issued()) and len(set(names)) == 2
        passwords = first.execute("select password from vault.issued").fetchall()
        assert [set(password) for (password,) in passwords] == [{"*"}, {"*"}]

        # This statement survives a cancel.
        stubborn = """do $$ begin loop begin perform pg_sleep(1000);
            exception when query_canceled then null; end; end loop; end $$"""
        with ThreadPoolExecutor() as pool:
            running = pool.submit(first.execute, stubborn)
            db.wait_until_sleeping()
            gateway.api("DELETE", "/v1/sandboxes/one")
            with pytest.raises(psycopg.Error, match=r"Keystile.*revoked"):
                running.result(DEADLINE)
        wait_for(lambda: not db.has_user(names[0]), "the user to be dropped")
        assert db.sessions() == [names[1]]
        kinds = [it["kind"] for it in gateway.audit("statement", sandbox="one")]
        assert kinds[-2:] == ["cancel", "terminate"]
        assert one(second, "select 1") == 1
    with pytest.raises(psycopg.OperationalError, match="Keystile"):
        listener.connect(tokens[0])

    gateway.process.stop()
    assert not db.has_user(names[1])
    seen = str(gateway.process) + (gateway.home / "audit.jsonl").read_text()
    assert not [secret for secret in [*db.issued().values(), *tokens] if secret in seen]


def test_a_session_ends_before_its_lease_and_the_next_has_a_new_user(db, with_vault):
    listener = with_vault(default_ttl="4s", max_ttl="4s")
    token = listener.token()
    with listener.connect(token) as session:
        name = one(session, "select current_user")
        with pytest.raises(psycopg.errors.AdminShutdown, match="lease"):
            session.execute("select pg_sleep(1000)")
    with listener.connect(token) as session:
        assert one(session, "select current_user") != name


def test_a_wrong_token_or_database_causes_no_connection(db, server, with_password):
    listener = with_password()
    before = server.process.stderr.count("connection received")
    for token, options, why in [
        ("ks_wrong", {}, "Keystile"),
        (listener.token(), {"dbname": "postgres"}, f"Here it allows `{db.name}`"),
        (listener.token("two"), {"options": "-c role=postgres"}, "`role` cannot be set"),
        (listener.token("three"), {"replication": "database"}, "`replication` cannot be set"),
    ]:
        with pytest.raises(psycopg.OperationalError, match=why):
            listener.connect(token, **options)
    assert server.process.stderr.count("connection received") == before
    codes = {record["code"] for record in listener.gateway.audit("request")}
    assert codes == {"unauthenticated", "no_rule", "bad_request"}


def test_a_block_and_a_new_policy_end_open_sessions(db, with_password):
    listener = with_password()
    gateway, token = listener.gateway, listener.token()
    with listener.connect(token) as session:
        gateway.command("block", "add", HOST, "--admin", gateway.admin)
        db.wait_until_unused()
        with pytest.raises(psycopg.Error, match="blocked"):
            session.execute("select 1")
    with pytest.raises(psycopg.OperationalError, match="blocked"):
        listener.connect(token)
    gateway.command("block", "remove", HOST, "--admin", gateway.admin)

    with listener.connect(token) as session:
        listener.policy["services"]["orders"]["postgres"]["databases"] = ["other"]
        (gateway.home / "keystile.yaml").write_text(yaml.safe_dump(listener.policy))
        db.wait_until_unused()
        with pytest.raises(psycopg.Error, match="does not list that database"):
            session.execute("select 1")


def test_limits_count_sessions_statements_and_bytes(db, with_password):
    listener = with_password(limits=[{"requests": 4}, {"concurrent": 1}, {"upload": "64KiB"}])
    token = listener.token()
    db.sql(f"create table hits (n text); alter table hits owner to {db.user}")
    with listener.connect(token) as session:
        with pytest.raises(psycopg.OperationalError, match="Keystile"):
            listener.connect(token)
        with pytest.raises(psycopg.errors.ConfigurationLimitExceeded):
            for _ in range(5):
                session.execute("insert into hits values ('')")
    assert db.sql("select count(*) from hits") == [(3,)]

    with (
        listener.connect(listener.token("two")) as session,
        pytest.raises(psycopg.OperationalError),
    ):
        session.execute("insert into hits values (%s)", ["x" * 100_000])
    assert db.sql("select count(*) from hits") == [(3,)]


def test_cancel_works_without_a_password(db, with_password):
    listener = with_password()
    with listener.connect(listener.token()) as session, ThreadPoolExecutor() as pool:
        running = pool.submit(session.execute, "select pg_sleep(1000)")
        db.wait_until_sleeping()
        session.cancel()
        with pytest.raises(psycopg.errors.QueryCanceled):
            running.result(DEADLINE)
        assert one(session, "select 1") == 1


@pytest.mark.parametrize("user", ["cleartext", "hashed"])
def test_the_password_is_never_sent_to_a_server_that_asks_for_it(db, with_password, user):
    db.sql(f"set password_encryption = md5; create role {user} login password '{db.password}'")
    listener = with_password(user=user)
    with pytest.raises(psycopg.OperationalError, match="does not ask for a SCRAM-SHA-256 login"):
        listener.connect(listener.token())


def test_the_server_is_verified_and_tls_is_off_only_on_request(db, with_password):
    untrusted = with_password(upstream={"address": f"127.0.0.1:{db.server.port}"})
    with pytest.raises(psycopg.OperationalError, match="certificate"):
        untrusted.connect(untrusted.token())

    wrong = with_password(password="not-the-password")
    with pytest.raises(psycopg.OperationalError, match="SQLSTATE 28P01"):
        wrong.connect(wrong.token())

    db.sql(f"create role plain login password '{db.password}'")
    plain = with_password(user="plain", tls=False)
    with plain.connect(plain.token()) as session:
        assert one(session, "select ssl from pg_stat_ssl where pid = pg_backend_pid()") is False


def test_a_statement_that_cannot_be_read_has_only_its_length(with_password):
    listener = with_password()
    texts = [r"select 'private\'", f"select '{'private' * 10_000}'"]
    with listener.connect(listener.token()) as session:
        for text in texts:
            session.execute(text)
    queries = listener.gateway.audit("statement", kind="query")
    assert [(it.get("sql"), it["length"]) for it in queries] == [
        (None, len(texts[0])),
        (None, len(texts[1]) + 1),
    ]


def message(tag, body):
    return tag + struct.pack(">I", len(body) + 4) + body


def test_malformed_messages_get_a_postgresql_error(db, with_password):
    listener = with_password()
    startup = message(b"", f"\0\3\0\0user\0app\0database\0{db.name}\0\0".encode())
    login = startup + message(b"p", f"{listener.token()}\0".encode())
    for sent, sqlstate in [
        (b"GET / HTTP/1.1\r\n\r\n", b"08P01"),
        (message(b"", b"\0\2\0\0user\0"), b"08P01"),
        (message(b"", b"\0\3\0\0user\0app"), b"08P01"),
        (startup + b"p\x7f\0\0\0", b"08P01"),
        (login + message(b"?", b""), b"08P01"),
        (login + message(b"Q", b"select 1\0drop table t\0"), b"08P01"),
        (login + b"Q\x7f\xff\xff\xff", b"54000"),
    ]:
        with socket.create_connection(("127.0.0.1", listener.port), DEADLINE) as client:
            client.sendall(sent)
            reply = client.makefile("rb").read()
        assert b"SFATAL\0VFATAL\0C" + sqlstate in reply, sent
    assert listener.gateway.audit("statement", kind="query") == []


def test_a_statement_runs_to_its_end_after_a_clean_disconnect(db, with_password):
    listener = with_password()
    db.sql(f"create table done (n int); alter table done owner to {db.user}")
    with listener.connect(listener.token()) as session:
        session.pgconn.send_query(b"select pg_sleep(2); insert into done values (1)")
        session.pgconn.finish()
    [exchange] = listener.gateway.exchanges()
    assert (db.sql("select n from done"), exchange["code"]) == ([(1,)], None)


def test_explain_and_diff_know_databases(db, with_password):
    listener = with_password()
    gateway = listener.gateway
    url = f"postgres://{HOST}/{db.name}"
    assert "allow" in run(os.environ["KEYSTILE_BIN"], "explain", "CONNECT", url, home=gateway.home)
    listener.policy["services"]["orders"]["postgres"]["databases"].append("payroll")
    (wider := gateway.home / "wider.yaml").write_text(yaml.safe_dump(listener.policy))
    argv = [os.environ["KEYSTILE_BIN"], "diff", "keystile.yaml", wider]
    done = Process(argv, gateway.home).finish(check=False)
    assert (done.status, "payroll" in done.stdout) == (1, True)
