//! Decides how much of a stream's end could be the start of a secret, by character class alone.
//!
//! Comparing the end with the secret would hold less, but a client could then have a guess echoed
//! and learn from the delay whether it begins the secret, one character at a time.

/// The longest run that is held back. Every encoding of a secret is shorter.
pub const MAX_HELD: usize = 16 * 1024;

/// The characters that count as secret-like, from the fewest to the most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CharClass {
    /// Visible ASCII, apart from what closes a string, a tag or a JSON message. API keys fit here.
    #[default]
    Token,
    /// Any text, apart from what closes a JSON message.
    Phrase,
    /// Any text.
    Line,
}

impl CharClass {
    /// The narrowest class that holds all of `bytes`.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        [Self::Token, Self::Phrase, Self::Line]
            .into_iter()
            .find(|class| class.contains_all(bytes))
    }

    /// The number of trailing bytes that are in this class.
    pub fn trailing_run(self, bytes: &[u8]) -> usize {
        let mut run = 0;
        for block in bytes.rchunks(64) {
            if !self.contains_all(block) {
                let from_end = block.iter().rev();
                return run + from_end.take_while(|&&b| self.contains_all(&[b])).count();
            }
            run += block.len();
        }
        run
    }

    fn contains_all(self, bytes: &[u8]) -> bool {
        // No branches and no early exit, so that these loops are vectorised.
        let text = |b: u8| (b >= b' ') | (b == b'\t');
        let open = |b: u8| (b != b'}') & (b != b']');
        let token = |b: u8| (b > b' ') & (b < 0x7f) & (b != b'"') & (b != b'>');
        match self {
            Self::Token => bytes.iter().fold(true, |all, &b| all & token(b) & open(b)),
            Self::Phrase => bytes.iter().fold(true, |all, &b| all & text(b) & open(b)),
            Self::Line => bytes.iter().fold(true, |all, &b| all & text(b)),
        }
    }
}
