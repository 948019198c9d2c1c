//! Renders the admin API's JSON objects as text for a terminal.

use serde_json::Value;

use super::TableWriter;
use crate::common::text::{ascii_json, printable, truncate};

/// The sandbox controls some fields, and a long one could push the others off the screen.
const MAX_FIELD: usize = 300;

pub fn render_json(response: &Value) -> String {
    ascii_json(&format!("{response:#}\n"))
}

/// As `field`, truncated to `MAX_FIELD` bytes.
pub fn truncated_field(item: &Value, name: &str) -> String {
    let text = field(item, name);
    match truncate(&text, MAX_FIELD) {
        start if start.len() < text.len() => {
            format!("{start}... ({} more bytes)", text.len() - start.len())
        }
        _ => text,
    }
}

/// One field of an object, escaped for a terminal.
pub fn field(item: &Value, name: &str) -> String {
    match item.get(name) {
        Some(Value::String(text)) => printable(text),
        Some(Value::Object(fields)) if !fields.is_empty() => {
            let pair =
                |(key, value): (_, &Value)| format!("{key}={}", value.as_str().unwrap_or("?"));
            printable(&fields.iter().map(pair).collect::<Vec<_>>().join(","))
        }
        Some(Value::Array(items)) if items.first().is_some_and(Value::is_string) => {
            let texts: Vec<_> = items.iter().filter_map(Value::as_str).collect();
            printable(&texts.join(","))
        }
        _ => "-".into(),
    }
}

/// A list as a JSON array, or as a table of the fields in `columns`.
pub fn render_list(items: Vec<Value>, columns: &[&str], json: bool) -> String {
    if json {
        return render_json(&Value::Array(items));
    }
    let mut rows: Vec<Vec<String>> = vec![columns.iter().map(|name| name.to_uppercase()).collect()];
    for item in &items {
        let cell = |name: &&str| truncated_field(item, name);
        rows.push(columns.iter().map(cell).collect());
    }
    TableWriter::new(usize::MAX, "").render(&rows)
}
