#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::sigv4(input).unwrap_or(()));
