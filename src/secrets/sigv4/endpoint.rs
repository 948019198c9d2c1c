//! The gateway's own calls to an AWS API.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri};
use rustls::pki_types::CertificateDer;

use super::Keys;
use super::signer::{Signer, sha256};
use crate::common::target::{Origin, Scheme, parse_authority};
use crate::net::upstream::{Api, Dialer};

pub struct Endpoint {
    api: Api,
    host: String,
    path: String,
    region: String,
}

/// None of these holds a secret. AWS's messages may quote the request, so only its code is kept.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Call(String),
    #[error("AWS answered {status} ({code})")]
    Refused { status: StatusCode, code: String },
    #[error("{0}")]
    Reply(&'static str),
    #[error("the secret's value has no text in the field `{0}`")]
    NoField(String),
}

pub fn default_url(service: &str, region: &str) -> String {
    let china = if region.starts_with("cn-") { ".cn" } else { "" };
    format!("https://{service}.{region}.amazonaws.com{china}")
}

impl Endpoint {
    /// A client for `url`, which trusts `roots` beside the system's.
    pub fn new(
        dialer: Arc<Dialer>,
        url: &Uri,
        roots: Vec<CertificateDer<'static>>,
        region: &str,
    ) -> Result<Self, Error> {
        let api = Api::new(dialer, url, roots).map_err(Error::call)?;
        let scheme = Scheme::parse(url.scheme_str().unwrap_or_default()).map_err(Error::call)?;
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let (host, port) = parse_authority(authority).map_err(Error::call)?;
        let port = port.unwrap_or(scheme.default_port());
        Ok(Self {
            api,
            host: Origin { scheme, host, port }.authority(),
            path: url.path().to_owned(),
            region: region.to_owned(),
        })
    }

    /// With no `keys`, the call goes unsigned.
    pub(super) async fn post(
        &self,
        service: &str,
        keys: Option<&Keys>,
        headers: &[(&str, &str)],
        body: String,
    ) -> Result<Response<Bytes>, Error> {
        let request = (headers.iter()).fold(Request::post(&self.path), |request, (name, value)| {
            request.header(*name, *value)
        });
        let request = request.body(Bytes::from(body)).map_err(Error::call)?;
        let (mut head, body) = request.into_parts();
        if let Some(keys) = keys {
            Signer::new(keys, service, &self.region, SystemTime::now())
                .sign(&mut head, &self.host, &sha256(&body))
                .map_err(Error::call)?;
        }
        let reply = self.api.call(Request::from_parts(head, body)).await;
        reply.map_err(Error::call)
    }
}

impl Error {
    fn call(cause: impl ToString) -> Self {
        Self::Call(cause.to_string())
    }

    /// `code` is kept only if it looks like one, such as `AccessDenied`.
    pub(super) fn refused(status: StatusCode, code: Option<&str>) -> Self {
        let is_code =
            |code: &&str| (1..=64).contains(&code.len()) && code.chars().all(char::is_alphabetic);
        let code = code.filter(is_code).unwrap_or("no error code").to_owned();
        Self::Refused { status, code }
    }
}
