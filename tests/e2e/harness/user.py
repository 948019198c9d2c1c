"""A user without root, who types `keystile run` in a project's folder."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.keys import assert_no_key
from harness.process import Arg, Process

UID = 4242
PYTHON = "/usr/bin/python3"
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# Pauses a script until the test sends it a line.
WAIT = "echo ready; read line"


class User:
    """A home folder, the project `app` in it, and a policy there."""

    def __init__(self, root: Path, key: str) -> None:
        self.root, self.home, self.app = root, root / "home", root / "home/app"
        self.binary = root / "keystile"
        shutil.copy(os.environ["KEYSTILE_BIN"], self.binary)
        self.env = {"HOME": str(self.home), "PATH": SYSTEM_PATH, "REAL_KEY": key}
        # Started without root, scripts/e2e has a namespace with one user, and can only rename it.
        self.has_users = Path("/proc/self/uid_map").read_text().split()[2] != "1"
        self.become = ["unshare", f"--map-user={UID}", f"--map-group={UID}"]
        if self.has_users:
            self.become = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        self.policy({})

    def write(self, name: str, content: str, mode: int = 0o644) -> Path:
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(mode)
        return path

    def policy(
        self,
        services: Mapping[str, Any],
        secret: Mapping[str, object] = {"env": "REAL_KEY"},
        name: str = "app/keystile.yaml",
    ) -> Path:
        """Each service gets the secret, and a copy of its CA file that the user can read."""
        blocks = {}
        for label, service in services.items():
            ca = self.write("app/certs/ca.pem", Path(service["upstream"]["ca_file"]).read_text())
            upstream = service["upstream"] | {"ca_file": str(ca)}
            blocks[label] = service | {"secret": "key", "upstream": upstream}
        policy = {"version": 1, "secrets": {"key": secret}, "services": blocks}
        path = self.write(name, yaml.safe_dump(policy))
        self.outside(self.binary, "trust", path, cwd=self.home)
        return path

    def outside(self, *argv: Arg, cwd: Arg | None = None, check: bool = True) -> Process:
        """Runs a program as this user, in no sandbox."""
        return Process(self.argv(*argv, cwd=cwd), self.home, self.env).finish(check=check)

    def shell(self, script: str, cwd: Arg | None = None) -> str:
        """Runs a script that must succeed, in no sandbox, and returns its output."""
        return self.outside("sh", "-ec", script, cwd=cwd).stdout

    def argv(self, *argv: Arg, cwd: Arg | None = None) -> list[Arg]:
        """Also chowns files that the test wrote to the user. Other files keep their ctime."""
        if self.has_users:
            others = ["find", str(self.home), "-ignore_readdir_race", "!", "-uid", str(UID)]
            subprocess.run(
                [*others, "-exec", "chown", "-h", f"{UID}:{UID}", "{}", "+"], check=False
            )
        return [*self.become, "env", "-C", cwd or self.app, *argv]

    def start(
        self, script: str, *flags: Arg, cwd: Arg | None = None, before: Sequence[Arg] = ()
    ) -> Process:
        command = [*before, self.binary, "run", *flags, "--", "sh", "-c", script]
        return Process(self.argv(*command, cwd=cwd), self.home, self.env)

    def run(self, script: str, *flags: Arg, status: int = 0, **options: Any) -> Process:
        done = self.start(script, *flags, **options).finish(check=False)
        assert done.status == status, str(done)
        assert_no_key(done.stdout + done.stderr)
        return done

    def python(self, code: str, *flags: Arg) -> str:
        self.write("app/script.py", code)
        return self.run(f"{PYTHON} script.py", *flags).stdout

    def succeeding(self, commands: Sequence[str], *flags: Arg, **options: Any) -> list[str]:
        """Returns the shell commands that succeed in the sandbox."""
        lines = [f"({command}) >/dev/null 2>&1 && echo {n}" for n, command in enumerate(commands)]
        output = self.run("\n".join([*lines, "true"]), *flags, **options).stdout
        return [commands[int(n)] for n in output.split()]

    def repository(self, then: str = "") -> None:
        """Makes `app` a repository with one commit, by a user whom git knows."""
        self.shell(f"""
            git config --global user.name 'Test User'
            git config --global user.email user@corp.test
            git config --global init.defaultBranch main
            git init -q; echo one >file; git add -A; git commit -qm One
            {then}""")
