//! Searches JSON strings. Source code has an escape in every few bytes, so the tests here have no
//! branches, which lets the compiler vectorise them.

const BLOCK: usize = 64;

/// The length, with its quotes, of the string that starts `bytes`.
pub fn string_length(bytes: &[u8]) -> Option<usize> {
    let mut at = 1;
    loop {
        at += memchr::memchr(b'"', bytes.get(at..)?)?;
        let before = bytes.split_at(at).0.iter().rev();
        let backslashes = before.take_while(|&&byte| byte == b'\\').count();
        at += 1;
        if backslashes % 2 == 0 {
            return Some(at);
        }
        while (bytes.get(at - 2..)?.first_chunk()).is_some_and(|block| !may_hold_end(block)) {
            at += BLOCK;
        }
    }
}

/// Whether a block has a quote that does not follow exactly one backslash. The first two bytes are
/// those before the block.
fn may_hold_end(block: &[u8; BLOCK + 2]) -> bool {
    (block.array_windows()).fold(false, |found, &[a, b, c]| {
        found | (c == b'"') & ((b != b'\\') | (a == b'\\'))
    })
}

/// Whether a string has no control character, and only the commonest escapes.
pub fn is_certainly_valid(string: &str) -> bool {
    let is_common = |c| (c == b'n') | (c == b'"') | (c == b'\\') | (c == b't') | (c == b'r');
    (string.as_bytes().array_windows()).fold(true, |simple, &[a, b]| {
        simple & (b >= b' ') & ((a != b'\\') | is_common(b))
    })
}
