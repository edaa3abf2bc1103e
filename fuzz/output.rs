//! A model's output, in every call syntax.

#![no_main]

#[path = "../tests/product/chat/parser/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, text)) = bytes.split_first() else { return };
    let phase = properties::PHASES[choice as usize % 3];
    let syntax = properties::SYNTAXES[choice as usize / 3 % 4];
    properties::check(phase, syntax, &String::from_utf8_lossy(text), choice.into());
});
