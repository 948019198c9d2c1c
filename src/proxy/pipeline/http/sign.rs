//! `POST /v1/sign` on `keystile.internal`: signs a commit or a tag with the key of `run.sign`.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::common::Refusal;
use crate::protocols::git::SignableObject;
use crate::proxy::authenticated::no_rule;
use crate::proxy::pipeline::identified::RequestContext;
use crate::secrets::CommitSigningKey;

pub const MAX_OBJECT: usize = 1 << 20;

pub async fn sign(context: &RequestContext<'_>, body: &[u8]) -> Result<Value, Refusal> {
    let (gateway, sandbox) = (context.gateway(), context.sandbox().sandbox());
    let snapshot = gateway.snapshot.load_full();
    let name = (snapshot.policy.signing_key())
        .filter(|_| gateway.settings.sandbox.is_some())
        .ok_or_else(|| no_rule("signing needs `run.sign` in the policy, and `keystile run`"))?;
    let object = SignableObject::parse(body)
        .ok_or_else(|| Refusal::BadRequest("the gateway signs only a git commit or tag".into()))?;
    let unusable = |why| Refusal::SecretUnset(format!("the secret `{name}` {why}").into());
    let key = CommitSigningKey::parse(&snapshot.keyring.value(name).await?).map_err(unusable)?;
    let signature = key.sign(&object).ok_or_else(|| unusable("cannot sign"))?;

    // The sandbox gets the signature only once this is written.
    let record = json!({
        "id": context.id(), "sandbox": sandbox.name, "sandbox_id": sandbox.id, "role": sandbox.role,
        "secret": name, "key": key.fingerprint(), "kind": object.kind,
        "object": object.target.to_string(),
        "parents": Vec::from_iter(object.parents.iter().take(16).map(ToString::to_string)),
        "sha256": hex::encode(digest(&SHA256, body)),
    });
    (gateway
        .audit
        .commit_for(sandbox.family_id(), "sign", &record))
    .await?;
    Ok(json!({ "signature": signature }))
}
