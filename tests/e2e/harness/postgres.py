"""A real PostgreSQL that takes only TLS and SCRAM from the network, and the policy for it."""

import itertools
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any, Self

import psycopg

from harness.keys import new_key
from harness.pki import Certificate, make_leaf
from harness.process import Arg, Process, free_port, wait_for
from harness.vault import Vault

HOST = "db.corp.test"
# The server refuses to run as root.
UID = 4343
ACCESS = """
host      all  postgres  127.0.0.1/32  trust
hostssl   all  cleartext 127.0.0.1/32  password
hostssl   all  hashed    127.0.0.1/32  md5
hostnossl all  plain     127.0.0.1/32  scram-sha-256
hostssl   all  all       127.0.0.1/32  scram-sha-256
"""

_serial = itertools.count(1)


def program(name: str) -> Path:
    """Debian keeps the server's programs off the PATH."""
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))


class Postgres:
    def __init__(self, ca: Certificate) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._root.chmod(0o755)
        self._home = self._root / "home"
        self._home.mkdir()
        self.port = free_port()
        self.ca_file = Path(shutil.copy(ca.cert, self._root / "ca.pem"))
        leaf = make_leaf(ca, [HOST, "localhost"])
        shutil.copy(leaf.cert, self._home / "cert.pem")
        shutil.copy(leaf.key, self._home / "key.pem")
        (self._home / "access").write_text(ACCESS)
        self._become: list[Arg] = ["unshare", f"--map-user={UID}", f"--map-group={UID}"]
        if Path("/proc/self/uid_map").read_text().split()[2] != "1":
            self._become = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
            for path in [self._home, *self._home.iterdir()]:
                os.chown(path, UID, UID)
        # initdb looks its user up by id.
        (self._root / "passwd").write_text(f"postgres:x:{UID}:{UID}::/:/bin/sh\n")

    def __enter__(self) -> Self:
        named = 'mount --bind "$0" /etc/passwd && exec "$@"'
        within: list[Arg] = ["unshare", "--mount", "sh", "-c", named, self._root / "passwd"]
        initdb: list[Arg] = [program("initdb"), "--no-sync", "--encoding=UTF8", "--locale=C"]
        Process([*within, *self._become, *initdb, "data"], self._home).finish()
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "fsync": "off",
            "ssl": "on",
            "ssl_cert_file": self._home / "cert.pem",
            "ssl_key_file": self._home / "key.pem",
            "hba_file": self._home / "access",
            "log_connections": "on",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        self.process = Process(
            [*self._become, program("postgres"), "-D", "data", *flags], self._home
        )
        self.process.expect("ready to accept connections")
        return self

    def __exit__(self, *_: object) -> None:
        self.process.signal(signal.SIGINT)
        self.process.finish(check=False)
        shutil.rmtree(self._root)

    def sql(self, text: str, database: str = "postgres") -> list[tuple[Any, ...]]:
        """Runs as the superuser, and not through a gateway."""
        url = f"postgres://postgres@127.0.0.1:{self.port}/{database}?sslmode=disable"
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(text.encode())
            return cursor.fetchall() if cursor.description else []


class Database:
    """A new database, whose owner `user` has the password `password`."""

    def __init__(self, server: Postgres, password: str) -> None:
        self.server, self.password = server, password
        self.name = f"orders{next(_serial)}"
        self.user = f"{self.name}_owner"
        server.sql(f"create role {self.user} login password '{password}'")
        server.sql(f"create database {self.name} owner {self.user}")

    def sql(self, text: str) -> list[tuple[Any, ...]]:
        return self.server.sql(text, self.name)

    def service(self, **postgres: object) -> dict[str, Any]:
        """A service block, whose secret is `db`."""
        return {
            "hosts": [f"{HOST}:5432"],
            "secret": "db",
            "postgres": {"databases": [self.name], **postgres},
            "upstream": {
                "address": f"127.0.0.1:{self.server.port}",
                "ca_file": str(self.server.ca_file),
            },
        }

    def in_vault(self, vault: Vault, **role: object) -> dict[str, str]:
        """Lets Vault make users at database/creds/app. Returns the variables for a gateway."""
        vault.write("sys/mounts/database", {"type": "database"})
        url = f"postgres://postgres@127.0.0.1:{self.server.port}/{self.name}?sslmode=disable"
        config = {"plugin_name": "postgresql-database-plugin", "connection_url": url}
        vault.write("database/config/main", config | {"allowed_roles": "app"})
        create = [
            f"""create role "{{{{name}}}}" login password '{{{{password}}}}' in role {self.user}""",
            """insert into vault.issued values ('{{name}}', '{{password}}')""",
        ]
        self.sql(f"""
            create schema vault; create table vault.issued (name text, password text);
            grant usage on schema vault to {self.user}; grant select on vault.issued to {self.user}""")
        statements = {"creation_statements": create, "revocation_statements": ['drop role "{{name}}"']}
        vault.write("database/roles/app", {"db_name": "main", **statements, **role})
        rights = {"database/creds/app": ["read"], "sys/leases/*": ["update"]}
        rules = {"path": {path: {"capabilities": each} for path, each in rights.items()}}
        vault.write("sys/policies/acl/gateway", {"policy": json.dumps(rules)})
        token = new_key()
        vault.write("auth/token/create", {"id": token, "policies": ["gateway"]})
        return {"VAULT_ADDR": vault.url, "VAULT_TOKEN": token}

    def issued(self) -> dict[str, str]:
        """The users that Vault has made, with their passwords."""
        return dict(self.sql("select name, password from vault.issued"))

    def has_user(self, name: str) -> bool:
        return bool(self.sql(f"select 1 from pg_roles where rolname = '{name}'"))

    def sessions(self, condition: str = "true") -> list[str]:
        """The users of its sessions, other than the superuser's."""
        others = f"datname = '{self.name}' and usename is distinct from 'postgres'"
        query = f"select usename from pg_stat_activity where {others} and backend_type = 'client backend' and {condition}"
        return [name for (name,) in self.sql(query)]

    def wait_until_sleeping(self, count: int = 1) -> None:
        wait_for(lambda: len(self.sessions("wait_event = 'PgSleep'")) == count, "pg_sleep")

    def wait_until_unused(self) -> None:
        wait_for(lambda: not self.sessions(), "the end of the sessions")


VAULT_SECRET = {
    "vault": {"path": "database/creds/app", "fields": ["username", "password"]},
    "per": "sandbox",
}
