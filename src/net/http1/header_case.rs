//! Preserves the letter case of header names, since some peers depend on it.

use http::Extensions;

/// A request or response extension that lists the header names which are not in Title-Case.
#[derive(Clone, Default)]
pub struct HeaderCase {
    /// Each name is stored as a length byte followed by its text.
    names: Vec<u8>,
    recorded: u16,
}

/// Further names are written in Title-Case, since each lookup passes over all that are recorded.
const MAX_RECORDED: u16 = 256;

impl HeaderCase {
    pub(super) const TITLE_CASE: &Self = &Self {
        names: Vec::new(),
        recorded: 0,
    };

    /// Makes `name` be written in exactly this case, whichever case the sender used.
    pub fn force(extensions: &mut Extensions, name: &str) {
        let case = extensions.get_or_insert_default::<Self>();
        let others = std::mem::take(&mut case.names);
        case.push(name);
        case.names.extend(others);
    }

    pub(super) fn record(&mut self, name: &str) {
        if self.recorded == MAX_RECORDED {
            return;
        }
        let mut before = b'-';
        for byte in name.bytes() {
            if (before == b'-' && byte.is_ascii_lowercase())
                || (before != b'-' && byte.is_ascii_uppercase())
            {
                self.recorded += 1;
                return self.push(name);
            }
            before = byte;
        }
    }

    pub(super) fn attach(self, extensions: &mut Extensions) {
        if !self.names.is_empty() {
            extensions.insert(self);
        }
    }

    /// Appends `name`, which is in lower case, as it was recorded.
    pub(super) fn write(&self, out: &mut Vec<u8>, name: &[u8]) {
        match self.find(name) {
            Some(recorded) => out.extend_from_slice(recorded),
            None => put_in_title_case(out, name),
        }
    }

    fn find(&self, name: &[u8]) -> Option<&[u8]> {
        let mut rest = self.names.as_slice();
        loop {
            let length = *rest.split_off_first()?;
            let recorded = rest.split_off(..usize::from(length))?;
            if recorded == name || recorded.eq_ignore_ascii_case(name) {
                return Some(recorded);
            }
        }
    }

    fn push(&mut self, name: &str) {
        if let Ok(length) = u8::try_from(name.len()) {
            self.names
                .reserve(if self.names.is_empty() { 128 } else { 0 });
            self.names.push(length);
            self.names.extend_from_slice(name.as_bytes());
        }
    }
}

fn put_in_title_case(out: &mut Vec<u8>, name: &[u8]) {
    let mut starts_word = true;
    let recase = |&byte: &u8| match std::mem::replace(&mut starts_word, byte == b'-') {
        true => byte.to_ascii_uppercase(),
        false => byte,
    };
    out.extend(name.iter().map(recase));
}
