//! The DNS server. Input: a datagram. The response is checked byte by byte against RFC 1035 §4.1.

use std::net::IpAddr;

use crate::net::dns::answer;

const V4: [u8; 4] = [127, 0, 0, 9];
const V6: [u8; 16] = 1_u128.to_be_bytes();

pub fn dns(query: &[u8]) -> Option<()> {
    let addresses = [IpAddr::from(V4), IpAddr::from(V6)];
    let reply = answer(query, &addresses)?;
    assert!(query[2] & 0x80 == 0, "a reply was answered");
    assert!(answer(&reply, &addresses).is_none());
    assert!(reply[2] & 0x80 != 0 && reply[..2] == query[..2]);
    assert!(reply.len() <= 512);
    assert_eq!(reply[8..12], [0; 4], "it has further sections");

    let is_one_question = query[2] & 0x78 == 0 && query[4..6] == [0, 1];
    let ask = is_one_question.then(|| question(&query[12..]));
    let (kind, sent) = match ask {
        // Name compression is left to the library.
        Some(None) => return None,
        Some(Some(sent @ [.., a, b, 0, 1])) => ([*a, *b], sent),
        _ => {
            assert_eq!((reply[3] & 0x0f, reply.len()), (4, 12), "not NOTIMP");
            return None;
        }
    };
    let records = reply[12..]
        .strip_prefix(sent)
        .expect("the question changed");
    let address: &[u8] = match kind {
        [0, 1] => &V4,
        [0, 28] => &V6,
        _ => &[],
    };
    assert_eq!(reply[3] & 0x0f, 0);
    assert_eq!(reply[4..8], [0, 1, 0, u8::from(!address.is_empty())]);
    if address.is_empty() {
        assert!(records.is_empty());
    } else {
        let record = [
            &kind,
            &[0, 1, 0, 0, 0, 60, 0, address.len() as u8][..],
            address,
        ]
        .concat();
        let name = records.strip_suffix(&record[..]).expect("another record");
        assert!(name == [0xc0, 12] || name == &sent[..sent.len() - 4]);
    }
    Some(())
}

/// The name, type and class that start `bytes`.
fn question(bytes: &[u8]) -> Option<&[u8]> {
    let mut at = 0;
    loop {
        match bytes[at] {
            0 => return Some(&bytes[..at + 5]),
            length @ 1..64 => at += 1 + usize::from(length),
            _ => return None,
        }
    }
}
