//! Policy text with `${name}` in it, which a sandbox's parameters fill.
//!
//! A parameter is literal text. Where the receiver would read some character of it as syntax, and
//! there is no way to escape it, the value is refused.

use anyhow::{Context, ensure};

use crate::common::Params;

#[derive(Clone, Debug, PartialEq)]
pub struct Template(Vec<TemplatePart>);

#[derive(Clone, Debug, PartialEq)]
enum TemplatePart {
    Text(String),
    Param(String),
}

/// The syntax into which a parameter is substituted.
#[derive(Clone, Copy)]
pub enum ParamSyntax {
    /// One segment of a path, or a repository's name.
    Segment,
    /// A value that Vault may split into a list.
    VaultData,
    /// An OAuth2 or registry scope.
    Scope,
    /// A program's argument.
    Argument,
    /// Inside a string of an AWS policy.
    AwsPolicy,
}

impl std::fmt::Display for Template {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            TemplatePart::Text(text) => f.write_str(text),
            TemplatePart::Param(name) => write!(f, "${{{name}}}"),
        })
    }
}

impl Template {
    pub fn literal(text: &str) -> Self {
        Self(vec![TemplatePart::Text(text.into())])
    }

    /// `$${` stands for `${`. Anything that is not a valid name, such as `${aws:userid}`, is text.
    pub fn parse(mut text: &str) -> Self {
        let is_name = |name: &str| {
            let valid = |b: u8| b.is_ascii_alphanumeric() || b"_-".contains(&b);
            !name.is_empty() && name.bytes().all(valid)
        };
        let mut parts = Vec::new();
        while let Some((before, after)) = text.split_once("${") {
            let escaped = before.strip_suffix('$');
            let end = after.find(['}', '$']).unwrap_or(after.len());
            let (name, rest) = after.split_at(end);
            match rest.strip_prefix('}') {
                Some(rest) if escaped.is_none() && is_name(name) => {
                    parts.extend((!before.is_empty()).then(|| TemplatePart::Text(before.into())));
                    parts.push(TemplatePart::Param(name.into()));
                    text = rest;
                }
                _ => {
                    let before = escaped.unwrap_or(before);
                    parts.push(TemplatePart::Text(format!("{before}${{")));
                    text = after;
                }
            }
        }
        parts.push(TemplatePart::Text(text.into()));
        Self(parts)
    }

    pub fn params(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            TemplatePart::Param(name) => Some(name.as_str()),
            TemplatePart::Text(_) => None,
        })
    }

    pub(super) fn fill(&self, params: &Params, syntax: ParamSyntax) -> anyhow::Result<String> {
        let mut filled = String::new();
        for part in &self.0 {
            match part {
                TemplatePart::Text(text) => filled += text,
                TemplatePart::Param(name) => {
                    let value = params.get(name);
                    let value =
                        value.with_context(|| format!("the sandbox has no parameter `{name}`"))?;
                    let (is_syntax, rule) = syntax.reads_as_syntax(value, filled.is_empty());
                    ensure!(
                        !is_syntax && !value.is_empty() && !value.contains(char::is_control),
                        "the parameter `{name}` must be one line of text {rule}"
                    );
                    filled += value;
                }
            }
        }
        Ok(filled)
    }
}

impl ParamSyntax {
    fn reads_as_syntax(self, value: &str, comes_first: bool) -> (bool, &'static str) {
        match self {
            Self::Segment => (
                value.contains(['/', '\\']) || value.bytes().all(|b| b == b'.'),
                "without a slash, and more than dots",
            ),
            Self::VaultData => (value.contains([',', '*']), "without `,` or `*`"),
            Self::Scope => (
                value.contains(|c: char| c.is_whitespace() || ":,*".contains(c)),
                "without a space, `:`, `,` or `*`",
            ),
            Self::Argument => (
                comes_first && value.starts_with('-'),
                "that does not start with `-`",
            ),
            Self::AwsPolicy => (
                value.contains(['*', '?', '$', '"', '\\']),
                "without `*`, `?`, `$`, `\"` or `\\`",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(text: &str, value: &str, syntax: ParamSyntax) -> Option<String> {
        let params = Params::from([("p".into(), value.into())]);
        Template::parse(text).fill(&params, syntax).ok()
    }

    #[test]
    fn only_names_are_filled_and_only_once() {
        let text = "a/${p}/$${p}/${aws:userid}/${${p}";
        let filled = fill(text, "${p}", ParamSyntax::Argument).unwrap();
        assert_eq!(filled, "a/${p}/${p}/${aws:userid}/${${p}");
        assert_eq!(Template::parse(text).params().count(), 2);
        assert_eq!(fill("${other}", "x", ParamSyntax::Argument), None);
    }

    #[test]
    fn a_value_that_would_be_syntax_is_refused() {
        for (syntax, values) in [
            (ParamSyntax::Segment, ["a/b", "..", ""]),
            (ParamSyntax::VaultData, ["a,admin", "*", "a\n"]),
            (ParamSyntax::Scope, ["a admin", "a:push", "a,push"]),
            (ParamSyntax::Argument, ["--all", "-", "a\0"]),
            (ParamSyntax::AwsPolicy, ["*", "a\",\"b", "${aws:userid}"]),
        ] {
            for value in values {
                assert_eq!(fill("${p}", value, syntax), None, "{value:?}");
            }
            assert_eq!(fill("${p}", "my-app.é", syntax).unwrap(), "my-app.é");
        }
        let filled = fill("--a=${p}", "-1", ParamSyntax::Argument).unwrap();
        assert_eq!(filled, "--a=-1");
    }
}
