//! Has the linker follow `layout.ld` in a release build. See "Layout" in docs/performance.md.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    let is = |name, value| var(name).is_ok_and(|it| it == value);
    // Some linkers that a user may choose, such as mold and gold, do not take such a script.
    let flags = var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let own_linker = var("RUSTC_LINKER").is_ok() || flags.contains("link");
    if is("PROFILE", "release")
        && is("TARGET", "x86_64-unknown-linux-gnu")
        && !own_linker
        && let Ok(root) = var("CARGO_MANIFEST_DIR")
    {
        println!("cargo::rustc-link-arg-bins=-T{root}/layout.ld");
    }
}
