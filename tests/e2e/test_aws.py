"""The AWS CLI and boto3, holding dummy keys, against MinIO and moto, which check each signature."""

import base64
import filecmp
import json
import os
import re
import shutil
import zlib
from pathlib import Path

import pytest

from harness.aws import REGION, ROLE, STS, Server, check_signatures, moto
from harness.keys import new_key
from harness.pki import make_leaf
from harness.process import Process, free_port

MIB = 1 << 20
S3 = f"s3.{REGION}.amazonaws.com"
BUCKET = f"https://work.{S3}"
ODD_KEYS = ["a b.txt", "c++/1+1.txt", "naïve/日本語 ☃.txt", "50%/a=b&c;(d)~'$.txt"]
STATIC = {"access_key_id": "id", "secret_access_key": "key"}


def start(start_gateway, server, secrets, services, env={}):
    secrets = {"id": {"env": "REAL_ID"}, "key": {"env": "REAL_KEY"}, **secrets}
    env = {"REAL_ID": server.key_id, "REAL_KEY": server.key, **env}
    return start_gateway({"secrets": secrets, "services": services}, env)


def client(gateway, *argv, check=True):
    settings = [f"AWS_DEFAULT_REGION={REGION}", "AWS_EC2_METADATA_DISABLED=true"]
    return gateway.sandbox().run("env", *settings, *argv, check=check)


def curl(gateway, *args):
    return client(gateway, "curl", "--silent", "--fail-with-body", *args).stdout


def python(gateway, service, script, *args):
    opening = f"import boto3, botocore, json, sys\napi = boto3.client({service!r})\n"
    return client(gateway, "python", "-c", opening + script, *args).stdout


@pytest.fixture(scope="module")
def minio(tmp_path_factory, origin_ca):
    home = tmp_path_factory.mktemp("minio")
    leaf = make_leaf(origin_ca, ["localhost", S3, f"*.{S3}"])
    shutil.copy(leaf.cert, home / "public.crt")
    shutil.copy(leaf.key, home / "private.key")
    server = Server(free_port(), str(origin_ca.cert), "operator", new_key())
    env = {
        "MINIO_ROOT_USER": server.key_id,
        "MINIO_ROOT_PASSWORD": server.key,
        "MINIO_SITE_REGION": REGION,
        "MINIO_DOMAIN": S3,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    argv = ["minio", "server", "data", "--certs-dir", home, "--address", f"127.0.0.1:{server.port}"]
    with Process(argv, home, env) as process:
        process.expect("API: ")
        for bucket in ["work", "payroll"]:
            server.client("s3").create_bucket(Bucket=bucket)
        server.client("s3").put_object(Bucket="payroll", Key="salaries", Body=b"private")
        yield server
    shutil.rmtree(home / "data")


@pytest.fixture
def serve_s3(start_gateway, minio):
    def serve_s3(source=STATIC, hosts=(f"work.{S3}",)):
        writes = ["PUT|POST|DELETE /**"]
        service = minio.service("s3", list(hosts), preset="aws-s3", also_allow=writes)
        return start(start_gateway, minio, {"aws": {"aws": source}}, {"s3": service})

    return serve_s3


def assumed(minio):
    """A role that is narrowed to the bucket `work`."""
    statement = {"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::work*"}
    policy = {"Version": "2012-10-17", "Statement": [statement]}
    return {**STATIC, **minio.calls(), "assume_role": {"role_arn": ROLE, "policy": policy}}


@pytest.fixture(params=["static", "assumed"])
def gateway(request, serve_s3, minio):
    return serve_s3(STATIC if request.param == "static" else assumed(minio))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large"
    path.write_bytes(os.urandom(200 * MIB))
    yield path
    path.unlink()


def assert_same(copy, original):
    assert filecmp.cmp(copy, original, shallow=False)
    copy.unlink()


def assert_streamed(gateway, at_least):
    exchanges = gateway.exchanges()
    assert sum(exchange["bytes_up"] for exchange in exchanges) >= at_least
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < 120 * MIB


def stored(minio, key):
    return minio.client("s3").get_object(Bucket="work", Key=key)["Body"].read()


def test_the_cli_moves_200_mib_in_parts(gateway, large, tmp_path):
    name = "s3://work/big files/c++ ☃.bin"
    client(gateway, "aws", "s3", "cp", "--no-progress", large, name)
    client(gateway, "aws", "s3", "cp", "--no-progress", name, tmp_path / "copy")
    assert_same(tmp_path / "copy", large)
    assert_streamed(gateway, 200 * MIB)


def test_boto3_moves_200_mib_and_odd_keys(gateway, minio, large, tmp_path):
    script = """
source, copy, prefix, *keys = sys.argv[1:]
api.upload_file(source, "work", "large")
with open(copy, "wb") as file:
    for piece in api.get_object(Bucket="work", Key="large")["Body"].iter_chunks(1 << 20):
        file.write(piece)
for key in keys:
    api.put_object(Bucket="work", Key=prefix + key, Body=key.encode(), Metadata={"a": "b   c"})
    assert api.get_object(Bucket="work", Key=prefix + key)["Body"].read() == key.encode()
print(json.dumps([o["Key"] for o in api.list_objects_v2(Bucket="work", Prefix=prefix)["Contents"]]))
"""
    prefix = f"{tmp_path.name} +é/"
    listed = python(gateway, "s3", script, large, tmp_path / "copy", prefix, *ODD_KEYS)
    assert_same(tmp_path / "copy", large)
    assert_streamed(gateway, 200 * MIB)
    assert sorted(json.loads(listed)) == sorted(prefix + key for key in ODD_KEYS)
    for key in ODD_KEYS:
        assert stored(minio, prefix + key) == key.encode()


def test_a_narrowing_policy_closes_what_the_keys_could_read(serve_s3, minio):
    url = f"https://{S3}/payroll/salaries"
    assert curl(serve_s3(STATIC, [S3]), url) == "private"
    narrowed = serve_s3(assumed(minio), [S3])
    assert "<Code>AccessDenied</Code>" in client(narrowed, "curl", "--silent", url).stdout
    assert "<ListBucketResult" in curl(narrowed, f"https://{S3}/work")


@pytest.mark.parametrize("trailer", [False, True])
def test_signed_chunks_are_signed_again(serve_s3, minio, large, tmp_path, trailer):
    data = large.read_bytes()[: 3 * MIB + 5] if trailer else large.read_bytes()
    size, dummy = 128 * 1024, b"0" * 64
    headers = [f"X-Amz-Decoded-Content-Length: {len(data)}", "Content-Encoding: aws-chunked"]
    form = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
    with (tmp_path / "body").open("wb") as body:
        for piece in (data[start : start + size] for start in range(0, len(data), size)):
            body.write(b"%x;chunk-signature=%s\r\n%s\r\n" % (len(piece), dummy, piece))
        body.write(b"0;chunk-signature=%s\r\n" % dummy)
        if trailer:
            form += "-TRAILER"
            headers.append("X-Amz-Trailer: x-amz-checksum-crc32")
            checksum = base64.b64encode(zlib.crc32(data).to_bytes(4))
            body.write(b"x-amz-checksum-crc32:%s\r\n" % checksum)
            body.write(b"x-amz-trailer-signature:%s\r\n" % dummy)
        body.write(b"\r\n")
    flags = [f"-H{header}" for header in [*headers, f"X-Amz-Content-Sha256: {form}"]]
    gateway = serve_s3(assumed(minio))
    curl(gateway, *flags, "--upload-file", tmp_path / "body", f"{BUCKET}/chunks")
    (tmp_path / "body").unlink()
    assert zlib.crc32(stored(minio, "chunks")) == zlib.crc32(data)
    assert_streamed(gateway, len(data))


def test_curl_needs_no_signature_and_presigned_urls_lose_theirs(serve_s3, minio):
    gateway = serve_s3()
    curl(gateway, "-XPUT", "--data-binary", "plain", f"{BUCKET}/a(1)$.txt")
    assert stored(minio, "a(1)$.txt") == b"plain"
    script = """
for version in ["s3v4", "s3"]:
    config = botocore.config.Config(signature_version=version, s3={"addressing_style": "virtual"})
    api = boto3.client("s3", endpoint_url=sys.argv[1], config=config)
    print(api.generate_presigned_url("get_object", {"Bucket": "work", "Key": "a(1)$.txt"}))
"""
    new, old = python(gateway, "s3", script, f"https://{S3}").split()
    assert "X-Amz-Signature=" in new and "AWSAccessKeyId=" in old
    assert [curl(gateway, url) for url in [new, old]] == ["plain", "plain"]


def test_the_preset_denies_what_reaches_past_a_path(serve_s3, minio):
    script = """
mine = {"Bucket": "work", "Key": "mine"}
api.put_object(**mine, Body=b"mine", ACL="private")
for call, arguments in [
    (api.copy_object, {**mine, "CopySource": "payroll/salaries"}),
    (api.put_object, {**mine, "ACL": "public-read"}),
    (api.put_object, {**mine, "GrantRead": "id=stranger"}),
    (api.put_object, {**mine, "Metadata": {"snowball-auto-extract": "true"}}),
    (api.put_object_acl, {**mine, "AccessControlPolicy": {"Grants": []}}),
    (api.put_bucket_policy, {"Bucket": "work", "Policy": "{}"}),
    (api.delete_bucket, {"Bucket": "work"}),
]:
    try:
        call(**arguments)
    except botocore.exceptions.ClientError as error:
        print(error.response["ResponseMetadata"]["HTTPHeaders"]["keystile-refusal"])
"""
    gateway = serve_s3()
    assert python(gateway, "s3", script).split() == ["denied"] * 7
    rules = [record["rule"] for record in gateway.audit("request", verdict="deny")]
    names = "copies canned-acls read-grants unpacking acl-changes policy-changes bucket-changes"
    assert rules == [f"s3.no-{name}" for name in names.split()]
    assert stored(minio, "mine") == b"mine"


SIGNED = {"allow": ["ANY /**"], "preset": "bedrock"}


@pytest.fixture(scope="module")
def moto_server(tmp_path_factory, origin_ca):
    with moto(tmp_path_factory.mktemp("moto"), origin_ca) as server:
        yield server


def caller(gateway):
    return python(gateway, "sts", "print(api.get_caller_identity()['Arn'])").strip()


def test_a_body_without_a_digest_is_hashed_for_other_services(start_gateway, moto_server):
    check_signatures(moto_server, after=b"0")
    services = {"sts": moto_server.service("sts", [STS], **SIGNED)}
    gateway = start(start_gateway, moto_server, {"aws": {"aws": STATIC}}, services)
    assert caller(gateway).endswith(":user/gateway")

    env = {"REAL_KEY": new_key()}
    wrong = start(start_gateway, moto_server, {"aws": {"aws": STATIC}}, services, env)
    call = ["--data", "Action=GetCallerIdentity&Version=2011-06-15", f"https://{STS}/"]
    assert "SignatureDoesNotMatch" in client(wrong, "curl", "--silent", *call).stdout


def test_a_web_identity_token_is_exchanged_for_a_role(start_gateway, moto_server):
    check_signatures(moto_server, after=b"inf")
    source = {"web_identity": {"role_arn": ROLE, "token": "token"}, **moto_server.calls()}
    secrets = {"aws": {"aws": source}, "token": {"env": "TOKEN"}}
    services = {"sts": moto_server.service("sts", [STS], **SIGNED)}
    gateway = start(start_gateway, moto_server, secrets, services, {"TOKEN": new_key()})
    assert ":assumed-role/agent/" in caller(gateway)


def test_secrets_manager_supplies_another_services_key(start_gateway, moto_server, api, key):
    check_signatures(moto_server, after=b"0")
    value = json.dumps({"token": key})
    moto_server.client("secretsmanager").create_secret(Name="corp/api", SecretString=value)
    source = {"id": "corp/api", "field": "token", "credentials": "aws", **moto_server.calls()}
    secrets = {"aws": {"aws": STATIC}, "stored": {"aws_secrets_manager": source}}
    services = {"api": {**api.service, "secret": "stored"}}
    gateway = start(start_gateway, moto_server, secrets, services)
    assert json.loads(curl(gateway, "https://api.corp.test/v1/me"))["ok"]
    assert api.origin.lines() == ["GET /v1/me"] and not api.origin.rejected
