//! git's packets (see `gitprotocol-common`): four hex digits of length, and then the data.

pub const FLUSH: &[u8] = b"0000";
pub const DELIMITER: &[u8] = b"0001";
const MAX_PACKET: usize = 65520;

/// The data of the packet that starts `bytes`, and what follows it.
pub fn split_packet(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match stated_length(bytes)? {
        length @ 5..=MAX_PACKET => bytes.get(4..)?.split_at_checked(length - 4),
        _ => None,
    }
}

pub fn stated_length(bytes: &[u8]) -> Option<usize> {
    let mut length = [0; 2];
    hex::decode_to_slice(bytes.first_chunk::<4>()?, &mut length).ok()?;
    Some(u16::from_be_bytes(length).into())
}

pub fn write_packet(out: &mut Vec<u8>, data: &[u8]) {
    out.extend(format!("{:04x}", data.len() + 4).bytes());
    out.extend(data);
}
