//! Tests of signing against the examples that AWS publishes.

mod chunks;
mod requests;

use std::time::{Duration, SystemTime};

use http::Request;
use http::request::Parts;

use super::AwsKeys;
use super::signer::RequestSigner;
use crate::common::Secret;
use crate::secrets::lease::LeaseFields;

/// The keys of the worked examples in the S3 API reference.
fn example_keys() -> AwsKeys {
    AwsKeys {
        access_key_id: "AKIAIOSFODNN7EXAMPLE".into(),
        secret_access_key: Secret::new("wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
        session_token: None,
    }
}

/// As in those examples: us-east-1, at the start of 24 May 2013.
fn example_signer(keys: &AwsKeys) -> RequestSigner<'_> {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_369_353_600);
    RequestSigner::new(keys, "s3", "us-east-1", time)
}

fn head(method: &str, uri: &str, headers: &[(&str, &str)]) -> Parts {
    let mut request = Request::builder().method(method).uri(uri);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.body(()).unwrap().into_parts().0
}

#[test]
fn a_session_token_is_masked_in_hex_too_however_long() {
    let with_token = |token: String| AwsKeys {
        session_token: Some(Secret::new(token)),
        ..example_keys()
    };
    let keys = with_token("Fw/G".into());
    let expected = [
        keys.secret_access_key.clone(),
        Secret::new("Fw/G"),
        Secret::new("46 77 2f 47"),
    ];
    assert_eq!(LeaseFields::from(keys).values_to_mask(), expected);
    for length in [1023, 1024, 1025, 4096] {
        for echo in LeaseFields::from(with_token("x".repeat(length))).values_to_mask() {
            assert_eq!(crate::scan::mask::why_unmaskable(&echo), None);
        }
    }
}
