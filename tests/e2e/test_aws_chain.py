"""The gateway's own AWS identity. Each source is a file or a stand-in on loopback, whose keys come
from moto, and moto checks the signature and says whose it is."""

import hashlib
import itertools
import json
import os
import re
import socket
import socketserver
import threading
import urllib.parse
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from harness.aws import ALLOW_ALL, STS, StandIn, check_signatures, moto
from harness.keys import assert_no_key, new_key
from harness.origin import Response, json_response
from harness.process import Process, wait_for

ROLES = "arn:aws:iam::123456789012:role"
WHO = ["curl", "-sS", "--data", "Action=GetCallerIdentity&Version=2011-06-15", f"https://{STS}/"]
PLACEHOLDERS = {
    "AWS_ACCESS_KEY_ID": "KEYSTILEPLACEHOLDER0",
    "AWS_SECRET_ACCESS_KEY": "keystile-placeholder",
}
INSTANCE_ROLES = "/latest/meta-data/iam/security-credentials/"
SSO_PROFILE = """
[profile dev]
sso_session = corp
sso_account_id = 123456789012
sso_role_name = agent
[sso-session corp]
sso_region = eu-west-1
sso_start_url = https://corp.test/start
"""


@pytest.fixture(scope="module")
def moto_server(tmp_path_factory, origin_ca):
    with moto(tmp_path_factory.mktemp("moto"), origin_ca) as server:
        iam, trust = server.client("iam"), json.loads(ALLOW_ALL)
        trust["Statement"][0] = {"Effect": "Allow", "Action": "sts:*", "Principal": {"AWS": "*"}}
        for role in ["agent", "first", "second"]:
            iam.create_role(RoleName=role, AssumeRolePolicyDocument=json.dumps(trust))
            iam.put_role_policy(RoleName=role, PolicyName="all", PolicyDocument=ALLOW_ALL)
        yield server


@pytest.fixture
def aws(moto_server):
    check_signatures(moto_server, after=b"0")
    return moto_server


@pytest.fixture
def stand_in(stack):
    return stack.enter_context(StandIn())


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/.aws/sso/cache").mkdir(parents=True)
    return tmp_path / "home"


@pytest.fixture
def endpoints(aws, stand_in):
    """Points every call that the chain can make at loopback."""
    return {
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": stand_in.url,
        "AWS_ENDPOINT_URL": stand_in.url,
        "AWS_ENDPOINT_URL_STS": aws.url,
        "AWS_CA_BUNDLE": aws.ca_file,
    }


def policy(aws, source, **options):
    service = aws.service("sts", [STS], allow=["POST /"])
    service["placeholder"] = {"env": "AWS_SECRET_ACCESS_KEY", "value": "my-own-dummy"}
    return {"secrets": {"aws": {"aws": source, **options}}, "services": {"sts": service}}


@pytest.fixture
def serve(start_gateway, aws, endpoints, home):
    def serve(source={}, env={}, flags=()):
        env = {"HOME": str(home), **endpoints, **env}
        return start_gateway(policy(aws, source), env, ["--log-level=debug", *flags])

    return serve


@pytest.fixture
def failure(aws, endpoints, home):
    """What `check --live` says of a source that fails."""

    def failure(source={}, env={}):
        (home / "policy.yaml").write_text(yaml.safe_dump({"version": 1, **policy(aws, source)}))
        argv = [os.environ["KEYSTILE_BIN"], "check", "--live", "--policy=policy.yaml"]
        check = Process(argv, home, endpoints | env).finish(check=False)
        assert check.status == 1, check
        assert_no_key(str(check))
        return check.stdout + check.stderr

    return failure


def identity(reply):
    """As in `user/gateway` or `assumed-role/agent/SESSION`, or else the whole reply."""
    found = re.search(r"<Arn>arn:aws:\w+::\d+:(.*)</Arn>", reply)
    return found[1] if found else reply


def caller(gateway):
    return identity(gateway.sandbox().run(*WHO).stdout)


def after(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def issue(aws, session, life=3600):
    """A role's keys, with the field names of every source."""
    role = aws.client("sts").assume_role(RoleArn=f"{ROLES}/agent", RoleSessionName=session)
    keys = role["Credentials"] | {"Expiration": after(life)}
    return keys | {"Token": keys["SessionToken"], "Version": 1, "Code": "Success"}


def as_profile(name, key_id, key, token=""):
    keys = f"aws_access_key_id = {key_id}\naws_secret_access_key = {key}\n"
    return f"[{name}]\n{keys}" + (token and f"aws_session_token = {token}\n")


def role_profile(aws, name):
    keys = issue(aws, name)
    return as_profile(name, keys["AccessKeyId"], keys["SecretAccessKey"], keys["Token"])


def add_instance(stand_in, keys):
    """IMDSv2: nothing is answered without a session token."""

    def token(request):
        life = request.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        headers = {"X-aws-ec2-metadata-token-ttl-seconds": life}
        return Response(b"session", 200 if request.method == "PUT" else 405, headers)

    def guarded(reply):
        return lambda request: (
            reply()
            if request.headers["X-aws-ec2-metadata-token"] == "session"
            else Response(status=401)
        )

    stand_in.routes["/latest/api/token"] = token
    stand_in.routes[INSTANCE_ROLES] = guarded(lambda: Response(b"agent"))
    stand_in.routes[f"{INSTANCE_ROLES}agent"] = guarded(lambda: json_response(keys()))


def test_variables_come_first_unless_they_are_placeholders_or_a_profile_is_named(serve, aws, home):
    (home / ".aws/credentials").write_text(role_profile(aws, "default") + role_profile(aws, "dev"))
    real = {"AWS_ACCESS_KEY_ID": aws.key_id, "AWS_SECRET_ACCESS_KEY": aws.key}

    for source, env, expected in [
        ({}, real, "user/gateway"),
        ({"profile": "dev"}, real, "assumed-role/agent/dev"),
        ({}, {"AWS_PROFILE": "dev"}, "assumed-role/agent/dev"),
        ({}, PLACEHOLDERS, "assumed-role/agent/default"),
        ({}, real | {"AWS_SECRET_ACCESS_KEY": "my-own-dummy"}, "assumed-role/agent/default"),
    ]:
        assert caller(serve(source, env)) == expected


def test_keys_that_a_login_tool_replaces_are_picked_up(serve, aws, home):
    file = home / "elsewhere"
    file.write_text("\ufeff" + as_profile("default", aws.key_id, aws.key), newline="\r\n")
    gateway = serve(env={"AWS_SHARED_CREDENTIALS_FILE": "~/elsewhere"})
    assert caller(gateway) == "user/gateway"

    file.write_text(role_profile(aws, "default"))

    wait_for(lambda: caller(gateway) == "assumed-role/agent/default", "the new keys")


def test_a_chain_of_profiles_from_a_process_and_a_role_on_top(serve, aws, home):
    keys = {"Version": 1, "AccessKeyId": aws.key_id, "SecretAccessKey": aws.key}
    script = home / "my tools/keys"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\necho "$1 $PWD" >>~/runs\necho \'{json.dumps(keys)}\'')
    script.chmod(0o755)
    (home / ".aws/config").write_text(f"""
[profile tool]
credential_process = "{script}" '$HOME ${{x}}'
[profile first]
role_arn = {ROLES}/first
source_profile = tool
[profile second]
role_arn = {ROLES}/second
source_profile = first
role_session_name = mine
""")

    assert caller(serve({"profile": "second"})) == "assumed-role/second/mine"
    assert (home / "runs").read_text() == "$HOME ${x} /\n"

    on_top = {"profile": "second", "assume_role": {"role_arn": f"{ROLES}/agent"}, **aws.calls()}
    assert caller(serve(on_top)) == "assumed-role/agent/keystile"


def test_the_aws_cli_as_a_process(serve, aws, home):
    (home / ".aws/credentials").write_text(role_profile(aws, "other"))
    process = "aws configure export-credentials --profile other"
    (home / ".aws/config").write_text(f"[default]\ncredential_process = {process}\n")

    assert caller(serve(env=PLACEHOLDERS)) == "assumed-role/agent/other"


def test_sandboxes_share_one_run_of_the_chain(start_gateway, aws, endpoints, stand_in):
    add_instance(stand_in, lambda: issue(aws, "instance"))
    role = {"role_arn": f"{ROLES}/first", "session_name": "${team}"}
    rules = policy(aws, {"assume_role": role, **aws.calls()}, per="sandbox")
    gateway = start_gateway(
        rules | {"roles": {"agent": {"services": "sts", "params": ["team"]}}}, endpoints
    )

    for team in ["red", "blue"]:
        body = {"role": "agent", "params": {"team": team}}
        token = gateway.api("POST", "/v1/sandboxes", body)["token"]
        reply = gateway.sandbox().run(*WHO, "--proxy-user", f"agent:{token}").stdout
        assert identity(reply) == f"assumed-role/first/{team}"

    assert [request.target for request in stand_in.seen].count(f"{INSTANCE_ROLES}agent") == 1

    gateway.api("POST", "/v1/secrets/aws/refresh")
    gateway.sandbox().run(*WHO, "--proxy-user", f"agent:{token}")
    assert [request.target for request in stand_in.seen].count(f"{INSTANCE_ROLES}agent") == 2


def add_sso(stand_in, aws, home, **cached):
    """A session as `aws sso login` saves it. Returns its file and the tokens that now work."""
    valid = {"access": new_key(), "refresh": new_key()}
    file = home / f".aws/sso/cache/{hashlib.sha1(b'corp').hexdigest()}.json"
    session = {"accessToken": valid["access"], "refreshToken": valid["refresh"], "clientId": "cli"}
    session |= {"clientSecret": new_key(), "registrationExpiresAt": after(86400)}
    file.write_text(json.dumps(session | {"expiresAt": after(3600)} | cached))
    (home / ".aws/config").write_text(SSO_PROFILE)

    def refuse(request, kind, status):
        body = json.dumps({"message": f"{request.body!r} {request.headers}"}).encode()
        return Response(body, status, {"x-amzn-ErrorType": f"{kind}:http://internal.test/"})

    def refresh(request):
        if json.loads(request.body)["refreshToken"] != valid["refresh"]:
            return refuse(request, "InvalidGrantException", 400)
        valid.update(access=new_key(), refresh=new_key())
        tokens = {"accessToken": valid["access"], "refreshToken": valid["refresh"]}
        return json_response(tokens | {"expiresIn": 3600, "tokenType": "Bearer"})

    def role(request):
        if request.headers["x-amz-sso_bearer_token"] != valid["access"]:
            return refuse(request, "UnauthorizedException", 401)
        assert "role_name=agent" in request.target
        keys = issue(aws, "sso")
        given = {name[0].lower() + name[1:]: value for name, value in keys.items()}
        ends = int(datetime.fromisoformat(keys["Expiration"]).timestamp() * 1000)
        return json_response({"roleCredentials": given | {"expiration": ends}})

    stand_in.routes |= {"/token": refresh, "/federation/credentials": role}
    return file, valid


def test_an_expired_sso_token_is_refreshed_once_and_saved(
    start_gateway, aws, endpoints, stand_in, home
):
    file, valid = add_sso(stand_in, aws, home, expiresAt=after(-60))
    rules = policy(aws, {"profile": "dev"})
    rules["secrets"]["twin"] = rules["secrets"]["aws"].copy()
    gateway = start_gateway(rules, endpoints | {"HOME": str(home)}, ["--log-level=debug"])

    assert caller(gateway) == "assumed-role/agent/sso"

    wait_for(lambda: len(gateway.audit("lease", action="issued")) == 2, "both secrets")
    assert [request.target for request in stand_in.seen].count("/token") == 1
    assert json.loads(file.read_text())["refreshToken"] == valid["refresh"]


def test_an_ended_sso_session_names_the_command_that_mends_it(serve, failure, aws, stand_in, home):
    advice = "run `aws sso login --profile dev`"
    for cached in [
        {"expiresAt": after(-60), "refreshToken": new_key()},
        {"accessToken": new_key()},
    ]:
        file, _ = add_sso(stand_in, aws, home, **cached)
        assert advice in failure({"profile": "dev"})

    file.unlink()
    gateway = serve({"profile": "dev"})
    assert "secret_unavailable" in caller(gateway) and advice in gateway.process.stderr
    add_sso(stand_in, aws, home)
    wait_for(lambda: caller(gateway) == "assumed-role/agent/sso", "the new session")


def test_a_web_identity_from_the_variables(serve, aws, home):
    check_signatures(aws, after=b"1")
    (home / "token").write_text(new_key())
    env = {"AWS_WEB_IDENTITY_TOKEN_FILE": str(home / "token"), "AWS_ROLE_ARN": f"{ROLES}/agent"}

    assert caller(serve(env=env | {"AWS_ROLE_SESSION_NAME": "pod"})) == "assumed-role/agent/pod"


def test_pod_identity_is_refreshed_by_its_expiry_with_the_current_token(serve, aws, stand_in, home):
    token, serial = home / "token", itertools.count(1)
    token.write_text(new_key())

    def credentials(request):
        if request.headers["Authorization"] != token.read_text():
            return Response(status=403)
        token.write_text(new_key())
        return json_response(issue(aws, f"pod-{next(serial)}", life=5))

    stand_in.routes["/v1/credentials"] = credentials
    env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{stand_in.url}/v1/credentials"}
    gateway = serve(env=env | {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(token)})

    def is_replaced():
        who = caller(gateway)
        assert who.startswith("assumed-role/agent/pod-")
        return not who.endswith("-1")

    wait_for(is_replaced, "the next keys")
    assert not gateway.audit("lease", action="failed")


class Parent(socketserver.ThreadingTCPServer):
    """Opens every tunnel to `port` on loopback."""

    daemon_threads = True
    port: int
    asked: list[str]

    def finish_request(self, request, client_address):
        with request.makefile("rb", 0) as lines:
            self.asked.append(lines.readline().split()[1].decode())
            while lines.readline().strip():
                pass
        with socket.create_connection(("127.0.0.1", self.port)) as origin:
            request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.copy, args=[origin, request], daemon=True).start()
            self.copy(request, origin)

    def copy(self, source, sink):
        while data := source.recv(65536):
            sink.sendall(data)


def test_a_parent_proxy_carries_sts_and_never_the_metadata(serve, aws, stand_in, home, stack):
    parent = stack.enter_context(Parent(("127.0.0.1", 0), socketserver.BaseRequestHandler))
    parent.port, parent.asked = aws.port, []
    threading.Thread(target=parent.serve_forever, args=[0.05], daemon=True).start()
    stack.callback(parent.shutdown)
    add_instance(stand_in, lambda: issue(aws, "instance"))
    role = f"role_arn = {ROLES}/first\nrole_session_name = mine\n"
    (home / ".aws/config").write_text(f"[default]\n{role}credential_source = Ec2InstanceMetadata")
    # Only the parent, which leads to moto, is given this name.
    env = {"AWS_ENDPOINT_URL_STS": f"https://{STS}:{aws.port}"}

    gateway = serve(env=env, flags=[f"--parent-proxy=http://127.0.0.1:{parent.server_address[1]}"])

    assert caller(gateway) == "assumed-role/first/mine"
    assert set(parent.asked) == {f"{STS}:{aws.port}", f"127.0.0.1:{aws.port}"}


def test_the_instances_role_reads_secrets_manager(start_gateway, aws, endpoints, stand_in, api, key):
    add_instance(stand_in, lambda: issue(aws, "instance"))
    aws.client("secretsmanager").create_secret(Name="corp/api", SecretString=key)
    stored = {"aws_secrets_manager": {"id": "corp/api", "credentials": "aws", **aws.calls()}}
    rules = {"secrets": {"aws": {"aws": {}}, "key": stored}}
    gateway = start_gateway(rules | {"services": {"api": api.service | {"secret": "key"}}}, endpoints)

    gateway.sandbox().run("curl", "--fail", "https://api.corp.test/v1/me")

    assert api.origin.lines() == ["GET /v1/me"] and not api.origin.rejected


def test_a_broken_profile_says_why_and_never_falls_to_the_instance(failure, aws, stand_in, home):
    add_instance(stand_in, lambda: issue(aws, "instance"))
    secret, role = new_key(), f"role_arn = {ROLES}/first\n"
    (home / ".aws/credentials").write_text(as_profile("wrong", aws.key_id, secret))
    dummies = "".join(f"{name.lower()} = {value}\n" for name, value in PLACEHOLDERS.items())
    for profile, words in [
        (f"credential_process = sh -c 'echo {secret} >&2; exit 3'", "exit status: 3"),
        (f"credential_process = echo {secret}", "must print JSON"),
        ("credential_process = ./keys", "path in full"),
        (f"{role}source_profile = absent", "`absent` was not defined"),
        (f"{role}source_profile = wrong", "AWS answered 403"),
        (f"{role}source_profile = wrong\nmfa_serial = phone", "cannot ask for a code"),
        (f"{role}credential_source = Environment", "or hold placeholders"),
        (f"{role}web_identity_token_file = /absent", "token's file"),
        ("login_session = me", "export-credentials"),
        (dummies, "are the placeholders"),
        (secret, ".aws/config: line 2"),
    ]:
        (home / ".aws/config").write_text(f"[default]\n{profile}\n")
        assert words in failure(env=PLACEHOLDERS)

    (home / ".aws/config").write_text("[profile empty]\nregion = eu-west-1\n")
    assert "has no credentials" in failure({"profile": "empty"})
    assert "no AWS profile `typo`" in failure(env={"AWS_PROFILE": "typo"})
    assert stand_in.seen == []


def test_a_missing_or_broken_endpoint_is_named_and_not_quoted(failure, stand_in):
    assert "AWS_SECRET_ACCESS_KEY is not" in failure(env={"AWS_ACCESS_KEY_ID": "AKIAHALF"})
    assert "AWS_ROLE_ARN is not" in failure(env={"AWS_WEB_IDENTITY_TOKEN_FILE": "/token"})
    assert "found no AWS credentials" in failure(env={"AWS_EC2_METADATA_DISABLED": "true"})
    assert stand_in.seen == []

    env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{stand_in.url}/keys"}
    env["AWS_CONTAINER_AUTHORIZATION_TOKEN"] = new_key()
    for reply, words in [
        (json_response({"Code": "Denied", "Message": new_key()}), "holds no credentials"),
        (Response(new_key().encode(), 403), "403 Forbidden"),
    ]:
        stand_in.routes["/keys"] = lambda _, reply=reply: reply
        said = failure(env=env)
        assert "the container's credential endpoint" in said and words in said


def test_sts_refusing_a_long_chained_role_is_explained(failure, aws, stand_in):
    def refuse(request):
        assert urllib.parse.parse_qs(request.body.decode())["DurationSeconds"] == ["7200"]
        why = "The requested DurationSeconds exceeds the 1 hour session limit for roles assumed by"
        error = f"<Code>ValidationError</Code><Message>{why} role chaining.</Message>"
        return Response(f"<ErrorResponse><Error>{error}</Error></ErrorResponse>".encode(), 400)

    add_instance(stand_in, lambda: issue(aws, "instance"))
    stand_in.routes["/"] = refuse
    role = {"role_arn": f"{ROLES}/first", "duration": "2h"}

    assert "lasts 1h at most" in failure({"assume_role": role, "endpoint": stand_in.url})


@pytest.fixture
def run_with(user, aws, endpoints):
    """Gives the user a policy with this source, and returns what `trust` shows of it."""

    def run_with(source):
        with open(aws.ca_file) as ca:
            bundle = str(user.write("app/certs/ca.pem", ca.read()))
        user.env |= endpoints | {"AWS_CA_BUNDLE": bundle}
        rules = policy(aws, source) | {"version": 1, "unmatched": "observe"}
        rules["services"]["sts"]["upstream"]["ca_file"] = bundle
        user.write("app/keystile.yaml", yaml.safe_dump(rules))
        shown = user.outside(user.binary, "trust")
        return shown.stdout + shown.stderr

    return run_with


def ask_inside(user, *flags):
    return identity(user.run(" ".join(f"'{word}'" for word in WHO), *flags).stdout)


def test_run_keeps_the_chains_files_and_program_from_the_sandbox(user, run_with, aws):
    keys = {"Version": 1, "AccessKeyId": aws.key_id, "SecretAccessKey": aws.key}
    script = user.write("tools/keys", f"#!/bin/sh\necho '{json.dumps(keys)}'", 0o755)
    user.write("app/aws/config", f"[profile dev]\ncredential_process = {script} {new_key()}\n")
    user.write("app/pod/token", new_key())
    user.write(".aws/credentials", as_profile("other", "id", new_key()))
    user.env |= {"AWS_CONFIG_FILE": "aws/config", "AWS_WEB_IDENTITY_TOKEN_FILE": "pod/token"}
    user.env["AWS_SESSION_TOKEN"] = new_key()

    shown = run_with({"profile": "dev"})

    assert_no_key(shown)
    for words in ["your AWS profile `dev`", f"runs {script}", "app/aws/config", "home/.aws\n"]:
        assert words in shown
    assert ask_inside(user, "--read", user.home) == "user/gateway"
    commands = [f"cat {path}" for path in [script, "aws/config", "pod/token", "~/.aws/credentials"]]
    commands += [f"echo >>{path}" for path in ["aws/config", "pod/token", "certs/ca.pem"]]
    commands += ["mv aws moved", "printenv AWS_SESSION_TOKEN", "printenv AWS_CONFIG_FILE"]
    assert user.succeeding([*commands, "ls ~/tools"], "--read", user.home) == ["ls ~/tools"]

    for flags, words in [
        (["--env", "AWS_SESSION_TOKEN"], "one of the policy's secrets"),
        (["--read", user.home / ".aws"], "cannot hide"),
        (["--write", script.parent], "`credential_process` runs outside the sandbox"),
    ]:
        assert words in user.run("true", *flags, status=2).stderr


def test_the_gateway_reaches_the_metadata_and_a_sandbox_does_not(
    user, run_with, aws, stand_in, start_gateway, endpoints
):
    add_instance(stand_in, lambda: issue(aws, "instance"))
    assert "your default AWS credentials" in run_with({})
    gateway = start_gateway(policy(aws, {}) | {"unmatched": "observe"}, endpoints)
    assert ask_inside(user) == caller(gateway) == "assumed-role/agent/instance"

    url = f"{stand_in.url}/from-inside"
    assert user.succeeding([f"curl --fail {url}", f"curl --fail --noproxy '' {url}"]) == []
    assert "private_address" in gateway.sandbox().run("curl", "--noproxy", "", url).stdout
    assert "/from-inside" not in [request.target for request in stand_in.seen]
