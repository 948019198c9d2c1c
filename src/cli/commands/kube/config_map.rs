//! The ConfigMap that holds a sidecar's policy, with the files beside it that the policy names.

use anyhow::{Context, ensure};
use serde_json::{Map, Value, json};

use crate::common::text::printable;
use crate::common::text_file;
use crate::config::Config;

const POLICY_KEY: &str = "keystile.yaml";
/// Kubernetes' limit for a whole ConfigMap.
const MAX_SIZE: u64 = 1 << 20;

pub struct PolicyMap(Map<String, Value>);

impl PolicyMap {
    /// A file that the policy names by an absolute path is left to the pod.
    pub fn of(config: &Config) -> anyhow::Result<Self> {
        let mut data = Map::new();
        let folder = (config.files.first()).and_then(|(path, _)| path.parent());
        for (number, (path, _)) in config.files.iter().enumerate() {
            let Some(relative) = folder.and_then(|folder| path.strip_prefix(folder).ok()) else {
                continue;
            };
            let name = relative.to_string_lossy();
            let key = if number == 0 { POLICY_KEY } else { &name };
            ensure!(
                !config.private_files.contains(path),
                "{} is a key, which a ConfigMap must not hold; put it in the Secret, and name it under /run/secrets/keystile",
                printable(&name)
            );
            ensure!(
                key.chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
                "a ConfigMap cannot hold {}; put it beside the policy, under a plain name",
                printable(&name)
            );
            let content = text_file::read(path, MAX_SIZE).with_context(|| printable(&name))?;
            data.insert(key.into(), content.into());
        }
        Ok(Self(data))
    }

    pub fn add_to(&self, documents: &mut Vec<Value>, name: &str, namespace: Option<&str>) {
        let is_it = |object: &&mut Value| {
            let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
            (text("/kind"), text("/metadata/name")) == (Some("ConfigMap"), Some(name))
                && text("/metadata/namespace") == namespace
        };
        let present = documents.iter_mut().flat_map(super::objects).find(is_it);
        if let Some(data) = present.and_then(|it| it.get_mut("data")?.as_object_mut()) {
            return data.extend(self.0.clone());
        }
        let metadata = match namespace {
            Some(namespace) => json!({ "name": name, "namespace": namespace }),
            None => json!({ "name": name }),
        };
        documents.push(json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": self.0 }));
    }
}
