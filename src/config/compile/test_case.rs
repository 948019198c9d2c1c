//! Compiles an entry of the policy's `tests`.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::explain::{DryRun, DryRunSandbox, TestCase};
use crate::config::settings::TestSyntax;
use crate::policy::Policy;

pub fn compile(
    Spanned { value: test, at }: Spanned<TestSyntax>,
    policy: &Policy,
) -> Result<TestCase, Diagnostic> {
    let mut headers = HeaderMap::new();
    for (name, value) in &test.headers.0 {
        let name = name.read(|name| name.parse::<HeaderName>())?;
        let value = value.read(|value| value.0.parse::<HeaderValue>())?;
        (headers.try_append(name, value)).map_err(|_| at.error("too many headers"))?;
    }
    let (method, url) = test.request.read(|request| {
        (request.trim().split_once(char::is_whitespace))
            .ok_or("a test's request is a method and a URL: `GET https://api.example.com/v1`")
    })?;
    let data = match test.data {
        None => String::new(),
        Some(serde_json::Value::String(text)) => text,
        Some(structure) => structure.to_string(),
    };
    let after = Vec::from_iter(test.after.items.into_iter().map(|name| name.value));
    let dry_run =
        (test.request).read(|_| DryRun::parse(method, url.trim(), headers, data.into_bytes()))?;
    let params = (test.params.0.into_iter()).map(|(name, text)| (name.value, text.0));
    let role = test.role.as_ref().map(|role| role.as_str());
    let role_at = test.role.as_ref().map_or(at, |role| role.at);
    let sandbox = DryRunSandbox::new(policy, role, params.collect(), &after);
    Ok(TestCase {
        sandbox: sandbox.map_err(|why| role_at.error(why))?,
        line: at.line,
        request: test.request.value,
        dry_run,
        expect: test.expect,
        rule: test.rule,
    })
}
