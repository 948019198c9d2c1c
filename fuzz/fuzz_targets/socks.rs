#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::socks(input).unwrap_or(()));
