#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::git(input).unwrap_or(()));
