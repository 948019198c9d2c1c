"""The time that `audit verify` and `replay` take.

The log is written here, after docs/audit.md, and signed by the `openssl` command.
"""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

from harness.command import execute
from harness.testbed import Testbed
from report.results import Row, alone

RECORDS = 1_000_000
REQUEST = (
    b'"event":"request","id":"%032x","sandbox":"build-17","sandbox_id":"5f0c1a7e9b3d2c48",'
    b'"role":"coder","client":"127.0.0.1:40312","service":"api","method":"GET","scheme":"https",'
    b'"host":"api.corp.example","port":443,"path":"/v1/items/%d","verdict":"allow",'
    b'"rule":"api.read","code":null,"secret":"key"'
)


def verify_and_replay(testbed: Testbed) -> list[Row]:
    folder = testbed.folder / "audit"
    folder.mkdir()
    write_log(folder, testbed.settings.scaled(RECORDS))
    command = [testbed.settings.binary, "audit", "verify", "--state-dir", folder]
    runs = [execute(command, folder).seconds for _ in range(testbed.settings.runs)]
    # A tenth of the requests would change.
    api = {"hosts": "api.corp.example", "allow": "GET /v1/**", "deny": "GET /v1/items/*7"}
    policy = {"services": {"api": api}, "roles": {"coder": {"services": "api"}}}
    (folder / "candidate.yaml").write_text(json.dumps(policy))
    command = [testbed.settings.binary, "replay", "audit.jsonl", "--policy=candidate.yaml"]
    replays = [execute(command, folder, status=1).seconds for _ in range(testbed.settings.runs)]
    shutil.rmtree(folder)
    return [
        alone("`audit verify` of a million records, s", runs, at_most=5),
        alone("`replay` of a million records, s", replays, at_most=10),
    ]


def write_log(folder: Path, records: int) -> None:
    def openssl(words: str) -> bytes:
        return subprocess.check_output(["openssl", *words.split()], cwd=folder)

    openssl("genpkey -algorithm ed25519 -out audit.key")
    openssl("pkey -in audit.key -pubout -out audit.pub")
    key = openssl("pkey -in audit.key -pubout -outform DER")[-32:-24].hex()
    digest = bytes(32)
    with (folder / "audit.jsonl").open("wb") as log:
        for seq in range(1, records + 1):
            line = b'{"v":1,"instance":"%016x","seq":%d,' % (1, seq)
            line += b'"time":"2030-01-01T00:00:00.000Z",'
            if seq % 1000 == 1 or seq == records:
                reason = {1: "start", records: "stop"}.get(seq, "interval")
                line += f'"event":"checkpoint","reason":"{reason}","key":"{key}",'.encode()
                line += f'"prev":"{digest.hex()}"'.encode()
                (folder / "message").write_bytes(line)
                signature = openssl("pkeyutl -sign -rawin -inkey audit.key -in message")
                line += f',"signature":"{signature.hex()}"'.encode()
            else:
                line += REQUEST % (seq, seq)
            digest = hashlib.sha256(digest + line).digest()
            log.write(line + f',"hash":"{digest.hex()}"}}\n'.encode())
