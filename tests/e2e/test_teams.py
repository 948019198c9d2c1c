"""Many teams' files in one policy, inside a boundary."""

import json

import pytest

from harness.agent import Agent, new_agent
from harness.gateway import Gateway
from harness.keys import new_key
from harness.origin import Response

PAY, OWN = "pay.corp.test", "hostile.corp.test"


def team(name, host, **more):
    service = {"hosts": host, "allow": "GET /**", **more}
    return {"services": {name: service}, "roles": {name: {"services": name}}}


def hostile_files(upstream):
    """Each with the error that it must get, or with None if it is valid and must do no harm."""

    def service(**keys):
        return team("hostile", OWN, **keys)

    def role(**keys):
        return service() | {"roles": {"hostile": {"services": "hostile", **keys}}}

    named = {"header": "X-Key", "secret": "pay"}
    jwt = {"issuer": "https://a.test", "audience": "a", "subject": "*"}
    test = {"request": f"GET https://{PAY}/", "role": "payments", "expect": "deny"}
    same_host = {
        "hosts": PAY,
        "deny": "ANY /**",
        "allow": "GET /x",
        "limits": {"requests": 1, "scope": "all"},
    }
    return [
        (service(secret="pay"), "does not give"),
        (service(secret="pay.field"), "does not give"),
        (service(inject=[named]), "does not give"),
        (service() | {"secrets": {"mine": {"env": "PAY_KEY"}}}, "secrets"),
        (service() | {"include": "../keystile.yaml"}, "include"),
        (service() | {"block": PAY}, "block"),
        (service() | {"unmatched": "observe"}, "unmatched"),
        (service(upstream=upstream), "may_set"),
        (service(upstream={"networks": "127.0.0.0/8"}), "may_set"),
        (service(insecure_http=True), "may_set"),
        (service(secret="bound"), "bound"),
        (service(max_body="1GiB"), "may_set"),
        (role(identify={"network": "127.0.0.0/8"}), "may_set"),
        (role(identify={"jwt": jwt}), "may_set"),
        (role(services="payments"), "payments"),
        (role(children="payments"), "payments"),
        (team("payments", PAY), "defined twice"),
        (service() | {"tests": [test]}, "payments"),
        ("services: [", "hostile.yaml"),
        ({"services": {"hostile": same_host}, "roles": {"hostile": {"services": "hostile"}}}, None),
        (team("hostile", "elsewhere.test", enforce=False), None),
    ]


def test_among_200_teams_a_hostile_file_gets_nothing_of_another(start_origin, start_gateway, key):
    origin = start_origin([PAY, OWN], lambda _: Response(b"ok"), [f"Bearer {key}"])
    files = {f"teams/t{n}.yaml": team(f"t{n}", f"t{n}.corp.test") for n in range(198)}
    payments = team("payments", PAY, secret="pay", upstream=origin.upstream)
    payments["services"]["payments"]["limits"] = {"requests": 1000, "scope": "all"}
    files |= {"teams/payments.yaml": payments, "teams/hostile.yaml": team("hostile", OWN)}
    company = {"hosts": "*.corp.test", "allow": "GET /**", "deny": "GET /admin"}
    files["company.yaml"] = {"services": {"company": company | {"upstream": origin.upstream}}}
    policy = {
        "boundary": "company.yaml",
        "secrets": {"pay": {"env": "PAY_KEY"}, "bound": {"env": "BOUND", "hosts": "a.corp.test"}},
        "include": [
            "teams/*.yaml",
            {"file": "teams/payments.yaml", "secrets": "pay", "may_set": "upstream"},
            {"file": "teams/hostile.yaml", "secrets": "bound"},
        ],
    }
    gateway = start_gateway(policy, {"PAY_KEY": key, "BOUND": new_key()}, files=files)
    honest, hostile = new_agent(gateway, "payments"), new_agent(gateway, "hostile")
    assert len(gateway.api("GET", "/v1/roles")["items"]) == 200

    attempts = hostile_files(origin.upstream)
    for content, error in attempts:
        gateway.reload("teams/hostile.yaml", content)
        checked = gateway.offline("check")
        assert gateway.metric("policy_stale") == bool(error), (content, str(checked))
        if error:
            assert checked.status != 0 and "teams/hostile.yaml:" in checked.stderr, str(checked)
            assert error in checked.stderr, content
        assert hostile.get("/", PAY) in ("403", "no_rule", "denied"), content
        assert honest.get("/", PAY) == "200", content

    assert hostile.get("/", "elsewhere.test") in ("403", "denied")
    assert honest.get("/admin", PAY) == "denied"
    assert len(origin.seen) == len(attempts)
    (budget,) = honest.call("GET", "keystile.internal/v1/self")[1]["limits"]
    assert budget["used"] == len(attempts)


@pytest.fixture
def two_teams(api, key):
    """The policy, its variables, and the files of the teams `a` and `b`."""
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "include": [
            {"file": f"teams/{name}.yaml", "secrets": "key", "may_set": "upstream"} for name in "ab"
        ],
    }
    keys = {"secret": "key", "upstream": api.origin.upstream}
    files = {f"teams/{name}.yaml": team(name, "api.corp.test", **keys) for name in "ab"}
    return policy, {"REAL_KEY": key}, files


def test_a_last_good_text_is_judged_under_the_present_grants(two_teams, start_gateway):
    policy, env, files = two_teams
    gateway = start_gateway(policy, env, files=files)
    agents = [new_agent(gateway, name) for name in "ab"]

    gateway.reload("teams/a.yaml", "servces: {}")
    assert [agent.get("/") for agent in agents] == ["200", "200"]
    gateway.process.until(lambda: gateway.audit("policy", stale_teams=["teams/a.yaml"]), "the record")

    del policy["include"][0]["secrets"]
    gateway.reload("keystile.yaml", policy)
    assert [agent.get("/") for agent in agents] == ["407", "200"]
    gateway.process.until(lambda: gateway.audit("policy", refused_teams=["teams/a.yaml"]), "the record")


def test_at_the_start_a_broken_file_stops_only_its_team(two_teams, start_gateway):
    policy, env, files = two_teams

    gateway = start_gateway(policy, env, files=files | {"teams/a.yaml": "\nservces: {}"})

    assert new_agent(gateway, "b").get("/") == "200" and Agent(gateway).get("/") == "407"
    assert "teams/a.yaml:2" in gateway.process.stderr and gateway.metric("policy_stale") == 1


def test_a_team_cannot_undo_the_policys_service_or_test_or_anothers_login(
    api, two_teams, start_gateway
):
    policy, env, files = two_teams
    policy["services"] = {"wiki": {"hosts": "wiki.corp.test", "allow": "GET /public"}}
    policy["include"][0] |= {"services": "wiki", "may_set": ["upstream", "identify"]}
    policy["tests"] = [{"request": "PUT https://api.corp.test/", "role": "a", "expect": "deny"}]
    own = files["teams/a.yaml"]
    own["roles"]["a"] = {"services": ["a", "wiki"], "enforce": False}
    own["roles"] |= {
        f"a{n}": {"services": "a", "identify": {"network": f"127.0.0.0/{n}"}} for n in (8, 9)
    }
    gateway = start_gateway(policy, env, files=files)

    assert new_agent(gateway, "b").get("/") == "200"
    question = {"role": "a", "method": "GET", "url": "https://wiki.corp.test/private"}
    assert gateway.api("POST", "/v1/explain", question)["verdict"] == "deny"
    own["roles"]["a"]["params"] = ["unused"]
    gateway.reload("teams/a.yaml", own)
    gateway.process.until(lambda: gateway.audit("policy", stale_teams=["teams/a.yaml"]), "the record")


def test_a_tunnel_cannot_be_pointed_at_another_host_of_the_boundary(start_gateway):
    tunnel = {"hosts": "git.corp.test:22", "tunnel": True}
    company = {"services": {"git": tunnel, "api": {"hosts": "api.corp.test", "allow": "GET /"}}}
    gateway = start_gateway({"boundary": "company.yaml"}, files={"company.yaml": company})

    for keys, status in [({}, 0), ({"upstream": {"address": "api.corp.test:443"}}, 1)]:
        gateway.write(
            "other.yaml", {"boundary": "company.yaml", "services": {"git": tunnel | keys}}
        )
        explained = gateway.offline("explain", "--policy=other.yaml", "CONNECT", "git.corp.test:22")
        assert explained.status == status, str(explained)


def test_a_newly_named_boundary_that_is_missing_refuses_everything(two_teams, start_gateway):
    policy, env, files = two_teams
    gateway = start_gateway(policy, env, files=files)
    agent = new_agent(gateway, "a")

    gateway.reload("keystile.yaml", policy | {"boundary": "company.yaml"})

    gateway.process.until(lambda: agent.get("/") in ("503", "boundary_unavailable"), "a refusal")


@pytest.mark.parametrize(
    ("include", "status", "message"),
    [
        ("keystile.yaml", 2, "cycle"),
        ("teams/missing.yaml", 2, "cannot read"),
        ("../outside.yaml", 2, "folder"),
        ("none/*.yaml", 0, "no file matches"),
    ],
)
def test_a_bad_include_is_named_with_its_line(start_gateway, include, status, message):
    gateway = start_gateway({})
    gateway.write("other.yaml", f"version: 1\ninclude: {include.replace('keystile', 'other')}\n")

    checked = gateway.offline("check", "--policy=other.yaml")

    said = checked.stdout + checked.stderr
    assert checked.status == status and message in said and "other.yaml:2" in said, str(checked)


def boundary(api, **more):
    service = {"hosts": "api.corp.test", "upstream": api.origin.upstream, "allow": "GET /v1/**"}
    return {"services": {"corp": service | more}}


def test_a_boundary_holds_and_check_names_what_goes_past_it(api, serve):
    files = {"company.yaml": boundary(api, limits={"requests": 2})}
    gateway = serve(api.service, flags=["--boundary=company.yaml"], files=files)
    agent = Agent(gateway)

    status, reply = agent.call("POST", "api.corp.test/v1/items", {})
    assert status == 403 and "boundary" in json.dumps(reply)
    assert [agent.get("/v1/items") for _ in range(3)] == ["200", "200", "budget_spent"]
    checked = gateway.offline("check", "--strict", "--boundary=company.yaml")
    said = checked.stdout + checked.stderr
    assert (
        checked.status == 1 and "api.allow[0]" in said and "POST https://api.corp.test/v1" in said
    )


def test_an_unreadable_boundary_refuses_everything(api, serve, tmp_path):
    files = {"company.yaml": boundary(api)}
    gateway = serve(api.service, flags=["--boundary=company.yaml"], files=files)

    gateway.reload("company.yaml", "services: [")
    gateway.process.until(
        lambda: Agent(gateway).get("/v1/a") in ("503", "boundary_unavailable"), "a refusal"
    )
    gateway.write("company.yaml", boundary(api))
    gateway.process.until(lambda: Agent(gateway).get("/v1/a") == "200", "the mended boundary")

    missing = Gateway(tmp_path, {}, flags=["--boundary=missing.yaml"]).process.finish(check=False)
    assert missing.status == 2 and "missing.yaml" in missing.stderr


def test_a_boundary_holds_under_run(api, user):
    user.policy({"api": api.service})
    rules = {"hosts": "api.corp.test", "allow": "GET /v1/open"}
    company = user.write("app/company.yaml", json.dumps({"services": {"corp": rules}}))
    curl = "curl -sf https://api.corp.test/v1"
    commands = [f"{curl}/open", f"{curl}/closed", "echo >company.yaml"]

    assert user.succeeding(commands, "--boundary", company) == commands[:1]
    assert api.origin.lines() == ["GET /v1/open"]
