"""Certificates made by openssl, so that none depends on the code under test."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.process import run

YEAR = 365 * 24 * 3600

# openssl commands that print a private key, by the form in which they print it.
KEY_FORMS = {
    "ec-pkcs8": "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
    "ec-sec1": "ecparam -genkey -name secp384r1",
    "rsa-pkcs1": "genrsa -traditional 2048",
}


@dataclass(frozen=True)
class Certificate:
    cert: Path
    key: Path


def make_ca(
    folder: Path, subject: str, key_form: str = "ec-pkcs8", issuer: Certificate | None = None
) -> Certificate:
    """A root, or with `issuer` an intermediate."""
    extensions = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign,cRLSign"]
    return _make(folder, subject, key_form, extensions, issuer)


def make_leaf(issuer: Certificate, hosts: Sequence[str]) -> Certificate:
    """`hosts` are names or IPv4 addresses."""
    names = ",".join(f"{'IP' if host[-1].isdigit() else 'DNS'}:{host}" for host in hosts)
    extensions = [f"subjectAltName={names}", "extendedKeyUsage=serverAuth"]
    return _make(issuer.cert.parent.parent, f"/CN={hosts[0]}", "ec-pkcs8", extensions, issuer)


def make_client(
    issuer: Certificate, name: str, alternatives: Sequence[str] = (), seconds: float = YEAR
) -> Certificate:
    """`alternatives` are such as `URI:...`. It expires in `seconds`, which may be negative."""
    extensions = ["extendedKeyUsage=clientAuth"]
    if alternatives:
        extensions.append(f"subjectAltName={','.join(alternatives)}")
    folder = issuer.cert.parent.parent
    return _make(folder, f"/CN={name}", "ec-pkcs8", extensions, issuer, seconds)


def _make(
    folder: Path,
    subject: str,
    key_form: str,
    extensions: list[str],
    issuer: Certificate | None,
    seconds: float = YEAR,
) -> Certificate:
    home = Path(tempfile.mkdtemp(prefix="certificate-", dir=folder))
    made = Certificate(home / "cert.pem", home / "key.pem")
    made.key.touch(mode=0o600)
    made.key.write_text(run("openssl", *KEY_FORMS[key_form].split(), home=home))

    request = ["openssl", "req", "-x509", "-config", "/dev/null"]
    for option, offset in [("-not_before", -3600), ("-not_after", seconds)]:
        request += [option, time.strftime("%Y%m%d%H%M%SZ", time.gmtime(time.time() + offset))]
    request += ["-subj", subject, "-key", str(made.key)]
    for extension in extensions:
        request += ["-addext", extension]
    if issuer:
        request += ["-CA", str(issuer.cert), "-CAkey", str(issuer.key)]
    made.cert.write_text(run(*request, home=home))
    return made
