//! Removes the body fields in which an API takes a key, and leaves every other byte unchanged.

use http::header::CONTENT_TYPE;
use memchr::memmem;

use crate::common::Refusal;
use crate::protocols::json::folded;
use crate::protocols::{BufferedBody, Json, form, unreadable};

const MAX_PAIRS: usize = 1_000_000;
const MAX_PARTS: usize = 10_000;
const MAX_PART_HEADERS: usize = 16;

/// The body, uncompressed, without these top-level fields. `None` if it has none of them.
pub fn fields(body: &BufferedBody, names: &[String]) -> Result<Option<Vec<u8>>, Refusal> {
    if body.is_empty() {
        return Ok(None);
    }
    let in_form = |text: &[u8]| names.iter().any(|name| form::contains_field(text, name));
    let from_json = |json: Json| json.without(|key| names.iter().any(|n| folded(n) == folded(key)));
    let (content, media_type) = (body.content()?, body.media_type()?);
    let may_be_form = !media_type.contains("json") && !media_type.starts_with("multipart/");
    let mut separators = memchr::memchr2_iter(b'&', b';', content);
    if may_be_form && separators.nth(MAX_PAIRS).is_some() {
        let why = "read as a form, its body has more than a million fields";
        return Err(Refusal::BodyTooLarge(why.into()));
    }
    let is_object = content.trim_ascii_start().starts_with(b"{");
    match media_type.as_str() {
        "application/x-www-form-urlencoded" if !is_object => Ok(in_form(content).then(|| {
            let mut kept = Vec::new();
            let pairs = content.split(|&byte| byte == b'&');
            for pair in pairs.filter(|pair| !in_form(pair)) {
                kept.extend(pair.iter().chain(b"&"));
            }
            kept.pop();
            kept
        })),
        "multipart/form-data" => from_multipart(content, body.header(&CONTENT_TYPE)?, names),
        name if name.contains("json") => Ok(from_json(body.json()?).map(Vec::from)),
        name if name.starts_with("multipart/") => {
            Err(unreadable("its multipart body is not multipart/form-data"))
        }
        // Some servers guess the type. The body may also be a file, so it is never changed.
        _ => {
            let json = str::from_utf8(content).ok().filter(|_| is_object);
            let json = json.and_then(|text| Json::parse_with_lone_surrogates(text).ok());
            if in_form(content) || (is_object && json.is_none_or(|json| from_json(json).is_some()))
            {
                return Err(unreadable(
                    "its body may hold a key of its own, and is not what its Content-Type says",
                ));
            }
            Ok(None)
        }
    }
}

/// Parses RFC 7578 strictly, refusing anything on which parsers differ.
fn from_multipart(
    content: &[u8],
    content_type: &str,
    names: &[String],
) -> Result<Option<Vec<u8>>, Refusal> {
    let malformed = || unreadable("its multipart body is malformed, or can be read in two ways");
    let delimiter = format!("--{}", boundary(content_type).ok_or_else(malformed)?);
    let starts = Vec::from_iter(memmem::find_iter(content, &delimiter).take(MAX_PARTS + 1));
    let end = starts.last().and_then(|&last| content.get(last..));
    let end = end.filter(|end| end.trim_ascii_end() == format!("{delimiter}--").as_bytes());
    let end = end.filter(|_| starts.first() == Some(&0));
    let (end, mut kept) = (end.ok_or_else(malformed)?, Vec::new());
    for (&start, &next) in starts.iter().zip(starts.iter().skip(1)) {
        let part = content.get(start..next).unwrap_or_default();
        let name = (part.get(delimiter.len()..))
            .and_then(|part| part.strip_prefix(b"\r\n")?.strip_suffix(b"\r\n"))
            .and_then(part_name)
            .ok_or_else(malformed)?;
        if !names.iter().any(|key| form::reads_as(name, key)) {
            kept.push(part);
        }
    }
    Ok((kept.len() + 1 < starts.len()).then(|| [&kept.concat(), end].concat()))
}

fn boundary(content_type: &str) -> Option<&str> {
    // Some servers look for the word anywhere, even inside another parameter.
    let lower = content_type.to_ascii_lowercase();
    (lower.matches("boundary=").count() == 1).then_some(())?;
    let mut parameters = content_type.split(';').skip(1).map(str::trim);
    let value = parameters.find_map(|parameter| parameter.strip_prefix("boundary="))?;
    let before = lower.get(..lower.find("boundary=")?)?;
    unquote(value).filter(|value| !value.is_empty() && !before.contains("boundary"))
}

fn part_name(part: &[u8]) -> Option<&str> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_PART_HEADERS];
    let httparse::Status::Complete((_, headers)) =
        httparse::parse_headers(part, &mut headers).ok()?
    else {
        return None;
    };
    let mut dispositions =
        (headers.iter()).filter(|header| header.name.eq_ignore_ascii_case("content-disposition"));
    let (Some(disposition), None) = (dispositions.next(), dispositions.next()) else {
        return None;
    };
    let mut parameters = str::from_utf8(disposition.value).ok()?.split(';');
    let name = unquote(parameters.nth(1)?.trim().strip_prefix("name=")?)?;
    // Some parsers use a second `name`, even one inside a file name.
    let is_name = |text: &str| text.trim().to_ascii_lowercase().starts_with("name");
    (!parameters.any(is_name) && !name.contains('%')).then_some(name)
}

/// A parameter's value, if it has no quoting inside.
fn unquote(value: &str) -> Option<&str> {
    let quoted = value.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
    let value = quoted.or(Some(value).filter(|value| !value.contains([' ', '\t', '\''])))?;
    Some(value).filter(|value| !value.contains(['"', '\\']))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocols::testing::{FORM, JSON, gzip, headers};

    const MULTIPART: (&str, &str) = ("content-type", "multipart/form-data; boundary=\"XX\"");

    fn sent(pairs: &[(&str, &str)], bytes: impl AsRef<[u8]>) -> Option<String> {
        let (headers, bytes) = (headers(pairs), bytes.as_ref());
        let new = fields(&BufferedBody::new(&headers, bytes, 999), &["token".into()]).ok()?;
        String::from_utf8(new.unwrap_or(bytes.into())).ok()
    }

    fn part(disposition: &str) -> String {
        format!("--XX\r\nContent-Disposition: form-data; {disposition}\r\n\r\nx\r\n")
    }

    #[test]
    fn a_form_loses_the_field_in_any_spelling() {
        let form = "token=1&a=%7e+&%74oken=2&Token&b=1;token=3&token[]=4&+token=5&tokens=6&c=token";
        assert_eq!(sent(&[FORM], form).unwrap(), "a=%7e+&tokens=6&c=token");
        let zipped = [FORM, ("content-encoding", "gzip")];
        assert_eq!(sent(&zipped, gzip(b"a=1&token=2")).unwrap(), "a=1");
    }

    #[test]
    fn json_loses_it_only_at_the_top() {
        for (old, new) in [
            (r#"{"token":1}"#, "{}"),
            (
                r#"{ "token":1 , "a":{"token":2} }"#,
                r#"{ "a":{"token":2} }"#,
            ),
            (
                r#"{"a":1.0,"\u0074oken":[],"Token":1,"b":2}"#,
                r#"{"a":1.0,"b":2}"#,
            ),
            (r#"{"a": "&token=1"}"#, r#"{"a": "&token=1"}"#),
        ] {
            assert_eq!(sent(&[JSON], old).unwrap(), new);
        }
        assert_eq!(sent(&[JSON], r#"{"token":1,}"#), None);
    }

    #[test]
    fn a_multipart_body_loses_the_part() {
        let (file, end) = (part(r#"name="file"; filename="token; 1""#), "--XX--\r\n");
        let body = [&part("name=token"), &file, &part("name=\"token[]\""), end].concat();
        assert_eq!(sent(&[MULTIPART], body).unwrap(), file.clone() + end);
        for body in [
            part(r#"name="a"; NAME="token""#) + end,
            part(r#"filename="a"; name="token""#) + end,
            part(r#"name="to\ken""#) + end,
            part("name='token'") + end,
            part("name=\"a\"\r\nContent-Disposition: form-data; name=\"token\"") + end,
            part("name=\"a\";\r\n name=\"token\"") + end,
            part("name=token").replace("\r\n", "\n") + end,
            file.clone() + end + &part("name=token"),
            part("name=token"),
        ] {
            assert_eq!(sent(&[MULTIPART], &body), None, "{body}");
        }
        let twice = "multipart/form-data; xboundary=Y; boundary=XX";
        assert_eq!(sent(&[("content-type", twice)], file + end), None);
    }

    #[test]
    fn a_body_of_another_type_is_refused_if_it_could_be_read_as_holding_one() {
        for pairs in [&[][..], &[("content-type", "text/plain")]] {
            assert_eq!(sent(pairs, "a=1").unwrap(), "a=1");
            assert_eq!(sent(pairs, "a=1&token=2"), None);
            assert_eq!(sent(pairs, r#" {"token":2}"#), None);
        }
        assert_eq!(sent(&[FORM], r#"{"token":2}"#), None);
    }
}
