"""Java and Maven log in to the proxy, with only the variables that the gateway prints."""

import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import registries
from harness.origin import Response
from harness.process import run
from harness.registries import MAVEN_PARENT, pages, pom
from harness.sandbox import CLIENTS, Sandbox

ROOT = Path(__file__).parents[2]


class Plain(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(400 if "Proxy-Authorization" in self.headers else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def gateway(start_origin, start_gateway, key, stack):
    content = registries.maven() | {"/hello": Response(b"hello")}
    origin = start_origin(["java.corp.test"], pages(content), [f"Bearer {key}"])
    plain = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Plain))
    threading.Thread(target=plain.serve_forever, args=[0.05], daemon=True).start()
    stack.callback(plain.shutdown)
    secure = {"hosts": ["java.corp.test"], "secret": "key", "inject": "bearer"}
    address = {"address": f"127.0.0.1:{plain.server_port}"}
    services = {
        "secure": secure | {"upstream": origin.upstream, "allow": ["GET|POST /**"]},
        "plain": {"hosts": ["http://plain.corp.test"], "upstream": address, "allow": ["POST /**"]},
    }
    policy = {"secrets": {"key": {"env": "REAL_KEY"}}, "services": services}
    return start_gateway(policy | {"roles": {"ci": {"services": [*services]}}}, {"REAL_KEY": key})


@pytest.fixture
def sandbox(gateway, tmp_path):
    flags = ["--role", "ci", "--name", "job", "--format", "shell", "--admin", gateway.admin]
    return Sandbox(tmp_path, gateway.command("sandbox", "create", *flags))


@pytest.mark.parametrize("client", ["HttpClient", "HttpURLConnection"])
def test_the_jdks_clients_log_in(client, gateway, sandbox):
    java = sandbox.run("java", CLIENTS / "Get.java", client, "https://java.corp.test/hello")

    assert java.stdout == "hello\n200\n"
    assert len(gateway.exchanges(sandbox="job", secret="key")) == 1
    assert gateway.audit("request", verdict="deny") == []


def test_maven_logs_in(gateway, sandbox):
    repository = "<repository><id>corp</id><url>https://java.corp.test/maven2</url></repository>"
    project = f"<parent>{MAVEN_PARENT}</parent><artifactId>app</artifactId>"
    (sandbox.home / "pom.xml").write_text(
        pom(f"{project}<repositories>{repository}</repositories>")
    )

    sandbox.run("mvn", "-B", "-C", "-Dmaven.repo.local=repository", "validate")

    assert (sandbox.home / "repository/acme/greeting/1/greeting-1.pom").exists()
    assert [record["status"] for record in gateway.exchanges(sandbox="job")] == [200, 200]


@pytest.mark.parametrize("url", ["https://java.corp.test/hello", "http://plain.corp.test/"])
def test_each_call_logs_in_and_no_other_process_can(url, gateway, sandbox):
    with sandbox.start("java", CLIENTS / "Relay.java", url) as java:
        port = java.expect(r"port (\d+)\.")[1]
        curl = sandbox.run("curl", "--proxy", f"127.0.0.1:{port}", "-d", "x", url, check=False)

    assert java.stdout.split()[:3] == ["200"] * 3
    assert not gateway.proxy.endswith(f":{port}")
    # An empty response, or a reset.
    assert curl.status in (52, 56)
    assert len(gateway.exchanges(sandbox="job")) == 3


def test_keytool_still_reads_the_store(gateway):
    store = gateway.state / "ca-bundle.jks"

    listed = run(
        "keytool", "-list", "-storepass", "changeit", "-keystore", store, home=gateway.home
    )

    certificates = (gateway.state / "ca-bundle.pem").read_text().count("BEGIN CERTIFICATE")
    assert listed.count("trustedCertEntry") == certificates


def test_the_embedded_agent_is_built_from_its_source(gateway):
    fresh = gateway.home / "fresh.jar"
    run(ROOT / "scripts/build-java-agent", fresh, home=gateway.home)

    def entries(path):
        with zipfile.ZipFile(path) as jar:
            return {name: jar.read(name) for name in jar.namelist()}

    assert entries(gateway.state / "ca-bundle.jks") == entries(fresh), (
        "run scripts/build-java-agent"
    )
