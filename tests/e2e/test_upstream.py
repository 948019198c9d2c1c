"""Origins as they really are: private certificates, old TLS, a parent proxy, one's own server."""

import gzip
import json
import re
import sys

import pytest

from harness.process import Process, free_port, run
from harness.squid import Squid

HOST = "own.corp.test"
URL = f"https://{HOST}/"
NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
NAMED = f"-addext subjectAltName=DNS:{HOST}"
CA = f"openssl req -x509 {NEW_KEY} -keyout ca.key -out ca.pem -subj /CN=Root"
MIDDLE = f"""{CA}
    openssl req -x509 {NEW_KEY} -keyout middle.key -out middle.pem -subj /CN=Middle \
        -CA ca.pem -CAkey ca.key"""
SELF_SIGNED = f"openssl req -x509 {NEW_KEY} -keyout key.pem -out cert.pem"
REQUEST = f"openssl req {NEW_KEY} -keyout key.pem -subj /CN={HOST}"
SIGN = "openssl x509 -req -copy_extensions copy -out cert.pem"
BY_CA = f"{SIGN} -CA ca.pem -CAkey ca.key"
LEAF = "-addext basicConstraints=CA:FALSE"

# How the certificate is made, the file that is named, and words of the refusal if there is one.
CERTIFICATES = {
    "self-signed": (f"{SELF_SIGNED} -subj /CN=x {NAMED}", "cert.pem", None),
    "common-name": (f"{SELF_SIGNED} -subj /CN={HOST}", "cert.pem", None),
    "wildcard-common-name": (f"{SELF_SIGNED} -subj '/CN=*.corp.test'", "cert.pem", None),
    "no-extensions": (f"{CA}; {REQUEST} | {BY_CA}", "ca.pem", None),
    "leaf-marked-as-ca": (
        f"{CA}; {SELF_SIGNED} -subj /CN=x {NAMED} -CA ca.pem -CAkey ca.key",
        "ca.pem",
        None,
    ),
    "leaf-alone": (f"{CA}; {REQUEST} {NAMED} | {BY_CA}", "cert.pem", None),
    "intermediate": (
        f"{MIDDLE}; {REQUEST} {NAMED} | {SIGN} -CA middle.pem -CAkey middle.key",
        "middle.pem",
        None,
    ),
    "other-common-name": (f"{SELF_SIGNED} -subj /CN=other.test", "cert.pem", "another name"),
    "other-alternative-name": (
        f"{SELF_SIGNED} -subj /CN={HOST} -addext subjectAltName=DNS:other.test",
        "cert.pem",
        "another name",
    ),
    "expired": (f"{REQUEST} {NAMED} | {SIGN} -key key.pem -days -1", "cert.pem", "expired"),
    "expired-ca": (
        f"""{CA}; {REQUEST} {NAMED} | {BY_CA}
        openssl x509 -in ca.pem -key ca.key -days -1 -out old.pem""",
        "old.pem",
        "expired",
    ),
    "not-named": (f"{CA}; {SELF_SIGNED} -subj /CN={HOST} {NAMED}", "ca.pem", "`ca_file`"),
    "forged-issuer": (f"{CA}; {REQUEST} | {BY_CA}; {CA}", "ca.pem", "`ca_file`"),
    "signed-by-a-leaf": (
        f"""openssl req {NEW_KEY} -keyout ca.key -subj /CN=Leaf {LEAF} |
            openssl x509 -req -copy_extensions copy -key ca.key -out ca.pem
        {REQUEST} {NAMED} | {BY_CA}""",
        "ca.pem",
        "`ca_file`",
    ),
    "signed-by-a-leaf-without-constraints": (
        f"""openssl req {NEW_KEY} -keyout ca.key -subj /CN=Leaf -addext subjectAltName=DNS:a.test |
            openssl x509 -req -copy_extensions copy -key ca.key -out ca.pem
        {REQUEST} {NAMED} | {BY_CA}""",
        "ca.pem",
        "`ca_file`",
    ),
    "outside-constraints": (
        f"{CA} -addext 'nameConstraints=permitted;DNS:other.test'; {REQUEST} {LEAF} | {BY_CA}",
        "ca.pem",
        "another name",
    ),
    "for-clients": (
        f"{SELF_SIGNED} -subj /CN={HOST} -addext extendedKeyUsage=clientAuth",
        "cert.pem",
        "not for a TLS server",
    ),
}


@pytest.fixture
def fetch(stack, tmp_path, start_gateway):
    """Returns whether curl gets through directly, and the gateway's refusal if it has one."""

    def fetch(script, ca_file, *server_flags):
        system = {"PATH": "/usr/bin:/bin"}
        run("sh", "-ec", script, home=tmp_path, env=system)
        address = f"127.0.0.1:{free_port()}"
        server = ["/usr/bin/openssl", "s_server", "-www", "-accept", address, *server_flags]
        server += ["-cert", "cert.pem", "-key", "key.pem"]
        stack.enter_context(Process(server, tmp_path)).expect("ACCEPT")
        curl = ["/usr/bin/curl", "--cacert", ca_file, "--connect-to", f"::{address}", URL]
        direct = Process(curl, tmp_path).finish(check=False)

        upstream = {"address": address, "ca_file": str(tmp_path / ca_file)}
        service = {"hosts": [HOST], "upstream": upstream, "allow": ["GET /**"]}
        gateway = start_gateway({"services": {"own": service}})
        body = gateway.sandbox().run("curl", URL).stdout
        return direct.status == 0, None if "s_server" in body else json.loads(body)["error"]

    return fetch


@pytest.mark.parametrize("name", CERTIFICATES)
def test_a_named_certificate_is_trusted_as_curl_trusts_it(name, fetch):
    script, ca_file, words = CERTIFICATES[name]

    curl_trusts, error = fetch(script, ca_file)

    assert curl_trusts == (words is None)
    if words is None:
        assert error is None
    else:
        assert error["code"] == "upstream_untrusted"
        assert words in error["message"] and "Retrying will not help" in error["message"]


def test_a_certificate_without_extensions_works_in_tls_1_2(fetch):
    assert fetch(*CERTIFICATES["no-extensions"][:2], "-tls1_2") == (True, None)


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        ("-tls1_2 -cipher ECDHE-ECDSA-AES128-SHA256", "not CBC", "tunnel: true"),
        ("-tls1 -cipher DEFAULT:@SECLEVEL=0", "1.2 or 1.3", "tunnel: true"),
        ("-tls1_3 -Verify 1", "client certificate", "client_cert"),
        ("-tls1_2 -Verify 1", "client certificate", "client_cert"),
    ],
)
def test_a_lasting_tls_failure_names_its_cause(flags, cause, remedy, fetch):
    _, error = fetch(*CERTIFICATES["self-signed"][:2], *flags.split())

    assert cause in error["message"] and remedy in error["message"]
    assert "Retrying will not help" in error["message"]


@pytest.fixture
def files(stack, tmp_path):
    """A folder, and a plain HTTP server for it."""
    folder, port = tmp_path / "files", free_port()
    folder.mkdir()
    argv = [sys.executable, "-um", "http.server", "-b", "127.0.0.1", "-d", folder, str(port)]
    server = stack.enter_context(Process(argv, tmp_path))
    server.expect("Serving HTTP")
    return folder, port, server


def test_https_to_a_plain_port_says_so(files, start_gateway):
    upstream = {"address": f"127.0.0.1:{files[1]}"}
    service = {"hosts": [HOST], "upstream": upstream, "allow": ["GET /**"]}

    body = start_gateway({"services": {"own": service}}).sandbox().run("curl", URL).stdout

    assert "does not speak TLS" in body and "Retrying will not help" in body


def test_apt_works_through_a_stock_squid(files, stack, tmp_path, start_gateway):
    folder, port, server = files
    control = "Package: hello\nVersion: 1.0~a+b\nArchitecture: all\nMaintainer: t\nDescription: t\n"
    (tmp_path / "hello/DEBIAN").mkdir(parents=True)
    (tmp_path / "hello/DEBIAN/control").write_text(control)
    run("dpkg-deb", "--build", "hello", folder, home=tmp_path)
    [package] = folder.iterdir()
    digest = run("sha256sum", package, home=tmp_path).split()[0]
    index = f"Filename: ./{package.name}\nSize: {package.stat().st_size}\nSHA256: {digest}\n"
    (folder / "Packages.gz").write_bytes(gzip.compress((control + index).encode()))
    squid = Squid(stack, tmp_path, hosts="apt.corp.test")
    mirror = f"http://apt.corp.test:{port}"
    policy = {"services": {"apt": {"hosts": [mirror], "allow": ["GET /**"]}}}
    # Nothing answers there, so only the parent can resolve the name.
    gateway = start_gateway(policy, flags=[*squid.flags(), f"--dns=127.0.0.1:{free_port()}"])
    sandbox = gateway.sandbox()
    (sandbox.home / "state/lists/partial").mkdir(parents=True)
    (sandbox.home / "sources.list").write_text(f"deb [trusted=yes] {mirror}/ ./\n")
    (sandbox.home / "apt.conf").write_text(f"""
        Dir::Etc "{sandbox.home}"; Dir::State "{sandbox.home}/state"; Dir::Cache "{sandbox.home}";
        Dir::State::status "/dev/null";
    """)
    apt = ["env", f"APT_CONFIG={sandbox.home}/apt.conf", "apt-get"]

    sandbox.run(*apt, "update", "--error-on=any")
    sandbox.run(*apt, "download", "hello")

    assert (sandbox.home / package.name).read_bytes() == package.read_bytes()
    fetched = rf"/200 \d+ GET {mirror}/\S*hello_\S+ gateway "
    squid.process.until(lambda: re.search(fetched, squid.log.read_text()), "Squid's record")
    assert "CONNECT" not in squid.log.read_text()
    assert "Packages.gz" in server.stderr
    assert gateway.audit("request", verdict="deny") == []


def test_a_port_that_squid_will_not_tunnel_names_the_cause(api, serve, stack, tmp_path):
    gateway = serve(api.service, flags=Squid(stack, tmp_path).flags())

    body = gateway.sandbox().run("curl", "https://api.corp.test/v1/items").stdout

    assert "does not allow CONNECT" in body and "Retrying will not help" in body


def test_curl_reaches_its_own_server_directly_unless_the_policy_lists_it(files, start_gateway):
    port = files[1]
    upstream = {"address": f"127.0.0.1:{port}"}
    listed = {"hosts": [f"http://localhost:{port}"], "upstream": upstream, "allow": ["GET /**"]}

    for services, recorded in [({}, []), ({"own": listed}, ["localhost"])]:
        gateway = start_gateway({"services": services})
        for host in ["localhost", "127.0.0.1"]:
            gateway.sandbox().run("curl", "--fail", f"http://{host}:{port}/")

        assert [record["host"] for record in gateway.audit("request")] == recorded


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_curl_sends_json_in_a_query_and_learns_why_a_request_is_malformed(version, api, serve):
    gateway = serve(api.service)
    sandbox, url = gateway.sandbox(), "https://api.corp.test/v1/items"

    sandbox.run("curl", "--fail", "--globoff", version, url + '?f={"a":1}')
    refused = sandbox.run("curl", version, "--request-target", "/v1/a b", url)

    assert api.origin.lines() == ["GET /v1/items?f={%22a%22:1}"]
    error = json.loads(refused.stdout)["error"]
    assert [r["id"] for r in gateway.audit("request", code="bad_request")] == [error["request_id"]]
