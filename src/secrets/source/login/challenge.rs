//! Reads the parameters of a `Bearer` challenge in `WWW-Authenticate` (RFC 9110 §11.6.1).

use http::HeaderMap;
use http::header::WWW_AUTHENTICATE;

/// One header may hold several challenges, whose parameters are separated by the same commas.
pub fn bearer_parameter(headers: &HeaderMap, wanted: &str) -> Option<String> {
    let values = headers.get_all(WWW_AUTHENTICATE).iter();
    let mut is_bearer = false;
    for item in values.flat_map(|it| it.to_str()).flat_map(list_items) {
        let (before, value) = item.split_once('=').unzip();
        let mut words = before.unwrap_or(&item).split_whitespace();
        let name = value.and_then(|_| words.next_back());
        if let Some(scheme) = words.next() {
            is_bearer = scheme.eq_ignore_ascii_case("bearer");
        }
        if is_bearer && name.is_some_and(|name| name.eq_ignore_ascii_case(wanted)) {
            return value.map(|value| value.trim().to_owned());
        }
    }
    None
}

/// Splits at the commas outside quoted strings, and unquotes those strings.
fn list_items(text: &str) -> Vec<String> {
    let (mut items, mut item) = (Vec::new(), String::new());
    let (mut chars, mut is_quoted) = (text.chars(), false);
    while let Some(c) = chars.next() {
        match c {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => item.extend(chars.next()),
            ',' if !is_quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(c),
        }
    }
    items.push(item);
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(values: &[&'static str]) -> Option<String> {
        let header = |text: &&'static str| (WWW_AUTHENTICATE, text.parse().unwrap());
        bearer_parameter(&values.iter().map(header).collect(), "scope")
    }

    #[test]
    fn only_the_bearer_challenge_counts() {
        for values in [
            &[r#"Bearer scope="a b""#][..],
            &[r#"bearer error="x, scope=\"no\"", Scope = "a b""#],
            &[r#"Basic scope="no", Bearer realm=r,scope="a b""#],
            &[
                r#"DPoP scope="no""#,
                r#"Negotiate abc==, Bearer scope="a b""#,
            ],
        ] {
            assert_eq!(scope(values).as_deref(), Some("a b"), "{values:?}");
        }
        assert_eq!(scope(&[r#"Bearer, Basic realm="r", scope="no""#]), None);
        assert_eq!(scope(&[r#"Bearer other_scope="no""#]), None);
    }
}
