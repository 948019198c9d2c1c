#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::gateway(input).unwrap_or(()));
