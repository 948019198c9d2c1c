//! What a policy can do with the user's rights, in words.

use std::collections::BTreeSet;

use crate::cli::env::shell_quote;
use crate::common::text::printable;
use crate::config::Config;
use crate::policy::{Service, Unmatched};
use crate::secrets::{Source, Specs};

pub fn text(config: &Config) -> String {
    let mut lines: Vec<_> = lines(config).into_iter().collect();
    let open = config
        .policy
        .services()
        .iter()
        .filter(|service| !sends_secret(service));
    lines.extend(
        open.map(|service| printable(&format!("lets the sandbox reach {}", destination(service)))),
    );
    if config.policy.unmatched() == Unmatched::Observe {
        lines.push("lets the sandbox reach every other public host".into());
    }
    match lines.is_empty() {
        true => "This policy reads no secret and allows no host.\n".into(),
        false => format!("This policy\n  {}\n", lines.join("\n  ")),
    }
}

/// All but the hosts that get no secret.
pub fn lines(config: &Config) -> BTreeSet<String> {
    let mut lines = secrets(&config.secrets);
    let files = config.files.iter().skip(1).map(|(path, _)| path);
    let files = files
        .chain(&config.private_files)
        .chain(&config.watched_files);
    lines.extend(files.map(|path| format!("reads the file {}", path.display())));
    for service in config.policy.services() {
        let to = destination(service);
        lines.extend(
            (service.credential.iter())
                .map(|credential| format!("sends `{}` to {to}", credential.secret)),
        );
        lines.extend(
            (service.upstream.client.iter()).map(|_| format!("shows a client certificate to {to}")),
        );
        for placeholder in &service.placeholders {
            let value = shell_quote(&placeholder.value);
            lines.extend(
                placeholder
                    .env
                    .iter()
                    .map(|name| format!("sets the variable {name} to {value}")),
            );
        }
    }
    lines.extend(
        (config.policy.approvals().webhook.iter())
            .map(|hook| format!("sends held requests to the URL in `{}`", hook.url)),
    );

    let run = &config.run;
    lines.extend(
        run.read
            .iter()
            .map(|path| format!("lets the sandbox read {}", path.display())),
    );
    lines.extend(
        run.write
            .iter()
            .map(|path| format!("lets the sandbox change {}", path.display())),
    );
    lines.extend(
        run.env
            .iter()
            .map(|variable| format!("gives the sandbox the variable {variable}")),
    );
    lines.extend(run.publish.iter().map(|port| {
        format!(
            "opens the port {} on this machine's loopback",
            port.host_port
        )
    }));
    lines.extend(
        run.home
            .iter()
            .map(|name| format!("gives the sandbox the kept home `{name}`")),
    );
    lines.extend(
        run.nested
            .then(|| "lets the sandbox nest, and so undo the mounts that protect files".into()),
    );
    lines.iter().map(|line| printable(line)).collect()
}

fn secrets(specs: &Specs) -> Vec<String> {
    let mut lines: Vec<_> = specs
        .files()
        .iter()
        .map(|path| format!("reads the file {}", path.display()))
        .collect();
    for (name, spec) in &specs.secrets {
        let server = match &spec.source {
            Source::Env(variable) => {
                lines.push(format!("reads `{name}` from the variable {variable}"));
                continue;
            }
            Source::File(path) => {
                lines.retain(|line| *line != format!("reads the file {}", path.display()));
                lines.push(format!("reads `{name}` from the file {}", path.display()));
                continue;
            }
            Source::Command(command) => {
                let arguments = command
                    .arguments
                    .iter()
                    .map(|text| format!(" {}", shell_quote(&text.to_string())));
                let arguments: String = arguments.collect();
                lines.push(format!(
                    "runs {}{arguments}, for `{name}`",
                    command.program.display()
                ));
                continue;
            }
            Source::Vault(read) => {
                let vault = specs.vault.address.as_deref().unwrap_or("your Vault");
                let verb = if read.data.is_some() {
                    "writing"
                } else {
                    "reading"
                };
                format!(
                    "{vault} by {verb} {}, and sends it your Vault login",
                    read.path
                )
            }
            Source::OAuth2(oauth2) => {
                let urls = oauth2.token_url.iter().chain(&oauth2.revocation_url);
                match urls.cloned().collect::<Vec<_>>().join(" and ") {
                    urls if oauth2.token_url.is_some() => urls,
                    urls => format!("the server that its key names {urls}"),
                }
            }
            Source::GithubApp(app) => app.api.url.clone(),
            Source::Registry(registry) => registry.realm.url.clone(),
            Source::Aws(aws) => aws.sts.url.clone(),
            Source::SecretsManager(manager) => {
                format!("{} at {}", manager.secret_id, manager.endpoint.url)
            }
        };
        let proofs = spec.needs.iter().map(|need| format!(", using `{need}`"));
        lines.push(format!(
            "gets `{name}` from {}{}",
            server.trim_end(),
            proofs.collect::<String>()
        ));
    }
    lines.extend(
        specs
            .vault
            .needs()
            .map(|name| format!("sends `{name}` to Vault")),
    );
    lines
}

fn sends_secret(service: &Service) -> bool {
    service.credential.is_some() || service.upstream.client.is_some()
}

fn destination(service: &Service) -> String {
    let hosts: Vec<_> = service.hosts.iter().map(ToString::to_string).collect();
    let upstream = &service.upstream;
    let address = (upstream.address.iter())
        .map(|(host, port)| format!(", dialled at {}:{port}", host.as_str()));
    let networks = upstream
        .networks
        .iter()
        .map(|network| format!(", also in {network}"));
    let roots = (!upstream.roots.is_empty()).then(|| ", trusting a CA of its own".into());
    hosts.join(", ") + &address.chain(networks).chain(roots).collect::<String>()
}
