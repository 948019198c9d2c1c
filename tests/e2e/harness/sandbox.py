"""Where clients run: an empty home folder and the output of `keystile env`, nothing more."""

import tempfile
from pathlib import Path

from harness.keys import assert_no_key
from harness.process import Arg, Process

CLIENTS = Path(__file__).parent.parent / "clients"


class Sandbox:
    def __init__(self, folder: Path, exports: str) -> None:
        assert_no_key(exports)
        self.home = Path(tempfile.mkdtemp(prefix="sandbox-", dir=folder))
        self._exports = self.home.with_suffix(".sh")
        self._exports.write_text(exports)

    def start(self, *argv: Arg) -> Process:
        """Starts a client; use it in a `with` statement."""
        return Process(["sh", "-ec", '. "$0"; exec "$@"', self._exports, *argv], self.home)

    def run(self, *argv: Arg, check: bool = True) -> Process:
        """Runs a client to its end. It must not have learned a key."""
        client = self.start(*argv).finish(check)
        assert_no_key(client.stdout + client.stderr)
        return client

    def variable(self, name: str) -> str:
        return self.run("printenv", name).stdout.removesuffix("\n")
