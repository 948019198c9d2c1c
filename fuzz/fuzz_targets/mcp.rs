#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| keystile::fuzz::mcp(input).unwrap_or(()));
