//! Strict `application/x-www-form-urlencoded`, for bodies and query strings. `rule` has the `form`
//! key.

pub mod rule;

use std::collections::HashSet;
use std::ops::Range;

use percent_encoding::percent_decode_str;

use super::{fold_case, unreadable};
use crate::common::Refusal;

const MAX_FIELDS: usize = 10_000;

pub struct Form {
    fields: Vec<FormField>,
}

pub struct FormField {
    name: String,
    folded: String,
    pub value: String,
    /// Where the `=` and the value are in the form's text.
    pub span: Range<usize>,
}

impl Form {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        if text.contains(';') {
            return Err(unreadable(
                "its form holds a `;`, which some servers take for `&` (write `%3B`)",
            ));
        }
        let (mut fields, mut end) = (Vec::new(), 0);
        for pair in text.split('&') {
            let start = end;
            end += pair.len() + 1;
            if pair.is_empty() {
                continue;
            }
            if fields.len() == MAX_FIELDS {
                let why = "its form has more than 10,000 fields";
                return Err(Refusal::BodyTooLarge(why.into()));
            }
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let span = start + name.len()..end - 1;
            let name = decode(name)?;
            fields.push(FormField {
                folded: fold(&name),
                name,
                value: decode(value)?,
                span,
            });
        }
        let mut names = HashSet::new();
        for FormField { name, folded, .. } in &fields {
            // `a[]=1&a[]=2` is how a list is written.
            if !names.insert(name) && !name.contains("[]") {
                return Err(unreadable("its form repeats a field"));
            }
            if folded == "_method" {
                return Err(unreadable(
                    "its form has a `_method`, which overrides the method",
                ));
            }
        }
        Ok(Self { fields })
    }

    /// The field called `name`, provided that no server could take another for it.
    pub fn get(&self, name: &str) -> Result<Option<&FormField>, Refusal> {
        let folded = fold(name);
        let mut alike = (self.fields.iter()).filter(|field| overlap(&field.folded, &folded));
        match (alike.next(), alike.next()) {
            (None, _) => Ok(None),
            (Some(field), None) if field.name == name => Ok(Some(field)),
            _ => Err(unreadable(format!(
                "its form has `{name}` more than once, or in another spelling"
            ))),
        }
    }
}

/// Refuses a query string in which some server would find the field `name`.
pub fn check_query(name: &str, query: Option<&str>) -> Result<(), Refusal> {
    if query.is_some_and(|query| contains_field(query.as_bytes(), name)) {
        let why = format!("its query string has `{name}`, which belongs in the body");
        return Err(unreadable(why));
    }
    Ok(())
}

/// Whether some server would find the field `name` in a form, however malformed.
pub fn contains_field(form: &[u8], name: &str) -> bool {
    let pairs = form.split(|byte| b"&;".contains(byte));
    let names = pairs.filter_map(|pair| pair.split(|&byte| byte == b'=').next());
    let name = fold(name);
    (names.flat_map(form_urlencoded::parse)).any(|(sent, _)| overlap(&fold(&sent), &name))
}

/// Whether some server would take the field `sent` for `name`, or for a part of it.
pub fn reads_as(sent: &str, name: &str) -> bool {
    overlap(&fold(sent), &fold(name))
}

fn decode(text: &str) -> Result<String, Refusal> {
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !text.split('%').skip(1).all(is_escape) {
        return Err(unreadable(
            "its form holds a `%` that starts no escape (write `%25`)",
        ));
    }
    String::from_utf8(percent_decode_str(&text.replace('+', " ")).collect())
        .map_err(|_| unreadable("its form holds escapes that are not UTF-8"))
}

/// Writes `A[b]` and `a.b` as `a[b`. From `[]` on, a name may stand for any part of the list.
fn fold(name: &str) -> String {
    let name = name.trim().trim_start_matches(['[', ']']);
    let list = name.split("[]").next().unwrap_or(name);
    let chars = fold_case(list).filter(|&c| c != ']');
    chars.map(|c| if c == '.' { '[' } else { c }).collect()
}

/// Whether two folded names are the same, or one is a part of the other, as `a[b]` is of `a`.
fn overlap(a: &str, b: &str) -> bool {
    let within = |a: &str, b| a.strip_prefix(b).is_some_and(|rest| rest.starts_with('['));
    // PHP reads a space, a dot and an unclosed bracket as `_`.
    let php = |c| if c == ' ' || c == '[' { '_' } else { c };
    within(a, b) || within(b, a) || a.chars().map(php).eq(b.chars().map(php))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(text: &str, name: &str) -> Result<Option<String>, Refusal> {
        let form = Form::parse(text)?;
        Ok(form.get(name)?.map(|field| field.value.clone()))
    }

    #[test]
    fn fields_are_decoded() {
        let text = "a=x+%C3%A9&&m%5Bk%5D=1&m[l]=2&e[]=1&e[]=2&flag&a_b=3";
        for (name, value) in [("a", "x é"), ("m[k]", "1"), ("flag", ""), ("a_b", "3")] {
            assert_eq!(get(text, name), Ok(Some(value.into())));
        }
        assert_eq!(get(text, "other"), Ok(None));
    }

    #[test]
    fn a_second_reading_is_refused() {
        for (text, name) in [
            ("x=1&%78=2", "a"),
            ("x=1;a=2", "a"),
            ("x=%u0041", "a"),
            ("x=%ff", "a"),
            ("_method=DELETE", "a"),
            ("A=1", "a"),
            ("+a=1", "a"),
            ("[a]=1", "a"),
            ("a%00b=1", "a"),
            ("a=1&a[]=2", "a"),
            ("a[0]=1", "a"),
            ("a.b=1", "a_b"),
            ("a[b=1", "a_b"),
            ("a[b]=1&a=2", "a[b]"),
            ("a[][b]=1", "a[0][b]"),
            ("a[]=1&a[]=2", "a[]"),
        ] {
            assert!(get(text, name).is_err(), "{text}");
        }
    }
}
