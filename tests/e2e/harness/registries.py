"""One package named `greeting` in each registry's format, as pages for an origin."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile
from collections.abc import Mapping
from typing import Literal

from harness.origin import App, Response, json_response

type Pages = dict[str, Response]

INDEX = "https://pypi.corp.test/simple"
WHEEL = "greeting-1.0-py3-none-any.whl"
GO_MODULE = "corp.test/greeting"
# A parent is all that `mvn validate` downloads: it needs no plugin.
MAVEN_PARENT = "<groupId>acme</groupId><artifactId>greeting</artifactId><version>1</version>"


def pages(by_target: Mapping[str, Response]) -> App:
    return lambda request: by_target.get(request.target, Response(status=404))


def wheel() -> bytes:
    info = "greeting-1.0.dist-info"
    files = {
        "greeting.py": "print('hello from a wheel')\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{info}/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    return _zip(files)


def pypi() -> Pages:
    content = wheel()
    link = f'<a href="/packages/{WHEEL}#sha256={hashlib.sha256(content).hexdigest()}">{WHEEL}</a>'
    return {
        "/simple/greeting/": Response(link.encode(), headers={"Content-Type": "text/html"}),
        f"/packages/{WHEEL}": Response(content),
    }


def npm(url: str) -> Pages:
    """The package is `@acme/greeting`."""
    manifest = {"name": "@acme/greeting", "version": "1.0.0"}
    code = "console.log('hello from npm')"
    content = _tar({"package/package.json": json.dumps(manifest), "package/index.js": code})
    path = "/@acme/greeting/-/greeting-1.0.0.tgz"
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(content).digest()).decode()
    package = {
        "name": "@acme/greeting",
        "dist-tags": {"latest": "1.0.0"},
        "time": {"1.0.0": "2020-01-01T00:00:00.000Z"},
        "versions": {"1.0.0": manifest | {"dist": {"tarball": url + path, "integrity": integrity}}},
    }
    names = ["/@acme%2fgreeting", "/@acme%2Fgreeting", "/@acme/greeting"]
    return dict.fromkeys(names, json_response(package)) | {path: Response(content)}


def crates(url: str) -> Pages:
    manifest = '[package]\nname = "greeting"\nversion = "1.0.0"\n'
    code = 'pub const TEXT: &str = "hello from a crate";'
    content = _tar({"greeting-1.0.0/Cargo.toml": manifest, "greeting-1.0.0/src/lib.rs": code})
    entry = {"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}}
    return {
        "/index/config.json": json_response({"dl": f"{url}/crates"}),
        "/index/gr/ee/greeting": json_response(entry | {"cksum": _sha256(content)}),
        "/crates/greeting/1.0.0/download": Response(content),
    }


def go() -> Pages:
    manifest, root = f"module {GO_MODULE}\n", f"{GO_MODULE}@v1.0.0"
    files = {f"{root}/go.mod": manifest, f"{root}/hello.txt": "hello from a module\n"}
    return {
        f"/{GO_MODULE}/@v/list": Response(b"v1.0.0\n"),
        f"/{GO_MODULE}/@v/v1.0.0.info": json_response({"Version": "v1.0.0"}),
        f"/{GO_MODULE}/@v/v1.0.0.mod": Response(manifest.encode()),
        f"/{GO_MODULE}/@v/v1.0.0.zip": Response(_zip(files)),
    }


def maven() -> Pages:
    content = pom(f"{MAVEN_PARENT}<packaging>pom</packaging>").encode()
    path = "/maven2/acme/greeting/1/greeting-1.pom"
    checksum = hashlib.sha1(content).hexdigest().encode()
    return {path: Response(content), f"{path}.sha1": Response(checksum)}


def pom(inner: str) -> str:
    return f"<project><modelVersion>4.0.0</modelVersion>{inner}</project>"


def conda() -> Pages:
    """The channel is `acme`."""
    index = {"name": "greeting", "version": "1.0", "build": "0", "build_number": 0, "depends": []}
    files = {
        "info/index.json": json.dumps(index),
        "info/files": "hello.txt\n",
        "hello.txt": "hello from conda\n",
    }
    content, name = _tar(files, "w:bz2"), "greeting-1.0-0.tar.bz2"
    record = index | {"sha256": _sha256(content), "size": len(content)}
    return {
        "/acme/noarch/repodata.json": json_response({"packages": {name: record}}),
        f"/acme/noarch/{name}": Response(content),
    }


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _zip(files: Mapping[str, str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def _tar(files: Mapping[str, str], mode: Literal["w:gz", "w:bz2"] = "w:gz") -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()
