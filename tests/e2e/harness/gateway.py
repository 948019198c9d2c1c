"""The real binary, serving one policy, as its operator sees it."""

import json
import os
import re
import tempfile
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml

from harness.keys import assert_no_key
from harness.process import DEADLINE, Arg, Process, run
from harness.sandbox import Sandbox

type Record = dict[str, Any]

# A policy that is only found in the working folder needs `keystile trust`.
NAMED_POLICY = {"KEYSTILE_POLICY": "keystile.yaml"}


class Gateway:
    """`keystile serve`, which must end cleanly and never print or record a key."""

    _ready = True

    def __init__(
        self,
        folder: Path,
        policy: Mapping[str, object],
        env: Mapping[str, str] = {},
        flags: Sequence[Arg] = (),
        within: Sequence[Arg] = (),
        ready: bool = True,
        files: Mapping[str, object] = {},
        state: Path | None = None,
        admin: str = "127.0.0.1:0",
        listen: str = "127.0.0.1:0",
    ) -> None:
        """`within` is a wrapper command that execs the gateway, such as `prlimit`.

        Entering waits for /readyz if it is expected to be `ready`. `files` go beside the policy.
        """
        self._ready = ready
        self.home = Path(tempfile.mkdtemp(prefix="gateway-", dir=folder))
        self.state = state or self.home / "state"
        self._audit_log = (state or self.home) / "audit.jsonl"
        for name, content in {"keystile.yaml": {"version": 1, **policy}, **files}.items():
            self.write(name, content)
        argv: list[Arg] = [os.environ["KEYSTILE_BIN"], "serve", "--state-dir", self.state]
        argv += ["--listen", listen, "--admin", admin]
        argv += ["--audit-log", self._audit_log, *flags]
        self.process = Process([*within, *argv], self.home, {**NAMED_POLICY, **env})

    def __enter__(self) -> Self:
        try:
            self.proxy = self.process.expect(r"proxy listening on ([\d.]+:\d+)\D")[1]
            self.admin = self.process.expect(r"admin listening on ([\d.]+:\d+)\D")[1]
            if self._ready:
                self.process.until(self._is_ready, "readiness")
        except BaseException:
            self.process.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()
        print(self.process, self._audit_log.read_text(), sep="\n")  # Shown if the test fails.
        assert self.process.status == 0
        assert "panicked" not in self.process.stderr
        assert_no_key(str(self.process) + self._audit_log.read_text())

    def write(self, name: str, content: object) -> None:
        """Saves text, or anything else as YAML, beside the policy."""
        path = self.home / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))

    def reload(self, name: str, content: object) -> None:
        """Saves a file, and waits until the gateway has taken it or turned it down."""
        before = self.metric("policy_reloads_total")
        self.write(name, content)
        self.process.until(lambda: self.metric("policy_reloads_total") > before, "a reload")

    def offline(self, *args: Arg) -> Process:
        """Runs a command that reads only files, and that may fail."""
        argv: list[Arg] = [os.environ["KEYSTILE_BIN"], *args]
        return Process(argv, self.home, NAMED_POLICY).finish(check=False)

    def command(self, *args: Arg) -> str:
        """Runs another command beside the gateway: same policy and state, but no secrets."""
        argv: list[Arg] = [os.environ["KEYSTILE_BIN"], *args, "--state-dir", self.state]
        return run(*argv, home=self.home, env=NAMED_POLICY)

    def env(self, *args: Arg) -> str:
        return self.command("env", "--advertise", f"http://{self.proxy}", *args)

    def sandbox(self) -> Sandbox:
        return Sandbox(self.home.parent, self.env())

    def get(self, path: str) -> str:
        """Reads a page of the admin listener."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.admin}{path}", timeout=DEADLINE) as response:
            return str(response.read().decode())

    def api(self, method: str, path: str, body: object = None) -> Any:
        """Calls the admin API with the admin token."""
        token = (self.state / "admin-token").read_text().strip()
        request = urllib.request.Request(
            f"http://{self.admin}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {token}"},
            method=method,
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=DEADLINE) as response:
            return json.loads(response.read() or "null")

    def metric(self, name: str) -> float:
        """The sum of the series whose names begin with `keystile_` and the argument."""
        series = re.findall(
            rf"^keystile_{re.escape(name)}(?:\W.*)? (\S+)$", self.get("/metrics"), re.MULTILINE
        )
        return sum(map(float, series))

    def memory(self) -> dict[str, int]:
        """The kernel's figures, such as `RssAnon`, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return {name: int(size) * 1024 for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def audit(self, event: str, **fields: object) -> list[Record]:
        """The records of one kind so far, narrowed to those with these values."""
        whole_lines = self._audit_log.read_text().split("\n")[:-1]
        wanted = {"event": event, **fields}.items()
        records = map(json.loads, whole_lines)
        return [record for record in records if all(record.get(k) == v for k, v in wanted)]

    def exchanges(self, **fields: object) -> list[Record]:
        """The allowed requests so far, each merged with its closing record once that is written."""
        requests = self.audit("request", verdict="allow", **fields)

        def closed() -> bool:
            return {r["id"] for r in requests} <= {r["id"] for r in self.audit("response")}

        self.process.until(closed, "a closing record for each request")
        responses = {record["id"]: record for record in self.audit("response")}
        return [request | responses[request["id"]] for request in requests]

    def _is_ready(self) -> bool:
        try:
            self.get("/readyz")
        except urllib.error.HTTPError:
            return False
        return True
