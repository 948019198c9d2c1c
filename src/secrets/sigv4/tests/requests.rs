//! Tests of canonical requests and request signatures.

use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};

use super::{example_keys, example_signer, head};
use crate::common::{Body, Refusal, Secret, Target};
use crate::secrets::sigv4::canonical::CanonicalRequest;
use crate::secrets::sigv4::resign;
use crate::secrets::sigv4::signer::sha256;

const BUCKET: &str = "examplebucket.s3.amazonaws.com";

#[test]
fn the_s3_references_examples_get_their_published_signatures() {
    let keys = example_keys();
    let sign = |method, uri, headers: &[_], body: &str| {
        let mut head = head(method, uri, headers);
        (example_signer(&keys).sign(&mut head, BUCKET, &sha256(body.as_bytes()))).unwrap()
    };
    assert_eq!(
        sign("GET", "/test.txt", &[("range", "bytes=0-9")], ""),
        "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41"
    );
    let headers = [
        ("date", "Fri, 24 May 2013 00:00:00 GMT"),
        ("x-amz-storage-class", "REDUCED_REDUNDANCY"),
    ];
    for spelling in ["/test$file.text", "/test%24file.text"] {
        assert_eq!(
            sign("PUT", spelling, &headers, "Welcome to Amazon S3."),
            "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd"
        );
    }
    assert_eq!(
        sign("GET", "/?lifecycle", &[], ""),
        "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543"
    );
    assert_eq!(
        sign("GET", "/?prefix=J&max-keys=2", &[], ""),
        "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"
    );
}

#[test]
fn nothing_of_the_clients_signature_is_kept() {
    let keys = crate::secrets::sigv4::AwsKeys {
        session_token: Some(Secret::new("ours")),
        ..example_keys()
    };
    let theirs = ["authorization", "x-amz-date", "x-amz-security-token"].map(|name| (name, "x"));
    let mut head = head("GET", "/", &[theirs, theirs].concat());
    example_signer(&keys).sign(&mut head, BUCKET, "-").unwrap();
    assert!(head.headers.values().all(|value| value != "x"));
    assert_eq!(head.headers["x-amz-date"], "20130524T000000Z");
    assert_eq!(head.headers["x-amz-security-token"], "ours");
    assert!(head.headers["x-amz-security-token"].is_sensitive());
    assert!(head.headers["authorization"].to_str().unwrap().starts_with(
        "AWS4-HMAC-SHA256 Credential=AKIAIOSFODNN7EXAMPLE/20130524/us-east-1/s3/aws4_request, \
         SignedHeaders=host;x-amz-content-sha256;x-amz-date;x-amz-security-token, Signature="
    ));
}

fn canonical(uri: &str, headers: &[(&str, &str)], is_s3: bool) -> Vec<String> {
    let canonical = CanonicalRequest::of(&head("GET", uri, headers), is_s3, "-").unwrap();
    let text = str::from_utf8(&canonical.text).unwrap();
    text.lines().skip(1).map(String::from).collect()
}

#[test]
fn s3_encodes_a_path_once_and_other_services_twice() {
    for (sent, s3, other) in [
        ("/", "/", "/"),
        ("//a//", "//a//", "/a/"),
        ("/a%20b%2B", "/a%20b%2B", "/a%2520b%252B"),
        ("/@c/w%3D", "/%40c/w%3D", "/%40c/w%253D"),
        ("/%e1%88%b4%7E", "/%E1%88%B4~", "/%25e1%2588%25b4%257E"),
    ] {
        assert_eq!(canonical(sent, &[], true)[0], s3);
        assert_eq!(canonical(sent, &[], false)[0], other);
    }
}

#[test]
fn a_query_is_sorted_by_encoded_name_and_then_by_value() {
    let sent = "/?P-3=c&P=b&%e1%88%b4=1&P=a&&flag&s=a+b%2B/=";
    let expected = "%E1%88%B4=1&P=a&P=b&P-3=c&flag=&s=a%20b%2B%2F%3D";
    assert_eq!(canonical(sent, &[], false)[1], expected);
}

#[test]
fn header_values_are_joined_in_order_with_their_spaces_collapsed() {
    let headers = [
        ("x-amz-meta-b", "2"),
        ("x-amz-meta-b", "1"),
        ("x-amz-meta-a", " \"a   b\" "),
        ("user-agent", "any"),
        ("x-amzn-trace-id", "any"),
        ("cookie", "any"),
    ];
    let expected = [
        "x-amz-meta-a:\"a b\"",
        "x-amz-meta-b:2,1",
        "",
        "x-amz-meta-a;x-amz-meta-b",
        "-",
    ];
    assert_eq!(canonical("/", &headers, true)[2..], expected);
}

async fn resigned(
    service: &str,
    uri: &str,
    headers: &[(&str, &str)],
    body: &'static str,
) -> Result<Request<Body>, Refusal> {
    let url = format!("https://{BUCKET}{uri}");
    let target = Target::from_url("POST", &url, &HeaderMap::new()).unwrap();
    let body = Body::new(Full::from(body).map_err(Into::into));
    let request = Request::from_parts(head("POST", uri, headers), body);
    resign(request, &target, &example_keys(), service, "eu-west-1", "a").await
}

#[tokio::test]
async fn a_body_is_hashed_only_where_nothing_else_will_do() {
    let (digest, unsigned) = (&*"ab".repeat(32), "UNSIGNED-PAYLOAD");
    let chunked = "STREAMING-UNSIGNED-PAYLOAD-TRAILER";
    for (service, declared, body, expected) in [
        ("bedrock", None, "{}", &*sha256(b"{}")),
        ("bedrock", Some(digest), "{}", digest),
        ("s3", None, "", &sha256(b"")),
        ("s3", None, "data", unsigned),
        ("s3", Some(unsigned), "data", unsigned),
        ("s3", Some(chunked), "0\r\n\r\n", chunked),
    ] {
        let header = declared.map(|hash| ("x-amz-content-sha256", hash));
        let sent = (resigned(service, "/", header.as_slice(), body).await).unwrap();
        assert_eq!(sent.headers()["x-amz-content-sha256"], expected);
        assert_eq!(sent.into_body().collect().await.unwrap().to_bytes(), body);
    }
}

#[tokio::test]
async fn a_presigned_urls_credentials_are_dropped() {
    for (sent, expected) in [
        (
            "/k?X-Amz-Credential=a&b=%7e&x-amz-%73ignature=c&X-Amz-SignedHeaders=host;a",
            "/k?b=%7e",
        ),
        (
            "/k?AWSAccessKeyId=a&Signature=b&Expires=1&x-amz-security-token=c",
            "/k",
        ),
        ("/k?Signature=b&Expires=1", "/k?Signature=b&Expires=1"),
    ] {
        assert_eq!(resigned("s3", sent, &[], "").await.unwrap().uri(), expected);
    }
}

#[tokio::test]
async fn what_cannot_be_signed_is_refused_by_name() {
    let (hash, media_type) = ("x-amz-content-sha256", "content-type");
    let ecdsa = (hash, "STREAMING-AWS4-ECDSA-P256-SHA256-PAYLOAD");
    let signed_events = (hash, "STREAMING-AWS4-HMAC-SHA256-EVENTS");
    let event_stream = (media_type, "application/vnd.amazon.eventstream");
    let form = (media_type, "Multipart/Form-Data; boundary=a");
    for (uri, headers, named) in [
        ("/", &[("x-amz-region-set", "*")][..], "SigV4a"),
        ("/?X-Amz-Region-Set=%2A", &[], "SigV4a"),
        ("/", &[ecdsa], "SigV4a"),
        ("/", &[("x-amz-s3session-token", "a")], "S3 Express"),
        ("/?X-Amz-S3session-Token=a", &[], "S3 Express"),
        ("/", &[signed_events], "event stream"),
        ("/", &[event_stream], "event stream"),
        ("/", &[form], "form upload"),
        ("/", &[(hash, "abc")], "neither a SHA-256 digest"),
        ("/", &[(hash, "UNSIGNED-PAYLOAD"); 2], "more than one"),
        ("/?a=1;X-Amz-Credential=b", &[], "%3B"),
        ("/?X-Amz-Copy-Source=a", &[], "as a header"),
        ("/?x-amz-grant-read=a", &[], "as a header"),
        ("/a+b", &[], "%2B"),
    ] {
        let refusal = resigned("s3", uri, headers, "").await.unwrap_err();
        let message = refusal.to_string();
        assert!(message.contains(named), "{uri} {headers:?}: {message}");
    }
}
