//! The value of `--store`.

use std::str::FromStr;

#[derive(Clone, Debug, Default)]
pub enum Location {
    #[default]
    Embedded,
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "embedded" => Ok(Self::Embedded),
            _ => Err("expected `embedded`"),
        }
    }
}
