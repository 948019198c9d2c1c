"""Load over kept-alive connections. It comes from oha or, in a quick run, from curl."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import LOOPBACK, MIB, Failure
from .client import PATIENCE_SECONDS, Route
from .testbed import Settings


@dataclass(frozen=True)
class Load:
    """Its methods return the number of responses. All must be complete, with the status 200."""

    path: str
    # The size of each response body.
    size: int
    connections: int
    # Parallel requests on each connection. More than one needs HTTP/2.
    streams: int = 1
    header: str = "Accept: */*"
    upload: Path | None = None

    def run(self, settings: Settings, route: Route) -> int:
        if settings.quick:
            rounds = max(10, round(400 * settings.seconds))
            return self.curl(route, 1 if self.size > MIB else rounds)
        return self.oha(route, f"-w -z {settings.seconds * 1000:.0f}ms")

    def touch(self, settings: Settings, route: Route) -> int:
        """Does little more than open the connections."""
        if settings.quick:
            return self.curl(route, rounds=1)
        return self.oha(route, f"-n {self.connections * self.streams}")

    def oha(self, route: Route, amount: str) -> int:
        if route.tunnels:
            way = f"--no-pre-lookup -x http://{LOOPBACK}:{route.port}"
        else:
            way = f"--connect-to {route.authority}:{LOOPBACK}:{route.port}"
        pace = f"-c {self.connections} {amount} -t {PATIENCE_SECONDS}s"
        if self.streams > 1:
            pace += f" --http2 -p {self.streams}"
        words = f"oha {way} {pace} --no-tui --output-format json --disable-compression".split()
        if self.upload:
            words += ["-m", "POST", "-D", str(self.upload)]
        report = json.loads(self.send(words, route))
        outcomes = report["statusCodeDistribution"] | report["errorDistribution"]
        if list(outcomes) != ["200"]:
            raise Failure(f"{self.path} gave {outcomes}")
        responses: int = outcomes["200"]
        if (received := report["summary"]["totalData"]) != responses * self.size:
            raise Failure(
                f"{self.path} gave {received} bytes in {responses} responses of {self.size}"
            )
        return responses

    def curl(self, route: Route, rounds: int) -> int:
        """Too slow to measure with, but it needs no compiling."""
        way = "--proxy " if route.tunnels else "--connect-to ::"
        parallel = self.connections * self.streams
        words = f"curl --no-progress-meter {way}{LOOPBACK}:{route.port} -Z --parallel-max {parallel}".split()
        words += ["--http2" if self.streams > 1 else "--http1.1", "--output", os.devnull]
        words += ["--write-out", "%{http_code} %{size_download}\n"]
        if self.upload:
            words += ["--data-binary", f"@{self.upload}"]
        # curl expands the range, and sends no fragment.
        outcomes = self.send(words, route, f"#[1-{rounds * parallel}]").splitlines()
        if set(outcomes) != {f"200 {self.size}"}:
            raise Failure(f"{self.path} gave {set(outcomes)}")
        return len(outcomes)

    def send(self, words: list[str], route: Route, suffix: str = "") -> str:
        url = f"https://{route.authority}{self.path}{suffix}"
        words = [*words, "--cacert", str(route.ca), "-H", self.header, url]
        return subprocess.check_output(words, env={"PATH": os.environ["PATH"]}, text=True)
