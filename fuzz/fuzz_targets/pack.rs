#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::pack(input).unwrap_or(()));
