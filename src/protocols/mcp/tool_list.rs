//! Removes forbidden tools from `tools/list` results, in JSON or in server-sent events.
//!
//! A result is recognised by its shape, since on a GET stream we do not know the request's id.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG};
use http_body::{Body, Frame};

use crate::common::{BoxError, Refusal};
use crate::protocols::json::{Edit, Json, apply_edits};
use crate::scan::inflate::ContentCoding;

/// The largest message that is buffered. A longer one passes only if it does not look like a list.
const MAX_MESSAGE: usize = 4 << 20;

type ToolPredicate = Box<dyn Fn(&str) -> bool + Send + Sync>;

/// A response body that lists only some tools. Each event is passed on as soon as it is complete.
pub struct ToolListBody<B> {
    body: B,
    /// `None` for a response that holds no messages.
    filter: Option<MessageFilter>,
    trailers: Option<Frame<Bytes>>,
    ended: bool,
}

impl<B: Body> ToolListBody<B> {
    /// Removes the length from the response's `headers`. The body must have been decoded.
    pub fn new(
        headers: &mut HeaderMap,
        body: B,
        keep: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> Result<Self, Refusal> {
        let media_type = headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
        let media_type = media_type.unwrap_or_default().to_ascii_lowercase();
        let events = media_type.starts_with(b"text/event-stream");
        let filter = (events || media_type.starts_with(b"application/json"))
            .then(|| MessageFilter::new(events, Box::new(keep)));
        if filter.is_some() {
            if ContentCoding::of_body(headers) != Ok(None) && !body.is_end_stream() {
                return Err(unfilterable());
            }
            headers.remove(CONTENT_LENGTH);
            headers.remove(ETAG);
        }
        Ok(Self {
            body,
            filter,
            trailers: None,
            ended: false,
        })
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for ToolListBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        while !this.ended {
            let frame = ready!(Pin::new(&mut this.body).poll_frame(cx));
            let frame = frame.transpose().map_err(Into::into)?;
            let Some(filter) = &mut this.filter else {
                return Poll::Ready(frame.map(Ok));
            };
            let mut out = Vec::new();
            match frame.as_ref().and_then(Frame::data_ref) {
                Some(data) => filter.push(data, &mut out)?,
                None => {
                    filter.end_message(&mut out)?;
                    (this.trailers, this.ended) = (frame, true);
                }
            }
            if !out.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(out.into()))));
            }
        }
        Poll::Ready(this.trailers.take().map(Ok))
    }
}

struct MessageFilter {
    keep: ToolPredicate,
    events: bool,
    message: Vec<u8>,
    /// Whether the current message outgrew the bound, and is streaming through.
    passing: bool,
    /// The last byte of the stream.
    previous: u8,
}

impl MessageFilter {
    fn new(events: bool, keep: ToolPredicate) -> Self {
        Self {
            keep,
            events,
            message: Vec::new(),
            passing: false,
            previous: b'\n',
        }
    }

    fn push(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Refusal> {
        if !self.events {
            return self.buffer(bytes, out);
        }
        for piece in bytes.split_inclusive(|b| matches!(b, b'\r' | b'\n')) {
            self.buffer(piece, out)?;
            let line_is_empty = matches!(
                (self.previous, piece),
                (b'\n', b"\n" | b"\r") | (b'\r', b"\r")
            );
            self.previous = piece.last().copied().unwrap_or_default();
            // A keep-alive comment between events is passed on at once.
            let is_idle = matches!(self.previous, b'\r' | b'\n')
                && matches!(self.message.first(), Some(b':' | b'\n'));
            if line_is_empty || is_idle {
                self.end_message(out)?;
            }
        }
        Ok(())
    }

    fn buffer(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Refusal> {
        self.message.extend_from_slice(bytes);
        if self.passing || self.message.len() > MAX_MESSAGE {
            pass(&std::mem::take(&mut self.message), out)?;
            self.passing = true;
        }
        Ok(())
    }

    fn end_message(&mut self, out: &mut Vec<u8>) -> Result<(), Refusal> {
        self.passing = false;
        let message = std::mem::take(&mut self.message);
        let text = str::from_utf8(&message).ok();
        let text = text.filter(|text| text.contains("\"tools\""));
        let filtered = text.and_then(|text| match self.events {
            true => self.event(text),
            false => self.json(text),
        });
        match filtered {
            Some(filtered) => out.extend(filtered.bytes()),
            None => pass(&message, out)?,
        }
        Ok(())
    }

    /// The filtered event. Its data becomes one line, which replaces its last `data:` line.
    fn event(&self, event: &str) -> Option<String> {
        let lines: Vec<_> = event.split_inclusive(['\r', '\n']).collect();
        let old: String = lines.iter().copied().filter_map(data).collect();
        let new = self.json(&old)?;
        if new == old {
            return Some(event.into());
        }
        let (before, rest) = lines.split_at(lines.iter().rposition(|line| data(line).is_some())?);
        let (last, after) = rest.split_first()?;
        let is_field = |line: &&&str| data(line).is_none() && !line.trim().is_empty();
        let fields = before.iter().filter(is_field);
        let fields: String = fields.map(|line| line.replace('\r', "\n")).collect();
        let ending = last.trim_start_matches(|c| c != '\r' && c != '\n');
        let new = new.replace(['\r', '\n'], "");
        Some(format!("{fields}data:{new}{ending}{}", after.concat()))
    }

    fn json(&self, text: &str) -> Option<String> {
        let json = Json::parse(text).ok()?;
        let mut edits = Vec::new();
        for message in json.items().chain([json]) {
            if let Some(result) = message.get("result").ok()? {
                self.result(result, text, &mut edits).ok()?;
            }
        }
        edits.sort_by_key(|(old, _)| old.start);
        Some(apply_edits(text, &edits))
    }

    fn result(&self, result: Json, text: &str, edits: &mut Vec<Edit>) -> Result<(), Refusal> {
        let Some(tools) = result.get("tools")?.filter(|tools| tools.is_array()) else {
            return Ok(());
        };
        let mut kept = Vec::new();
        for tool in tools.items() {
            if (tool.get("name")?.and_then(Json::as_str)).is_some_and(|name| (self.keep)(&name)) {
                kept.push(tool.raw());
            }
        }
        edits.push((tools.span(text), format!("[{}]", kept.join(","))));
        // The list now depends on who asked.
        if let Some(scope) = result.get("cacheScope")? {
            edits.push((scope.span(text), "\"private\"".into()));
        }
        Ok(())
    }
}

fn data(line: &str) -> Option<&str> {
    line.strip_prefix("data:")
}

/// Passes on what was not filtered, unless it seems to describe a tool.
fn pass(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Refusal> {
    let has = |key: &str| memchr::memmem::find(bytes, key.as_bytes()).is_some();
    if has("\"tools\"") && has("\"inputSchema\"") {
        return Err(unfilterable());
    }
    out.extend_from_slice(bytes);
    Ok(())
}

fn unfilterable() -> Refusal {
    let why = "the origin's list of tools is malformed or larger than 4 MiB";
    Refusal::UpstreamFailed(why.into())
}
