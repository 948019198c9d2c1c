//! The compiler refuses code that skips a stage of the pipeline. The stages are private to the
//! crate, so the cases in `pipeline.rs` are compiled as part of it.

#![cfg(test)]

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

#[test]
fn no_stage_of_the_pipeline_can_be_skipped() {
    let cases = include_str!("pipeline.rs").lines().zip(1..);
    let expected: BTreeSet<_> = cases
        .filter_map(|(text, line)| Some((line, text.split_once("// error ")?.1)))
        .map(|(line, code)| format!("pipeline.rs:{line} {code}"))
        .collect();

    // The test profile has the dependencies built already.
    let output = Command::new(env!("CARGO"))
        .args(["rustc", "--lib", "--profile=test", "--offline"])
        .args(["--message-format=json", "--", "--cfg=compile_fail"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let errors: BTreeSet<_> = lines.filter_map(|line| error(&line.unwrap())).collect();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(errors, expected, "{stderr}");
    assert!(!output.status.success());
}

/// The file, line and code of a compiler error.
fn error(line: &Value) -> Option<String> {
    let message = &line["message"];
    let mut spans = message["spans"].as_array()?.iter();
    let span = spans.find(|span| span["is_primary"] == true && message["level"] == "error")?;
    let file = span["file_name"].as_str()?.rsplit('/').next()?;
    let code = message["code"]["code"].as_str().unwrap_or("without a code");
    Some(format!("{file}:{} {code}", span["line_start"]))
}
