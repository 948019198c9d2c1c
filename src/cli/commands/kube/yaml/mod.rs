//! Changes YAML by inserting text, so that comments, order and the spelling of values stay. Writing
//! it anew could change its meaning: kubectl reads `0440` as octal and `yes` as true.

mod edit;
mod tree;

use std::rc::Rc;

use anyhow::{Context, ensure};
use serde_json::Value;

use edit::Editor;
use tree::Node;

pub struct Manifest<'a> {
    text: &'a str,
    documents: Vec<Rc<Node>>,
}

impl<'a> Manifest<'a> {
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        Ok(Self {
            text,
            documents: tree::parse(text)?,
        })
    }

    pub fn values(&self) -> Vec<Value> {
        self.documents.iter().map(|node| node.value()).collect()
    }

    /// The text with these values, which may only add to the present ones and replace scalars.
    /// The result is read back, and must have exactly these.
    pub fn with_values(&self, values: &[Value]) -> anyhow::Result<String> {
        let mut editor = Editor::new(self.text);
        for (node, value) in self.documents.iter().zip(values) {
            editor.change(node, value)?;
        }
        let added = values.get(self.documents.len()..).unwrap_or_default();
        let text = editor.finish(added)?;
        let why = "it cannot be edited in place. If it shares a container or a list by a YAML alias, \
                   write that out; if it was injected with other flags, inject the original";
        ensure!(
            Manifest::parse(&text).ok().context(why)?.values() == values,
            why
        );
        Ok(text)
    }
}
