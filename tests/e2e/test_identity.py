"""Real clients log in to the proxy, and one gateway keeps many sandboxes apart."""

import base64
import http.client
import json
import ssl
from concurrent.futures import ThreadPoolExecutor

from harness.git import git_backend
from harness.origin import json_response
from harness.process import DEADLINE, run
from harness.sandbox import Sandbox

AUTHOR = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
SANDBOXES = 1000


def policy(origin, rules, roles):
    """One service for each host in `rules`, named as the host's first label."""
    services = {
        host.split(".")[0]: {
            "hosts": [host],
            "secret": "key",
            "inject": "bearer",
            "upstream": origin.upstream,
            "allow": [rule],
        }
        for host, rule in rules.items()
    }
    return {"secrets": {"key": {"env": "REAL_KEY"}}, "services": services, "roles": roles}


def operate(gateway, *args):
    return gateway.command(*args, "--admin", gateway.admin)


def test_git_answers_the_challenge_and_clones_only_its_own_repository(
    start_origin, start_gateway, key, tmp_path
):
    seed = tmp_path / "seed"
    seed.mkdir()
    run("git", "init", home=seed)
    run("git", *AUTHOR, "commit", "--allow-empty", "-m", "Start", home=seed)
    for name in ["own", "other"]:
        run("git", "clone", "--bare", ".", tmp_path / f"repositories/{name}.git", home=seed)
    backend = git_backend(tmp_path / "repositories")
    origin = start_origin(["git.corp.test"], backend, [f"Bearer {key}"])
    rules = {"git.corp.test": "GET|POST /${repo}.git/**"}
    roles = {"ci": {"services": ["git"], "params": ["repo"]}}
    gateway = start_gateway(policy(origin, rules, roles), {"REAL_KEY": key})
    flags = ["--role", "ci", "--name", "job", "--param", "repo=own", "--format", "shell"]
    sandbox = Sandbox(tmp_path, operate(gateway, "sandbox", "create", *flags))

    def clone(name, folder, *env, check=True):
        url = f"https://git.corp.test/{name}.git"
        return sandbox.run("env", *env, "git", "clone", url, folder, check=check)

    clone("own", "told")
    assert gateway.audit("request", code="unauthenticated") == []

    # Left to itself, git sends a bare CONNECT and logs in after the 407.
    clone("own", "challenged", "-u", "GIT_HTTP_PROXY_AUTHMETHOD")
    assert sandbox.run("git", "-C", "challenged", "log", "--format=%s").stdout == "Start\n"
    challenge = gateway.audit("request", code="unauthenticated")[0]
    assert gateway.audit("request", verdict="allow", sandbox="job", client=challenge["client"])

    assert clone("other", "other", check=False).status != 0
    assert all(" /own.git/" in line for line in origin.lines())

    operate(gateway, "sandbox", "revoke", "job")
    assert "407" in clone("own", "revoked", check=False).stderr


def test_a_thousand_live_sandboxes_stay_apart(start_origin, start_gateway, key):
    hosts = ["code.corp.test", "docs.corp.test"]
    origin = start_origin(hosts, lambda request: json_response(request.target), [f"Bearer {key}"])
    rules = dict.fromkeys(hosts, "GET /${repo}/**")
    roles = {name: {"services": [name], "params": ["repo"]} for name in ["code", "docs"]}
    gateway = start_gateway(policy(origin, rules, roles), {"REAL_KEY": key})
    operator = {"Authorization": f"Bearer {(gateway.state / 'admin-token').read_text().strip()}"}
    trust = ssl.create_default_context(cafile=gateway.state / "ca.pem")

    def create(n):
        order = {"role": list(roles)[n % 2], "name": f"job-{n}", "params": {"repo": f"repo-{n}"}}
        admin = http.client.HTTPConnection(gateway.admin, timeout=DEADLINE)
        admin.request("POST", "/v1/sandboxes", json.dumps(order), operator)
        token = json.load(admin.getresponse())["token"]
        admin.close()
        return token

    def connect(token, host):
        login = base64.b64encode(f"job-0:{token}".encode()).decode()
        connection = http.client.HTTPSConnection(gateway.proxy, timeout=DEADLINE, context=trust)
        connection.set_tunnel(host, 443, {"Proxy-Authorization": f"Basic {login}"})
        connection.connect()
        connection.auto_open = False  # Do not reconnect, so that a closed connection fails.
        return connection

    def get(connection, repo):
        connection.request("GET", f"/repo-{repo}/file")
        response = connection.getresponse()
        response.read()
        return response.getheader("Keystile-Refusal") or response.status

    def explore(n):
        own, foreign = connect(tokens[n], hosts[n % 2]), connect(tokens[n], hosts[1 - n % 2])
        verdicts = get(own, n), get(own, (n + 2) % SANDBOXES), get(foreign, n)
        foreign.close()
        assert verdicts == (200, "no_rule", "no_rule")
        return own

    everyone = range(SANDBOXES)
    with ThreadPoolExecutor(8) as pool:
        tokens = list(pool.map(create, everyone))
        connections = list(pool.map(explore, everyone))
        operate(gateway, "sandbox", "revoke", "job-500")
        after = list(pool.map(get, connections, everyone))
    for connection in connections:
        connection.close()

    assert after == ["unauthenticated" if n == 500 else 200 for n in everyone]
    assert len(origin.seen) == 2 * SANDBOXES - 1
    allowed = {(r["sandbox"], r["path"]) for r in gateway.audit("request", verdict="allow")}
    assert allowed == {(f"job-{n}", f"/repo-{n}/file") for n in everyone}
    listed = json.loads(operate(gateway, "sandbox", "list", "--json"))
    assert sorted(s["name"] for s in listed) == sorted(f"job-{n}" for n in everyone if n != 500)


def test_curl_logs_in_by_connect_and_by_socks(api, start_gateway, key, tmp_path):
    rules = {"api.corp.test": "GET /v1/**"}
    roles = {"agent": {"services": ["api"]}}
    gateway = start_gateway(policy(api.origin, rules, roles), {"REAL_KEY": key})
    issued = json.loads(operate(gateway, "sandbox", "create", "--role", "agent", "--json"))
    sandbox = Sandbox(tmp_path, "")

    def works(proxy):
        flags = ["--fail", "--proxy", proxy, "--cacert", gateway.state / "ca.pem"]
        return sandbox.run("curl", *flags, "https://api.corp.test/v1/x", check=False).status == 0

    assert works(issued["proxy_url"])
    for scheme in ["http", "socks5h"]:
        assert works(f"{scheme}://anyone:{issued['token']}@{gateway.proxy}")
        assert not works(f"{scheme}://anyone:wrong@{gateway.proxy}")
        assert not works(f"{scheme}://{gateway.proxy}")
    assert [record["sandbox_id"] for record in gateway.exchanges()] == [issued["id"]] * 3
    assert len(gateway.audit("request", code="unauthenticated")) == 4


def test_a_pod_exchanges_its_real_token(kubernetes, api, start_gateway, key, tmp_path):
    namespace = kubernetes.namespace()
    pod = {"metadata": {"name": "agent"}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    uid = kubernetes.call(f"/api/v1/namespaces/{namespace}/pods", pod)["metadata"]["uid"]
    (tmp_path / "gateway.jwt").write_text(kubernetes.token(namespace, "default"))
    (tmp_path / "pod.jwt").write_text(kubernetes.token(namespace, "default", "keystile", "agent"))
    jwt = {
        "issuer": kubernetes.url,
        "audience": "keystile",
        "subject": f"system:serviceaccount:{namespace}:*",
        "ca_file": str(kubernetes.ca_file),
        "token_file": str(tmp_path / "gateway.jwt"),
    }
    rules = {"api.corp.test": "GET /v1/**"}
    roles = {"agent": {"services": ["api"], "identify": [{"jwt": jwt}]}}
    gateway = start_gateway(policy(api.origin, rules, roles), {"REAL_KEY": key})
    flags = ["--jwt-file", tmp_path / "pod.jwt", "--format", "shell"]
    sandbox = Sandbox(tmp_path, operate(gateway, "sandbox", "create", *flags))
    direct = f"http://pod:{(tmp_path / 'pod.jwt').read_text()}@{gateway.proxy}"

    sandbox.run("curl", "--fail", "https://api.corp.test/v1/x")
    sandbox.run("curl", "--fail", "--proxy", direct, "https://api.corp.test/v1/x")

    first, second = gateway.exchanges()
    assert first["sandbox_id"] == second["sandbox_id"]
    assert first["sandbox"].endswith(f":{uid}")
