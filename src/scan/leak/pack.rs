//! Searches the objects of a git push.
//!
//! A delta is searched without applying it: the bytes that it adds are literal, and the bytes that
//! it copies are already at the origin or elsewhere in the pack.

use super::LeakFinding;
use super::search::LeakScanner;
use crate::scan::pack::{CorruptPack, PackEvent, PackReader};

pub fn search(
    pack: &mut PackReader,
    input: &[u8],
    scanner: &mut LeakScanner,
) -> Result<(), LeakFinding> {
    let searched = pack.feed(input, |event| {
        if let PackEvent::Data { bytes, is_last } = event {
            scanner.push(bytes, is_last);
        }
        Ok(())
    });
    searched.map_err(|CorruptPack(_)| LeakFinding::Unreadable("its git pack is malformed"))
}
