"""Load over kept-alive connections, from oha."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from . import LOOPBACK, Failure
from .client import PATIENCE_SECONDS, Route


@dataclass(frozen=True)
class Load:
    path: str
    # The size of each response body.
    size: int
    connections: int
    options: Sequence[str] = ()
    # Parallel requests on each connection. More than one needs HTTP/2.
    streams: int = 1

    def run(self, route: Route, seconds: float) -> int:
        return self.send(route, f"-w -z {seconds * 1000:.0f}ms")

    def touch(self, route: Route) -> int:
        """Does little more than open the connections."""
        return self.send(route, f"-n {self.connections * self.streams}")

    def send(self, route: Route, amount: str) -> int:
        """Returns the number of responses. All must be complete, with the status 200."""
        if route.tunnels:
            way = f"--no-pre-lookup -x http://{LOOPBACK}:{route.port}"
        else:
            way = f"--connect-to {route.authority}:{LOOPBACK}:{route.port}"
        pace = f"-c {self.connections} {amount} -t {PATIENCE_SECONDS}s"
        if self.streams > 1:
            pace += f" --http2 -p {self.streams}"
        words = f"oha {way} {pace} --no-tui --output-format json --disable-compression".split()
        words += ["--cacert", str(route.ca), *self.options, f"https://{route.authority}{self.path}"]
        report = json.loads(subprocess.check_output(words, env={"PATH": os.environ["PATH"]}))
        outcomes = report["statusCodeDistribution"] | report["errorDistribution"]
        if list(outcomes) != ["200"]:
            raise Failure(f"{self.path} gave {outcomes}")
        responses: int = outcomes["200"]
        if (received := report["summary"]["totalData"]) != responses * self.size:
            raise Failure(
                f"{self.path} gave {received} bytes in {responses} responses of {self.size}"
            )
        return responses
