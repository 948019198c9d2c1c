"""An operator uses the console in Chromium, while curl plays the agent."""

import json
import os

from harness.process import Process
from harness.sandbox import CLIENTS, Sandbox

VIEWER = "viewer-token-0123456789"
API = "https://api.corp.test"


def browse(tmp_path, *args):
    home = tmp_path / "browser"
    home.mkdir()
    return Process(["node", CLIENTS / "operator.cjs", os.environ["E2E_NODE_MODULES"], *args], home)


def test_an_operator_watches_decides_and_revokes(api, key, start_gateway, tmp_path, stack):
    operators = tmp_path / "operators.yaml"
    operators.write_text(json.dumps([{"name": "auditor", "rights": ["view"], "token": VIEWER}]))
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": api.service | {"secret": "key", "ask": "POST /v1/pay"}},
        "roles": {"agent": {"services": ["api"], "limits": [{"requests": 10}]}},
        "approvals": {"hold": "2m"},
    }
    gateway = start_gateway(policy, {"REAL_KEY": key}, ["--operators", operators])
    create = ["sandbox", "create", "--role=agent", "--name=job", "--format", "shell"]
    sandbox = Sandbox(tmp_path, gateway.command(*create, "--admin", gateway.admin))
    url = gateway.process.expect(r"console at (\S+) ")[1]
    admin = (gateway.state / "admin-token").read_text().strip()
    operator = stack.enter_context(browse(tmp_path, "shift", url, VIEWER, admin))

    def pay(to):
        body = json.dumps({"to": to}, ensure_ascii=False)
        return sandbox.run("curl", "-s", f"{API}/v1/pay", "--json", body).stdout

    operator.expect("watching")
    sandbox.run("curl", "-s", f"{API}/v1/admin")
    # A bare angle bracket does not get through as part of a path, so tags go in the body.
    sandbox.run("curl", "-s", f"{API}/%3Cimg%3E&lt;b&gt;'onerror='alert(1)")
    assert '"ok": true' in pay("<b>\u202eevil</b>"), str(operator)
    assert "ask your lead" in pay("too-much"), str(operator)
    assert '"ok": true' in pay("many"), str(operator)
    assert '"ok": true' in pay("under the grant")
    operator.finish()

    assert sandbox.run("curl", "-sf", f"{API}/v1/orders", check=False).status != 0
    assert len(api.origin.seen) == 3
    assert len(gateway.audit("approval", action="approved", operator="admin")) == 2
    assert gateway.audit("sandbox", action="revoke", operator="admin")


def test_the_demo_stays_up_and_its_link_signs_in(tmp_path, stack):
    home = tmp_path / "demo"
    home.mkdir()
    argv = [os.environ["KEYSTILE_BIN"], "demo", "--keep"]
    demo = stack.enter_context(Process(argv, home, {"TMPDIR": str(home)}))

    browse(tmp_path, "demo", demo.expect(r"(http://\S+#token=\S+)\n")[1]).finish()

    demo.stop()
    assert demo.status == 0 and not list(home.iterdir())
