//! Prunes TOML and YAML settings down to their mirror URLs.

use serde_json::{Map, Value};

use super::MirrorSettings;
use super::address::may_hold_token;

/// What to keep of a value, or of each item of a list.
#[derive(Clone, Copy)]
pub enum KeepRule {
    Url,
    /// An address, or a name that stands for one.
    Channel,
    PlainHttpHost,
    /// A name or a switch, kept only if its table also keeps a URL.
    Word,
    /// A table with these keys, where `*` matches any key. A string in its place is taken as a URL.
    Table(&'static [(&'static str, KeepRule)]),
}

impl MirrorSettings<'_> {
    pub(super) fn toml(&mut self, text: &str, keep: KeepRule) -> Option<String> {
        let settings = self.parse_toml(text)?;
        toml::to_string(&self.prune(&settings, keep)?).ok()
    }

    pub(super) fn parse_toml(&mut self, text: &str) -> Option<Value> {
        (toml::from_str(text).ok()).or_else(|| self.unreadable("not valid TOML"))
    }

    pub(super) fn yaml(&mut self, text: &str, keep: KeepRule) -> Option<String> {
        let settings = serde_saphyr::from_str(text).ok();
        let settings = settings.or_else(|| self.unreadable("not valid YAML"))?;
        let kept = self.prune(&settings, keep)?;
        // Names alone point at no mirror.
        (kept.to_string().contains("://")).then(|| block_yaml(&kept, ""))
    }

    pub(super) fn prune(&mut self, value: &Value, keep: KeepRule) -> Option<Value> {
        match (value, keep) {
            (Value::Array(items), _) => {
                let kept: Vec<_> = items.iter().filter_map(|v| self.prune(v, keep)).collect();
                (!kept.is_empty()).then(|| kept.into())
            }
            (Value::Object(table), KeepRule::Table(keys)) => self.prune_table(table, keys),
            (Value::Bool(_), KeepRule::Word) => Some(value.clone()),
            (Value::String(text), _) => Some(Value::String(match keep {
                KeepRule::Url | KeepRule::Table(_) => self.safe_url(text)?,
                KeepRule::Channel => self.channel(text)?,
                KeepRule::PlainHttpHost => self.plain_http_host(text)?,
                KeepRule::Word => self.safe_word(text)?,
            })),
            _ => None,
        }
    }

    pub(super) fn channel(&mut self, text: &str) -> Option<String> {
        match text.contains("://") {
            true => self.safe_url(text),
            false => self.safe_word(text).filter(|name| !may_hold_token(name)),
        }
    }

    fn prune_table(
        &mut self,
        table: &Map<String, Value>,
        keys: &[(&str, KeepRule)],
    ) -> Option<Value> {
        let (mut kept, mut has_address) = (Map::new(), false);
        for (key, value) in table {
            if let Some(&(_, keep)) = keys.iter().find(|(name, _)| name == key || *name == "*")
                && let Some(key) = self.safe_word(key)
                && let Some(value) = self.prune(value, keep)
            {
                has_address |= !matches!(keep, KeepRule::Word);
                kept.insert(key, value);
            }
        }
        has_address.then(|| kept.into())
    }
}

/// Writes one key per line, so that a line can be appended. Other values are JSON, which is YAML.
fn block_yaml(value: &Value, indent: &str) -> String {
    let entries = value.as_object().into_iter().flatten();
    let lines = entries.map(|(key, value)| match (Value::from(key.as_str()), value) {
        (key, Value::Object(_)) => {
            let inner = block_yaml(value, &format!("{indent}  "));
            format!("{indent}{key}:\n{inner}")
        }
        (key, _) => format!("{indent}{key}: {value}\n"),
    });
    lines.collect()
}
