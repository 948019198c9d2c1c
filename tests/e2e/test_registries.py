"""Package managers install from private registries through the presets."""

import pytest

from harness import registries
from harness.keys import basic
from harness.registries import INDEX, WHEEL, pages

REGISTRY = "https://npm.corp.test"


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_python_package_installs(installer, start_origin, serve, key):
    index = registries.pypi()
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


@pytest.fixture
def npm_registry(start_origin, key):
    registry = registries.npm(REGISTRY)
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
