//! A request as rules see it: its method override and folded paths are worked out once.

mod pattern;
pub mod spelling;

use std::cell::OnceCell;
use std::sync::Arc;

use http::{HeaderMap, Method};

pub use pattern::RequestPattern;

use crate::common::target::path::ReadingChoices;
use crate::common::{Params, Refusal, Sandbox, Target};
use crate::protocols::matching::{glob, percent_decode};
use spelling::{is_header_like, parameters_like};

const METHOD_OVERRIDES: [&str; 3] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];

/// IIS and several PHP frameworks route by these in place of the path.
const PATH_OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];

pub struct RequestFacts<'a> {
    pub target: &'a Target,
    pub headers: &'a HeaderMap,
    pub caller: Caller<'a>,
    /// The method that the request asks the origin to assume in place of its own.
    method_override: Option<Method>,
    folded_paths: OnceCell<Vec<(String, ReadingChoices)>>,
}

impl<'a> RequestFacts<'a> {
    pub fn new(
        caller: Caller<'a>,
        target: &'a Target,
        headers: &'a HeaderMap,
    ) -> Result<Self, Refusal> {
        let mut facts = Self {
            target,
            headers,
            caller,
            method_override: None,
            folded_paths: OnceCell::new(),
        };
        for (name, value) in headers {
            if PATH_OVERRIDES.iter().any(|o| is_header_like(name, o)) {
                let why = format!("the `{name}` header gives it a second path");
                return Err(Refusal::AmbiguousPath(why.into()));
            }
            if METHOD_OVERRIDES.iter().any(|o| is_header_like(name, o)) {
                facts.add_method(value.as_bytes())?;
            }
        }
        if let Some(query) = target.query().filter(|query| may_name_a_method(query)) {
            let values = |name| parameters_like(name, query);
            for value in ["_method", "$httpMethod"].into_iter().flat_map(values) {
                facts.add_method(percent_decode(value).as_bytes())?;
            }
        }
        Ok(facts)
    }

    fn add_method(&mut self, name: &[u8]) -> Result<(), Refusal> {
        if name.is_empty() {
            return Ok(());
        }
        let method = Method::from_bytes(&name.trim_ascii().to_ascii_uppercase()).ok();
        if method.is_none() || (self.method_override.is_some() && self.method_override != method) {
            let why = "its method override must name exactly one method";
            return Err(Refusal::BadRequest(why.into()));
        }
        self.method_override = method;
        Ok(())
    }

    pub fn methods(&self) -> impl Iterator<Item = &Method> {
        std::iter::once(self.target.method()).chain(&self.method_override)
    }

    pub fn overrides_method(&self) -> bool {
        self.methods().any(|method| method != self.target.method())
    }

    /// The path's readings as `ask` and `deny` match them: case-folded, and ending in a slash.
    pub fn folded_paths(&self) -> &[(String, ReadingChoices)] {
        self.folded_paths.get_or_init(|| {
            let fold = |(text, choices)| {
                let mut text = glob::fold(text);
                if !text.ends_with('/') {
                    text.push('/');
                }
                (text, choices)
            };
            self.target.readings().map(fold).collect()
        })
    }
}

/// A cheap pre-check: an override's name either contains `method` or is percent-encoded.
fn may_name_a_method(query: &str) -> bool {
    let spelled = |window: &[u8]| window.eq_ignore_ascii_case(b"method");
    query.split(['&', ';']).any(|pair| {
        let name = pair.split('=').next().unwrap_or(pair);
        name.contains('%') || name.as_bytes().windows(6).any(spelled)
    })
}

/// The sandbox that a verdict is for. Under a policy without `roles`, the role is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Caller<'a> {
    pub role: &'a str,
    pub params: &'a Params,
    /// The services that the sandbox has used. Only those that some `after` names are listed.
    pub marks: &'a [Arc<str>],
    /// The roles of its ancestors, each of which must allow the request too.
    pub ancestors: &'a [Arc<str>],
    /// Ignores `enforce: false`, as the policy's tests do.
    pub enforces_all: bool,
}

impl<'a> Caller<'a> {
    /// A sandbox that is nobody's child and has no marks.
    pub fn new(role: &'a str, params: &'a Params) -> Self {
        Self {
            role,
            params,
            marks: &[],
            ancestors: &[],
            enforces_all: false,
        }
    }
}

#[cfg(test)]
impl Caller<'static> {
    pub fn anonymous() -> Self {
        static NONE: Params = Params::new();
        Self::new(crate::common::ANONYMOUS, &NONE)
    }
}

/// Leaves `marks` empty, since those come from the store.
impl<'a> From<&'a Sandbox> for Caller<'a> {
    fn from(sandbox: &'a Sandbox) -> Self {
        Self {
            ancestors: sandbox.ancestor_roles(),
            ..Self::new(&sandbox.role, &sandbox.params)
        }
    }
}
