//! The `git` key of a rule: its syntax, and the actions that it matches.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;

use super::action::GitAction;
use super::push::RefChange;
use crate::common::Params;
use crate::common::spanned::{Diagnostic, List, Spanned};
use crate::protocols::matching::glob::{GLOBSTAR, GlobSyntax, PARAM};
use crate::protocols::matching::{
    BodyValue, MatchMode, Patterns, RuleCompiler, ValuePattern, any_matches,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename = "Git")]
pub struct GitSyntax {
    /// Clones, fetches and LFS downloads.
    fetch: bool,
    /// Patterns for the refs that are created or updated, such as refs/heads/agent/**.
    push: List<String>,
    /// Deletions: true for the refs of `push` (without it, for any), or patterns for refs.
    #[schemars(with = "DeleteSchema")]
    delete: Option<Spanned<BodyValue>>,
    /// LFS uploads and locks. Default: in allow and unless, true if there is a `push`.
    lfs_upload: Option<bool>,
}

#[derive(Debug, Default)]
pub struct GitRule {
    fetch: bool,
    /// Matches the requests that a client sends before a push.
    before_push: bool,
    push: Patterns,
    delete: Patterns,
    lfs_upload: bool,
    /// `push` as the policy spells it, for a refusal to quote.
    push_text: Box<str>,
}

impl GitRule {
    pub fn compile(typed: &Spanned<GitSyntax>, compiler: RuleCompiler) -> Result<Self, Diagnostic> {
        let read = |text: &str| ref_pattern(text, compiler);
        let push = (typed.push.items.iter()).map(|text| text.read(|text| read(text)));
        let push: Patterns = push.collect::<Result<_, _>>()?;
        let at = typed.delete.as_ref().map_or(typed.at, |delete| delete.at);
        let listed = |values: &[BodyValue]| {
            let each = values.iter().map(|value| match value {
                BodyValue::Text(text) => read(text),
                _ => Err("`delete` takes `true`, `false` or patterns for refs".into()),
            });
            (each.collect::<Result<Patterns, _>>()).map_err(|why| at.error(why))
        };
        let delete = match typed.delete.as_deref() {
            None | Some(BodyValue::Bool(false)) => Patterns::default(),
            Some(BodyValue::Bool(true)) if typed.push.at.is_some() => push.clone(),
            Some(BodyValue::Bool(true)) => listed(&[BodyValue::Text("**".into())])?,
            Some(BodyValue::OneOf(values)) => listed(values)?,
            Some(value) => listed(std::slice::from_ref(value))?,
        };
        let grants = compiler.mode == MatchMode::EveryReading;
        let writes = !push.is_empty() || !delete.is_empty();
        let lfs_upload = typed.lfs_upload.unwrap_or(grants && !push.is_empty());
        if !(typed.fetch || writes || lfs_upload) {
            let why =
                "this matches nothing; give `fetch: true`, `push`, `delete` or `lfs_upload: true`";
            return Err(typed.at.error(why));
        }
        let quoted = (typed.push.items.iter()).map(|text| format!("`{}`", text.value));
        Ok(Self {
            fetch: typed.fetch,
            before_push: grants && writes,
            push,
            delete,
            lfs_upload,
            push_text: Vec::from_iter(quoted).join(", ").into(),
        })
    }

    pub fn matches(&self, action: GitAction, mode: MatchMode, params: &Params) -> bool {
        let in_doubt = mode == MatchMode::AnyReading;
        match action {
            GitAction::Fetch => self.fetch,
            GitAction::BeforePush => self.before_push,
            GitAction::LfsUpload => self.lfs_upload,
            GitAction::Push(name, RefChange::Delete) => {
                any_matches(&self.delete, name, params)
                    || (in_doubt && any_matches(&self.push, name, params))
            }
            GitAction::Push(name, _) => any_matches(&self.push, name, params),
            // WebDAV and a forge's web pages read and write refs in ways that we do not parse.
            GitAction::Other { writes: false } => in_doubt && self.fetch,
            GitAction::Other { writes: true } => in_doubt && self.changes_refs(),
        }
    }

    pub fn patterns(&self) -> impl Iterator<Item = &ValuePattern> {
        self.push.iter().chain(&*self.delete)
    }

    /// A rule for just the requests that a client sends before the push that this one matches.
    pub fn handshake(&self) -> Option<Self> {
        self.changes_refs().then(|| Self {
            before_push: true,
            ..Self::default()
        })
    }

    /// The refs that this `allow` rule lets a client push to, quoted as in the policy.
    pub fn pushable_refs(&self) -> Option<&str> {
        (self.before_push && !self.push.is_empty()).then_some(&self.push_text)
    }

    fn changes_refs(&self) -> bool {
        !(self.push.is_empty() && self.delete.is_empty())
    }
}

/// In a pattern for refs, `*` stays within a segment.
fn ref_pattern(text: &str, compiler: RuleCompiler) -> Result<ValuePattern, String> {
    let pattern = ValuePattern::parse_as(text, compiler.mode, GlobSyntax::Path)?;
    let is_full = |t: &String| t.starts_with("refs/") || t.starts_with([GLOBSTAR, PARAM]);
    if !pattern.alternatives().iter().all(is_full) {
        return Err("give a ref in full, as in `refs/heads/main`, or `**` for any".into());
    }
    compiler.budget.charge(pattern)
}

struct DeleteSchema;

impl JsonSchema for DeleteSchema {
    fn schema_name() -> Cow<'static, str> {
        "Delete".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["boolean", "string", "array"], "items": { "type": "string" } })
    }
}
