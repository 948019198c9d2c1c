//! `keystile kube`: adds the sidecar to Kubernetes manifests.

mod config_map;
mod hazards;
mod sidecar;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::cli::Outcome;
use crate::cli::sandbox_env::variables;
use crate::common::text::printable;
use crate::common::text_file;
use crate::config::PolicySource;
use config_map::PolicyMap;
use sidecar::Sidecar;
use yaml::Manifest;

const MAX_MANIFEST: u64 = 16 << 20;

/// Work with Kubernetes manifests
#[derive(clap::Args)]
pub struct KubeArgs {
    #[command(subcommand)]
    command: KubeCommand,
}

#[derive(clap::Subcommand)]
enum KubeCommand {
    Inject(InjectArgs),
}

/// Add the gateway as a sidecar to each workload of a manifest, and print the result
///
/// Takes Pods, Jobs, CronJobs, Deployments, StatefulSets, DaemonSets, ReplicaSets, and agent-sandbox's
/// Sandboxes and SandboxTemplates. The rest of the manifest stays as it is written, and a second
/// pass changes nothing.
#[derive(clap::Args)]
#[command(after_help = "Example:
  keystile kube inject job.yaml --image images.corp.example/keystile:0.2.0 --policy keystile.yaml | kubectl apply -f -")]
struct InjectArgs {
    /// The manifest, in YAML or JSON [default: standard input]
    file: Option<PathBuf>,
    /// The gateway's image
    #[arg(long, env = "KEYSTILE_IMAGE", default_value = "localhost/keystile:dev")]
    image: String,
    /// Add a ConfigMap with this policy, and give the agent its placeholders
    #[arg(long, env = "KEYSTILE_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The ConfigMap that has the policy, as keystile.yaml
    #[arg(
        long,
        env = "KEYSTILE_CONFIG_MAP",
        value_name = "NAME",
        default_value = "keystile-policy"
    )]
    config_map: String,
    /// The Secret that the gateway finds in /run/secrets/keystile
    #[arg(
        long,
        env = "KEYSTILE_SECRET_NAME",
        value_name = "NAME",
        default_value = "keystile-secrets"
    )]
    secret_name: String,
    /// A TCP port on which the agent may answer callers and probes, unjudged and unrecorded (repeatable)
    #[arg(
        long,
        env = "KEYSTILE_INBOUND_PORT",
        value_name = "PORT",
        value_delimiter = ','
    )]
    inbound_port: Vec<NonZeroU16>,
    /// For nodes that have IPv6 turned off
    #[arg(long, env = "KEYSTILE_NO_IPV6", value_parser = clap::builder::BoolishValueParser::new())]
    no_ipv6: bool,
}

pub fn run(args: KubeArgs) -> anyhow::Result<Outcome> {
    let KubeCommand::Inject(args) = args.command;
    let file = args.file.as_deref().filter(|it| *it != Path::new("-"));
    let file = file.unwrap_or(Path::new("/dev/stdin"));
    let name = printable(&file.to_string_lossy());
    let text =
        text_file::read(file, MAX_MANIFEST).with_context(|| format!("cannot read {name}"))?;
    let injected = inject(&text, &args.sidecar()?).context(name)?;
    io::stdout().write_all(injected.as_bytes())?;
    Ok(Outcome::Yes)
}

impl InjectArgs {
    fn sidecar(&self) -> anyhow::Result<Sidecar> {
        let source = self.policy.as_ref().map(PolicySource::of_file);
        let config = source.map(|it| it.load_for_review()).transpose()?;
        let policy = config.as_ref().map(|config| &config.policy);
        ensure!(
            policy.is_none_or(|it| it.is_anonymous()),
            "a sidecar serves one pod, which does not log in, so its policy has no `roles` or `include`"
        );
        let services = policy.iter().flat_map(|it| it.services());
        let direct = policy.map_or_else(
            || vec!["localhost", "127.0.0.1", "::1"],
            |it| it.unlisted_loopback(None),
        );
        let placeholders = policy.map(|it| it.placeholders("")).unwrap_or_default();
        let bundle = Path::new(sidecar::BUNDLE);
        let mut variables =
            variables(&sidecar::PROXY_URL.parse()?, &direct, bundle, &placeholders)?;
        for (name, value) in
            (config.iter().flat_map(|it| &it.agents)).flat_map(|it| &it.agent.variables)
        {
            if variables.iter().all(|(taken, _)| taken != name) {
                variables.push((name.clone(), value.clone()));
            }
        }
        Ok(Sidecar {
            image: self.image.clone(),
            config_map: self.config_map.clone(),
            policy: config.as_ref().map(PolicyMap::of).transpose()?,
            secret: self.secret_name.clone(),
            inbound_ports: self.inbound_port.iter().map(|port| port.get()).collect(),
            has_ipv6: !self.no_ipv6,
            placeholders: (services
                .flat_map(|it| &it.placeholders)
                .flat_map(|it| it.env.clone()))
            .collect(),
            variables,
        })
    }
}

fn inject(text: &str, sidecar: &Sidecar) -> anyhow::Result<String> {
    let manifest = Manifest::parse(text)?;
    let mut documents = manifest.values();
    // A workload that names no namespace has a null here.
    let mut namespaces = BTreeSet::new();
    for object in documents.iter_mut().flat_map(objects) {
        let Some(pointer) = pod_template(object) else {
            continue;
        };
        let text = |pointer| {
            object
                .pointer(pointer)
                .and_then(Value::as_str)
                .map(str::to_owned)
        };
        let name = printable(&format!(
            "{} {}",
            text("/kind").unwrap_or_default(),
            text("/metadata/name").unwrap_or_default()
        ));
        namespaces.insert(text("/metadata/namespace"));
        let pod = object
            .pointer_mut(pointer)
            .with_context(|| format!("{name} has no pod template"))?;
        let checked = hazards::check(pod.get("spec").unwrap_or(&Value::Null), sidecar);
        checked.and_then(|()| sidecar.add_to(pod)).context(name)?;
    }
    ensure!(
        !namespaces.is_empty(),
        "it has no Pod, Job, CronJob, Deployment or StatefulSet"
    );
    if let Some(policy) = &sidecar.policy {
        for namespace in namespaces {
            policy.add_to(&mut documents, &sidecar.config_map, namespace.as_deref());
        }
    }
    manifest.with_values(&documents)
}

/// A document's object, or the items of a list such as `kubectl get` prints.
fn objects(document: &mut Value) -> Vec<&mut Value> {
    let is_list =
        (document.get("kind").and_then(Value::as_str)).is_some_and(|kind| kind.ends_with("List"));
    if !(is_list && document.get("items").is_some_and(Value::is_array)) {
        return vec![document];
    }
    let items = document.get_mut("items").and_then(Value::as_array_mut);
    items.into_iter().flatten().flat_map(objects).collect()
}

/// Where a workload has its pod's `metadata` and `spec`.
fn pod_template(object: &Value) -> Option<&'static str> {
    let text = |key| object.get(key).and_then(Value::as_str);
    let group = text("apiVersion")?
        .split_once('/')
        .map_or("", |(group, _)| group);
    match (group, text("kind")?) {
        ("", "Pod") => Some(""),
        ("batch", "CronJob") => Some("/spec/jobTemplate/spec/template"),
        ("agents.x-k8s.io", "Sandbox") | ("extensions.agents.x-k8s.io", "SandboxTemplate") => {
            Some("/spec/podTemplate")
        }
        ("batch", "Job")
        | ("", "ReplicationController")
        | ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet") => {
            Some("/spec/template")
        }
        _ => None,
    }
}
