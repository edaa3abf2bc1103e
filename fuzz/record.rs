//! A file of the disk cache, with a wrong checksum and with a right one.

#![no_main]

#[path = "../src/cache/disk/record.rs"]
mod record;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    for file in [body.to_vec(), [body, blake3::hash(body).as_bytes()].concat()] {
        if let Some((header, payload)) = record::decode(&file) {
            assert_eq!(record::encode(&header, payload), file);
        }
    }
});
