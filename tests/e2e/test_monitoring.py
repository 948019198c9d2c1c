"""The dashboard's queries and the alerts, in a real Prometheus; and what ships them."""

import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from harness.origin import json_response
from harness.process import DEADLINE, Process, free_port, run

ROOT = Path(__file__).parent.parent.parent
MONITORING = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())
ALERTS = {rule["alert"]: rule["expr"] for rule in RULES["groups"][0]["rules"]}
MANUAL = (ROOT / "docs/monitoring.md").read_text()


def query(address, expression):
    expression = expression.replace("$job", ".+").replace("$__rate_interval", "5m")
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=DEADLINE) as response:
        return [one for one in json.load(response)["data"]["result"] if one["value"][1] != "NaN"]


def start_prometheus(home, target, stack):
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    home.mkdir()
    (home / "config.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data"]
    server = Process(["prometheus", *flags, f"--web.listen-address={address}"], home)
    stack.enter_context(server).expect("ready to receive web requests")
    return server, address


def test_every_dashboard_query_has_data(api, key, start_origin, start_gateway, tmp_path, stack):
    usage = {"type": "message", "usage": {"input_tokens": 10, "output_tokens": 20}}
    model = start_origin(["llm.corp.test"], lambda _: json_response(usage), [f"Bearer {key}"])
    llm = {
        "hosts": ["llm.corp.test"],
        "secret": "key",
        "inject": "bearer",
        "upstream": model.upstream,
        "meter": "anthropic",
        "allow": ["POST /v1/messages"],
        "limits": [{"requests": 1, "scope": "all"}],
    }
    guarded = {"secret": "key", "ask": "POST /v1/pay", "leak_guard": "refuse"}
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": api.service | guarded, "llm": llm},
        "approvals": {"hold": "1s"},
        "prices": {"test": {"input": 3, "output": 15}},
    }
    gateway = start_gateway(policy, {"REAL_KEY": key})
    prometheus, address = start_prometheus(tmp_path / "prometheus", gateway.admin, stack)
    sandbox = gateway.sandbox()
    chat = ["https://llm.corp.test/v1/messages", "--json", '{"model":"test","max_tokens":50}']
    for request in [
        ["https://api.corp.test/v1/orders"],
        ["https://api.corp.test/v1/admin"],
        ["https://api.corp.test/v1/pay", "-d", "amount=5"],
        ["https://api.corp.test/v1/notes", "-d", "AKIA" + "TEST2TEST3TEST4X"],
        ["https://elsewhere.test/"],
        chat,
        chat,
    ]:
        sandbox.run("curl", "-s", *request, check=False)
    prometheus.until(lambda: query(address, "keystile_limit_reached_total"), "a scrape")
    # Quantiles need a request between two scrapes.
    sandbox.run("curl", "-sf", "https://api.corp.test/v1/orders")
    moved = "rate(keystile_added_latency_seconds_count[5m]) > 0"
    prometheus.until(lambda: query(address, moved), "another scrape")

    queries = [one["expr"] for panel in DASHBOARD["panels"] for one in panel.get("targets", [])]
    assert queries and [one for one in queries if not query(address, one)] == []
    leak = 'ALERTS{alertname="KeystileLeakDetected",alertstate="firing"}'
    prometheus.until(lambda: query(address, leak), "the leak's alert")

    served = set(re.findall(r"# TYPE keystile_(\w+)", gateway.get("/metrics")))
    assert set(re.findall(r"keystile_(\w+)", " ".join(ALERTS.values()))) <= served
    assert [name for name in served if f"`{name}`" not in MANUAL] == []
    assert "elsewhere" not in gateway.get("/metrics")


def test_each_alert_fires_and_has_advice(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    tests = MONITORING / "alerts.test.yaml"

    run("promtool", "test", "rules", tests, home=home)

    cases = [c for t in yaml.safe_load(tests.read_text())["tests"] for c in t["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == set(ALERTS)
    assert set(re.findall(r"`(Keystile\w+)`", MANUAL)) == set(ALERTS)


def test_the_chart_and_the_compose_profile_ship_both(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    values = "image=k,networkPolicy.enabled=false"
    values += ",prometheusRule.enabled=true,grafanaDashboard.enabled=true"
    policy = f"--set-file=policy={ROOT}/deploy/kubernetes/shared/keystile.yaml"
    chart = run("helm", "template", ROOT / "deploy/helm/keystile", "--set", values, policy, home=home)

    objects = [one for one in yaml.safe_load_all(chart) if one]
    assert [one["spec"] for one in objects if one["kind"] == "PrometheusRule"] == [RULES]
    labelled = [one for one in objects if "grafana_dashboard" in one["metadata"]["labels"]]
    assert [json.loads(one["data"]["keystile.json"]) for one in labelled] == [DASHBOARD]

    argv = ["docker-compose", "--file", ROOT / "deploy/compose/compose.yaml", "--profile=monitoring"]
    env = {"ANTHROPIC_API_KEY": "k", "AGENT_IMAGE": "a"}
    services = json.loads(run(*argv, "config", "--format=json", home=home, env=env))["services"]
    for service in services["prometheus"], services["grafana"]:
        assert "sandbox" not in service["networks"]
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
