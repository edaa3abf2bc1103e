//! A body for `/v1/responses`.

#![no_main]

mod request;

libfuzzer_sys::fuzz_target!(|body: &[u8]| request::check("/v1/responses", body));
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    request::mutate(data, size, most, seed)
});
