//! Authenticates the API's callers and checks their rights.

use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use http::request::Parts;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Admin;
use super::connections::AuthenticatedFlag;
use super::error::AdminError;
use crate::access::actor::{Actor, RoleScope};
use crate::access::identity::IdentityError;

/// A caller with a valid token. Every operator may view the roles that they have any right for.
#[derive(Clone)]
pub struct Operator {
    pub(super) name: Arc<str>,
    /// One for a token, and one for each group of someone who signed in by OIDC.
    pub(super) grants: Vec<RightsGrant>,
}

#[derive(Clone)]
pub struct RightsGrant {
    pub rights: Vec<Right>,
    pub roles: RoleScope,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Right {
    View,
    Approve,
    Manage,
}

pub async fn describe(operator: Operator) -> Json<Value> {
    let rights = [Right::View, Right::Approve, Right::Manage].into_iter();
    let rights = rights.filter(|right| operator.grants.iter().any(|it| it.rights.contains(right)));
    let roles = |scope| match scope {
        Some(RoleScope::All) => None,
        Some(RoleScope::Only(roles)) => Some(roles),
        None => Some(Default::default()),
    };
    Json(json!({
        "name": operator.name,
        "rights": Vec::from_iter(rights),
        "roles": {
            "view": roles(operator.scope(Right::View)),
            "approve": roles(operator.scope(Right::Approve)),
            "manage": roles(operator.scope(Right::Manage)),
        },
    }))
}

impl Operator {
    pub async fn with_token(admin: &Admin, token: &str) -> Result<Self, AdminError> {
        if let Some(operator) = admin.credentials.find(token).await {
            return Ok(operator);
        }
        let signed_in = match &admin.oidc {
            Some(oidc) => oidc.verify(&admin.gateway.identities, token).await,
            None => None,
        };
        let unknown = || AdminError::unauthenticated("the token is not an operator's");
        let signed_in = signed_in
            .ok_or_else(unknown)?
            .map_err(IdentityError::Refused)?;
        let (name, grants) = (
            signed_in.name,
            admin.credentials.of_groups(&signed_in.groups).await,
        );
        if grants.is_empty() {
            return Err(AdminError::unauthenticated(format!(
                "`{name}` is in no group that has rights here"
            )));
        }
        Ok(Self {
            name: name.into(),
            grants,
        })
    }

    pub fn visible_roles(&self) -> RoleScope {
        (self.scope(Right::View)).unwrap_or(RoleScope::Only(Default::default()))
    }

    /// For a change to sandboxes. Every change needs the operator's name, so none can skip the check.
    pub fn authorize(&self, right: Right) -> Result<Actor<'_>, AdminError> {
        let roles = self.scope(right).ok_or_else(|| self.lacks(right, ""))?;
        Ok(Actor {
            name: &self.name,
            roles,
        })
    }

    /// For a change that affects every role.
    pub fn authorize_for_all(&self, right: Right) -> Result<&str, AdminError> {
        match self.authorize(right)?.roles {
            RoleScope::All => Ok(&self.name),
            RoleScope::Only(_) => Err(self.lacks(right, " for every role, and this affects all")),
        }
    }

    fn scope(&self, right: Right) -> Option<RoleScope> {
        let grants =
            (self.grants.iter()).filter(|it| right == Right::View || it.rights.contains(&right));
        grants
            .map(|it| it.roles.clone())
            .reduce(|all, one| all.union(&one))
    }

    fn lacks(&self, right: Right, detail: &str) -> AdminError {
        let right = match right {
            Right::View => "view",
            Right::Approve => "approve",
            Right::Manage => "manage",
        };
        AdminError::forbidden(format!(
            "the operator `{}` lacks the right `{right}`{detail}",
            self.name
        ))
    }
}

impl FromRequestParts<Arc<Admin>> for Operator {
    type Rejection = AdminError;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> Result<Self, AdminError> {
        let operator = Self::with_token(admin, bearer(&parts.headers)?).await?;
        if let Some(authenticated) = parts.extensions.get::<AuthenticatedFlag>() {
            authenticated.set();
        }
        Ok(operator)
    }
}

pub fn bearer(headers: &HeaderMap) -> Result<&str, AdminError> {
    let value = (headers.get(AUTHORIZATION)).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(AdminError::unauthenticated(
            "send a token as `Authorization: Bearer TOKEN`",
        )),
    }
}
