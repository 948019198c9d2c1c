//! Percent-encodes what clients send bare in a request target, but `http::Uri` cannot hold.

use percent_encoding::percent_encode_byte;

/// Encodes `"` in the query, a backtick in the path, `<`, `>` and bytes that are not UTF-8, as a
/// browser would have. The result is what is judged and sent.
pub fn escape_target(target: &[u8]) -> String {
    let (mut escaped, mut in_query) = (String::with_capacity(target.len()), false);
    for chunk in target.utf8_chunks() {
        for c in chunk.valid().chars() {
            in_query |= c == '?';
            match (c, in_query) {
                ('<' | '>', _) | ('"', true) | ('`', false) => {
                    escaped.push_str(percent_encode_byte(c as u8));
                }
                _ => escaped.push(c),
            }
        }
        escaped.extend(chunk.invalid().iter().copied().map(percent_encode_byte));
    }
    escaped
}
