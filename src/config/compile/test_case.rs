//! Compiles an entry of the policy's `tests`.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::common::spanned::{At, Fault};
use crate::config::explain::{Persona, Test, Trial};
use crate::config::settings;
use crate::policy::Policy;

pub fn compile(At { value: test, at }: At<settings::Test>, policy: &Policy) -> Result<Test, Fault> {
    let mut headers = HeaderMap::new();
    for (name, value) in &test.headers.0 {
        let name = name.read(|name| name.parse::<HeaderName>())?;
        let value = value.read(|value| value.0.parse::<HeaderValue>())?;
        (headers.try_append(name, value)).map_err(|_| at.fault("too many headers"))?;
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
    let trial =
        (test.request).read(|_| Trial::parse(method, url.trim(), headers, data.into_bytes()))?;
    let params = (test.params.0.into_iter()).map(|(name, text)| (name.value, text.0));
    let role = test.role.as_ref().map(|role| role.as_str());
    let role_at = test.role.as_ref().map_or(at, |role| role.at);
    let persona = Persona::new(policy, role, params.collect(), &after);
    Ok(Test {
        persona: persona.map_err(|why| role_at.fault(why))?,
        line: at.line,
        request: test.request.value,
        trial,
        expect: test.expect,
        rule: test.rule,
    })
}
