"""P-256 authorities, each with one certificate for every name under the benchmark's domain."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import DOMAIN


@dataclass(frozen=True)
class Authority:
    cert: Path
    key: Path
    # Its certificate for the domain, with that certificate's key, in one file.
    leaf: Path


def make_authority(folder: Path, name: str) -> Authority:
    made = Authority(*(folder / f"{name}-{part}.pem" for part in ("ca", "ca-key", "leaf")))
    issue(
        made.key,
        made.cert,
        name,
        *("-addext", "basicConstraints=critical,CA:TRUE"),
        *("-addext", "keyUsage=critical,keyCertSign"),
    )
    issue(
        made.leaf,
        made.leaf,
        DOMAIN,
        *("-CA", made.cert, "-CAkey", made.key),
        *("-addext", f"subjectAltName=DNS:*.{DOMAIN}"),
        *("-addext", "basicConstraints=CA:FALSE"),
    )
    return made


def issue(key: Path, cert: Path, name: str, *options: str | Path) -> None:
    request = f"openssl req -x509 -days 1 -noenc -newkey ec -pkeyopt group:P-256 -subj /CN={name}"
    words = [*request.split(), "-keyout", str(key), "-out", str(cert), *map(str, options)]
    subprocess.run(words, check=True, capture_output=True)
    # Squid reads them after it has given up root.
    key.chmod(0o644)
