//! Parses YAML into nodes that know where their text is.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, bail, ensure};
use granit_parser::{Event, Parser, ScalarStyle, Span, StructureStyle};
use serde_json::Value;

/// Counting what aliases repeat.
const MAX_NODES: usize = 2_000_000;
const MAX_DEPTH: usize = 100;

pub struct Node {
    /// A block collection ends with its last scalar. A value that is left out has an empty range.
    pub bytes: Range<usize>,
    /// Where the last thing written inside it ends, which a flow collection's bracket follows.
    pub content_end: usize,
    pub is_flow: bool,
    pub kind: Kind,
    size: usize,
    depth: usize,
}

pub enum Kind {
    Scalar(Value),
    List(Vec<Rc<Node>>),
    /// With the entries that a merge key brings.
    Map(Vec<(String, Rc<Node>)>),
}

struct Reader<'a> {
    text: &'a str,
    events: Box<dyn Iterator<Item = anyhow::Result<(Event<'a>, Span)>> + 'a>,
    anchors: HashMap<usize, Rc<Node>>,
    /// The end of the last scalar, alias or closing bracket.
    end: usize,
}

pub fn parse(text: &str) -> anyhow::Result<Vec<Rc<Node>>> {
    let events = Parser::new_from_str(text).map(|it| it.context("not valid YAML"));
    let mut reader = Reader {
        text,
        events: Box::new(events),
        anchors: HashMap::new(),
        end: 0,
    };
    let (mut documents, mut size) = (Vec::new(), 0);
    while let Some((event, _)) = reader.events.next().transpose()? {
        if let Event::DocumentStart { .. } = event
            && let Some(node) = reader.node(0)?
        {
            size += node.size;
            ensure!(
                size <= MAX_NODES,
                "it is too large, counting what its aliases repeat"
            );
            documents.push(node);
        }
    }
    Ok(documents)
}

impl Node {
    pub fn value(&self) -> Value {
        match &self.kind {
            Kind::Scalar(value) => value.clone(),
            Kind::List(items) => items.iter().map(|item| item.value()).collect(),
            Kind::Map(entries) => {
                (entries.iter().map(|(key, it)| (key.clone(), it.value()))).collect()
            }
        }
    }
}

impl Reader<'_> {
    /// `None` at the end of a collection.
    fn node(&mut self, depth: usize) -> anyhow::Result<Option<Rc<Node>>> {
        let (event, span) = self
            .events
            .next()
            .context("not valid YAML: it ends early")??;
        let (mut bytes, anchor) = (span.byte_range().unwrap_or_default(), event.anchor_id());
        let line = span.start.line();
        ensure!(depth < MAX_DEPTH, "line {line}: it is nested too deeply");
        let (kind, is_flow, children) = match event {
            Event::Scalar { value, style, .. } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let is_written =
                    (self.text.get(bytes.clone())).is_some_and(|it| it.starts_with('~'));
                if is_plain && (value.is_empty() || (value == "~" && !is_written)) {
                    bytes = self.end..self.end;
                }
                self.end = bytes.end;
                let value = if is_plain {
                    plain_value(&value)
                } else {
                    value.as_ref().into()
                };
                (Kind::Scalar(value), false, Vec::new())
            }
            Event::Alias { anchor_id, .. } => {
                self.end = bytes.end;
                let node = self.anchors.get(&anchor_id).cloned();
                return node
                    .map(Some)
                    .with_context(|| format!("line {line}: an alias holds itself"));
            }
            Event::SequenceStart { style, .. } => {
                let items = self.children(style, bytes.start, depth)?;
                (
                    Kind::List(items.clone()),
                    style == StructureStyle::Flow,
                    items,
                )
            }
            Event::MappingStart { style, .. } => {
                let children = self.children(style, bytes.start, depth)?;
                let entries = entries(&children).with_context(|| format!("line {line}"))?;
                if let Some(key) = children.first().filter(|_| style == StructureStyle::Block) {
                    bytes.start = key.bytes.start;
                }
                (Kind::Map(entries), style == StructureStyle::Flow, children)
            }
            _ => return Ok(None),
        };
        let content_end = self.end;
        if is_flow {
            self.end = self
                .closing_bracket()
                .with_context(|| format!("line {line}: not closed"))?;
        }
        let size = 1 + children.iter().map(|it| it.size).sum::<usize>();
        let depth = 1 + children.iter().map(|it| it.depth).max().unwrap_or(0);
        ensure!(
            size <= MAX_NODES && depth <= MAX_DEPTH,
            "line {line}: it is too large, counting what its aliases repeat"
        );
        let node = Rc::new(Node {
            bytes: bytes.start..self.end,
            content_end,
            is_flow,
            kind,
            size,
            depth,
        });
        self.anchors.extend(anchor.map(|id| (id, node.clone())));
        Ok(Some(node))
    }

    fn children(
        &mut self,
        style: StructureStyle,
        start: usize,
        depth: usize,
    ) -> anyhow::Result<Vec<Rc<Node>>> {
        if style == StructureStyle::Flow {
            self.end = start + 1;
        }
        std::iter::from_fn(|| self.node(depth + 1).transpose()).collect()
    }

    /// The position after the next bracket that is not in a comment.
    fn closing_bracket(&self) -> Option<usize> {
        let mut in_comment = false;
        let mut rest = self.text.get(self.end..)?.char_indices();
        let (offset, _) = rest.find(|&(_, c)| {
            in_comment = c == '#' || (in_comment && c != '\n');
            !in_comment && matches!(c, ']' | '}')
        })?;
        Some(self.end + offset + 1)
    }
}

fn entries(children: &[Rc<Node>]) -> anyhow::Result<Vec<(String, Rc<Node>)>> {
    let (mut entries, mut merged) = (Vec::new(), Vec::new());
    for [key, value] in children.as_chunks().0 {
        let key = match &key.kind {
            Kind::Scalar(Value::String(text)) => text.clone(),
            Kind::Scalar(other) => other.to_string(),
            Kind::List(_) | Kind::Map(_) => bail!("a key is a list or a map"),
        };
        match &value.kind {
            Kind::List(maps) if key == "<<" => merged.extend(maps.iter().cloned()),
            Kind::Map(_) if key == "<<" => merged.push(value.clone()),
            _ => entries.push((key, value.clone())),
        }
    }
    let mut keys = std::collections::HashSet::new();
    ensure!(
        entries.iter().all(|(key, _)| keys.insert(key.clone())),
        "a key is repeated"
    );
    for map in &merged {
        if let Kind::Map(more) = &map.kind {
            entries.extend(
                more.iter()
                    .filter(|(key, _)| keys.insert(key.clone()))
                    .cloned(),
            );
        }
    }
    Ok(entries)
}

/// Any spelling that YAML's versions read differently stays text.
fn plain_value(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => (text.parse::<u64>().ok().filter(|it| it.to_string() == text))
            .map_or_else(|| text.into(), Value::from),
    }
}
