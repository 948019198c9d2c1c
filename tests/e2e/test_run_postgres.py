"""`keystile run` with a real PostgreSQL, whose users a real Vault makes."""

import json
import sys

import pytest
import yaml

from harness.postgres import HOST, VAULT_SECRET, Database, Postgres
from harness.process import run
from harness.sandbox import CLIENTS
from harness.user import WAIT


@pytest.fixture(scope="module")
def server(origin_ca):
    with Postgres(origin_ca) as server:
        yield server


@pytest.fixture
def db(server, key):
    return Database(server, key)


@pytest.fixture
def flags(user, db, vault):
    user.env |= db.in_vault(vault)
    policy = {"version": 1, "secrets": {"db": VAULT_SECRET}, "services": {"orders": db.service()}}
    path = user.write("policy.yaml", yaml.safe_dump(policy))
    return ["--policy", path, "--audit-log", user.home / "audit.jsonl"]


def records(user, event):
    lines = (user.home / "audit.jsonl").read_text().split("\n")[:-1]
    return [record for record in map(json.loads, lines) if record["event"] == event]


def assert_unseen(user, done, *texts):
    seen = done.stdout + done.stderr + (user.home / "audit.jsonl").read_text()
    assert texts and not [text for text in texts if text in seen]


def test_psql_pgbench_and_pg_dump(user, db, flags):
    user.write("app/rows.csv", "1,private-cell\n2,other\n")
    done = user.run(
        rf"""set -e
        export PGHOST={HOST} PGDATABASE={db.name} PGUSER=anyone
        psql -Atc 'select current_user, ssl from pg_stat_ssl where pid = pg_backend_pid()'
        psql -Atc 'select password from vault.issued'
        as_owner='set role {db.user}'
        psql -qc "$as_owner" -c "create table notes (id int, body text default 'private-literal')" \
            -c '\copy notes from rows.csv csv' -c '\copy notes to out.csv csv' -c '\d notes' \
            -c '\lo_import rows.csv' -c '\lo_unlink :LASTOID' || true
        cmp rows.csv out.csv
        for mode in disable require; do PGSSLMODE=$mode psql -Atc "select 'mode $mode'"; done
        PGSSLMODE=verify-full PGSSLROOTCERT=$SSL_CERT_FILE psql -Atc "select 'verified'"
        pg_dump --table notes >dump.sql
        pgbench -qi
        for mode in simple extended prepared; do pgbench -n -M $mode -c 2 -t 20; done
        pgbench -i -Id
        psql -qc 'drop owned by current_user'
        env; cat /proc/*/environ 2>/dev/null | tr '\0' '\n'
        """,
        *flags,
    )
    [(name, password)] = db.issued().items()
    assert done.stdout.splitlines()[:2] == [f"{name}|t", "*" * len(password)]
    assert 'Table "public.notes"' in done.stdout
    assert "mode disable\nmode require\nverified\n" in done.stdout
    assert done.stdout.count("actually processed: 40/40") == 3
    assert "1\tprivate-cell" in (user.app / "dump.sql").read_text()
    assert_unseen(user, done, password)
    assert "private-" not in (user.home / "audit.jsonl").read_text()
    assert not db.has_user(name)

    statements = records(user, "statement")
    update = "UPDATE pgbench_tellers SET tbalance = tbalance + {} WHERE tid = {};"
    simple = [s for s in statements if s.get("sql", "").replace("-?", "?") == update.format("?", "?")]
    assert len(simple) == 40
    kinds = [s["kind"] for s in statements if s.get("sql") == update.format("$1", "$2")]
    assert kinds == ["execute"] * 40 + ["parse"] * 2
    assert sum(s["kind"] == "execute" and "name" in s for s in statements) == 40 * 7
    assert any(s["kind"] == "call" and s["function"] for s in statements)
    assert {s["user"] for s in statements if s["kind"] == "startup"} == {name}
    sessions = records(user, "request")
    assert {s["id"] for s in statements} == {s["id"] for s in sessions}
    assert {(s["scheme"], s["host"], s["path"]) for s in sessions} == {
        ("postgres", HOST, f"/{db.name}")
    }
    assert [r["code"] for r in records(user, "response")] == [None] * len(sessions)

    def audit(*args):
        return run(user.binary, "audit", *args, user.home / "audit.jsonl", home=user.home)

    assert f"CONNECT {HOST}:5432/{db.name}" in audit("show")
    assert "create table notes (id int, body text default ?)" in audit("show", "--event=statement")
    assert HOST in audit("report")
    user.outside(user.binary, "audit", "verify", user.home / "audit.jsonl")


def test_psycopg_and_asyncpg(user, db, flags):
    user.write("app/drivers.py", (CLIENTS / "postgres_drivers.py").read_text())
    script = f"{sys.executable} drivers.py postgres://app@{HOST}/{db.name}"
    done = user.run(script, "--read", sys.prefix, "--read", sys.base_prefix, *flags)
    assert done.stdout == "psycopg 508\nnotified done\nasyncpg 210\ncursor 250\ncancelled\n"
    assert_unseen(user, done, "private-", *db.issued().values())
    assert "cancel" in [s["kind"] for s in records(user, "statement")]


def test_ctrl_c_cancels_and_the_end_of_the_run_stops_a_statement(user, db, flags):
    script = f"""
        export PGHOST={HOST} PGDATABASE={db.name} PGUSER=app
        psql -c 'select pg_sleep(1000)' & first=$!
        {WAIT}; kill -INT $first; wait $first
        psql -c 'create temp table held ()' -c 'select pg_sleep(1000)' &
        echo second; read line"""
    with user.start(script, *flags) as sandbox:
        db.wait_until_sleeping()
        sandbox.send("")
        sandbox.expect("canceling statement due to user request")
        sandbox.expect("second")
        db.wait_until_sleeping()
        sandbox.send("")
        sandbox.finish()
    # A user who still has a temporary table cannot be dropped.
    [name] = db.issued()
    assert not db.sessions() and not db.has_user(name)


def test_a_database_that_is_not_listed_causes_no_connection(user, db, server, flags):
    done = user.run(f"psql -h {HOST} -U app -d template1 -c 'select 1'", *flags, status=2)
    assert f"the policy does not list that database. Here it allows `{db.name}`" in done.stderr
    assert "tunnel: true" not in done.stderr and "allow:" not in done.stderr
    assert "database=template1" not in server.process.stderr
    assert [(r["code"], r["path"]) for r in records(user, "request")] == [("no_rule", "/template1")]


def test_a_database_on_the_hosts_loopback_with_a_plain_secret(user, db, server):
    service = db.service(user=db.user) | {"hosts": [f"localhost:{server.port}"]}
    service["upstream"] = {"networks": ["127.0.0.1/32"], "ca_file": str(server.ca_file)}
    policy = {"version": 1, "secrets": {"db": {"env": "REAL_KEY"}}, "services": {"db": service}}
    path = user.write("policy.yaml", yaml.safe_dump(policy))
    script = f"psql postgres://app@localhost:{server.port}/{db.name} -Atc 'select current_user'"
    assert user.run(script, "--policy", path).stdout == f"{db.user}\n"
