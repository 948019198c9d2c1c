//! Describes what a policy can do with the user's rights.

use std::collections::BTreeSet;
use std::path::Path;

use crate::cli::output::shell_quote;
use crate::common::text::printable;
use crate::config::Config;
use crate::policy::{Service, Unmatched};
use crate::secrets::{AmbientInputs, SecretSpecs, SourceSpec};

pub fn text(config: &Config) -> String {
    let mut lines: Vec<_> = lines(config).into_iter().collect();
    for service in config.policy.services().iter().filter(|s| !sends_secret(s)) {
        let to = destination(service);
        lines.push(printable(&format!("lets the sandbox reach {to}")));
    }
    if config.policy.unmatched() == Unmatched::Observe {
        lines.push("lets the sandbox reach every other public host".into());
    }
    for role in config
        .policy
        .roles()
        .iter()
        .filter(|role| !role.is_enforced)
    {
        lines.push(format!(
            "lets the role `{}` reach every other public host",
            role.name
        ));
    }
    match lines.is_empty() {
        true => "This policy reads no secret and allows no host.\n".into(),
        false => format!("This policy\n  {}\n", lines.join("\n  ")),
    }
}

/// One line for each thing that the policy can do, except reaching hosts that get no secret.
pub fn lines(config: &Config) -> BTreeSet<String> {
    let mut lines = secrets(&config.secrets);
    let included = config.files.iter().skip(1).map(|(path, _)| path);
    let other_files = config.private_files.iter().chain(&config.watched_files);
    lines.extend(included.chain(other_files).map(|path| reads_file(path)));
    for service in config.policy.services() {
        let to = destination(service);
        for injection in service.injections() {
            lines.push(format!("sends `{}` to {to}", injection.secret));
        }
        if service.upstream.client.is_some() {
            lines.push(format!("shows a client certificate to {to}"));
        }
        for placeholder in &service.placeholders {
            let value = shell_quote(&placeholder.value);
            for name in &placeholder.env {
                lines.push(format!("sets the variable {name} to {value}"));
            }
        }
    }
    if let Some(hook) = &config.policy.approvals().webhook {
        lines.push(format!("sends held requests to the URL in `{}`", hook.url));
    }

    for decider in config.policy.deciders() {
        lines.push(format!(
            "sends requests to be decided to the URL in `{}`",
            decider.url
        ));
    }
    for (name, token) in config.policy.connectors() {
        lines.push(format!("lets the connector `{name}` log in with `{token}`"));
    }
    if let Some(key) = config.policy.signing_key() {
        lines.push(format!(
            "lets the sandbox sign git commits and tags with `{key}`"
        ));
    }
    let run = &config.run;
    for path in &run.read {
        lines.push(format!("lets the sandbox read {}", path.display()));
    }
    for path in &run.write {
        lines.push(format!("lets the sandbox change {}", path.display()));
    }
    for variable in &run.env {
        lines.push(format!("gives the sandbox the variable {variable}"));
    }
    for port in run.publish.iter().map(|publish| publish.host_port) {
        lines.push(format!("opens the port {port} on this machine's loopback"));
    }
    if let Some(name) = &run.home {
        lines.push(format!("gives the sandbox the kept home `{name}`"));
    }
    if run.nested {
        lines.push("lets the sandbox nest, and so undo the mounts that protect files".into());
    }
    lines.iter().map(|line| printable(line)).collect()
}

fn secrets(specs: &SecretSpecs) -> Vec<String> {
    let mut lines: Vec<_> = specs.files().iter().map(|path| reads_file(path)).collect();
    let ambient = AmbientInputs::of(specs);
    let found = ambient.secret_files.iter().filter(|path| path.exists());
    lines.extend(found.map(|path| match path.is_dir() {
        true => format!("reads the folder {}", path.display()),
        false => reads_file(path),
    }));
    let process = |program| format!("runs {program}, your AWS profile's credential_process");
    lines.extend(ambient.programs().map(process));
    for (name, spec) in &specs.secrets {
        if let Some(hosts) = &spec.hosts {
            let hosts = Vec::from_iter(hosts.iter().map(ToString::to_string)).join(", ");
            lines.push(format!("lets `{name}` go only to {hosts}"));
        }
        let server = match &spec.source {
            SourceSpec::Env(variable) => {
                lines.push(format!("reads `{name}` from the variable {variable}"));
                continue;
            }
            SourceSpec::File(path) => {
                lines.retain(|line| *line != reads_file(path));
                lines.push(format!("reads `{name}` from the file {}", path.display()));
                continue;
            }
            SourceSpec::Command(command) => {
                let mut line = format!("runs {}", command.program.display());
                for argument in &command.arguments {
                    line += &format!(" {}", shell_quote(&argument.to_string()));
                }
                lines.push(format!("{line}, for `{name}`"));
                continue;
            }
            SourceSpec::Vault(read) => {
                let vault = specs.vault.address.as_deref().unwrap_or("your Vault");
                let verb = read.data.as_ref().map_or("reading", |_| "writing");
                let path = &read.path;
                format!("{vault} by {verb} {path}, and sends it your Vault login")
            }
            SourceSpec::OAuth2(oauth2) => {
                let urls = oauth2.token_url.iter().chain(&oauth2.revocation_url);
                match urls.cloned().collect::<Vec<_>>().join(" and ") {
                    urls if oauth2.token_url.is_some() => urls,
                    urls => format!("the server that its key names {urls}"),
                }
            }
            SourceSpec::Stored => {
                lines.push(format!(
                    "reads `{name}` from the store, if it was set for these uses"
                ));
                continue;
            }
            SourceSpec::Supplied => {
                lines.push(format!("takes `{name}` from whoever creates a sandbox"));
                continue;
            }
            SourceSpec::Login(login) => {
                format!(
                    "your login at {}",
                    Vec::from_iter(login.urls()).join(" and ")
                )
            }
            SourceSpec::GithubApp(app) => app.api.url.clone(),
            SourceSpec::Registry(registry) => registry.realm.url.clone(),
            SourceSpec::Aws(aws) if aws.uses_chain() => {
                let own = match &aws.profile {
                    Some(profile) => format!("your AWS profile `{profile}`"),
                    None => {
                        "your default AWS credentials (variables, profile, or the machine's role)"
                            .into()
                    }
                };
                match &aws.assume_role {
                    Some(role) => format!("{} as {}, using {own}", aws.sts.url, role.arn),
                    None => own,
                }
            }
            SourceSpec::Aws(aws) => aws.sts.url.clone(),
            SourceSpec::SecretsManager(manager) => {
                format!("{} at {}", manager.secret_id, manager.endpoint.url)
            }
        };
        let mut line = format!("gets `{name}` from {}", server.trim_end());
        line.extend(spec.needs.iter().map(|need| format!(", using `{need}`")));
        lines.push(line);
    }
    if let Some(name) = specs.vault.needs() {
        lines.push(format!("sends `{name}` to Vault"));
    }
    lines
}

fn reads_file(path: &Path) -> String {
    format!("reads the file {}", path.display())
}

fn sends_secret(service: &Service) -> bool {
    service.credential.is_some() || service.upstream.client.is_some()
}

fn destination(service: &Service) -> String {
    let hosts: Vec<_> = service.hosts.iter().map(ToString::to_string).collect();
    let (mut text, upstream) = (hosts.join(", "), &service.upstream);
    if let Some((host, port)) = &upstream.address {
        text += &format!(", dialled at {}:{port}", host.as_str());
    }
    if let Some(name) = &upstream.via {
        text += &format!(", through the connector `{name}`");
    }
    for network in upstream.networks.iter() {
        text += &format!(", also in {network}");
    }
    if !upstream.roots.is_empty() {
        text += ", trusting a CA of its own";
    }
    text
}
