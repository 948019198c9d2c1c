//! Compares terminal modes (termios), and predicts their effect on echo and output.

use rustix::termios::{LocalModes, OutputModes, SpecialCodeIndex as Code, Termios};

/// Compares the flags and the control keys, and ignores the speed and the timing of reads.
pub fn same(a: &Termios, b: &Termios) -> bool {
    let keys = [
        Code::VINTR,
        Code::VQUIT,
        Code::VSUSP,
        Code::VEOF,
        Code::VERASE,
        Code::VKILL,
    ];
    (a.input_modes, a.output_modes, a.local_modes) == (b.input_modes, b.output_modes, b.local_modes)
        && (keys.into_iter()).all(|key| a.special_codes[key] == b.special_codes[key])
}

pub fn is_canonical(modes: &Termios) -> bool {
    modes.local_modes.contains(LocalModes::ICANON)
}

/// Whether a newline is written as CR LF.
pub fn writes_crlf(modes: &Termios) -> bool {
    (modes.output_modes).contains(OutputModes::OPOST | OutputModes::ONLCR)
}

/// Turns CR LF back into a newline.
pub fn crlf_to_lf(bytes: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(bytes.len());
    for &byte in bytes {
        if byte == b'\n' && kept.last() == Some(&b'\r') {
            kept.pop();
        }
        kept.push(byte);
    }
    kept
}

/// Returns `saved` in raw mode. Output processing stays on while `inner` has it on, since the job's
/// other programs write to the same terminal.
pub fn raw(saved: &Termios, inner: &Termios) -> Termios {
    let mut raw = saved.clone();
    raw.make_raw();
    raw.control_modes = saved.control_modes;
    if writes_crlf(inner) {
        raw.output_modes = saved.output_modes;
    }
    raw
}

/// The bytes that a terminal in these modes echoes for `line`.
pub fn echo(line: &[u8], modes: &Termios) -> Vec<u8> {
    let mut echo = Vec::new();
    if modes.local_modes.contains(LocalModes::ECHO) {
        let carets = modes.local_modes.contains(LocalModes::ECHOCTL);
        for &byte in line {
            match byte {
                b'\n' if writes_crlf(modes) => echo.extend(b"\r\n"),
                b'\n' | b'\t' => echo.push(byte),
                _ if byte.is_ascii_control() && carets => echo.extend([b'^', byte ^ 0x40]),
                _ => echo.push(byte),
            }
        }
    }
    echo
}
