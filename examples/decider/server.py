"""A decider that speaks OPA's data API, with the rule of jobs.rego. It also checks the signature.

HOOK_KEY=... python3 server.py PORT
"""

import hashlib
import hmac
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MAX_AGE_SECONDS = 60


def decide(request: dict[str, Any]) -> dict[str, object]:
    body = request["body"]
    replicas = body.get("replicas") if isinstance(body, dict) else None
    if isinstance(replicas, int) and replicas <= 3:
        return {"allow": True}
    return {"allow": False, "reason": "a job may have at most 3 replicas"}


def is_signed(header: str, body: bytes) -> bool:
    sent_at, _, tag = header.removeprefix("t=").partition(",v1=")
    mac = hmac.new(os.environb[b"HOOK_KEY"], sent_at.encode() + b"." + body, hashlib.sha256)
    is_ours = hmac.compare_digest(mac.hexdigest().encode(), tag.encode())
    return is_ours and abs(time.time() - int(sent_at)) < MAX_AGE_SECONDS


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not is_signed(self.headers.get("Keystile-Signature", ""), body):
            self.send_error(401)
            return
        answer = json.dumps({"result": decide(json.loads(body)["input"])}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    print("listening", flush=True)
    server.serve_forever()
