//! The least of Xet's protocol that a download needs. Each file is one block (a xorb) of uncompressed chunks.

use std::ops::Range;
use std::time::Duration;

use serde_json::json;

const CHUNK_BYTES: usize = 1 << 16;

/// The status and the body. `file` is the one whose hash ends the address.
pub fn answer(port: u16, url: &str, range: Option<Range<usize>>, file: &[u8]) -> (u16, Vec<u8>) {
    let site = format!("http://127.0.0.1:{port}");
    let hash = url.rsplit('/').next().unwrap();
    let start = range.map_or(0, |range| range.start);
    if url.contains("/xet-read-token/") {
        let access = json!({"casUrl": site, "exp": u32::MAX, "accessToken": "for-the-store"});
        (200, access.to_string().into())
    } else if url.starts_with("/xorb/") {
        // Long enough for a heartbeat of telemetry, if that were on.
        std::thread::sleep(Duration::from_millis(300));
        (206, xorb(file))
    } else if !url.starts_with("/v1/reconstructions/") {
        (404, Vec::new())
    } else if start >= file.len() {
        (416, Vec::new())
    } else {
        let chunks = json!({"start": 0, "end": file.len().div_ceil(CHUNK_BYTES)});
        let bytes = json!({"start": 0, "end": xorb(file).len() - 1});
        let reconstruction = json!({
            "offset_into_first_range": start,
            "terms": [{"hash": hash, "unpacked_length": file.len(), "range": chunks}],
            "fetch_info": {hash: [{"range": chunks, "url": format!("{site}/xorb/{hash}"), "url_range": bytes}]},
        });
        (200, reconstruction.to_string().into())
    }
}

/// A chunk's header has a version, its stored length, a scheme of compression, and its own length.
fn xorb(file: &[u8]) -> Vec<u8> {
    let stored = |chunk: &[u8]| {
        let len = &chunk.len().to_le_bytes()[..3];
        [&[0], len, &[0], len, chunk].concat()
    };
    file.chunks(CHUNK_BYTES).flat_map(stored).collect()
}
