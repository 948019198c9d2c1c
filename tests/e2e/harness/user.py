"""A user without root, who types `keystile run` in a project's folder."""

import os
import shutil
import subprocess
from pathlib import Path

import yaml

from harness.keys import assert_no_key
from harness.process import Process

UID = 4242
# The e2e tools may lie where this user cannot read.
PYTHON = "/usr/bin/python3"
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


class User:
    """A home folder, the project `app` in it, and a policy there."""

    def __init__(self, root, key):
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

    def write(self, name, content, mode=0o644):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(mode)
        return path

    def policy(self, services, secret={"env": "REAL_KEY"}, name="app/keystile.yaml"):
        """Each service gets the secret, and a copy of its CA file that the user can read."""
        policy = {"version": 1, "secrets": {"key": secret}, "services": {}}
        for label, service in services.items():
            ca = self.write("app/certs/ca.pem", Path(service["upstream"]["ca_file"]).read_text())
            upstream = service["upstream"] | {"ca_file": str(ca)}
            policy["services"][label] = service | {"secret": "key", "upstream": upstream}
        path = self.write(name, yaml.safe_dump(policy))
        # Some tests write a policy that cannot be loaded, and so cannot be accepted.
        self.outside(self.binary, "trust", path, cwd=self.home, check=False)
        return path

    def outside(self, *argv, cwd=None, check=True):
        """Runs a program as this user, in no sandbox."""
        return Process(self.argv(*argv, cwd=cwd), self.home, self.env).finish(check=check)

    def argv(self, *argv, cwd=None):
        if self.has_users:
            subprocess.run(["chown", "-hR", f"{UID}:{UID}", self.home], check=True)
        return [*self.become, "env", "-C", cwd or self.app, *argv]

    def start(self, script, *flags, cwd=None, before=()):
        command = [*before, self.binary, "run", *flags, "--", "sh", "-c", script]
        return Process(self.argv(*command, cwd=cwd), self.home, self.env)

    def run(self, script, *flags, status=0, **options):
        done = self.start(script, *flags, **options).finish(check=False)
        assert done.status == status, str(done)
        assert_no_key(done.stdout + done.stderr)
        return done

    def python(self, code, *flags):
        self.write("app/script.py", code)
        return self.run(f"{PYTHON} script.py", *flags).stdout

    def succeeding(self, commands, *flags):
        """Those of the shell commands that succeed in the sandbox."""
        lines = [f"({command}) >/dev/null 2>&1 && echo {n}" for n, command in enumerate(commands)]
        output = self.run("\n".join([*lines, "true"]), *flags).stdout
        return [commands[int(n)] for n in output.split()]
