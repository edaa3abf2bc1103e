use super::Format;

/// Enough blocks to use every entry of the largest codebook.
const BLOCKS: usize = 2048;

/// The same bytes as `scripts/fixtures/record_expansions.py` makes.
fn seeded_bytes(count: usize) -> Vec<u8> {
    let mut state = 0u64;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    (0..count).map(|_| next()).collect()
}

fn fnv1a(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |digest, byte| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[test]
fn low_bit_types_expand_to_the_same_bits_as_in_ggml() {
    let recorded: Vec<&str> = include_str!("expansions.txt").lines().collect();
    let mut ours = Vec::new();
    for format in Format::ALL.into_iter().filter(|format| format.is_low_bit()) {
        let values = format.decode(&seeded_bytes(BLOCKS * format.block_bytes())).unwrap();
        // Random scales may be infinite, and zero has two signs.
        let plain = values.into_iter().map(|value| if value.is_normal() { value } else { 0.0 });
        ours.push(format!("{format} {:016x}", fnv1a(plain.flat_map(f32::to_le_bytes))));
    }
    assert_eq!(ours, recorded);
}
