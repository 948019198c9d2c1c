"""A real Valkey that keeps its data across a restart."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from harness.pki import Certificate
from harness.process import Arg, Process, free_port, run


class Valkey:
    """With `tls`, `port` speaks TLS. `cli` always has a plain port of its own.

    By default a TLS client needs a certificate, from the CA that `--tls-ca-cert-file` names.
    """

    def __init__(
        self, folder: Path, flags: Sequence[Arg] = (), tls: Certificate | None = None
    ) -> None:
        self._home = Path(tempfile.mkdtemp(prefix="valkey-", dir=folder))
        self.data = self._home / "appendonlydir"
        self.port = self._plain = free_port()
        self._argv: list[Arg] = ["valkey-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._argv += ["--appendonly", "yes", "--save", "", *flags]
        if tls:
            self.port = free_port()
            self._argv += ["--tls-port", str(self.port)]
            self._argv += ["--tls-cert-file", tls.cert, "--tls-key-file", tls.key]
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()

    def start(self) -> None:
        self.process = Process(self._argv, self._home)
        self.process.expect("Ready to accept connections")

    def cli(self, *args: str) -> str:
        return run("valkey-cli", "-p", str(self._plain), *args, home=self._home).strip()
