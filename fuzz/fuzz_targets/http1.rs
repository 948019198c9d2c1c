#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::http1(input).unwrap_or(()));
