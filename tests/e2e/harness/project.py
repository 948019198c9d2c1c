"""A project's folder with a policy, whose state folder outlasts its gateways."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import yaml

from harness.gateway import NAMED_POLICY, Gateway
from harness.keys import assert_no_key
from harness.process import Arg, Process, free_port


class Project:
    """Projects in one `folder` share a state folder, as those of one user do."""

    def __init__(
        self, folder: Path, policy: Mapping[str, object], env: Mapping[str, str] = {}
    ) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="project-", dir=folder))
        self.state = folder / "state"
        self.env = {**NAMED_POLICY, "KEYSTILE_STATE_DIR": str(self.state), **env}
        self.write(policy)

    def write(self, policy: Mapping[str, object]) -> None:
        (self.home / "keystile.yaml").write_text(yaml.safe_dump({"version": 1, **policy}))

    def start(self, *args: Arg) -> Process:
        return Process([os.environ["KEYSTILE_BIN"], *args], self.home, self.env)

    def run(self, *args: Arg, stdin: str | None = None, status: int = 0) -> str:
        """Returns both outputs, which must not hold a key."""
        process = self.start(*args)
        if stdin is not None:
            process.send(stdin)
        process.finish(check=False)
        assert process.status == status, str(process)
        assert_no_key(process.stdout + process.stderr)
        return process.stdout + process.stderr

    def serve(self, stack: ExitStack, *flags: Arg) -> Gateway:
        return stack.enter_context(_ProjectGateway(self, *flags))

    def state_bytes(self) -> bytes:
        return b"".join(path.read_bytes() for path in self.state.rglob("*") if path.is_file())


class _ProjectGateway(Gateway):
    def __init__(self, project: Project, *flags: Arg) -> None:
        self.home, self.state = project.home, Path(project.env["KEYSTILE_STATE_DIR"])
        self._audit_log = self.home / f"audit-{free_port()}.jsonl"
        listeners = ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
        self.process = project.start("serve", *listeners, "--audit-log", self._audit_log, *flags)
