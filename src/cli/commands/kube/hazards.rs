//! Refuses a pod in which the agent could go round the sidecar, or read what the gateway holds.

use anyhow::{bail, ensure};
use serde_json::Value;

use super::sidecar::{self, GATEWAY_UID, Sidecar, items, name};
use crate::common::text::printable;

/// With these, root in a container can neither take the gateway's uid nor change the rules.
const HARMLESS_CAPABILITIES: [&str; 8] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SYS_CHROOT",
];

pub fn check(spec: &Value, sidecar: &Sidecar) -> anyhow::Result<()> {
    for (key, why) in [
        ("hostNetwork", "the firewall's rules would confine the node"),
        ("hostPID", "the agent would see the gateway's process"),
        (
            "shareProcessNamespace",
            "the agent would see the gateway's process",
        ),
    ] {
        ensure!(!is_set(spec.get(key)), "with `{key}`, {why}");
    }
    let mut private_volumes = sidecar::PRIVATE_VOLUMES.to_vec();
    for volume in items(spec, "volumes") {
        ensure!(
            volume.get("hostPath").is_none(),
            "the volume `{}` is a `hostPath`, through which the agent could reach the gateway's files",
            printable(name(volume))
        );
        let projected = volume.get("projected").map(|it| items(it, "sources"));
        let secrets = projected
            .into_iter()
            .flatten()
            .map(|it| it.pointer("/secret/name"));
        if secrets
            .chain([volume.pointer("/secret/secretName")])
            .any(|it| is_text(it, &sidecar.secret))
        {
            private_volumes.push(name(volume));
        }
    }
    let containers = items(spec, "initContainers").chain(items(spec, "containers"));
    for container in containers.filter(|it| !sidecar::is_ours(it)) {
        let checked = check_privileges(spec, container)
            .and_then(|()| check_secrets(container, &private_volumes, sidecar))
            .and_then(|()| check_probes(container, sidecar));
        if let Err(why) = checked {
            bail!("the container `{}` {why}", printable(name(container)));
        }
    }
    Ok(())
}

fn check_privileges(spec: &Value, container: &Value) -> anyhow::Result<()> {
    let setting = |key: &str| container.get("securityContext")?.get(key);
    for key in ["privileged", "allowPrivilegeEscalation"] {
        ensure!(
            !is_set(setting(key)),
            "has `{key}`, with which it could go round the gateway"
        );
    }
    let user = setting("runAsUser").or(spec.pointer("/securityContext/runAsUser"));
    ensure!(
        user.is_none_or(|uid| uid.is_null() || uid.as_u64().is_some_and(|uid| uid != GATEWAY_UID)),
        "must run as a uid, in decimal, other than {GATEWAY_UID}: the firewall lets that one out"
    );
    for capability in setting("capabilities")
        .into_iter()
        .flat_map(|it| items(it, "add"))
    {
        let capability = capability.as_str().unwrap_or_default();
        ensure!(
            HARMLESS_CAPABILITIES.contains(&capability.trim_start_matches("CAP_")),
            "adds the capability {}, with which it could go round the gateway",
            printable(capability)
        );
    }
    Ok(())
}

fn check_secrets(
    container: &Value,
    private_volumes: &[&str],
    sidecar: &Sidecar,
) -> anyhow::Result<()> {
    let is_gateways = |item: &Value, pointer| is_text(item.pointer(pointer), &sidecar.secret);
    let reads_secret = items(container, "volumeMounts")
        .any(|it| private_volumes.contains(&name(it)))
        || items(container, "envFrom").any(|it| is_gateways(it, "/secretRef/name"))
        || items(container, "env").any(|it| is_gateways(it, "/valueFrom/secretKeyRef/name"));
    ensure!(
        !reads_secret,
        "reads the gateway's secrets; remove that mount or variable"
    );
    let is_ours = |variable: &Value| {
        let is_it = |(key, value): &(String, String)| {
            key == name(variable) && is_text(variable.get("value"), &value.replace('$', "$$"))
        };
        variable.get("valueFrom").is_none() && sidecar.variables.iter().any(is_it)
    };
    for variable in items(container, "env").filter(|it| !is_ours(it)) {
        let name = name(variable);
        ensure!(
            !sidecar.placeholders.iter().any(|it| it == name),
            "sets {name} itself, and so would hold the real key; remove it, and it gets a placeholder"
        );
    }
    Ok(())
}

/// The firewall lets no answer out but on an inbound port, so any other probe would fail.
fn check_probes(container: &Value, sidecar: &Sidecar) -> anyhow::Result<()> {
    let probes = [
        "/livenessProbe",
        "/readinessProbe",
        "/startupProbe",
        "/lifecycle/postStart",
        "/lifecycle/preStop",
    ];
    for probe in probes
        .iter()
        .filter_map(|pointer| container.pointer(pointer))
    {
        for port in ["/httpGet/port", "/tcpSocket/port", "/grpc/port"]
            .iter()
            .filter_map(|it| probe.pointer(it))
        {
            let named = items(container, "ports").find(|it| it.get("name") == Some(port));
            let port = named.and_then(|it| it.get("containerPort")).unwrap_or(port);
            ensure!(
                sidecar.inbound_ports.iter().any(|open| port == open),
                "is probed on port {port}. Pass --inbound-port {port}, and the agent can answer anyone there, \
                 unjudged; or use an `exec` probe"
            );
        }
    }
    Ok(())
}

/// kubectl also reads `yes` and `on` as true.
fn is_set(value: Option<&Value>) -> bool {
    !matches!(value, None | Some(Value::Null | Value::Bool(false)))
}

fn is_text(value: Option<&Value>, text: &str) -> bool {
    value.and_then(Value::as_str) == Some(text)
}
