#!/usr/bin/env python3
"""Times `keystile audit verify` on a million records: python3 bench/audit_verify.py BINARY.

The log is written here, after docs/audit.md, and signed by the `openssl` command.
"""

import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECORDS = 1_000_000
TARGET_SECONDS = 5
REQUEST = (
    b'"event":"request","id":"%032x","sandbox":"build-17","sandbox_id":"5f0c1a7e9b3d2c48",'
    b'"role":"coder","client":"127.0.0.1:40312","service":"api","method":"GET","scheme":"https",'
    b'"host":"api.corp.example","port":443,"path":"/v1/items/1234","verdict":"allow",'
    b'"rule":"api.read","code":null,"secret":"key"'
)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        write_log(Path(name))
        began = time.perf_counter()
        subprocess.run([sys.argv[1], "audit", "verify", "--state-dir", name], check=True)
        seconds = time.perf_counter() - began
    print(f"{RECORDS:,} records in {seconds:.2f} s; the target is {TARGET_SECONDS} s")
    return int(seconds >= TARGET_SECONDS)


def write_log(folder: Path) -> None:
    def openssl(words: str) -> bytes:
        return subprocess.check_output(["openssl", *words.split()], cwd=folder)

    openssl("genpkey -algorithm ed25519 -out audit.key")
    openssl("pkey -in audit.key -pubout -out audit.pub")
    key = openssl("pkey -in audit.key -pubout -outform DER")[-32:-24].hex()
    digest = bytes(32)
    with (folder / "audit.jsonl").open("wb") as log:
        for seq in range(1, RECORDS + 1):
            line = b'{"v":1,"instance":"%016x","seq":%d,' % (1, seq)
            line += b'"time":"2030-01-01T00:00:00.000Z",'
            if seq % 1000 == 1 or seq == RECORDS:
                reason = {1: "start", RECORDS: "stop"}.get(seq, "interval")
                line += f'"event":"checkpoint","reason":"{reason}","key":"{key}",'.encode()
                line += f'"prev":"{digest.hex()}"'.encode()
                (folder / "message").write_bytes(line)
                signature = openssl("pkeyutl -sign -rawin -inkey audit.key -in message")
                line += f',"signature":"{signature.hex()}"'.encode()
            else:
                line += REQUEST % seq
            digest = hashlib.sha256(digest + line).digest()
            log.write(line + f',"hash":"{digest.hex()}"}}\n'.encode())


if __name__ == "__main__":
    sys.exit(main())
