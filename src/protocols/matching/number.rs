//! Decimal numbers that compare exactly, however many digits they have.

use std::cmp::Ordering;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Number {
    /// How it compares with zero.
    sign: Ordering,
    /// The value is `0.digits` times ten to this power.
    exponent: i64,
    /// Without zeros at either end.
    digits: Box<str>,
}

pub struct NumberParts<'a> {
    negative: bool,
    whole: &'a str,
    fraction: &'a str,
    exponent: &'a str,
}

impl Number {
    /// Takes JSON's spelling only: servers differ on `+1`, `010`, `0x10` and `1_0`.
    pub fn parse(text: &str) -> Option<Self> {
        let (written, "") = split(text)? else {
            return None;
        };
        let all = [written.whole, written.fraction].concat();
        let digits = all.trim_matches('0');
        let zeros = all.len() - all.trim_start_matches('0').len();
        let power: i32 = written.exponent.parse().ok()?;
        let exponent = i64::from(power) + written.whole.len() as i64 - zeros as i64;
        let (sign, exponent) = match (digits, written.negative) {
            ("", _) => (Ordering::Equal, 0),
            (_, true) => (Ordering::Less, exponent),
            (_, false) => (Ordering::Greater, exponent),
        };
        Some(Self {
            sign,
            exponent,
            digits: digits.into(),
        })
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Self) -> Ordering {
        let size = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        let size = if self.sign.is_lt() {
            size.reverse()
        } else {
            size
        };
        self.sign.cmp(&other.sign).then(size)
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The number that starts `text`, and the rest of the text.
pub fn split(text: &str) -> Option<(NumberParts<'_>, &str)> {
    let unsigned = text.strip_prefix('-');
    let (whole, rest) = digits(unsigned.unwrap_or(text), 0)?;
    let (fraction, rest) = match rest.strip_prefix('.') {
        Some(rest) => digits(rest, 0)?,
        None => ("", rest),
    };
    let (exponent, rest) = match rest.strip_prefix(['e', 'E']) {
        Some(rest) => digits(rest, rest.starts_with(['+', '-']).into())?,
        None => ("0", rest),
    };
    let written = NumberParts {
        negative: unsigned.is_some(),
        whole,
        fraction,
        exponent,
    };
    (whole == "0" || !whole.starts_with('0')).then_some((written, rest))
}

/// Splits after the one or more digits that follow `skip` bytes.
fn digits(text: &str, skip: usize) -> Option<(&str, &str)> {
    let count = text
        .bytes()
        .skip(skip)
        .take_while(u8::is_ascii_digit)
        .count();
    text.split_at_checked(skip + count).filter(|_| count > 0)
}
