//! The user and password of a PostgreSQL session. Both come from one lease, which is not revoked
//! before the session has closed.

use std::sync::Arc;

use crate::common::{Refusal, Sandbox, Secret};
use crate::policy::{Inject, Injection, Permit};
use crate::secrets::keyring::SecretKeyring;
use crate::secrets::lease::{Lease, LeaseSession};

pub struct DatabaseLogin {
    pub user: String,
    pub password: Secret,
    secret: Arc<str>,
    lease: Arc<Lease>,
    session: LeaseSession,
}

#[expect(
    clippy::disallowed_methods,
    reason = "the user's name is sent as it is"
)]
pub async fn database_login(
    permit: &Permit,
    keyring: &SecretKeyring,
    sandbox: &Arc<Sandbox>,
) -> Result<DatabaseLogin, Refusal> {
    let Some(Injection {
        secret,
        inject: Inject::Postgres { user },
    }) = permit.credential().and_then(|it| it.injections.first())
    else {
        return Err(Refusal::UpstreamFailed("its service has no login".into()));
    };
    let leased = keyring.lease_for(secret, sandbox).await?;
    let fields = &leased.lease.fields;
    let user = (user.as_deref()).or_else(|| fields.get("username").map(Secret::expose));
    // A NUL would end the name, and begin another startup parameter.
    let user = user.filter(|user| !user.contains('\0'));
    let password = leased.value().or_else(|| fields.get("password"));
    let (Some(user), Some(password)) = (user, password) else {
        return Err(Refusal::SecretUnavailable(secret.clone()));
    };
    leased.count_use();
    Ok(DatabaseLogin {
        user: user.to_owned(),
        password: password.clone(),
        secret: secret.clone(),
        session: leased.lease.lineage.open_session(),
        lease: leased.lease.clone(),
    })
}

impl DatabaseLogin {
    /// Reports that the server refused the password. This triggers an early fetch.
    pub fn report_rejected(&self) {
        self.lease.rejected.notify_one();
    }

    /// Resolves when the session must close.
    pub async fn wait_for_end(&self) -> Refusal {
        self.session.wait_for_end().await;
        Refusal::LeaseEnded(self.secret.clone())
    }
}
