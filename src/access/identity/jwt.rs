//! Verifies a JWT, and finds the role and sandbox that it identifies.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{AlgorithmFamily, Header, Validation};
use serde_json::Value;

use super::jwks::JwksCache;
use super::proof::{key_source, rule_accepts};
use super::record::{SandboxKind, add_lifetime};
use super::registration::{SandboxCandidate, TWO_ROLES};
use super::{Identities, TokenDigest, unauthenticated};
use crate::common::{Params, Refusal};
use crate::policy::{JwtRule, Policy, Role};

const MAX_TOKEN: usize = 16 * 1024;
const MAX_LABEL: usize = 256;
/// How far the issuer's clock may be ahead of ours. An expiry gets no such grace.
const SKEW_SECONDS: u64 = 60;
const POD_UID: &str = "/kubernetes.io/pod/uid";
const EXPIRED: &str = "the JWT has expired";

/// A JWT with an unchecked signature. Its claims are used only to choose the rules to try.
pub struct UnverifiedJwt<'a> {
    text: &'a str,
    claims: Value,
}

pub struct VerifiedJwt {
    pub claims: Arc<Value>,
    pub key_source: Arc<str>,
    pub expires: SystemTime,
}

impl Identities {
    /// The claims of a token that `rule` accepts. `None` if it is no JWT of that issuer.
    pub async fn verify_jwt(
        &self,
        text: &str,
        rule: &Arc<JwtRule>,
    ) -> Option<Result<Value, Refusal>> {
        let jwt = UnverifiedJwt::of_issuer(text, |issuer| issuer == rule.issuer)?;
        let verified = async {
            if !rule_accepts(rule, &jwt.claims) {
                return Err(unauthenticated("the JWT is for another audience"));
            }
            jwt.check(&jwt.header()?, rule, &self.jwks).await?;
            jwt.expires()
        };
        let verified = verified.await;
        Some(verified.map(|_| jwt.claims))
    }
}

impl<'a> UnverifiedJwt<'a> {
    /// `None` unless `text` is a JWT that claims an issuer which the policy names.
    pub fn parse(text: &'a str, policy: &Policy) -> Option<Self> {
        Self::of_issuer(text, |issuer| policy.role_index().has_issuer(issuer))
    }

    fn of_issuer(text: &'a str, is_known: impl Fn(&str) -> bool) -> Option<Self> {
        let text = (text.len() <= MAX_TOKEN).then_some(text)?;
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(text).ok()?;
        let issuer = claims.get("iss")?.as_str()?;
        is_known(issuer).then_some(Self { text, claims })
    }

    pub async fn verify<'p>(
        self,
        policy: &'p Policy,
        jwks: &JwksCache,
    ) -> Result<(SandboxCandidate<'p>, VerifiedJwt), Refusal> {
        let header = self.header()?;
        let mut matching = policy.role_index().rules_for(&self.claims);
        matching.retain(|(_, rule)| rule_accepts(rule, &self.claims));
        let mut found: Result<(&Role, _), _> = Err(unauthenticated(
            "no role accepts this JWT's audience, subject and claims",
        ));
        // Two clusters may share an issuer's name, so it is the keys that decide between rules.
        let mut unavailable = Vec::new();
        for (role, rule) in matching {
            match (self.check(&header, rule, jwks).await, &found) {
                (Ok(()), Err(_)) => found = Ok((role, rule)),
                (Ok(()), Ok((first, _))) if first.name != role.name => {
                    return Err(unauthenticated(TWO_ROLES));
                }
                (Err(wrong @ Refusal::Unauthenticated(_)), Err(_)) => found = Err(wrong),
                (Ok(()) | Err(Refusal::Unauthenticated(_)), Ok(_)) => {}
                (Err(refusal), _) => unavailable.push((role, refusal)),
            }
        }
        // Unavailable keys matter only if they could have matched a different role.
        unavailable.retain(|(role, _)| !matches!(found, Ok((own, _)) if own.name == role.name));
        if let Some((_, refusal)) = unavailable.pop() {
            return Err(refusal);
        }
        let (role, rule) = found?;
        let expires = self.expires()?;
        let candidate = candidate(role, rule, &self.claims)?;
        let verified = VerifiedJwt {
            claims: Arc::new(self.claims),
            key_source: key_source(rule).into(),
            expires,
        };
        Ok((candidate, verified))
    }

    fn header(&self) -> Result<Header, Refusal> {
        let header = jsonwebtoken::decode_header(self.text).ok();
        (header.filter(|header| header.alg.family() != AlgorithmFamily::Hmac))
            .ok_or_else(|| unauthenticated("a JWT must be signed with RSA, ECDSA or Ed25519"))
    }

    fn expires(&self) -> Result<SystemTime, Refusal> {
        let seconds = self.claims.get("exp").and_then(Value::as_f64);
        let since_epoch = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        (since_epoch.map(|since| add_lifetime(UNIX_EPOCH, since)))
            .filter(|&expires| SystemTime::now() < expires)
            .ok_or_else(|| unauthenticated(EXPIRED))
    }

    async fn check(
        &self,
        header: &Header,
        rule: &Arc<JwtRule>,
        jwks: &JwksCache,
    ) -> Result<(), Refusal> {
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&rule.issuer]);
        validation.set_audience(&[&rule.audience]);
        validation.validate_nbf = true;
        validation.leeway = SKEW_SECONDS;
        let keys = jwks.keys(rule, header).await?;
        let mut why = "the JWT is not signed with one of its issuer's keys";
        for key in keys.matching(header) {
            let Err(error) = jsonwebtoken::decode::<Value>(self.text, key, &validation) else {
                return Ok(());
            };
            match error.kind() {
                ErrorKind::ExpiredSignature => why = EXPIRED,
                ErrorKind::ImmatureSignature => why = "the JWT is not valid yet",
                ErrorKind::MissingRequiredClaim(_) | ErrorKind::InvalidClaimFormat(_) => {
                    why = "the JWT's `exp` is missing, or it or `nbf` is not a time";
                }
                _ => {}
            }
        }
        Err(unauthenticated(why))
    }
}

fn candidate<'p>(
    role: &'p Role,
    rule: &JwtRule,
    claims: &Value,
) -> Result<SandboxCandidate<'p>, Refusal> {
    let required = |name: &str| {
        let why = || format!("the JWT's claim `{name}` is missing, too long or not plain text");
        claim(claims, name).ok_or_else(|| Refusal::Unauthenticated(why().into()))
    };
    let own = match &rule.sandbox_claim {
        Some(name) => required(name)?,
        None => claim(claims, POD_UID).map_or_else(|| required("sub"), Ok)?,
    };
    let params = (rule.params.iter())
        .map(|(param, name)| Ok((param.clone(), required(name)?)))
        .collect::<Result<Params, Refusal>>()?;
    role.check_params(&params).map_err(|why| {
        Refusal::Unauthenticated(format!("the JWT's claims do not suit its role: {why}").into())
    })?;
    // Two issuers may use the same subject.
    let issuer = String::from(TokenDigest::of(&rule.issuer));
    Ok(SandboxCandidate {
        kind: SandboxKind::Jwt,
        role,
        label: format!("{issuer:.8}:{own}"),
        params,
        subject: claim(claims, "sub"),
    })
}

fn claim(claims: &Value, name: &str) -> Option<String> {
    let text = match JwtRule::claim(claims, name)? {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => return None,
    };
    ((1..=MAX_LABEL).contains(&text.len()) && !text.contains(char::is_control)).then_some(text)
}
