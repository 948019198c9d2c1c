"""What the workloads share: origins, proxies, clients, and the means to measure a process."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = "127.0.0.1"
DOMAIN = "bench.test"
HOST = f"api.{DOMAIN}"
SECRET = "bench-3f9a1c7e5b2d8046a1c7e5b2"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Failure(Exception):
    """A component failed, so there is no measurement to report."""
