//! Removes from an OpenAI chat stream what is there only because the gateway asked for usage: the
//! chunk without choices at its end, and `"usage":null` in the others.

use crate::protocols::Json;

/// A longer line holds content, and is passed on as it comes.
const MAX_LINE: usize = 256 * 1024;

#[derive(Default)]
pub struct HideUsage {
    line: Vec<u8>,
    /// Whether the start of the line has been passed on.
    passing: bool,
    /// Whether an earlier line of this event has been passed on.
    in_event: bool,
    after_cr: bool,
    /// Whether the line breaks that follow end an event that was dropped.
    dropping: bool,
}

impl HideUsage {
    pub fn push(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            let (text, end) = match piece.split_last() {
                Some((&end @ (b'\r' | b'\n'), text)) => (text, Some(end)),
                _ => (piece, None),
            };
            self.dropping &= text.is_empty();
            self.line.extend_from_slice(text);
            self.passing |= self.line.len() > MAX_LINE;
            if self.passing {
                out.append(&mut self.line);
            }
            let Some(end) = end else { break };
            let is_blank = self.line.is_empty() && !self.passing;
            if !(is_blank && self.after_cr && end == b'\n') {
                self.end(out);
                self.in_event = !is_blank && !self.dropping;
            }
            out.extend((!self.dropping).then_some(end));
            self.after_cr = end == b'\r';
        }
    }

    /// Ends the current line. Also call this at the end of the stream.
    pub fn end(&mut self, out: &mut Vec<u8>) {
        self.passing = false;
        match rewrite_line(&self.line) {
            Some(LineRewrite::Nothing) => self.dropping = !self.in_event,
            Some(LineRewrite::As(line)) => out.extend(line.bytes()),
            None => out.extend_from_slice(&self.line),
        }
        self.line.clear();
    }
}

enum LineRewrite {
    Nothing,
    As(String),
}

/// `None` for a line that stays as it is. Some services send usage beside a choice unasked.
fn rewrite_line(line: &[u8]) -> Option<LineRewrite> {
    let line = str::from_utf8(line).ok()?;
    let chunk = Json::parse_with_lone_surrogates(line.strip_prefix("data:")?).ok()?;
    if chunk.get("usage").ok()??.is_null() {
        let before = line.get(..chunk.span(line).start)?;
        return Some(LineRewrite::As(
            before.to_owned() + &chunk.without(|key| key == "usage")?,
        ));
    }
    let has_choice = (chunk.get("choices").ok()?).is_some_and(|it| it.items().next().is_some());
    let is_error = chunk.get("error").ok()?.is_some();
    (!has_choice && !is_error).then_some(LineRewrite::Nothing)
}
