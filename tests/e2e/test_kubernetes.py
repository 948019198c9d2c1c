"""The manifests and the chart against a real API server, which runs no pods; Compose and systemd
files against their own validators."""

import base64
import json
import os
import shlex
import socket
import urllib.parse

import pytest
import yaml

from harness.podman import ROOT
from harness.process import Process, free_port, run

KEYSTILE = os.environ["KEYSTILE_BIN"]
DEPLOY = ROOT / "deploy"
SHARED_POLICY = DEPLOY / "kubernetes/shared/keystile.yaml"

REPLICATED = {
    "replicas": 3,
    "ca": {"secretName": "agents-ca"},
    "store": {
        "url": "rediss://valkey.corp.test:6379",
        "passwordSecret": {"name": "valkey"},
        "clientCert": {"secretName": "valkey-client"},
    },
}
EVERYTHING_ELSE = {
    "imagePullSecrets": [{"name": "pull"}],
    "files": {"corp-ca.pem": "first: line\n  second line\n"},
    "secrets": ["keystile-secrets", "more.secrets"],
    "allowAnonymous": True,
    "ca": {"secretName": "agents-ca"},
    "tls": {"secretName": "proxy-tls"},
    "adminTls": {"secretName": "admin-tls"},
    "persistence": {"storageClassName": "fast"},
    "service": {"clusterIP": "10.96.0.128", "ipv6": True},
    "networkPolicy": {
        "agents": {"namespaces": [], "podLabels": {"agent": "true"}, "allowDns": True},
        "adminFrom": [{"podSelector": {"matchLabels": {"app": "prometheus"}}}],
    },
    "podMonitor": {"enabled": True, "labels": {"team": "a"}, "tlsConfig": {"serverName": "gate"}},
    "drainSeconds": 600,
    "extraArgs": ["--threads=2"],
    "extraEnv": [{"name": "VAULT_ADDR", "value": "https://vault.corp.test"}],
    "extraEnvFrom": [{"configMapRef": {"name": "more"}}],
    "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    "commonLabels": {"corp.test/owner": "platform"},
    "podLabels": {"corp.test/tier": "edge"},
    "teams": {"a.yaml": "services: {}\n"},
    "serviceAccountAnnotations": {"corp.test/role": "gateway"},
    "podAnnotations": {"corp.test/team": "platform"},
    "nodeSelector": {"kubernetes.io/os": "linux"},
    "tolerations": [{"key": "gateways", "operator": "Exists"}],
}

# As much of the Prometheus Operator's definition as the chart uses.
POD_MONITOR = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: podmonitors.monitoring.coreos.com }
spec:
  group: monitoring.coreos.com
  names: { kind: PodMonitor, plural: podmonitors }
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector]
              properties:
                selector:
                  type: object
                  properties:
                    matchLabels: { type: object, additionalProperties: &text { type: string } }
                podMetricsEndpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: *text
                      path: *text
                      interval: *text
                      scheme: *text
                      tlsConfig: { type: object, properties: { serverName: *text } }
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture(scope="module")
def pod_monitors(kubernetes):
    accept(kubernetes, POD_MONITOR)
    kubernetes.kubectl("wait", "--for=condition=Established", "--timeout=100s", "crd", "--all")


def accept(kubernetes, manifests, *args):
    applied = kubernetes.apply(manifests, *args)
    assert applied.status == 0, str(applied)


def restricted_namespace(kubernetes):
    """Pod Security warns here of any template that is not `restricted`, which fails `apply`."""
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    return kubernetes.namespace(labels)


def helm(home, values, *args, agents="agents"):
    base = {
        "image": "localhost/keystile:dev",
        "networkPolicy": {"agents": {"namespaces": [agents]}},
    }
    (home / "values.json").write_text(json.dumps(base | values))
    argv = ["helm", *args, "keystile", DEPLOY / "helm/keystile", "--values=values.json"]
    if args[0] != "template":
        argv += ["--no-hooks"]  # No kubelet would run the Job.
    if "policy" not in values:
        argv += [f"--set-file=policy={SHARED_POLICY}"]
    return Process(argv, home).finish(check=False)


def by_kind(manifests):
    kinds = {}
    for item in filter(None, yaml.safe_load_all(manifests)):
        kinds.setdefault(item["kind"], []).append(item)
    return kinds


def test_the_sidecar_is_accepted_and_only_its_firewall_is_privileged(kubernetes, home):
    built = run("kustomize", "build", DEPLOY / "kubernetes/sidecar", home=home)
    accept(kubernetes, built, "--namespace", kubernetes.namespace())

    (job,) = by_kind(built)["Job"]
    firewall, gateway, _ = containers = job["spec"]["template"]["spec"]["initContainers"]
    assert f"--gateway-uid={gateway['securityContext']['runAsUser']}" in firewall["args"]
    assert [c.get("restartPolicy") for c in containers] == [None, "Always", None]
    strict = ["--namespace", restricted_namespace(kubernetes), "--dry-run=server"]
    assert "NET_ADMIN" in kubernetes.apply(yaml.safe_dump(job), *strict).stderr
    containers.remove(firewall)
    accept(kubernetes, yaml.safe_dump(job), *strict)


@pytest.mark.parametrize(
    ("values", "extra_kinds"),
    [
        ({}, {"PersistentVolumeClaim"}),
        (EVERYTHING_ELSE, {"PersistentVolumeClaim", "PodMonitor", "Secret"}),
        (REPLICATED, {"PodDisruptionBudget", "Secret"}),
    ],
    ids=["least", "most", "replicated"],
)
def test_the_chart_is_accepted(kubernetes, pod_monitors, home, values, extra_kinds):
    namespace, agents = restricted_namespace(kubernetes), kubernetes.namespace()

    rendered = helm(home, values, "template", "--namespace", namespace, agents=agents)

    assert rendered.status == 0, str(rendered)
    accept(kubernetes, rendered.stdout)
    kinds = by_kind(rendered.stdout)
    always = {"ConfigMap", "Deployment", "Job", "NetworkPolicy", "Service", "ServiceAccount"}
    assert set(kinds) == always | extra_kinds
    files = {"keystile.yaml": SHARED_POLICY.read_text(), **values.get("files", {})}
    maps = {each["metadata"]["name"]: each["data"] for each in kinds["ConfigMap"]}
    assert maps["keystile"] == maps["keystile-check-policy"] == files

    (container,) = kinds["Deployment"][0]["spec"]["template"]["spec"]["containers"]
    mounts = tuple(f"{mount['mountPath']}/" for mount in container["volumeMounts"])
    paths = [arg.rpartition("=")[2] for arg in container["args"] if "=/" in arg]
    assert all(path.startswith(mounts) for path in paths)
    # An unknown flag or a bad value stops the parser before it comes to --help.
    run(KEYSTILE, *container["args"], "--help", home=home)


def test_helm_installs_the_chart_and_agents_may_reach_only_the_gateway(kubernetes, home):
    namespace, agents = kubernetes.namespace(), kubernetes.namespace()
    cluster = ["--kubeconfig", kubernetes.kubeconfig, "--namespace", namespace]

    installed = helm(home, {}, "install", *cluster, agents=agents)

    assert installed.status == 0, str(installed)
    policies = "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies"
    (spec,) = (item["spec"] for item in kubernetes.call(policies.format(agents))["items"])
    assert spec["podSelector"] == {} and "ingress" not in spec
    assert spec["policyTypes"] == ["Ingress", "Egress"]
    (egress,) = spec["egress"]
    assert egress["ports"] == [{"port": 3128, "protocol": "TCP"}]
    (peer,) = egress["to"]
    assert peer["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": namespace}
    deployment = kubernetes.call(f"/apis/apps/v1/namespaces/{namespace}/deployments/keystile")
    assert peer["podSelector"] == deployment["spec"]["selector"]
    (gate,) = (item["spec"] for item in kubernetes.call(policies.format(namespace))["items"])
    assert [rule["ports"] for rule in gate["ingress"]] == [egress["ports"]]


def test_replicas_share_a_lease_key_that_outlasts_an_upgrade(kubernetes, home):
    namespace, agents = kubernetes.namespace(), kubernetes.namespace()
    cluster = ["--kubeconfig", kubernetes.kubeconfig, "--namespace", namespace]

    def key_after(action):
        done = helm(home, REPLICATED, action, *cluster, agents=agents)
        assert done.status == 0, str(done)
        deployment = kubernetes.call(f"/apis/apps/v1/namespaces/{namespace}/deployments/keystile")
        volumes = deployment["spec"]["template"]["spec"]["volumes"]
        (name,) = (each["secret"]["secretName"] for each in volumes if each["name"] == "lease-key")
        return kubernetes.call(f"/api/v1/namespaces/{namespace}/secrets/{name}")["data"][
            "lease-key"
        ]

    first = key_after("install")
    assert len(first) == 64 and key_after("upgrade") == first


def test_the_chart_keeps_its_audit_key_and_rotates_its_ca(kubernetes, home):
    namespace, agents = kubernetes.namespace(), kubernetes.namespace()
    cluster = ["--kubeconfig", kubernetes.kubeconfig, "--namespace", namespace]

    def deploy(action, *generations):
        """Writes the Secrets' files, and returns the signer and what the agents trust."""
        done = helm(home, {"ca": {"generations": generations}}, action, *cluster, agents=agents)
        assert done.status == 0, str(done)
        for name in ("keystile-ca", "keystile-audit-key"):
            secret = kubernetes.call(f"/api/v1/namespaces/{namespace}/secrets/{name}")
            for file, content in secret["data"].items():
                (home / file).write_bytes(base64.b64decode(content))
        trusted = kubernetes.call(f"/api/v1/namespaces/{agents}/configmaps/keystile-ca")["data"]
        return (home / "tls.crt").read_text(), trusted["ca.pem"]

    def pod_log(name):
        """As `kubectl logs` gives it, with both streams in one."""
        serve = (
            f"exec {KEYSTILE} serve --preset=github-api --listen=127.0.0.1:0 --admin=127.0.0.1:0"
        )
        serve += f" --state-dir={name} --gateway-name={name} --audit-log=- --audit-key=audit.key"
        serve += " --ca-cert=tls.crt --ca-key=tls.key 2>&1"
        with Process(["sh", "-c", serve], home) as gateway:
            gateway.expect("proxy listening")
        assert f'"gateway":"{name}"' in gateway.stdout
        return gateway.stdout

    old, trusted = deploy("install", 1)
    assert trusted == old
    log = pod_log("pod-1")
    signer, both = deploy("upgrade", 1, 2)
    new, trusted = deploy("upgrade", 2, 1)
    assert signer == old != new and (both, trusted) == (old + new, new + old)
    assert deploy("upgrade", 2) == (new, new)

    log += pod_log("pod-2")
    verify = [KEYSTILE, "audit", "verify", "--public-key=pod-2/audit.pub", "logs.txt"]
    for text, status in [(log, 0), (log.replace('"event":"policy"', '"event":"other"', 1), 1)]:
        (home / "logs.txt").write_text(text)
        assert Process(verify, home).finish(check=False).status == status


@pytest.mark.parametrize(("rule", "status"), [("GET /", 0), ("GOT", 2)])
def test_the_charts_hook_checks_the_policy_and_the_teams(home, rule, status):
    team = yaml.safe_dump({"services": {"a": {"hosts": "a.test", "allow": rule}}})
    policy = SHARED_POLICY.read_text() + "include: teams/*.yaml\n"

    kinds = by_kind(helm(home, {"policy": policy, "teams": {"a.yaml": team}}, "template").stdout)

    (job,) = kinds["Job"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-install,pre-upgrade"
    pod = job["spec"]["template"]["spec"]
    maps = {each["metadata"]["name"]: each["data"] for each in kinds["ConfigMap"]}
    (container,) = pod["containers"]
    folders = {each["name"]: home / each["mountPath"][1:] for each in container["volumeMounts"]}
    for volume in (each for each in pod["volumes"] if "configMap" in each):
        folders[volume["name"]].mkdir(parents=True, exist_ok=True)
        for name, content in maps[volume["configMap"]["name"]].items():
            (folders[volume["name"]] / name).write_text(content)
    env = {"KEYSTILE_POLICY": "etc/keystile/keystile.yaml"}
    assert Process([KEYSTILE, *container["args"]], home, env).finish(check=False).status == status


def test_the_chart_knows_each_key_of_a_policy(home):
    schema = json.loads((ROOT / "docs/keystile.schema.json").read_text())

    rendered = helm(home, {"policy": json.dumps(dict.fromkeys(schema["properties"]))}, "template")

    assert rendered.status == 0, str(rendered)


def test_check_and_diff_need_no_file_of_a_pods(home):
    run(KEYSTILE, "check", "--strict", "--policy", SHARED_POLICY, home=home)
    run(KEYSTILE, "diff", SHARED_POLICY, SHARED_POLICY, home=home)


def workloads():
    def pod(restart):
        security = {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        spec = {"restartPolicy": restart, "securityContext": security}
        spec |= {"containers": [{"name": "agent", "image": "agent"}]}
        return {"metadata": {"labels": {"app": "agent"}}, "spec": spec}

    def workload(version, kind, spec):
        return {"apiVersion": version, "kind": kind, "metadata": {"name": "agent"}, "spec": spec}

    job = {"template": pod("Never")}
    service = {"selector": {"matchLabels": {"app": "agent"}}, "template": pod("Always")}
    return [
        workload("v1", "Pod", pod("Never")["spec"]),
        workload("batch/v1", "Job", job),
        workload("batch/v1", "CronJob", {"schedule": "0 * * * *", "jobTemplate": {"spec": job}}),
        workload("apps/v1", "Deployment", service),
        workload("apps/v1", "StatefulSet", service | {"serviceName": "agent"}),
    ]


@pytest.mark.parametrize("workload", workloads(), ids=lambda each: each["kind"])
def test_an_injected_workload_is_accepted(kubernetes, home, workload):
    def inject(text):
        (home / "in.yaml").write_text(text)
        policy = DEPLOY / "kubernetes/sidecar/keystile.yaml"
        return run(KEYSTILE, "kube", "inject", "in.yaml", "--policy", policy, home=home)

    written = "# The team's own comment.\n" + yaml.safe_dump(workload)

    injected = inject(written)

    assert inject(injected) == injected
    remaining = iter(injected.splitlines())
    assert all(line in remaining for line in written.splitlines())
    level = {f"pod-security.kubernetes.io/{mode}": "privileged" for mode in ("enforce", "warn")}
    accept(kubernetes, injected, "--namespace", kubernetes.namespace(level))
    strict = kubernetes.apply(injected, "--namespace", restricted_namespace(kubernetes))
    assert "NET_ADMIN" in strict.stderr and 'container "agent"' not in strict.stderr


@pytest.mark.parametrize(("url", "joint"), [("redis://v", "?"), ("redis://me@v/1?prefix=a", "&")])
def test_the_stores_password_comes_from_its_secret(home, url, joint):
    store = {"url": url, "passwordSecret": {"name": "valkey", "key": "word"}}

    (deployment,) = by_kind(helm(home, REPLICATED | {"store": store}, "template").stdout)[
        "Deployment"
    ]

    pod = deployment["spec"]["template"]["spec"]
    assert (
        f"--store={url}{joint}password_file=/run/keystile/store/word"
        in pod["containers"][0]["args"]
    )
    assert {"name": "store", "secret": {"secretName": "valkey", "defaultMode": 0o440}} in pod[
        "volumes"
    ]


def test_the_stores_client_certificate_comes_from_its_secret(home):
    (deployment,) = by_kind(helm(home, REPLICATED, "template").stdout)["Deployment"]

    pod = deployment["spec"]["template"]["spec"]
    (gateway,) = pod["containers"]
    (url,) = (arg for arg in gateway["args"] if arg.startswith("--store="))
    options = dict(urllib.parse.parse_qsl(url.partition("?")[2]))
    (volume,) = (v for v in pod["volumes"] if "valkey-client" in v.get("secret", {}).values())
    (folder,) = (m["mountPath"] for m in gateway["volumeMounts"] if m["name"] == volume["name"])
    assert options["client_cert"] == f"{folder}/tls.crt"
    assert options["client_key"] == f"{folder}/tls.key" and "password_file" in options


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "image is required"),
        ({"policy": ""}, "policy is required"),
        ({"replica": 2}, "replica"),
        ({"replicas": 2}, "more than one replica needs"),
        ({"policy": "servces: {}"}, "servces"),
        (REPLICATED | {"store": {}}, "more than one replica needs"),
        (REPLICATED | {"store": {"url": "embedded"}}, "must start with redis"),
        (REPLICATED | {"store": {"url": "redis://:word@valkey"}}, "holds a password"),
        (REPLICATED | {"store": {"url": "redis://v", "clientCert": {"secretName": "c"}}}, "with rediss://"),
        ({"persistence": {"enabled": False}}, "set ca.secretName"),
        ({**REPLICATED, "ca": {}}, "set ca.secretName"),
        ({"networkPolicy": {}}, "say which pods are agents"),
        ({"podMonitor": {"enabled": True}}, "adminFrom"),
    ],
)
def test_the_chart_refuses_values_that_would_go_wrong(home, values, message):
    rendered = helm(home, values, "template")

    assert rendered.status != 0 and message in rendered.stderr


def test_a_pods_token_identifies_its_sandbox(kubernetes, api, start_gateway, key, home):
    agents, others = restricted_namespace(kubernetes), kubernetes.namespace()
    manifest = (DEPLOY / "kubernetes/shared/job.yaml").read_text()
    accept(kubernetes, manifest, "--namespace", agents)
    spec = yaml.safe_load(manifest)["spec"]["template"]["spec"]
    audience = spec["volumes"][1]["projected"]["sources"][0]["serviceAccountToken"]["audience"]
    for name in ("one", "two"):
        pod = {"metadata": {"name": name}, "spec": spec}
        kubernetes.call(f"/api/v1/namespaces/{agents}/pods", pod)

    # The shipped role, with this cluster's addresses. The gateway's own account has no role.
    (home / "token").write_text(kubernetes.token(kubernetes.namespace(), "default"))
    roles = yaml.safe_load(SHARED_POLICY.read_text().replace(":agents:", f":{agents}:"))["roles"]
    jwt = roles["agent"]["identify"][0]["jwt"]
    jwt |= {
        "issuer": kubernetes.url,
        "jwks_url": kubernetes.url + urllib.parse.urlsplit(jwt["jwks_url"]).path,
        "ca_file": str(kubernetes.ca_file),
        "token_file": str(home / "token"),
    }
    services = {"anthropic": {"secret": "key", **api.service}}
    policy = {"secrets": {"key": {"env": "REAL_KEY"}}, "services": services, "roles": roles}
    gateway = start_gateway(policy, {"REAL_KEY": key})

    def status(token):
        """Goes through the Job's own start-up script."""
        (home / "projected").write_text(token)
        shell, flags, script, name = spec["containers"][0]["command"]
        script = script.replace("/run/keystile/token", "projected")
        script = script.replace("keystile:3128", gateway.proxy)
        curl = ["curl", "-so/dev/null", "-w%{http_connect} %{http_code}"]
        curl += ["--cacert", gateway.state / "ca.pem", "https://api.corp.test/v1/items"]
        return Process([shell, flags, script, name, *curl], home).finish(check=False).stdout

    tokens = [kubernetes.token(agents, "default", audience, pod) for pod in ("one", "two", "one")]
    assert [status(token) for token in tokens] == ["200 200"] * 3
    one, two, again = records = gateway.exchanges(role="agent")
    assert one["sandbox_id"] == again["sandbox_id"] != two["sandbox_id"]
    uid = kubernetes.call(f"/api/v1/namespaces/{agents}/pods/one")["metadata"]["uid"]
    assert uid in one["sandbox"]

    wrong = [
        kubernetes.token(others, "default", audience),
        kubernetes.token(agents, "default", pod="one"),
        ".".join(tokens[0].split(".")[:2] + tokens[1].split(".")[2:]),
    ]
    assert [status(token) for token in wrong] == ["407 000"] * 3
    assert len(gateway.audit("request", code="unauthenticated")) == 3
    assert len(api.origin.seen) == len(records) and not api.origin.rejected


def test_compose_gives_the_agent_no_network_but_the_gateways_and_no_secret(home, key):
    argv = ["docker-compose", "--file", DEPLOY / "compose/compose.yaml", "config", "--format=json"]

    config = json.loads(run(*argv, home=home, env={"ANTHROPIC_API_KEY": key, "AGENT_IMAGE": "a"}))

    agent, gateway = config["services"]["agent"], config["services"]["gateway"]
    assert list(agent["networks"]) == ["sandbox"] and config["networks"]["sandbox"]["internal"]
    assert [(v["source"], v["read_only"]) for v in agent["volumes"]] == [("trust", True)]
    assert key not in json.dumps(agent) and key in gateway["environment"].values()
    assert agent["environment"]["HTTPS_PROXY"] == "http://gateway:3128"
    assert "ports" not in gateway
    run(KEYSTILE, *gateway["command"], "--help", home=home)


def test_systemd_takes_the_units_and_rates_the_gateways_as_confined(home):
    units = []
    for unit in sorted(DEPLOY.glob("systemd/*.service")):
        units.append(home / unit.name)
        units[-1].write_text(unit.read_text().replace("/usr/local/bin/keystile", KEYSTILE))

    verified = Process(["systemd-analyze", "verify", *units], home).finish()

    assert len(units) == 2 and "keystile" not in verified.stdout + verified.stderr
    limit = "--threshold=15"  # An exposure of 1.5 out of 10.
    run("systemd-analyze", "security", "--offline=yes", limit, home / "keystile.service", home=home)


@pytest.mark.parametrize("folder", ["compose/policy", "kubernetes/sidecar", "systemd"])
def test_the_shipped_policies_are_valid(home, folder):
    run(KEYSTILE, "check", "--policy", DEPLOY / folder / "keystile.yaml", home=home)


@pytest.mark.parametrize("folder", ["compose", "kubernetes/sidecar"])
def test_the_shipped_variables_are_what_env_prints(home, folder):
    first, variables = (DEPLOY / folder / "agent.env").read_text().split("\n", 1)
    args = shlex.split(first.removeprefix("# Made by: keystile "))

    printed = run("env", "-C", DEPLOY / folder, KEYSTILE, *args, home=home)

    assert variables == printed, f"make deploy/{folder}/agent.env again, as its first line says"


@pytest.mark.parametrize("folder", ["sidecar", "shared"])
def test_a_clouds_identity_is_kept_from_every_container_but_the_gateway(folder):
    job = yaml.safe_load((DEPLOY / "kubernetes" / folder / "job.yaml").read_text())
    pod = job["spec"]["template"]
    names = {each["name"] for each in pod["spec"]["initContainers"] + pod["spec"]["containers"]}

    for cloud, separator in [("eks.amazonaws.com", ","), ("azure.workload.identity", ";")]:
        skipped = pod["metadata"]["annotations"][f"{cloud}/skip-containers"]
        assert set(skipped.split(separator)) == names - {"gateway"}


def test_the_shared_job_starts_its_agent_only_once_the_pod_is_confined(home):
    job = yaml.safe_load((DEPLOY / "kubernetes/shared/job.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["initContainers"]

    def status(gateway_port, api_port):
        *shell, script = container["command"]
        script = script.replace("keystile 3128", f"127.0.0.1 {gateway_port}")
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(api_port)}
        return Process([*shell, script], home, env | {"TRIES": "4"}).finish(check=False).status

    with socket.create_server(("127.0.0.1", 0)) as server:
        reached, closed = server.getsockname()[1], free_port()
        assert [status(reached, reached), status(closed, closed)] == [1, 1]
        assert status(reached, closed) == 0
