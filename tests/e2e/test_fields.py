"""Several fields from one lease: Vault's AWS engine against moto, and a command's JSON."""

import json
import os
from dataclasses import dataclass

import boto3
import pytest
import requests
import yaml
from botocore.config import Config

from harness.keys import basic, new_key
from harness.origin import json_response
from harness.pki import make_leaf
from harness.process import DEADLINE, Process, free_port, wait_for
from harness.sandbox import Sandbox
from harness.vault import Vault

REGION = "us-east-1"
STS = f"sts.{REGION}.amazonaws.com"
EVERYTHING = json.dumps(
    {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
)
PARTS = {
    "access_key_id": "access_key",
    "secret_access_key": "secret_key",
    "session_token": "session_token",
}


@dataclass
class Moto:
    port: int
    ca_file: str
    key_id: str = "unchecked"
    key: str = "unchecked"
    role: str = ""

    @property
    def url(self):
        return f"https://localhost:{self.port}"

    def iam(self):
        session = boto3.Session(self.key_id, self.key, region_name=REGION)
        options = {"endpoint_url": self.url, "verify": self.ca_file, "config": Config(proxies={})}
        return session.client("iam", **options)

    def users(self):
        return {user["UserName"] for user in self.iam().list_users()["Users"]} - {"vault"}

    def service(self):
        return {
            "hosts": [STS],
            "secret": "aws",
            "inject": {"sigv4": {"service": "sts", "region": REGION}},
            "upstream": {"address": f"127.0.0.1:{self.port}", "ca_file": self.ca_file},
            "allow": ["POST /"],
        }


@pytest.fixture(scope="module")
def moto(tmp_path_factory, origin_ca):
    """Checks every signature, once it has a user for Vault and a role."""
    leaf = make_leaf(origin_ca, ["localhost", STS])
    server = Moto(free_port(), str(origin_ca.cert))
    argv = ["moto_server", "-H", "127.0.0.1", "-p", str(server.port)]
    argv += ["--ssl-cert", leaf.cert, "--ssl-key", leaf.key]
    with Process(argv, tmp_path_factory.mktemp("moto")) as process:
        process.expect("Running on")
        iam = server.iam()
        vault_user = iam.create_user(UserName="vault")["User"]["Arn"]
        iam.put_user_policy(UserName="vault", PolicyName="all", PolicyDocument=EVERYTHING)
        statement = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"AWS": vault_user}}
        trust = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        role = iam.create_role(RoleName="deploy", AssumeRolePolicyDocument=trust)
        server.role = role["Role"]["Arn"]
        iam.put_role_policy(RoleName="deploy", PolicyName="all", PolicyDocument=EVERYTHING)
        made = iam.create_access_key(UserName="vault")["AccessKey"]
        server.key_id, server.key = made["AccessKeyId"], made["SecretAccessKey"]
        url = f"{server.url}/moto-api/reset-auth"
        requests.post(url, b"0", verify=server.ca_file, timeout=DEADLINE).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def engine(tmp_path_factory, moto):
    """Vault, whose AWS engine has the roles `user`, `brief` (under `fast/`) and `deploy`."""
    env = {"SSL_CERT_FILE": moto.ca_file, "AWS_EC2_METADATA_DISABLED": "true"}
    with Vault(tmp_path_factory.mktemp("engine"), env=env) as vault:
        root = {"access_key": moto.key_id, "secret_key": moto.key, "region": REGION}
        root |= {"iam_endpoint": moto.url, "sts_endpoint": moto.url, "sts_region": REGION}
        user = {"credential_type": "iam_user", "policy_document": EVERYTHING}
        for mount in ["aws", "fast", "kv-lookalike"]:
            vault.write(f"sys/mounts/{mount}", {"type": "aws"})
            vault.write(f"{mount}/config/root", root)
            vault.write(f"{mount}/roles/user", user)
        vault.write("fast/config/lease", {"lease": "4s", "lease_max": "4s"})
        vault.write("aws/roles/deploy", {"credential_type": "assumed_role", "role_arns": moto.role})
        rights = {"+/creds/*": ["read"], "secret/*": ["read"], "sys/leases/revoke": ["update"]}
        rules = {"path": {path: {"capabilities": each} for path, each in rights.items()}}
        vault.write("sys/policies/acl/gateway", {"policy": json.dumps(rules)})
        yield vault


@pytest.fixture
def access(engine):
    token = new_key()
    engine.write("auth/token/create", {"id": token, "policies": ["gateway"]})
    return {"VAULT_ADDR": engine.url, "VAULT_TOKEN": token}


def from_one_lease(path, parts=2, **options):
    names = dict(list(PARTS.items())[:parts])
    return {
        "creds": {"vault": {"path": path, "fields": list(names.values())}, **options},
        "aws": {"aws": {key: f"creds.{field}" for key, field in names.items()}},
    }


def from_two_entries(path):
    return {
        "id": {"vault": {"path": path, "field": "access_key"}},
        "key": {"vault": {"path": path, "field": "secret_key"}},
        "aws": {"aws": {"access_key_id": "id", "secret_access_key": "key"}},
    }


def caller(sandbox):
    """Who AWS takes boto3 for, which holds dummy keys and does not retry."""
    script = "import boto3; print(boto3.client('sts').get_caller_identity()['Arn'])"
    settings = ["AWS_ACCESS_KEY_ID=dummy", "AWS_SECRET_ACCESS_KEY=dummy", "AWS_MAX_ATTEMPTS=1"]
    settings += ["AWS_EC2_METADATA_DISABLED=true", "AWS_STS_REGIONAL_ENDPOINTS=regional"]
    return sandbox.run("env", *settings, "python", "-c", script).stdout.strip()


def post(sandbox):
    call = ["--data", "Action=GetCallerIdentity&Version=2011-06-15", f"https://{STS}/"]
    return sandbox.run("curl", "-sS", *call).stdout


def check_live(folder, secrets, services, env):
    policy = {"version": 1, "secrets": secrets, "services": services}
    (folder / "policy.yaml").write_text(yaml.safe_dump(policy))
    argv = [os.environ["KEYSTILE_BIN"], "check", "--policy", "policy.yaml", "--live"]
    with Process(argv, folder, env) as process:
        return process.finish(check=False)


def test_a_roles_three_parts_sign_from_one_lease(moto, access, start_gateway):
    secrets = from_one_lease("aws/creds/deploy", parts=3)
    gateway = start_gateway({"secrets": secrets, "services": {"sts": moto.service()}}, access)
    assert not gateway.audit("lease", secret="creds")

    assert ":assumed-role/deploy/" in caller(gateway.sandbox())

    assert len(gateway.audit("lease", secret="creds", action="issued")) == 1


@pytest.mark.parametrize(
    ("service", "call"), [("sts", "get_caller_identity"), ("ec2", "describe_regions")]
)
def test_boto3_reads_a_refusal_of_a_query_api(service, call, start_gateway):
    script = f"""import boto3, botocore.exceptions
try: boto3.client({service!r}, {REGION!r}).{call}()
except botocore.exceptions.ClientError as error: print(error.response['Error']['Code'])"""
    keys = ["AWS_ACCESS_KEY_ID=dummy", "AWS_SECRET_ACCESS_KEY=dummy"]
    assert start_gateway({}).sandbox().run("env", *keys, "python", "-c", script).stdout == "no_rule\n"


def test_each_sandbox_signs_as_its_own_user_until_it_ends(tmp_path, moto, access, start_gateway):
    secrets = from_one_lease("aws/creds/${role}", per="sandbox")
    roles = {"ops": {"services": ["sts"], "params": ["role"]}}
    policy = {"secrets": secrets, "services": {"sts": moto.service()}, "roles": roles}
    gateway = start_gateway(policy, access)

    def create(name):
        flags = ["--role=ops", f"--name={name}", "--param=role=user", "--format=shell"]
        exports = gateway.command("sandbox", "create", *flags, "--admin", gateway.admin)
        return Sandbox(tmp_path, exports)

    one, two = create("one"), create("two")
    first, second = (caller(sandbox).rsplit("/", 1)[1] for sandbox in [one, two])
    assert first != second and moto.users() == {first, second}

    gateway.command("sandbox", "revoke", "one", "--admin", gateway.admin)

    wait_for(lambda: gateway.audit("lease", action="revoked", sandbox="one"), "the revocation")
    assert moto.users() == {second}
    assert second in post(two)
    assert not gateway.audit("lease", action="failed")
    gateway.process.stop()
    assert moto.users() == set()


def test_signatures_follow_the_lease_as_it_is_replaced(moto, access, start_gateway):
    policy = {"secrets": from_one_lease("fast/creds/user"), "services": {"sts": moto.service()}}
    gateway = start_gateway(policy, access)
    sandbox, users = gateway.sandbox(), set()

    def has_been_three_users():
        reply = post(sandbox)
        assert "<Arn>" in reply, reply
        users.add(reply.split("<Arn>")[1].split("</Arn>")[0])
        return len(users) == 3

    gateway.process.until(has_been_three_users, "two replacements")


def test_check_tells_one_lease_from_two(tmp_path, moto, engine, access):
    def check(secrets):
        return check_live(tmp_path, secrets, {"sts": moto.service()}, access)

    good = check(from_one_lease("aws/creds/user"))
    assert good.status == 0 and "`aws` (aws): ok, valid for" in good.stdout

    refused = check(from_two_entries("aws/creds/user"))
    assert refused.status and "`id` and `key` are fetched apart" in refused.stdout + refused.stderr

    # Only Vault knows that this mount is no KV engine.
    found = check(from_two_entries("kv-lookalike/creds/user"))
    assert found.status == 1 and "come from different leases" in found.stdout

    missing = check(from_one_lease("aws/creds/user", parts=3))
    assert missing.status == 1 and "no field `session_token`" in missing.stdout
    assert moto.users() == set()


def test_two_entries_of_one_stored_secret_still_sign(moto, engine, access, start_gateway):
    stored = {"access_key": moto.key_id, "secret_key": moto.key}
    engine.write("secret/data/creds/aws", {"data": stored})
    policy = {"secrets": from_two_entries("secret/creds/aws"), "services": {"sts": moto.service()}}

    assert ":user/vault" in post(start_gateway(policy, access).sandbox())


def printing(folder, output):
    (folder / "output.json").write_text(json.dumps(output))
    return ["cat", str(folder / "output.json")]


def test_the_json_of_a_credential_process_signs(tmp_path, moto, start_gateway):
    output = {"Version": 1, "AccessKeyId": moto.key_id, "SecretAccessKey": moto.key}
    command = printing(tmp_path, output | {"Expiration": "2099-01-01T00:00:00Z"})
    keys = {"access_key_id": "cli.AccessKeyId", "secret_access_key": "cli.SecretAccessKey"}
    secrets = {
        "cli": {"command": command, "fields": ["AccessKeyId", "SecretAccessKey"]},
        "aws": {"aws": keys},
    }
    gateway = start_gateway({"secrets": secrets, "services": {"sts": moto.service()}})

    assert ":user/vault" in post(gateway.sandbox())

    [issued] = gateway.audit("lease", secret="cli")
    assert issued["expires_at"].startswith(("2099-01-01", "2098-12-31"))


def test_a_commands_fields_make_a_login_and_only_the_user_name_shows(
    tmp_path, start_origin, start_gateway
):
    # The password is too short to be recognized inside base64 by itself.
    output = {"username": "app", "password": "s3cr", "unsent": new_key(), "pem": "a\nb"}

    def echo(request):
        return json_response(output | {"header": request.headers["Authorization"]})

    origin = start_origin(["api.corp.test"], echo, [basic("app", "s3cr")])
    service = {"hosts": ["api.corp.test"], "upstream": origin.upstream, "allow": ["GET /"]}
    service |= {"secret": "db.password", "inject": {"basic": {"user_field": "username"}}}
    secrets = {"db": {"command": printing(tmp_path, output), "fields": list(output)}}
    gateway = start_gateway({"secrets": secrets, "services": {"api": service}})

    reply = json.loads(gateway.sandbox().run("curl", "-sS", "https://api.corp.test/").stdout)

    assert (reply["username"], reply["password"]) == ("app", "****")
    assert reply["header"].rstrip("=*") == "Basic "
    assert len(gateway.exchanges(secret="db.password")) == 1
