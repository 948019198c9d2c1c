//! The admin API's replies, as text for a terminal.

use serde_json::Value;

use crate::common::text::{ascii_json, cut, printable};

/// A sandbox chooses the length of some fields, and could push the others out of sight.
const MAX_FIELD: usize = 300;

pub fn render_json(reply: &Value) -> String {
    ascii_json(&format!("{reply:#}\n"))
}

/// As `field`, but never more than a few lines.
pub fn brief_field(item: &Value, name: &str) -> String {
    let text = field(item, name);
    match cut(&text, MAX_FIELD) {
        start if start.len() < text.len() => {
            format!("{start}... ({} more bytes)", text.len() - start.len())
        }
        _ => text,
    }
}

/// One field of a reply, fit for a terminal.
pub fn field(item: &Value, name: &str) -> String {
    match item.get(name) {
        Some(Value::String(text)) => printable(text),
        Some(Value::Object(fields)) if !fields.is_empty() => {
            let pair =
                |(key, value): (_, &Value)| format!("{key}={}", value.as_str().unwrap_or("?"));
            printable(&fields.iter().map(pair).collect::<Vec<_>>().join(","))
        }
        Some(Value::Array(items)) if items.first().is_some_and(Value::is_string) => printable(
            &items
                .iter()
                .filter_map(Value::as_str)
                .collect::<Vec<_>>()
                .join(","),
        ),
        _ => "-".into(),
    }
}

/// A list as a JSON array, or as a table of the fields in `columns`.
pub fn render_list(items: Vec<Value>, columns: &[&str], json: bool) -> String {
    if json {
        return render_json(&Value::Array(items));
    }
    let row = |item| columns.iter().map(|name| brief_field(item, name)).collect();
    let mut rows: Vec<Vec<String>> = vec![columns.iter().map(|name| name.to_uppercase()).collect()];
    rows.extend(items.iter().map(row));
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths);
        let padded: String = cells
            .map(|(cell, &width)| format!("{cell:width$}  "))
            .collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}
