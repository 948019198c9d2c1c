//! Decides which clients the listeners serve without a login.

use super::{AppOptions, Listen};
use crate::net::netlink::Netlink;
use crate::policy::Policy;

/// Fails if clients on other machines could use the secrets unasked. On loopback, limits anonymous
/// clients to root, the gateway's own user and `--agent-uid`.
pub fn configure(options: &mut AppOptions, policy: &Policy) -> anyhow::Result<()> {
    warn_of_missing_listeners(options, policy);
    let listen = options.listen.address()?;
    let addresses = [
        &options.transparent[..],
        &options.postgres_listen,
        &[listen],
    ]
    .concat();
    let exposed = addresses.iter().find(|address| !address.ip().is_loopback());
    if let Some(address) = exposed
        && !options.proxy.allow_anonymous
        && policy.is_anonymous()
    {
        anyhow::bail!(
            "anyone who can reach {address} could use your secrets; add `roles` to the policy, or \
             pass --allow-anonymous if only your sandboxes can reach that address"
        );
    }
    // A pre-bound socket is in a sandbox's own network namespace, which no other user shares.
    let is_shared = matches!(options.listen, Listen::Address(_));
    if is_shared && !(options.proxy.allow_anonymous && options.agent_uids.is_empty()) {
        let own = rustix::process::geteuid().as_raw();
        options.proxy.local_users = Some([&[0, own], &*options.agent_uids].concat());
        let has_login = options.sandbox.is_none() && !policy.is_anonymous();
        if !has_login && addresses.iter().any(|address| address.ip().is_loopback()) {
            check_sock_diag(options)?;
        }
    }
    options.proxy.allow_anonymous |= exposed.is_none();
    Ok(())
}

fn warn_of_missing_listeners(options: &AppOptions, policy: &Policy) {
    if options.sandbox.is_some() {
        return;
    }
    if options.tls.is_none() && policy.role_index().takes_certificates() {
        tracing::warn!(
            "a role takes client certificates, but none can be shown without --tls-cert"
        );
    }
    if options.connector_listen.is_none() && !policy.connectors().is_empty() {
        tracing::warn!(
            "the policy has `connectors`, but none can log in without --connector-listen"
        );
    }
}

/// Without sock_diag, a listener that serves only some users would refuse them all.
fn check_sock_diag(options: &AppOptions) -> anyhow::Result<()> {
    let Err(error) = Netlink::sock_diag() else {
        return Ok(());
    };
    let roles = match options.sandbox {
        Some(_) => "",
        None => "add `roles` to the policy, ",
    };
    let uids = match options.agent_uids.is_empty() {
        true => "",
        false => " and neither --agent-uid nor KEYSTILE_AGENT_UID",
    };
    anyhow::bail!(
        "cannot tell which user a client is, since sock_diag is unavailable: {error}. Allow \
         AF_NETLINK (under systemd, in RestrictAddressFamilies=), {roles}or serve every user of \
         this machine with --allow-anonymous{uids}"
    )
}
