//! The parts of a git request that are judged separately, and how refusals and remedies name them.

use super::push::RefChange;
use super::request::{GitRequest, is_smart_fetch};
use crate::common::Target;
use crate::protocols::{RemedyCondition, with_name};

const FORCE_HINT: &str = "That is a force push, which needs `force: true` on the rule";

#[derive(Clone, Copy)]
pub enum GitAction<'a> {
    Fetch,
    BeforePush,
    /// One ref of a push.
    Push(&'a str, RefChange),
    LfsUpload,
    Other {
        writes: bool,
    },
}

impl<'a> GitAction<'a> {
    pub fn all(request: &'a GitRequest, target: &Target) -> Vec<Self> {
        match request {
            GitRequest::Fetch => vec![Self::Fetch],
            GitRequest::BeforePush => vec![Self::BeforePush],
            GitRequest::Push(push) => (push.commands.iter())
                .map(|command| Self::Push(&command.name, command.change))
                .collect(),
            GitRequest::LfsUpload => vec![Self::LfsUpload],
            GitRequest::Other => {
                let writes = !target.method().is_safe();
                vec![Self::Other { writes }]
            }
        }
    }

    pub fn describe(self) -> Option<String> {
        Some(match self {
            Self::Fetch => "fetching this repository".into(),
            Self::BeforePush => "pushing to this repository".into(),
            Self::Push(name, RefChange::Delete) => with_name("deleting", name),
            Self::Push(name, RefChange::Force) => with_name("discarding commits from", name),
            Self::Push(name, RefChange::MoveTag) => with_name("moving the tag", name),
            Self::Push(name, _) => with_name("pushing to", name),
            Self::LfsUpload => "LFS uploads and locks in this repository".into(),
            Self::Other { .. } => return None,
        })
    }

    /// The sentence that follows a refused push, given the refs that rules would accept.
    pub fn hint(self, pushable: &[String]) -> Option<String> {
        match self {
            Self::Push(_, RefChange::Force) => Some(format!(
                "{FORCE_HINT}; fetch, and push commits on top of those that the ref has"
            )),
            Self::Push(_, RefChange::MoveTag) => Some(format!("{FORCE_HINT}; push a new tag")),
            Self::Push(..) if !pushable.is_empty() => {
                Some(format!("It allows pushes to {}", pushable.join(", ")))
            }
            _ => None,
        }
    }

    pub fn remedy(self, target: &Target) -> Option<RemedyCondition> {
        match self {
            Self::Fetch if is_smart_fetch(target) => Some(RemedyCondition::Fetch),
            Self::Push(name, RefChange::Delete) => Some(RemedyCondition::Delete(name.into())),
            Self::Push(name, RefChange::Force | RefChange::MoveTag) => {
                Some(RemedyCondition::Force(name.into()))
            }
            Self::Push(name, _) => Some(RemedyCondition::Push(name.into())),
            _ => None,
        }
    }
}
