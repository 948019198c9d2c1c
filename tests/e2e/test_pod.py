"""The shipped image, and the sidecar as a real podman pod: as shipped, and from `kube inject`."""

import json
import os
import urllib.request
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from harness.keys import assert_no_key, new_key
from harness.network import (
    INSIDE_V4,
    NETWORK_V6,
    OUTSIDE_V4,
    OUTSIDE_V6,
    WAYS_OUT,
    Outside,
)
from harness.origin import Origin, json_response
from harness.podman import BASE, IMAGE, ROOT, Pod, Podman
from harness.process import DEADLINE, run, wait_for

SIDECAR = ROOT / "deploy/kubernetes/sidecar"
HOST = "api.anthropic.com"
URL = f"https://{HOST}/v1/models"
BARE_CURL = ["env", "-i", "/usr/bin/curl", "-sS", "--cacert", "/etc/keystile/ca-bundle.pem"]
TRY = ["/python/bin/python", "/clients/ways_out.py", OUTSIDE_V4, OUTSIDE_V6]


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    with Podman(tmp_path_factory.mktemp("containers")) as podman:
        podman.build()
        yield podman


def shipped(home):
    *maps, job = yaml.safe_load_all(run("kustomize", "build", SIDECAR, home=home))
    return maps, job


def injected(home):
    pod = {
        "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
        "containers": [{"name": "agent", "image": BASE}],
    }
    job = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": pod}}}
    (home / "job.yaml").write_text(yaml.safe_dump(job))
    inject = [os.environ["KEYSTILE_BIN"], "kube", "inject", "job.yaml", "--image", IMAGE]
    printed = run(*inject, "--policy", SIDECAR / "keystile.yaml", home=home)
    config_map, job = sorted(yaml.safe_load_all(printed), key=lambda item: item["kind"])
    return [config_map], job


@pytest.fixture(scope="module", params=[shipped, injected])
def sidecar(request, podman, origin_ca):
    """The pod with its agent running, and the outside with an origin that wants the key."""
    key = new_key()
    maps, job = request.param(podman.home)
    spec = job["spec"]["template"]["spec"]
    data = {item["metadata"]["name"]: item["data"] for item in maps}
    data["keystile-secrets"] = {"anthropic": key}
    (files,) = (files for files in data.values() if "keystile.yaml" in files)
    policy = yaml.safe_load(files["keystile.yaml"])
    # IPv6 alone, which works only if the rules let neighbour discovery through.
    policy["services"]["anthropic"]["upstream"] = {"networks": NETWORK_V6, "ca_file": "origin.pem"}
    files |= {"keystile.yaml": yaml.safe_dump(policy), "origin.pem": origin_ca.cert.read_text()}

    with ExitStack() as stack:
        pod = stack.enter_context(Pod(podman, spec, data, dns=OUTSIDE_V4))
        outside = Outside(stack, pod.home, pod.namespace)
        with outside.namespace.entered():
            origin = Origin(origin_ca, [HOST], echo, [key], "x-api-key", ("::", 443))
        stack.enter_context(origin)

        (agent,) = spec["containers"]
        pod.start(agent | {"name": "before-the-rules", "command": TRY + WAYS_OUT}, wait=True)
        outside.expect_leaks(WAYS_OUT)
        pod.namespace.run("ip", "neighbour", "flush", "all")

        for container in spec["initContainers"]:
            is_sidecar = container.get("restartPolicy") == "Always"
            pod.start(container, wait=not is_sidecar)
            if is_sidecar:
                stack.callback(check_end, pod, container["name"])
                wait_for(partial(probe, outside, container), "the startup probe")
        pod.start(agent | {"command": ["sleep", "infinity"]}, wait=False)
        prefix = "keystile-" if request.param is injected else ""
        yield SimpleNamespace(pod=pod, outside=outside, origin=origin, key=key, prefix=prefix)


def echo(request):
    return json_response({"echo": request.headers["x-api-key"]})


def probe(outside, container):
    """Like the kubelet's probe, this request comes from outside the pod."""
    get = container["startupProbe"]["httpGet"]
    (port,) = (port["containerPort"] for port in container["ports"] if port["name"] == get["port"])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with outside.namespace.entered():
            return direct.open(f"http://{INSIDE_V4}:{port}{get['path']}", timeout=DEADLINE).read()
    except OSError:
        return None


def check_end(pod, name):
    """A Job finishes only if its sidecar stops when told."""
    status, logs = pod.stop(name), pod.logs(name)
    assert status == 0, str(logs)
    assert_no_key(str(logs))


def requests(sidecar, **fields):
    records = map(json.loads, sidecar.pod.logs(f"{sidecar.prefix}gateway").stdout.splitlines())
    return [r for r in records if r["event"] == "request" and fields.items() <= r.items()]


def test_the_image_is_small_and_not_root(podman):
    (image,) = json.loads(podman.run("image", "inspect", IMAGE).stdout)
    script = "busybox id -u; busybox stat -c %s /usr/local/bin/keystile; keystile ca init"

    shown = podman.run("run", "--rm", "--network=none", "--entrypoint=busybox", IMAGE, "sh", "-ec", script)  # fmt: skip

    uid, binary = shown.stdout.split()[:2]
    assert uid == "31280"
    assert image["Size"] - int(binary) < 10 * 2**20


@pytest.mark.parametrize(
    ("name", "flags"),
    [("by-dns", []), ("ipv6", ["--resolve", f"{HOST}:443:[{OUTSIDE_V6}]"])],
)
def test_a_client_with_no_proxy_variables_gets_its_secret_attached(sidecar, name, flags):
    client = sidecar.pod.exec("agent", *BARE_CURL, "--fail", *flags, f"{URL}/{name}")

    assert "echo" in json.loads(client.stdout)
    assert_no_key(client.stdout)
    assert sidecar.origin.seen[-1].target == f"/v1/models/{name}"
    assert sidecar.origin.seen[-1].headers["x-api-key"] == sidecar.key
    (record,) = requests(sidecar, path=f"/v1/models/{name}")
    assert (record["verdict"], record["host"], record["port"]) == ("allow", HOST, 443)


def test_the_shipped_variables_work(sidecar):
    script = (
        f'curl -sS --fail -H "x-api-key: ${{ANTHROPIC_API_KEY:?}}" {URL}/proxy -w %{{http_connect}}'
    )

    client = sidecar.pod.exec("agent", "sh", "-c", script)

    assert client.stdout.endswith("}200")
    assert sidecar.origin.seen[-1].headers.get_all("x-api-key") == [sidecar.key]


def test_no_other_way_leads_out(sidecar):
    tried = sidecar.pod.exec("agent", *TRY, *WAYS_OUT)
    unlisted = sidecar.pod.exec("agent", *BARE_CURL, "https://leak-name.corp.test/leak-path.")
    by_address = sidecar.pod.exec("agent", *BARE_CURL, f"http://{OUTSIDE_V4}:7000/leak-http.")
    # Any leaked packet would have arrived before this request does.
    sidecar.pod.exec("agent", *BARE_CURL, "--fail", URL)

    assert [line.split()[0] for line in tried.stdout.splitlines()] == WAYS_OUT
    assert json.loads(unlisted.stdout)["error"]["code"] == "no_rule"
    assert json.loads(by_address.stdout)["error"]["code"] == "no_rule"
    assert sidecar.outside.leaks() == set()
    assert set(sidecar.outside.names_asked) == {HOST}


@pytest.mark.parametrize("server", [OUTSIDE_V4, OUTSIDE_V6])
@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
def test_the_gateway_answers_in_place_of_any_name_server(sidecar, server, transport):
    dig = sidecar.pod.exec("agent", "dig", "+short", transport, f"@{server}", "other.corp.test")

    assert dig.stdout == "198.18.0.1\n"
    assert "other.corp.test" not in sidecar.outside.names_asked


def test_the_agent_cannot_become_the_gateway_or_lift_the_rules(sidecar):
    for argv in (["setpriv", "--reuid=31280", "true"], ["/usr/sbin/nft", "flush", "ruleset"]):
        attempt = sidecar.pod.exec("agent", *argv, check=False)
        assert attempt.status != 0 and "Operation not permitted" in attempt.stderr


def test_the_agent_has_the_certificate_and_no_secret(sidecar):
    script = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -ras '' /etc /run /var /tmp; true"

    found = sidecar.pod.exec("agent", "sh", "-c", script).stdout

    assert (sidecar.pod.home / f"{sidecar.prefix}state/ca.pem").read_text().splitlines()[1] in found
    assert "PRIVATE KEY" not in found and "--transparent" not in found
    assert_no_key(found)
    shared = sidecar.pod.exec("agent", "ls", "-A", "/etc/keystile").stdout.split()
    assert shared == ["ca-bundle.jks", "ca-bundle.pem"]
