//! The value of `--memory`.

/// Less would not start a shell.
const LEAST: u64 = 16 << 20;

pub fn memory(text: &str) -> Result<u64, &'static str> {
    const SHAPE: &str = "expected a whole number of MiB, GiB, MB or GB, such as 512MiB";
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let (number, unit) = text.split_at_checked(digits).ok_or(SHAPE)?;
    let unit: u64 = match unit.trim().to_ascii_lowercase().as_str() {
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        _ => return Err(SHAPE),
    };
    let bytes = (number.parse().ok()).and_then(|number| unit.checked_mul(number));
    match bytes.ok_or(SHAPE)? {
        ..LEAST => Err("the least is 16MiB"),
        bytes => Ok(bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::memory;

    #[test]
    fn a_size_needs_a_unit_and_must_be_usable() {
        assert_eq!(memory("512MiB"), Ok(512 << 20));
        assert_eq!(memory("2 g"), Ok(2 << 30));
        assert_eq!(memory("1GB"), Ok(1_000_000_000));
        for bad in ["", "512", "1.5GiB", "1MiB", "GiB", "99999999999999GiB"] {
            assert!(memory(bad).is_err(), "{bad}");
        }
    }
}
