//! Asks a decider about a request, in the form of the Open Policy Agent's data API.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::signature;
use crate::common::Secret;
use crate::net::upstream::{ApiClient, Dialer};
use crate::policy::Decider;
use crate::secrets::SecretKeyring;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Agreed,
    /// With its reason, if it gave one.
    Refused(Option<String>),
}

/// The connections to each decider, by its name.
#[derive(Default)]
pub struct DeciderClients(Mutex<HashMap<Arc<str>, UrlAndClient>>);

type UrlAndClient = (Secret, Arc<ApiClient>);

impl DeciderClients {
    /// An error is no answer, and so refuses the request too.
    pub async fn ask(
        &self,
        decider: &Decider,
        input: &Value,
        keyring: &SecretKeyring,
        dialer: &Arc<Dialer>,
    ) -> anyhow::Result<Answer> {
        let url = keyring.value(&decider.url).await?;
        let key = keyring.value(&decider.secret).await?;
        let (url, client) = self.client(decider, url, dialer)?;
        let body = json!({ "input": input }).to_string();
        let request = Request::post(url)
            .header(CONTENT_TYPE, "application/json")
            .header(signature::HEADER, signature::sign(&key, &body));
        let response = client.call(request.body(body.into())?).await?;
        let status = response.status();
        ensure!(status.is_success(), "it answered {status}");
        let answer = serde_json::from_slice(response.body()).ok();
        read_answer(&answer.context("its answer is not JSON")?)
    }

    #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
    fn client(
        &self,
        decider: &Decider,
        secret: Secret,
        dialer: &Arc<Dialer>,
    ) -> anyhow::Result<(Uri, Arc<ApiClient>)> {
        let url: Uri = (secret.expose().parse().ok()).context("its `url` secret is not a URL")?;
        let mut clients = self.0.lock();
        if let Some((_, client)) = (clients.get(&decider.name)).filter(|it| it.0 == secret) {
            return Ok((url, client.clone()));
        }
        let client = ApiClient::new(dialer.clone(), &url, decider.roots.clone())?;
        let client = Arc::new(client.with_timeout(decider.timeout));
        clients.insert(decider.name.clone(), (secret, client.clone()));
        Ok((url, client))
    }
}

/// OPA answers `{}` if its rule is undefined, which is a refusal.
fn read_answer(answer: &Value) -> anyhow::Result<Answer> {
    let result = answer.get("result").unwrap_or(answer);
    let reason = result.get("reason").and_then(Value::as_str);
    match (result, result.get("allow")) {
        (Value::Bool(true), _) | (_, Some(Value::Bool(true))) => Ok(Answer::Agreed),
        (Value::Bool(false), _) | (Value::Object(_), None | Some(Value::Bool(false))) => {
            Ok(Answer::Refused(reason.map(str::to_owned)))
        }
        _ => bail!("its answer has neither true nor false in `result` or `result.allow`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_true_agrees() {
        let read = |text| read_answer(&serde_json::from_str(text).unwrap()).ok();
        for agrees in [
            r#"{"result":true}"#,
            r#"{"result":{"allow":true}}"#,
            r#"{"allow":true}"#,
        ] {
            assert_eq!(read(agrees), Some(Answer::Agreed), "{agrees}");
        }
        for refuses in [
            "{}",
            r#"{"result":false,"allow":true}"#,
            r#"{"result":{"other":true}}"#,
        ] {
            assert_eq!(read(refuses), Some(Answer::Refused(None)), "{refuses}");
        }
        let reasoned = read(r#"{"result":{"allow":false,"reason":"too much"}}"#);
        assert_eq!(reasoned, Some(Answer::Refused(Some("too much".into()))));
        for unclear in [
            r#"{"result":"true"}"#,
            r#"{"result":{"allow":1}}"#,
            "null",
            "[true]",
        ] {
            assert_eq!(read(unclear), None, "{unclear}");
        }
    }
}
