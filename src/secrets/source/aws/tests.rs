//! Tests of the requests to STS and Secrets Manager, and of reading their responses.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::Response;

use super::{secrets_manager, sts};
use crate::common::Secret;
use crate::secrets::default_aws_url;

fn response(status: u16, body: impl Into<Bytes>) -> Response<Bytes> {
    let response = Response::builder().status(status);
    response.body(body.into()).unwrap()
}

#[test]
fn china_has_its_own_domain() {
    let url = |region| default_aws_url("sts", region);
    assert_eq!(url("eu-west-1"), "https://sts.eu-west-1.amazonaws.com");
    assert_eq!(url("cn-north-1"), "https://sts.cn-north-1.amazonaws.com.cn");
}

#[test]
fn a_role_is_asked_for_with_all_that_narrows_it() {
    let role = sts::RoleRequest {
        arn: "r".into(),
        session_name: "é".into(),
        duration: Some(Duration::from_secs(900)),
        external_id: None,
        policy: Some("{}".into()),
        policy_arns: vec!["a".into(), "b&c".into()],
    };
    assert_eq!(
        sts::form("AssumeRole", &role, Some(("ExternalId", "e"))),
        "Action=AssumeRole&Version=2011-06-15&RoleArn=r&RoleSessionName=--&ExternalId=e\
         &Policy=%7B%7D&DurationSeconds=900&PolicyArns.member.1.arn=a&PolicyArns.member.2.arn=b%26c"
    );
}

#[test]
fn either_action_gives_keys_and_their_expiry() {
    for action in ["AssumeRole", "AssumeRoleWithWebIdentity"] {
        let xml = format!(
            "<{action}Response xmlns='https://sts.amazonaws.com/doc/2011-06-15/'>\
             <{action}Result><Other><Arn>a</Arn></Other><Credentials>\
             <SessionToken>\n to&#43;\n ken\n</SessionToken><SecretAccessKey>key</SecretAccessKey>\
             <Expiration>1970-01-01T00:01:00.000Z</Expiration><AccessKeyId>id</AccessKeyId>\
             </Credentials></{action}Result><ResponseMetadata/></{action}Response>"
        );
        let (keys, expiry) = sts::parse_response(&response(200, xml)).unwrap();
        assert_eq!(keys.access_key_id, "id");
        assert_eq!(keys.secret_access_key, Secret::new("key"));
        assert_eq!(keys.session_token, Some(Secret::new("to+ken")));
        assert_eq!(expiry, SystemTime::UNIX_EPOCH + Duration::from_secs(60));
    }
}

#[test]
fn an_error_keeps_the_code_and_none_of_the_words() {
    let sts = |status, body| {
        let parsed = sts::parse_response(&response(status, body));
        parsed.unwrap_err().to_string()
    };
    let denied = "<R><Error><Code>AccessDenied</Code><Message>token</Message></Error></R>";
    let expected = "AWS answered 403 Forbidden (AccessDenied)";
    assert_eq!(sts(403, denied), expected);
    let chained = "<R><Error><Code>ValidationError</Code><Message>The requested DurationSeconds \
        exceeds the 1 hour session limit for roles assumed by role chaining.</Message></Error></R>";
    assert!(sts(400, chained).ends_with("lasts 1h at most; lower `duration`"));
    let odd = "<R><Error><Code>to+ken/1</Code></Error></R>";
    assert_eq!(sts(403, odd), "AWS answered 403 Forbidden (no error code)");
    assert_eq!(sts(200, "token"), "the reply from STS holds no credentials");

    let missing = r#"{"__type":"a.b#ResourceNotFoundException","message":"token"}"#;
    let parsed = secrets_manager::parse_response(&response(400, missing), None);
    let expected = "AWS answered 400 Bad Request (ResourceNotFoundException)";
    assert_eq!(parsed.unwrap_err().to_string(), expected);
}

#[test]
fn a_stored_secret_is_text_or_binary_and_whole_or_one_field() {
    let read = |body, field| secrets_manager::parse_response(&response(200, body), field).ok();
    let object = r#"{"SecretString":"{\"key\":\"value\",\"port\":1}"}"#;
    let value = Some(Secret::new("value"));
    assert_eq!(read(r#"{"SecretString":"value"}"#, None), value);
    assert_eq!(read(r#"{"SecretBinary":"dmFsdWU="}"#, None), value);
    assert_eq!(read(object, Some("key")), value);
    assert_eq!(read(object, Some("port")), None);
    assert_eq!(read(object, Some("absent")), None);
    assert_eq!(read(r#"{"SecretString":"value"}"#, Some("key")), None);
    assert_eq!(read(r#"{"SecretBinary":"/w=="}"#, None), None);
    assert_eq!(read("nonsense", None), None);
}
