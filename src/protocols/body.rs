//! A buffered request body, with the headers that say how to decode it. Each parse is cached.

use std::io::Read;
use std::sync::OnceLock;

use flate2::bufread::GzDecoder;
use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderName};

use super::form::{self, Form};
use super::git_ids::FastForwards;
use super::{Json, json, unreadable};
use crate::common::Refusal;
use crate::common::body::too_large;
use crate::common::headers::has_token;
use crate::scan::ScanError;
use crate::scan::inflate::{ContentCoding, DecoderMemory, Inflater, OUTPUT};

type Cached<T> = OnceLock<Result<T, Refusal>>;

pub struct BufferedBody<'a> {
    headers: &'a HeaderMap,
    raw: &'a [u8],
    limit: usize,
    decompressed: Cached<Option<Vec<u8>>>,
    json: Cached<()>,
    form: Cached<Form>,
    pub(super) fast_forwards: Option<&'a FastForwards>,
}

impl<'a> BufferedBody<'a> {
    /// `limit` bounds what compressed `bytes` may inflate to.
    pub fn new(headers: &'a HeaderMap, bytes: &'a [u8], limit: usize) -> Self {
        Self {
            headers,
            raw: bytes,
            limit,
            decompressed: OnceLock::new(),
            json: OnceLock::new(),
            form: OnceLock::new(),
            fast_forwards: None,
        }
    }

    /// For a push. Any other update of a ref counts as forced.
    pub fn with_fast_forwards(self, fast_forwards: Option<&'a FastForwards>) -> Self {
        Self {
            fast_forwards,
            ..self
        }
    }

    pub fn is_empty(&self) -> bool {
        self.raw.is_empty()
    }

    /// The value at a JSON Pointer. An empty body has none. Rails and others let the request's
    /// `query` override the body, so it must not name the same field.
    pub fn json_at(&self, pointer: &str, query: Option<&str>) -> Result<Option<Json<'_>>, Refusal> {
        if let Some(name) = json::pointer_keys(pointer).next() {
            form::check_query(&name, query)?;
        }
        if self.is_empty() {
            return Ok(None);
        }
        let json = self.json()?;
        if json.get("_method")?.is_some() {
            return Err(unreadable(
                "its body has a `_method`, which some servers obey",
            ));
        }
        json.pointer(pointer)
    }

    /// The decoded value of a form's field, with the same checks as [`Self::json_at`].
    pub fn form_field(&self, name: &str, query: Option<&str>) -> Result<Option<&str>, Refusal> {
        form::check_query(name, query)?;
        if self.is_empty() {
            return Ok(None);
        }
        Ok(self.form()?.get(name)?.map(|field| field.value.as_str()))
    }

    pub fn json(&self) -> Result<Json<'_>, Refusal> {
        let text = self.json_text()?;
        cached(&self.json, || Json::parse(text).map(drop))?;
        Ok(Json::already_checked(text))
    }

    /// For a call to a model, whose prompts may have been truncated inside a surrogate pair.
    pub(super) fn model_json(&self) -> Result<Json<'_>, Refusal> {
        let text = match self.media_type()?.as_str() {
            // The default types of boto3 and `fetch`.
            "" | "text/plain" => self.text()?,
            _ => self.json_text()?,
        };
        Json::parse_with_lone_surrogates(text)
    }

    fn json_text(&self) -> Result<&str, Refusal> {
        let is_json = |name: &str| {
            let name = name.strip_prefix("application/").unwrap_or_default();
            name == "json" || name.ends_with("+json") || name.starts_with("x-amz-json-")
        };
        if !is_json(&self.media_type()?) {
            return Err(unreadable(
                "its body has to be read as JSON, but its Content-Type is not application/json",
            ));
        }
        self.text()
    }

    pub fn form(&self) -> Result<&Form, Refusal> {
        cached(&self.form, || {
            if self.media_type()? != "application/x-www-form-urlencoded" {
                return Err(unreadable(
                    "its body has to be read as a form, but its Content-Type is not \
                     application/x-www-form-urlencoded",
                ));
            }
            Form::parse(self.text()?)
        })
    }

    /// The content as text, provided that the declared charset reads it as UTF-8 does.
    pub fn text(&self) -> Result<&str, Refusal> {
        let text =
            str::from_utf8(self.content()?).map_err(|_| unreadable("its body is not UTF-8"))?;
        if text.starts_with('\u{feff}') {
            return Err(unreadable("its body starts with a byte order mark"));
        }
        let content_type = self.header(&CONTENT_TYPE)?.to_ascii_lowercase();
        // Some servers look for the word anywhere, even inside another parameter.
        for after in content_type.split("charset").skip(1) {
            let value = after.split(';').next().unwrap_or_default();
            match value.trim_matches(['=', '"', ' ']) {
                "utf-8" | "utf8" => {}
                "us-ascii" | "iso-8859-1" if text.is_ascii() => {}
                _ => {
                    return Err(unreadable(
                        "its Content-Type has a charset other than UTF-8",
                    ));
                }
            }
        }
        Ok(text)
    }

    /// The bytes without their content coding.
    pub fn content(&self) -> Result<&[u8], Refusal> {
        let decompressed = cached(&self.decompressed, || {
            let name = self.header(&CONTENT_ENCODING)?.to_ascii_lowercase();
            match (ContentCoding::named(name.as_bytes()), name.as_str()) {
                // Not every label for "no compression": a server may obey a charset here.
                (None, "" | "identity" | "none" | "utf-8" | "utf8" | "amz-1.0") => Ok(None),
                // Servers differ on whether `deflate` has a wrapper.
                (None | Some(ContentCoding::Deflate), _) => Err(unreadable(
                    "its Content-Encoding is not just one of gzip, br and zstd; use one of those, \
                     or none",
                )),
                (Some(coding), _) => decompress(coding, self.raw, self.limit).map(Some),
            }
        })?;
        Ok(decompressed.as_deref().unwrap_or(self.raw))
    }

    /// In lower case, without parameters. Empty if there is none.
    pub fn media_type(&self) -> Result<String, Refusal> {
        let value = self.header(&CONTENT_TYPE)?;
        let name = value.split(';').next().unwrap_or_default().trim();
        if value.contains(',') || name.contains([' ', '\t']) {
            return Err(unreadable("its Content-Type names more than one type"));
        }
        Ok(name.to_ascii_lowercase())
    }

    /// The one value of a header that will reach the origin. Empty if there is none.
    pub fn header(&self, name: &HeaderName) -> Result<&'a str, Refusal> {
        // CGI-style servers cannot tell `Content_Type` from `Content-Type`.
        let dashed = |b: u8| if b.is_ascii_alphanumeric() { b } else { b'-' };
        let mut alike = (self.headers.iter())
            .filter(|(sent, _)| sent.as_str().bytes().map(dashed).eq(name.as_str().bytes()));
        let value = match (alike.next(), alike.next()) {
            (None, _) => Some(""),
            (Some((sent, value)), None) if sent == name => value.to_str().ok(),
            _ => None,
        };
        let reaches_origin = !has_token(self.headers, &CONNECTION, name.as_str());
        (value.filter(|_| reaches_origin).map(str::trim))
            .ok_or_else(|| unreadable(format!("its `{name}` header is repeated or ambiguous")))
    }
}

fn cached<T>(cell: &Cached<T>, read: impl FnOnce() -> Result<T, Refusal>) -> Result<&T, Refusal> {
    cell.get_or_init(read).as_ref().map_err(Refusal::clone)
}

/// Some servers read a second gzip member or zstd frame and some do not, so one is all that passes.
fn decompress(coding: ContentCoding, mut bytes: &[u8], limit: usize) -> Result<Vec<u8>, Refusal> {
    let mut content = Vec::new();
    if coding == ContentCoding::Gzip {
        // Unlike `Inflater`, this verifies the checksum.
        let mut decoder = GzDecoder::new(&mut bytes).take(limit as u64 + 1);
        (decoder.read_to_end(&mut content)).map_err(|_| unreadable("its gzip data is corrupt"))?;
    } else {
        let mut inflater = Inflater::new(coding, DecoderMemory::default());
        let mut output = [0; OUTPUT];
        while !inflater.is_finished() && content.len() <= limit {
            let (read, written) = match inflater.step(bytes, &mut output) {
                Ok((0, 0)) => return Err(unreadable("its compressed data breaks off")),
                Ok(progress) => progress,
                Err(ScanError::Unreadable(why)) => return Err(unreadable(why)),
                Err(other) => return Err(Refusal::Overloaded(other.to_string().into())),
            };
            bytes = bytes.split_at(read).1;
            content.extend_from_slice(output.split_at(written).0);
        }
    }
    if content.len() > limit {
        return Err(too_large(limit));
    }
    if !bytes.is_empty() {
        return Err(unreadable("more bytes follow its compressed data"));
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocols::testing::{FORM, JSON, gzip, headers};
    use crate::scan::inflate::encoders::CODINGS;

    const GZIP: (&str, &str) = ("content-encoding", "gzip");

    fn read(pairs: &[(&str, &str)], bytes: &[u8]) -> Result<String, &'static str> {
        let headers = headers(pairs);
        let body = BufferedBody::new(&headers, bytes, 16);
        let found = body.json_at("/a", None).map_err(|why| why.code())?;
        Ok(found.map_or("", Json::raw).into())
    }

    #[test]
    fn honest_spellings_are_read() {
        for name in [
            "Application/JSON; Charset=\"UTF-8\"",
            "application/vnd.api+json",
            "application/json;charset=ISO-8859-1",
        ] {
            assert_eq!(read(&[("content-type", name)], b"{\"a\":1}").unwrap(), "1");
        }
        assert_eq!(read(&[JSON, GZIP], &gzip(b"{\"a\":1}")).unwrap(), "1");
        assert_eq!(read(&[], b"").unwrap(), "");
    }

    #[test]
    fn headers_that_allow_another_reading_are_refused() {
        let cases: [&[(&str, &str)]; 10] = [
            &[],
            &[FORM],
            &[JSON, FORM],
            &[JSON, ("content_type", "text/plain")],
            &[JSON, ("connection", "Content-Type")],
            &[JSON, ("content-encoding", "utf-16")],
            &[JSON, GZIP],
            &[("content-type", "application/json; charset=utf-7")],
            &[("content-type", "application/json; a=\"charset=ibm037\"")],
            &[("content-type", "application/json;a=b, text/plain")],
        ];
        for pairs in cases {
            assert_eq!(read(pairs, b"{}"), Err("unreadable_body"), "{pairs:?}");
        }
    }

    #[test]
    fn compressed_data_is_one_whole_stream_within_the_limit() {
        for (name, compress) in CODINGS {
            let read = |bytes: &[u8]| read(&[JSON, ("content-encoding", name)], bytes);
            let whole = compress(&[b"{\"a\"", b":1}"]).concat();
            assert_eq!(read(&whole).unwrap(), "1", "{name}");
            assert_eq!(read(&compress(&[&[b' '; 17]]).concat()), Err("too_large"));
            assert_eq!(read(&whole[..whole.len() - 1]), Err("unreadable_body"));
            let two = [whole, compress(&[b" "]).concat()].concat();
            assert_eq!(read(&two), Err("unreadable_body"), "{name}");
        }
        let unlabelled = read(&[JSON, ("content-encoding", "UTF-8")], b"{\"a\":1}");
        assert_eq!(unlabelled.unwrap(), "1");
    }

    #[test]
    fn the_query_may_not_carry_the_field() {
        let (json, form) = (headers(&[JSON]), headers(&[FORM]));
        let json = BufferedBody::new(&json, b"{\"a\":{\"b\":1}}", 99);
        let form = BufferedBody::new(&form, b"a=1", 99);
        for query in ["a=2", "x=1;A=2", "%61[b]=2"] {
            assert!(json.json_at("/a/b", Some(query)).is_err(), "{query}");
            assert!(form.form_field("a", Some(query)).is_err(), "{query}");
        }
        assert_eq!(form.form_field("a", Some("ab=2")), Ok(Some("1")));
    }
}
