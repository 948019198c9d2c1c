#!/usr/bin/env python3
"""Measures what a rate limit and the leak guard cost, in the gateway's own CPU time.

Client and origin are this script, on loopback. They speak plain HTTP, so that no TLS dilutes the
share of either feature. Each round runs a gateway without the feature and one with it; the figures
are medians over the rounds. Exits 1 if one misses its target. Linux only.
"""

import argparse
import asyncio
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

CONNECTIONS = 32
MIB = 1 << 20
LIMIT_TARGET = 1.10
SCAN_TARGET_MIB = 500
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 1024\r\n\r\n" + b"x " * 512

Load = Callable[[int], Awaitable[object]]


async def origin(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: (\d+)", head)
            left = int(length[1]) if length else 0
            while left:
                left -= len(await reader.readexactly(min(left, MIB)))
            writer.write(REPLY)
    except asyncio.IncompleteReadError:
        writer.close()


async def send(port: int, requests: int, piece: bytes = b"", pieces: int = 0) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST http://api.test/items HTTP/1.1\r\nHost: api.test\r\nContent-Length: %d\r\n\r\n"
    for _ in range(requests):
        writer.write((head % (len(piece) * pieces)).encode())
        for _ in range(pieces):
            writer.write(piece)
            await writer.drain()
        reply = await reader.readuntil(b"\r\n\r\n")
        if not reply.startswith(b"HTTP/1.1 200"):
            sys.exit(f"the gateway answered {reply.decode()}")
        await reader.readexactly(1024)
    writer.close()


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


async def cost(binary: Path, origin_port: int, keys: dict[str, object], load: Load) -> float:
    """The CPU seconds that a fresh gateway, whose service has `keys`, spends on `load`."""
    service = {
        "hosts": "http://api.test",
        "secret": "key",
        "insecure_http": True,
        "upstream": {"address": f"127.0.0.1:{origin_port}"},
        "allow": "POST /items",
    }
    policy = {"secrets": {"key": {"env": "KEY"}}, "services": {"api": service | keys}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "keystile.yaml").write_text(json.dumps(policy))
        flags = "--listen 127.0.0.1:0 --admin 127.0.0.1:0 --state-dir state --threads 1".split()
        gateway = await asyncio.create_subprocess_exec(
            binary.resolve(),
            "serve",
            *flags,
            cwd=folder,
            env={"KEY": "bench-3f9a1c7e5b2d8046a1c7e5b2"},
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            assert gateway.stderr
            await gateway.stderr.readuntil(b"proxy listening on 127.0.0.1:")
            port = int(await gateway.stderr.readline())
            await send(port, 100)
            before = cpu_seconds(gateway.pid)
            await load(port)
            return cpu_seconds(gateway.pid) - before
        finally:
            gateway.terminate()
            await gateway.wait()


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of keystile")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    server = await asyncio.start_server(origin, "127.0.0.1", 0, limit=MIB)
    origin_port = server.sockets[0].getsockname()[1]

    async def pairs(keys: dict[str, object], load: Load) -> list[tuple[float, float]]:
        return [
            (
                await cost(args.binary, origin_port, {}, load),
                await cost(args.binary, origin_port, keys, load),
            )
            for _ in range(args.rounds)
        ]

    each = 600
    limited = await pairs(
        {"limits": {"requests": 1_000_000, "per": "1m"}},
        lambda port: asyncio.gather(*(send(port, each) for _ in range(CONNECTIONS))),
    )
    # Source code is what agents mostly upload, and is full of near misses.
    sources = sorted(Path(__file__).parents[1].glob("src/proxy/*.rs"))
    text = b"".join(path.read_bytes() for path in sources)
    piece, pieces = (text * (MIB // len(text) + 1))[:MIB], 256
    guarded = await pairs({"leak_guard": "refuse"}, lambda port: send(port, 1, piece, pieces))

    ratio = statistics.median(on / off for off, on in limited)
    scan = statistics.median(pieces / (on - off) for off, on in guarded)
    report = {
        "request_us": round(statistics.median(off for off, _ in limited) / each / CONNECTIONS * 1e6, 1),
        "with_rate_limit": round(ratio, 3),
        "leak_scan_mib_per_s": round(scan),
        "guarded_upload_mib_per_s": round(statistics.median(pieces / on for _, on in guarded)),
    }
    print(json.dumps(report, indent=2))
    return int(ratio >= LIMIT_TARGET or scan < SCAN_TARGET_MIB)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
