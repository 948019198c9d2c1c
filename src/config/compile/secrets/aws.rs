//! Compiles `aws` and `aws_secrets_manager` secrets.

use std::time::Duration;

use serde_json::Value;

use super::context::SecretContext;
use crate::common::spanned::{Diagnostic, Position};
use crate::config::settings::{AwsRoleSyntax, AwsSyntax, SecretsManagerSyntax};
use crate::config::values::{self, line, optional, optional_line};
use crate::secrets::{self, AwsKeyNames, AwsRole, AwsSpec, SourceSpec, default_aws_url};

const STS_REGION: &str = "us-east-1";
/// The longest session of a role that is assumed with another role's keys.
const MAX_CHAINED: Duration = Duration::from_secs(3600);

impl AwsSyntax {
    pub fn compile(
        &self,
        at: Position,
        context: &mut SecretContext,
    ) -> Result<SourceSpec, Diagnostic> {
        let given = (&self.access_key_id, &self.secret_access_key);
        let (keys, web_identity) = match (given, &self.web_identity) {
            ((Some(id), Some(key)), None) => {
                let keys = AwsKeyNames {
                    access_key_id: context.secret(id)?,
                    secret_access_key: context.secret(key)?,
                    session_token: context.optional_secret(&self.session_token)?,
                };
                (Some(keys), None)
            }
            ((None, None), Some(typed))
                if self.session_token.is_none() && typed.external_id.is_none() =>
            {
                let token = context.token(&typed.token_file, &typed.token)?;
                let token = token.ok_or(typed.error("give `token_file` or `token`"))?;
                (None, Some((token, typed.compile(context)?)))
            }
            ((None, None), None) if self.session_token.is_none() => (None, None),
            _ => {
                return Err(at.error(
                    "give `access_key_id` and `secret_access_key`; or `web_identity`, which takes \
                     no `session_token` or `external_id`; or neither, for your own AWS credentials",
                ));
            }
        };
        let tokens = (self.assume_role.iter()).flat_map(|role| [&role.token, &role.token_file]);
        if let Some(token) = tokens.flatten().next() {
            return Err(token.error("a token belongs under `web_identity`"));
        }
        let region = optional(&self.region, region)?.unwrap_or(STS_REGION.into());
        let assume_role = self.assume_role.as_ref().map(|role| role.compile(context));
        let spec = AwsSpec {
            keys,
            web_identity,
            profile: optional_line(&self.profile)?,
            assume_role: assume_role.transpose()?,
            sts: context.endpoint(
                &self.endpoint,
                &default_aws_url("sts", &region),
                &self.ca_file,
            )?,
            region,
        };
        self.check_combination(&spec)?;
        Ok(SourceSpec::Aws(Box::new(spec)))
    }

    fn check_combination(&self, spec: &AwsSpec) -> Result<(), Diagnostic> {
        if let Some(profile) = self.profile.as_ref().filter(|_| !spec.uses_chain()) {
            return Err(profile.error("a `profile` stands in place of keys or `web_identity`"));
        }
        if let Some(endpoint) = &self.endpoint
            && spec.uses_chain()
            && spec.assume_role.is_none()
        {
            return Err(endpoint.error(
                "`endpoint` is where `assume_role` goes; for a profile's own calls, set \
                 AWS_ENDPOINT_URL_STS",
            ));
        }
        let duration = spec.assume_role.as_ref().and_then(|role| role.duration);
        // Other servers that speak STS, such as MinIO, have no such limit.
        if let Some(typed) = self
            .assume_role
            .as_ref()
            .and_then(|it| it.duration.as_ref())
            && duration > Some(MAX_CHAINED)
            && spec.web_identity.is_some()
            && spec.sts.url.contains(".amazonaws.com")
        {
            return Err(typed.error(
                "STS gives a role that is assumed with another role's keys 1h at most; the \
                 gateway renews it in time",
            ));
        }
        Ok(())
    }
}

impl AwsRoleSyntax {
    fn compile(&self, context: &mut SecretContext) -> Result<AwsRole, Diagnostic> {
        let allowed = Duration::from_secs(900)..=Duration::from_secs(43_200);
        let duration = optional(&self.duration, |text| {
            let duration = Some(values::duration(text)?).filter(|d| allowed.contains(d));
            duration.ok_or("STS takes a duration from 15m to 12h")
        })?;
        let policy = self.policy.as_ref().map(|policy| {
            let document = match &policy.value {
                Value::String(text) => serde_json::from_str(text).unwrap_or_default(),
                document => document.clone(),
            };
            match document.is_object() {
                true => context.template(&document.to_string(), policy.at),
                false => Err(policy.error("expected a policy document")),
            }
        });
        let policy = policy.transpose()?;
        let name = self.session_name.as_ref();
        let session_name = name.map(|name| context.template(&line(name)?, name.at));
        Ok(AwsRole {
            arn: line(&self.role_arn)?,
            session_name: session_name.transpose()?,
            duration,
            external_id: optional_line(&self.external_id)?,
            policy,
            policy_arns: context.restriction_list(&self.policy_arns)?,
        })
    }
}

impl SecretsManagerSyntax {
    pub fn compile(&self, context: &mut SecretContext) -> Result<SourceSpec, Diagnostic> {
        if let Some(at) = self.fields.at.filter(|_| self.field.is_some()) {
            return Err(at.error("give `field` for one value, or else `fields` for several"));
        }
        let region = self.region.read(|text| region(text))?;
        let default = default_aws_url("secretsmanager", &region);
        Ok(SourceSpec::SecretsManager(secrets::SecretsManagerSpec {
            secret_id: context.template(&line(&self.id)?, self.id.at)?,
            field: optional_line(&self.field)?,
            credentials: context.reference(&self.credentials, true)?,
            endpoint: context.endpoint(&self.endpoint, &default, &self.ca_file)?,
            region,
        }))
    }
}

fn region(text: &str) -> Result<String, &'static str> {
    let valid = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
    (!text.is_empty() && text.bytes().all(valid))
        .then(|| text.to_owned())
        .ok_or("expected a region, such as `eu-west-1`")
}
