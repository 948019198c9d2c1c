//! Asks each decider of a permitted request, and refuses it unless they all agree.

use serde_json::{Value, json};
use tokio::time::timeout;

use super::HttpRequest;
use crate::access::decider::Answer;
use crate::common::Refusal;
use crate::common::text::{printable, truncate};
use crate::policy::{BodyNeed, Decider, Permit};

use crate::proxy::pipeline::identified::RequestContext;
use crate::secrets;

const MAX_BODY: usize = 1 << 20;
const MAX_REASON: usize = 300;

impl HttpRequest {
    pub(super) async fn ask_deciders(
        &mut self,
        context: &RequestContext<'_>,
        permit: &Permit,
    ) -> Result<(), Refusal> {
        let (gateway, snapshot, sandbox) = (
            context.gateway(),
            context.snapshot(),
            context.sandbox().sandbox(),
        );
        let service = permit.service().map(|service| service.name.clone());
        for decider in permit.deciders() {
            let input = self.decider_input(context, permit, decider).await?;
            // The call carries the agent's text out, so its record comes first.
            let record = json!({
                "id": context.id(), "sandbox": sandbox.name, "sandbox_id": sandbox.id,
                "role": sandbox.role, "service": service, "decider": decider.name,
            });
            (gateway
                .audit
                .commit_for(sandbox.family_id(), "decide", &record))
            .await?;
            let asked =
                (snapshot.deciders).ask(decider, &input, &snapshot.keyring, &gateway.dialer);
            let answer = timeout(decider.timeout, asked).await;
            let mask = |text: &str| printable(&snapshot.all_secrets.mask_text(text));
            match answer.unwrap_or_else(|_| Err(anyhow::anyhow!("it did not answer in time"))) {
                Ok(Answer::Agreed) => {}
                Ok(Answer::Refused(reason)) => {
                    let reason = reason.map(|it| format!(": {}", truncate(&mask(&it), MAX_REASON)));
                    let message = format!(
                        "the decider `{}` said no{}",
                        decider.name,
                        String::from_iter(reason)
                    );
                    return Err(Refusal::Denied {
                        service: service.unwrap_or_default(),
                        rule: decider.rule_name().into(),
                        message: Some(message.into()),
                    });
                }
                Err(error) => {
                    tracing::warn!(
                        "the decider `{}`: {}",
                        decider.name,
                        mask(&format!("{error:#}"))
                    );
                    return Err(Refusal::DeciderUnavailable(decider.name.clone()));
                }
            }
        }
        Ok(())
    }

    /// No header is in it, and none of the service's credentials. A request in which the decider
    /// would see one of our secrets is refused: with that masked, it would judge other text.
    async fn decider_input(
        &mut self,
        context: &RequestContext<'_>,
        permit: &Permit,
        decider: &Decider,
    ) -> Result<Value, Refusal> {
        if decider.sends_body {
            self.read_body(context, BodyNeed::Whole { max: MAX_BODY })
                .await?;
        }
        let mut head = self.head.clone();
        if let Some(service) = permit.service() {
            secrets::strip_request(&mut head, service)
                .map_err(|_| Refusal::BadRequest("its query is malformed".into()))?;
        }
        let (sandbox, origin) = (context.sandbox().sandbox(), self.target.origin());
        let body = decider.sends_body.then(|| self.decider_body());
        let input = json!({
            "id": context.id(),
            "sandbox": sandbox.name, "sandbox_id": sandbox.id, "role": sandbox.role,
            "params": sandbox.params, "labels": sandbox.labels,
            "parent": sandbox.parent().map(|parent| &parent.name),
            "service": permit.service().map(|service| &service.name), "rule": permit.rule(),
            "method": self.target.method().as_str(), "scheme": origin.scheme.as_str(),
            "host": origin.host.as_str(), "port": origin.port, "path": Decider::only_path(&self.target, &self.head.headers)?,
            "query": head.uri.query().filter(|_| decider.sends_query),
            "body": body.transpose()?,
        });
        if (context.snapshot().all_secrets).finds_secret(input.to_string().as_bytes()) {
            let why = "it holds a secret, which its decider must not be sent";
            return Err(Refusal::LeakDetected(why.into()));
        }
        Ok(input)
    }

    /// JSON is read as strictly as for a rule, so that the decider and the origin agree on it.
    fn decider_body(&self) -> Result<Value, Refusal> {
        let body = self.buffered_body(MAX_BODY);
        if body.is_empty() {
            return Ok(Value::Null);
        }
        if !body.media_type()?.contains("json") {
            return Ok(body.text()?.into());
        }
        let too_deep =
            |_| Refusal::UnreadableBody("its JSON is too deep, or has too large a number".into());
        serde_json::from_str(body.json()?.raw()).map_err(too_deep)
    }
}
