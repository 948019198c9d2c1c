//! Finds the insertions that turn a node's text into that of a larger value.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::{Map, Value};

use super::tree::{Kind, Node};

pub struct Editor<'a> {
    text: &'a str,
    newline: &'static str,
    /// Of two at one place, the earlier is for the inner node.
    edits: Vec<(Range<usize>, String)>,
}

impl<'a> Editor<'a> {
    pub fn new(text: &'a str) -> Self {
        let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
        Self {
            text,
            newline,
            edits: Vec::new(),
        }
    }

    /// A change that it cannot make is left out, which the caller finds when it reads the result.
    pub fn change(&mut self, node: &Node, value: &Value) -> anyhow::Result<()> {
        match (&node.kind, value) {
            (Kind::Scalar(old), _) if old != value => self.replace(node, value),
            (Kind::Map(entries), Value::Object(wanted)) => {
                let mut added = wanted.clone();
                for (key, child) in entries {
                    if let Some(value) = added.shift_remove(key) {
                        self.change(child, &value)?;
                    }
                }
                self.append_entries(node, entries.is_empty(), added)?;
            }
            (Kind::List(items), Value::Array(wanted)) => {
                let first_name = items.first().and_then(|it| it.value().get("name").cloned());
                let is_first =
                    |it: &Value| first_name.is_some() && it.get("name") == first_name.as_ref();
                let (before, rest) = wanted.split_at(wanted.iter().position(is_first).unwrap_or(0));
                self.prepend_items(node, before)?;
                for (item, value) in items.iter().zip(rest) {
                    self.change(item, value)?;
                }
                self.append_items(
                    node,
                    items.is_empty(),
                    rest.get(items.len()..).unwrap_or_default(),
                )?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Applies the edits, and adds `documents` at the end.
    pub fn finish(mut self, documents: &[Value]) -> anyhow::Result<String> {
        self.edits.sort_by_key(|(range, _)| range.start);
        // A node that aliases share is edited once for each.
        let mut seen = HashSet::new();
        self.edits.retain(|edit| seen.insert(edit.clone()));
        let (mut text, mut done) = (String::new(), 0);
        // kubectl would read the whole as JSON.
        if !documents.is_empty() && self.text.trim_start().starts_with('{') {
            text += &format!("---{}", self.newline);
        }
        for (range, new) in &self.edits {
            text += self.text.get(done..range.start).unwrap_or_default();
            text += new;
            done = done.max(range.end);
        }
        text += self.text.get(done..).unwrap_or_default();
        for document in documents {
            let end = if text.ends_with('\n') {
                ""
            } else {
                self.newline
            };
            text += &format!("{end}---{}{}", self.block(document, 0)?, self.newline);
        }
        Ok(text)
    }

    fn replace(&mut self, node: &Node, value: &Value) {
        let Range { start, end } = node.bytes;
        if start < end {
            let end = self.text.get(..end).map_or(end, |it| it.trim_end().len());
            return self.edits.push((start..end, value.to_string()));
        }
        // The value is left out, so its range is where its key ends.
        if let Some(colon) = self.text.get(start..).and_then(|rest| rest.find(':')) {
            self.insert(start + colon + 1, format!(" {value}"));
        }
    }

    fn append_entries(
        &mut self,
        node: &Node,
        is_empty: bool,
        added: Map<String, Value>,
    ) -> anyhow::Result<()> {
        let indent = self.line_before(node.bytes.start).chars().count();
        match added.is_empty() {
            true => Ok(()),
            false => self.append(node, is_empty, &added.into(), indent),
        }
    }

    fn append_items(&mut self, node: &Node, is_empty: bool, added: &[Value]) -> anyhow::Result<()> {
        match added {
            [] => Ok(()),
            _ => self.append(node, is_empty, &added.into(), self.first_dash(node).1),
        }
    }

    fn append(
        &mut self,
        node: &Node,
        is_empty: bool,
        added: &Value,
        indent: usize,
    ) -> anyhow::Result<()> {
        if node.is_flow {
            let comma = if is_empty { "" } else { ", " };
            self.insert(node.content_end, format!("{comma}{}", flow_content(added)));
            return Ok(());
        }
        // A block scalar's range includes the line ends after it.
        let last = self
            .text
            .get(..node.content_end)
            .unwrap_or_default()
            .trim_end()
            .len();
        let rest = self.text.get(last..).unwrap_or_default();
        let line_end = last + rest.find(['\r', '\n']).unwrap_or(rest.len());
        self.insert(line_end, self.block(added, indent)?);
        Ok(())
    }

    fn prepend_items(&mut self, node: &Node, added: &[Value]) -> anyhow::Result<()> {
        if added.is_empty() {
            return Ok(());
        }
        if node.is_flow {
            self.insert(
                node.bytes.start + 1,
                format!("{}, ", flow_content(&added.into())),
            );
            return Ok(());
        }
        let (dash, indent) = self.first_dash(node);
        let block = self.block(&added.into(), indent)?;
        self.insert(
            dash,
            format!("{}{}{:indent$}", block.trim_start(), self.newline, ""),
        );
        Ok(())
    }

    /// The position and the indent of a block list's first `-`, which starts its line.
    fn first_dash(&self, node: &Node) -> (usize, usize) {
        let before = self.line_before(node.bytes.start);
        let indent = before.len() - before.trim_start().len();
        (node.bytes.start - before.len() + indent, indent)
    }

    fn line_before(&self, position: usize) -> &'a str {
        let before = self.text.get(..position).unwrap_or_default();
        before.rsplit('\n').next().unwrap_or_default()
    }

    /// Each line starts with a line end.
    fn block(&self, value: &Value, indent: usize) -> anyhow::Result<String> {
        let yaml = serde_saphyr::to_string(value)?;
        Ok((yaml
            .lines()
            .map(|line| format!("{}{:indent$}{line}", self.newline, "")))
        .collect())
    }

    fn insert(&mut self, position: usize, text: String) {
        self.edits.push((position..position, text));
    }
}

/// A collection as JSON, without its brackets.
fn flow_content(collection: &Value) -> String {
    let json = collection.to_string();
    json.get(1..json.len() - 1).unwrap_or_default().to_owned()
}
