//! What the sidecar adds to a pod. `deploy/kubernetes/sidecar/job.yaml` explains each part.

use anyhow::{Context, ensure};
use serde_json::{Map, Value, json};

use super::config_map::PolicyMap;

pub const GATEWAY_UID: u64 = 31280;
/// For a container that names no uid, since its image's could be the gateway's.
const AGENT_UID: u64 = 1000;
pub const PROXY_URL: &str = "http://127.0.0.1:3128";
pub const BUNDLE: &str = "/etc/keystile/ca-bundle.pem";
pub const PRIVATE_VOLUMES: [&str; 2] = ["keystile-secrets", "keystile-state"];
const CONTAINERS: [&str; 3] = ["keystile-firewall", "keystile-gateway", "keystile-trust"];
/// Marks a pod whose containers and volumes of those names are ours.
const INJECTED: &str = "keystile/injected";
/// A cloud's workload identity is mounted in every container that these do not name.
const SKIP_ANNOTATIONS: [(&str, &str); 2] = [
    ("eks.amazonaws.com/skip-containers", ","),
    ("azure.workload.identity/skip-containers", ";"),
];

pub struct Sidecar {
    pub image: String,
    pub config_map: String,
    pub policy: Option<PolicyMap>,
    pub secret: String,
    pub inbound_ports: Vec<u16>,
    pub has_ipv6: bool,
    /// For each of the pod's own containers, unless it sets them itself.
    pub variables: Vec<(String, String)>,
    /// The names of those that stand for a secret.
    pub placeholders: Vec<String>,
}

pub fn is_ours(container: &Value) -> bool {
    CONTAINERS.contains(&name(container))
}

impl Sidecar {
    /// `pod` has the pod's `metadata` and `spec`.
    pub fn add_to(&self, pod: &mut Value) -> anyhow::Result<()> {
        let spec = pod.get("spec").context("its pod has no `spec`")?;
        ensure!(
            items(spec, "containers").next().is_some(),
            "its pod has no `containers`"
        );
        let is_injected =
            (pod.pointer("/metadata/annotations")).is_some_and(|it| it.get(INJECTED).is_some());
        let (containers, volumes) = (self.containers(), self.volumes());
        let is_taken = |key, ours: &[Value]| {
            items(spec, key).any(|it| ours.iter().any(|own| name(own) == name(it)))
        };
        let has_our_names =
            is_taken("initContainers", &containers) || is_taken("volumes", &volumes);
        ensure!(
            (is_injected || !has_our_names) && !is_taken("containers", &containers),
            "it has a container or volume with one of the sidecar's names, which start with `keystile-`"
        );

        let spec = object(pod, &["spec"])?;
        // The agent needs no token of the cluster's, and a Service's variables could be taken for settings.
        for key in ["automountServiceAccountToken", "enableServiceLinks"] {
            spec.entry(key).or_insert(false.into());
        }
        let has_uid =
            (pod.pointer("/spec/securityContext/runAsUser")).is_some_and(|it| !it.is_null());
        let mut skipped = vec![];
        for key in ["initContainers", "containers"] {
            for container in list(pod, &["spec", key])?
                .iter_mut()
                .filter(|it| !is_ours(it))
            {
                skipped.push(name(container).to_owned());
                self.confine(container)?;
                let uid = &["securityContext", "runAsUser"];
                if !has_uid && entry(container, uid)?.is_null() {
                    *entry(container, uid)? = AGENT_UID.into();
                }
            }
        }
        // First, so that nothing in the pod ever runs without the rules.
        let init = list(pod, &["spec", "initContainers"])?;
        init.retain(|it| !is_ours(it));
        init.splice(..0, containers);
        let present = list(pod, &["spec", "volumes"])?;
        for volume in volumes {
            match present.iter_mut().find(|it| name(it) == name(&volume)) {
                Some(old) => *old = volume,
                None => present.push(volume),
            }
        }
        // Every name gets an answer, so with more dots the first search domain would always win.
        add_named(
            list(pod, &["spec", "dnsConfig", "options"])?,
            json!({ "name": "ndots", "value": "1" }),
        );

        skipped.extend(
            CONTAINERS
                .iter()
                .filter(|it| **it != "keystile-gateway")
                .map(|it| it.to_string()),
        );
        let annotations = object(pod, &["metadata", "annotations"])?;
        annotations.insert(INJECTED.into(), "true".into());
        for (key, separator) in SKIP_ANNOTATIONS {
            annotations.insert(key.into(), skipped.join(separator).into());
        }
        Ok(())
    }

    fn confine(&self, container: &mut Value) -> anyhow::Result<()> {
        let security = object(container, &["securityContext"])?;
        security.insert("allowPrivilegeEscalation".into(), false.into());
        let dropped = list(container, &["securityContext", "capabilities", "drop"])?;
        if !dropped.iter().any(|it| it == "ALL") {
            dropped.push("ALL".into());
        }
        let mount =
            json!({ "name": "keystile-trust", "mountPath": "/etc/keystile", "readOnly": true });
        add_named(list(container, &["volumeMounts"])?, mount);
        let env = list(container, &["env"])?;
        for (name, value) in &self.variables {
            // Kubernetes would expand `$(NAME)`.
            add_named(
                env,
                json!({ "name": name, "value": value.replace('$', "$$") }),
            );
        }
        Ok(())
    }

    fn containers(&self) -> [Value; 3] {
        let [firewall, gateway, trust] = CONTAINERS;
        let security = |uid: u64, capabilities: Value| {
            json!({
                "runAsNonRoot": uid != 0, "runAsUser": uid, "runAsGroup": uid,
                "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
                "seccompProfile": { "type": "RuntimeDefault" }, "capabilities": capabilities,
            })
        };
        let unprivileged = security(GATEWAY_UID, json!({ "drop": ["ALL"] }));
        let small = json!({ "requests": { "cpu": "10m", "memory": "16Mi" }, "limits": { "memory": "64Mi" } });
        let mut rules = vec![
            "firewall".to_owned(),
            "--apply".into(),
            format!("--gateway-uid={GATEWAY_UID}"),
        ];
        rules.extend(
            self.inbound_ports
                .iter()
                .map(|port| format!("--inbound-port={port}")),
        );
        let mut serve = vec![
            "serve",
            "--admin=0.0.0.0:9901",
            "--allow-anonymous",
            "--drain-timeout=0s",
        ];
        serve.extend([
            "--transparent=127.0.0.1:3129",
            "--dns-listen=127.0.0.1:3153",
        ]);
        if self.has_ipv6 {
            serve.extend(["--transparent=[::1]:3129", "--dns-listen=[::1]:3153"]);
        }
        let pod_name = json!({ "fieldRef": { "fieldPath": "metadata.name" } });
        [
            json!({
                "name": firewall, "image": self.image, "args": rules, "resources": small,
                "securityContext": security(0, json!({ "drop": ["ALL"], "add": ["NET_ADMIN"] })),
            }),
            json!({
                "name": gateway, "image": self.image, "restartPolicy": "Always", "args": serve,
                "env": [{ "name": "KEYSTILE_GATEWAY_NAME", "valueFrom": pod_name }],
                "ports": [{ "name": "keystile-admin", "containerPort": 9901 }],
                "startupProbe": {
                    "httpGet": { "path": "/readyz", "port": "keystile-admin" },
                    "periodSeconds": 1, "failureThreshold": 60,
                },
                "securityContext": unprivileged,
                "resources": { "requests": { "cpu": "50m", "memory": "64Mi" }, "limits": { "memory": "512Mi" } },
                "volumeMounts": [
                    { "name": "keystile-policy", "mountPath": "/etc/keystile", "readOnly": true },
                    { "name": "keystile-secrets", "mountPath": "/run/secrets/keystile", "readOnly": true },
                    { "name": "keystile-state", "mountPath": "/var/lib/keystile" },
                ],
            }),
            json!({
                "name": trust, "image": self.image, "workingDir": "/var/lib/keystile",
                "command": ["busybox", "cp", "ca-bundle.pem", "ca-bundle.jks", "/var/lib/keystile-trust"],
                "securityContext": unprivileged, "resources": small,
                "volumeMounts": [
                    { "name": "keystile-state", "mountPath": "/var/lib/keystile", "readOnly": true },
                    { "name": "keystile-trust", "mountPath": "/var/lib/keystile-trust" },
                ],
            }),
        ]
    }

    fn volumes(&self) -> [Value; 4] {
        [
            json!({ "name": "keystile-policy", "configMap": { "name": self.config_map } }),
            json!({ "name": "keystile-secrets", "secret": { "secretName": self.secret, "optional": true } }),
            json!({ "name": "keystile-state", "emptyDir": { "medium": "Memory", "sizeLimit": "64Mi" } }),
            json!({ "name": "keystile-trust", "emptyDir": { "sizeLimit": "8Mi" } }),
        ]
    }
}

/// Adds the item unless the list has one of its name.
fn add_named(list: &mut Vec<Value>, item: Value) {
    if !list.iter().any(|it| name(it) == name(&item)) {
        list.push(item);
    }
}

/// The value at `path`, made null where it is absent.
fn entry<'a>(value: &'a mut Value, path: &[&str]) -> anyhow::Result<&'a mut Value> {
    match path.split_last() {
        Some((key, parents)) => Ok(object(value, parents)?.entry(*key).or_insert(Value::Null)),
        None => Ok(value),
    }
}

fn object<'a>(value: &'a mut Value, path: &[&str]) -> anyhow::Result<&'a mut Map<String, Value>> {
    let value = entry(value, path)?;
    if value.is_null() {
        *value = json!({});
    }
    (value.as_object_mut())
        .with_context(|| format!("`{}` must have keys and values", path.join(".")))
}

fn list<'a>(value: &'a mut Value, path: &[&str]) -> anyhow::Result<&'a mut Vec<Value>> {
    let value = entry(value, path)?;
    if value.is_null() {
        *value = json!([]);
    }
    (value.as_array_mut()).with_context(|| format!("`{}` must be a list", path.join(".")))
}

pub fn items<'a>(object: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    object
        .get(key)
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
}

pub fn name(object: &Value) -> &str {
    object
        .get("name")
        .and_then(Value::as_str)
        .unwrap_or_default()
}
