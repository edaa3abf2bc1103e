//! A body for `/v1/messages`.

#![no_main]

mod request;

libfuzzer_sys::fuzz_target!(|body: &[u8]| request::check("/v1/messages", body));
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    request::mutate(data, size, most, seed)
});
