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
    /// Patterns for the refs that are created or fast-forwarded, such as refs/heads/agent/**.
    push: List<String>,
    /// Discarding commits and moving tags: true for the refs of `push` (without it, for any), or patterns for refs.
    #[schemars(with = "RefsSchema")]
    force: Option<Spanned<BodyValue>>,
    /// Deletions: true for the refs of `push` (without it, for any), or patterns for refs.
    #[schemars(with = "RefsSchema")]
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
    force: Patterns,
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
        let refs = |key: &str, given: &Option<Spanned<BodyValue>>| {
            let at = given.as_ref().map_or(typed.at, |given| given.at);
            let listed = |values: &[BodyValue]| {
                let each = values.iter().map(|value| match value {
                    BodyValue::Text(text) => read(text),
                    _ => Err(format!(
                        "`{key}` takes `true`, `false` or patterns for refs"
                    )),
                });
                (each.collect::<Result<Patterns, _>>()).map_err(|why| at.error(why))
            };
            match given.as_deref() {
                None | Some(BodyValue::Bool(false)) => Ok(Patterns::default()),
                Some(BodyValue::Bool(true)) if typed.push.at.is_some() => Ok(push.clone()),
                Some(BodyValue::Bool(true)) => listed(&[BodyValue::Text("**".into())]),
                Some(BodyValue::OneOf(values)) => listed(values),
                Some(value) => listed(std::slice::from_ref(value)),
            }
        };
        let (force, delete) = (refs("force", &typed.force)?, refs("delete", &typed.delete)?);
        let grants = compiler.mode == MatchMode::EveryReading;
        let writes = !(push.is_empty() && force.is_empty() && delete.is_empty());
        let lfs_upload = typed.lfs_upload.unwrap_or(grants && !push.is_empty());
        if !(typed.fetch || writes || lfs_upload) {
            let why = "this matches nothing; give `fetch: true`, `push`, `force`, `delete` or `lfs_upload: true`";
            return Err(typed.at.error(why));
        }
        let quoted = (typed.push.items.iter()).map(|text| format!("`{}`", text.value));
        Ok(Self {
            fetch: typed.fetch,
            before_push: grants && writes,
            push,
            force,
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
            GitAction::Push(name, change) => {
                let own = match change {
                    RefChange::Create | RefChange::FastForward => &self.push,
                    RefChange::Force | RefChange::MoveTag => &self.force,
                    RefChange::Delete => &self.delete,
                };
                any_matches(own, name, params)
                    || (in_doubt && any_matches(&self.push, name, params))
            }
            // WebDAV and a forge's web pages read and write refs in ways that we do not parse.
            GitAction::Other { writes: false } => in_doubt && self.fetch,
            GitAction::Other { writes: true } => in_doubt && self.changes_refs(),
        }
    }

    pub fn patterns(&self) -> impl Iterator<Item = &ValuePattern> {
        self.push.iter().chain(&*self.force).chain(&*self.delete)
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
        self.patterns().next().is_some()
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

struct RefsSchema;

impl JsonSchema for RefsSchema {
    fn schema_name() -> Cow<'static, str> {
        "Refs".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["boolean", "string", "array"], "items": { "type": "string" } })
    }
}
