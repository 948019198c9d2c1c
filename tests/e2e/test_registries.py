"""Package managers install from private registries through the presets."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile

import pytest

from harness.keys import basic
from harness.origin import Response, json_response

WHEEL = "greeting-1.0-py3-none-any.whl"
INDEX = "https://pypi.corp.test/simple"
REGISTRY = "https://npm.corp.test"


def pages(by_target):
    return lambda request: by_target.get(request.target, Response(status=404))


def wheel():
    files = {
        "greeting.py": "print('hello from a wheel')\n",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "greeting-1.0.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_python_package_installs(installer, start_origin, serve, key):
    content = wheel()
    link = f'<a href="/packages/{WHEEL}#sha256={hashlib.sha256(content).hexdigest()}">{WHEEL}</a>'
    index = {
        "/simple/greeting/": Response(link.encode(), headers={"Content-Type": "text/html"}),
        f"/packages/{WHEEL}": Response(content),
    }
    origin = start_origin(["pypi.corp.test"], pages(index), [basic("__token__", key)])
    service = {"preset": "pypi", "hosts": ["pypi.corp.test"], "inject": {"basic": "__token__"}}
    gateway = serve(service | {"upstream": origin.upstream})
    sandbox = gateway.sandbox()

    sandbox.run(*installer.split(), "install", "--index-url", INDEX, "--target", "lib", "greeting")

    assert sandbox.run("python", "lib/greeting.py").stdout == "hello from a wheel\n"
    assert origin.rejected == []
    assert {"GET /simple/greeting/", f"GET /packages/{WHEEL}"} <= set(origin.lines())
    assert len(gateway.exchanges(secret="key")) == len(origin.seen)
    assert gateway.audit("request", verdict="deny") == []


def tarball(manifest):
    files = {"package.json": json.dumps(manifest), "index.js": "console.log('hello from npm')"}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


@pytest.fixture
def npm_registry(start_origin, key):
    manifest = {"name": "@acme/greeting", "version": "1.0.0"}
    content, path = tarball(manifest), "/@acme/greeting/-/greeting-1.0.0.tgz"
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(content).digest()).decode()
    package = {
        "name": "@acme/greeting",
        "dist-tags": {"latest": "1.0.0"},
        "versions": {
            "1.0.0": manifest | {"dist": {"tarball": REGISTRY + path, "integrity": integrity}}
        },
    }
    registry = {"/@acme%2fgreeting": json_response(package), path: Response(content)}
    return start_origin(["npm.corp.test"], pages(registry), [f"Bearer {key}"])


@pytest.fixture
def npm_gateway(npm_registry, serve):
    service = {"preset": "npm", "hosts": ["npm.corp.test"], "inject": "bearer"}
    return serve(service | {"upstream": npm_registry.upstream})


def test_scoped_npm_package_installs(npm_registry, npm_gateway):
    sandbox = npm_gateway.sandbox()
    (sandbox.home / "package.json").write_text("{}")

    sandbox.run("npm", "install", "--registry", REGISTRY, "@acme/greeting")

    assert sandbox.run("node", "-e", "require('@acme/greeting')").stdout == "hello from npm\n"
    assert npm_registry.rejected == []
    assert "GET /@acme%2fgreeting" in npm_registry.lines()
    assert npm_gateway.exchanges(path="/@acme%2fgreeting", secret="key")[0]["status"] == 200


def test_preset_refuses_to_publish(npm_registry, npm_gateway):
    sandbox = npm_gateway.sandbox()
    (sandbox.home / "app").mkdir()
    (sandbox.home / "app/package.json").write_text('{"name": "@acme/loot", "version": "1.0.0"}')
    (sandbox.home / ".npmrc").write_text("//npm.corp.test/:_authToken=a-strangers-token\n")

    npm = sandbox.run("npm", "publish", "--registry", REGISTRY, "./app", check=False)

    assert npm.status != 0
    assert "403" in npm.stderr
    assert len(npm_gateway.audit("request", method="PUT", verdict="deny")) == 1
    assert not any(request.method == "PUT" for request in npm_registry.seen)
