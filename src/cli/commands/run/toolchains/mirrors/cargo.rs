//! Mirror settings for cargo.

use serde_json::{Value, json};

use super::MirrorSettings;
use super::prune::KeepRule::{self, Table, Url};

const CONFIG: KeepRule = Table(&[
    ("registries", Table(&[("*", Table(&[("index", Url)]))])),
    ("source", Table(&[("*", Table(&[("registry", Url)]))])),
]);

pub fn copy(mirrors: &mut MirrorSettings) {
    let is_index = |name: &str| name.starts_with("CARGO_REGISTRIES_") && name.ends_with("_INDEX");
    mirrors.copy_variables(is_index, MirrorSettings::safe_url);

    // cargo prefers `config` to `config.toml`.
    let folder = mirrors.path(&["CARGO_HOME"], ".cargo");
    let older = Some(folder.join("config")).filter(|path| path.exists());
    let from = older.unwrap_or(folder.join("config.toml"));
    mirrors.copy_file(&from, ".cargo/config.toml", config);
}

fn config(mirrors: &mut MirrorSettings, text: &str) -> Option<String> {
    let all = mirrors.parse_toml(text)?;
    let mut kept = mirrors.prune(&all, CONFIG).unwrap_or(json!({}));
    let sources = all.get("source").and_then(Value::as_object);
    for (name, source) in sources.into_iter().flatten() {
        // cargo fails on a replacement that is not defined.
        if let Some(replacement) = source.get("replace-with").and_then(Value::as_str)
            && is_defined(mirrors, &kept, replacement)
            && (name == "crates-io" || is_defined(mirrors, &kept, name))
        {
            let source = entry(entry(&mut kept, "source")?, name)?.as_object_mut()?;
            source.insert("replace-with".into(), replacement.into());
        }
    }
    toml::to_string(&kept).ok()
}

fn is_defined(mirrors: &MirrorSettings, kept: &Value, name: &str) -> bool {
    let variable = name.to_ascii_uppercase().replace('-', "_");
    let variable = format!("CARGO_REGISTRIES_{variable}_INDEX");
    let mut tables = ["source", "registries"].into_iter();
    tables.any(|table| kept.get(table).is_some_and(|t| t.get(name).is_some()))
        || (mirrors.additions.variables.iter()).any(|(copied, _)| *copied == variable)
}

fn entry<'a>(table: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    Some(table.as_object_mut()?.entry(key).or_insert(json!({})))
}
