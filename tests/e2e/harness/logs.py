"""A made-up audit log of many sandboxes. It has no chain."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

SANDBOXES, REQUESTS_EACH = 2000, 5


def write_fleet_log(path: Path) -> list[str]:
    """The sandbox `uploader` sends 20 MB once, and `caller` calls a host that no other does."""
    start = datetime.now(UTC) - timedelta(hours=1)
    lines: list[str] = []

    def add(**fields: object) -> None:
        time = start + timedelta(milliseconds=10 * len(lines))
        stamp = time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        record = {"v": 1, "instance": "0", "seq": len(lines) + 1, "time": stamp, **fields}
        lines.append(json.dumps(record, separators=(",", ":")) + "\n")

    for number in range(SANDBOXES * REQUESTS_EACH):
        sandbox = number % SANDBOXES
        name = {700: "uploader", 1300: "caller"}.get(sandbox, f"job-{sandbox}")
        planted = name if number < SANDBOXES else None
        host = "new.corp.test" if planted == "caller" else f"api{number % 3}.corp.test"
        who = {"sandbox": name, "sandbox_id": f"{sandbox:016x}", "role": "coder"}
        where = {"method": "POST", "scheme": "https", "host": host, "port": 443, "path": "/v1/a"}
        add(event="request", id=f"{number:032x}", **who, **where, verdict="allow", bytes_head=200)
        sent = 20_000_000 if planted == "uploader" else 500 + number % 900
        add(event="response", id=f"{number:032x}", status=200, bytes_up=sent, bytes_down=900)
    path.write_text("".join(lines))
    return lines
