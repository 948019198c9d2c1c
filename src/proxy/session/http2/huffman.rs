//! Decodes HPACK's Huffman code (RFC 7541 §5.2).

/// Appendix B. The code is canonical, so each length's bytes take consecutive codes in this order.
#[rustfmt::skip]
const BYTES_BY_LENGTH: [(u32, &[u8]); 21] = [
    (5, b"012aceiost"),
    (6, b" %-./3456789=A_bdfghlmnpru"),
    (7, b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz"),
    (8, b"&*,;XZ"),
    (10, b"!\"()?"),
    (11, b"'+|"),
    (12, b"#>"),
    (13, b"\x00$@[]~"),
    (14, b"^}"),
    (15, b"<`{"),
    (19, b"\\\xc3\xd0"),
    (20, b"\x80\x82\x83\xa2\xb8\xc2\xe0\xe2"),
    (21, b"\x99\xa1\xa7\xac\xb0\xb1\xb3\xd1\xd8\xd9\xe3\xe5\xe6"),
    (22, b"\x81\x84\x85\x86\x88\x92\x9a\x9c\xa0\xa3\xa4\xa9\xaa\xad\xb2\xb5\xb9\xba\xbb\xbd\
           \xbe\xc4\xc6\xe4\xe8\xe9"),
    (23, b"\x01\x87\x89\x8a\x8b\x8c\x8d\x8f\x93\x95\x96\x97\x98\x9b\x9d\x9e\xa5\xa6\xa8\xae\
           \xaf\xb4\xb6\xb7\xbc\xbf\xc5\xe7\xef"),
    (24, b"\x09\x8e\x90\x91\x94\x9f\xab\xce\xd7\xe1\xec\xed"),
    (25, b"\xc7\xcf\xea\xeb"),
    (26, b"\xc0\xc1\xc8\xc9\xca\xcd\xd2\xd5\xda\xdb\xee\xf0\xf2\xf3\xff"),
    (27, b"\xcb\xcc\xd3\xd4\xd6\xdd\xde\xdf\xf1\xf4\xf5\xf6\xf7\xf8\xfa\xfb\xfc\xfd\xfe"),
    (28, b"\x02\x03\x04\x05\x06\x07\x08\x0b\x0c\x0e\x0f\x10\x11\x12\x13\x14\x15\x17\x18\x19\
           \x1a\x1b\x1c\x1d\x1e\x1f\x7f\xdc\xf9"),
    (30, b"\x0a\x0d\x16"),
];

pub fn decode(mut bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // The unread bits are the highest `count` of `window`.
    let (mut window, mut count) = (0_u64, 0);
    loop {
        while count <= 56
            && let Some(&byte) = bytes.split_off_first()
        {
            window |= u64::from(byte) << (56 - count);
            count += 8;
        }
        // The end is padded with fewer than eight ones.
        if count < 8 && window.leading_ones() == count {
            return Some(());
        }
        let (byte, length) = first_code(window)?;
        count = count.checked_sub(length)?;
        window <<= length;
        out.push(byte);
    }
}

fn first_code(window: u64) -> Option<(u8, u32)> {
    // The first code of this length, in the highest bits.
    let mut first = 0;
    for &(length, bytes) in &BYTES_BY_LENGTH {
        if let Some(&byte) = bytes.get(((window - first) >> (64 - length)) as usize) {
            return Some((byte, length));
        }
        first += (bytes.len() as u64) << (64 - length);
    }
    None
}
