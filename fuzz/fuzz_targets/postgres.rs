#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::postgres(input).unwrap_or(()));
