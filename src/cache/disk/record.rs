//! One file of the disk cache. `docs/cache.md` gives the layout.

use blake3::Hash;
use ruminate_kernels::PAGE_TOKENS;

const MAGIC: &[u8; 8] = b"RUMINATE";
const VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = blake3::OUT_LEN;
pub const MAX_HEADER_BYTES: usize = MAGIC.len() + 4 + 2 * blake3::OUT_LEN + 4 + 4 * PAGE_TOKENS;

/// The start of a record. For a ledger entry or an image's features, the parent is its root and there are no tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordHeader {
    pub id: Hash,
    pub parent: Hash,
    pub tokens: Vec<u32>,
}

impl RecordHeader {
    /// Takes a header from the front of `bytes`.
    pub fn parse(bytes: &mut &[u8]) -> Option<Self> {
        if &take(bytes)? != MAGIC || take_number(bytes)? != VERSION {
            return None;
        }
        let id = take(bytes)?.into();
        let parent = take(bytes)?.into();
        let count = take_number(bytes)?;
        if count as usize > PAGE_TOKENS {
            return None;
        }
        let tokens = (0..count).map(|_| take_number(bytes)).collect::<Option<_>>()?;
        Some(Self { id, parent, tokens })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_number(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_le_bytes)
}

pub fn encode(header: &RecordHeader, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(MAX_HEADER_BYTES + payload.len() + CHECKSUM_BYTES);
    bytes.extend(MAGIC);
    bytes.extend(VERSION.to_le_bytes());
    bytes.extend(header.id.as_bytes());
    bytes.extend(header.parent.as_bytes());
    bytes.extend((header.tokens.len() as u32).to_le_bytes());
    bytes.extend(header.tokens.iter().flat_map(|token| token.to_le_bytes()));
    bytes.extend(payload);
    let checksum = blake3::hash(&bytes);
    bytes.extend(checksum.as_bytes());
    bytes
}

/// The header and payload of an undamaged file.
pub fn decode(bytes: &[u8]) -> Option<(RecordHeader, &[u8])> {
    let (mut body, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
    if blake3::hash(body) != *checksum {
        return None;
    }
    let header = RecordHeader::parse(&mut body)?;
    Some((header, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file spelled out from the documented format. Files of version 1 must open in every release.
    fn version_1() -> Vec<u8> {
        let body = [
            b"RUMINATE",
            &[1, 0, 0, 0][..],
            &[7; 32],
            &[9; 32],
            &[2, 0, 0, 0],
            &[5, 0, 0, 0],
            &[0, 1, 0, 0],
            b"kv",
        ]
        .concat();
        [&body[..], blake3::hash(&body).as_bytes()].concat()
    }

    #[test]
    fn version_1_opens_and_is_what_is_written() {
        let header = RecordHeader { id: [7; 32].into(), parent: [9; 32].into(), tokens: vec![5, 256] };
        assert_eq!(decode(&version_1()), Some((header.clone(), &b"kv"[..])));
        assert_eq!(encode(&header, b"kv"), version_1());
    }

    #[test]
    fn any_flipped_bit_or_cut_is_noticed() {
        for index in 0..version_1().len() {
            assert_eq!(decode(&version_1()[..index]), None);
            let mut flipped = version_1();
            flipped[index] ^= 1 << (index % 8);
            assert_eq!(decode(&flipped), None);
        }
    }
}
