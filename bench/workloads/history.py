"""What it costs to index ten million audit records, and to search them."""

import json
import shutil
import time
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path

from harness import LOOPBACK, Failure
from harness.peers import KEYSTILE
from harness.testbed import Testbed
from report.results import Row, alone

from .requests import HTTP1, request_cost

REQUESTS, REQUESTS_PER_FILE, SANDBOXES = 5_000_000, 250_000, 2000
PER_SECOND = 50
EXCHANGE = (
    '{"v":1,"instance":"0000000000000001","seq":%(n)d,"time":"%(time)s","event":"request",'
    '"id":"%(n)032x","sandbox":"job-%(who)d","sandbox_id":"%(who)016x","role":"coder",'
    '"client":"127.0.0.1:40312","service":"api","method":"GET","scheme":"https",'
    '"host":"api.corp.example","port":443,"path":"/v1/items/%(n)d","verdict":"allow",'
    '"rule":"api.read","code":null,"secret":"key","bytes_head":180,"hash":"%(n)064x"}\n'
    '{"v":1,"instance":"0000000000000001","seq":%(n)d,"time":"%(time)s","event":"response",'
    '"id":"%(n)032x","status":200,"bytes_up":0,"bytes_down":1024,"duration_ms":3,"masked":0,'
    '"code":null,"hash":"%(n)064x"}\n'
)


def write_rotated_logs(folder: Path, requests: int) -> None:
    """They end now, and the sandboxes take turns, so that each is spread over all of them."""
    start = datetime.now(UTC) - timedelta(seconds=requests / PER_SECOND)
    for first in range(0, requests, REQUESTS_PER_FILE):
        with (folder / f"requests.log.{first}").open("w") as log:
            for second in range(first // PER_SECOND, (first + REQUESTS_PER_FILE) // PER_SECOND):
                stamp = (start + timedelta(seconds=second)).strftime("%Y-%m-%dT%H:%M:%S.000Z")
                for n in range(second * PER_SECOND, (second + 1) * PER_SECOND):
                    log.write(EXCHANGE % {"n": n, "time": stamp, "who": n % SANDBOXES})


def search(testbed: Testbed) -> list[Row]:
    logs = testbed.folder / "history"
    logs.mkdir()
    requests = max(REQUESTS_PER_FILE, testbed.settings.scaled(REQUESTS))
    write_rotated_logs(logs, requests)
    with testbed.start(KEYSTILE, testbed.job()) as proxy:
        folder = proxy.server.folder

        def count(query: str) -> int:
            token = (folder / "state/admin-token").read_text().strip()
            url = f"http://{LOOPBACK}:{proxy.admin_port}/v1/requests?{query}"
            request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
            with urllib.request.urlopen(request) as response:
                return len(json.load(response)["items"])

        per_request = request_cost(testbed, proxy, HTTP1).microseconds / 1e6
        count("limit=1")
        before = proxy.server.cpu()
        for log in logs.iterdir():
            shutil.move(log, folder)
        count("limit=1")
        per_indexed = (proxy.server.cpu() - before) / requests
        times = []
        for number in range(3 * testbed.settings.runs):
            began = time.perf_counter()
            if count(f"sandbox=job-{number}&since=1h&limit=1000") < 80:
                raise Failure("the search missed records")
            times.append(1000 * (time.perf_counter() - began))
    return [
        alone("One sandbox's last hour among 10 million records, ms", times, at_most=200),
        alone(
            "CPU to index a request's records, as a ratio to the request's",
            [per_indexed / per_request],
            at_most=0.1,
        ),
    ]
