//! Compares our JSON reader with serde_json, for the targets whose bodies are JSON.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::protocols::Json;
use crate::protocols::matching::Number;

/// The value, if both readers take the text.
pub fn read(text: &str) -> Option<Value> {
    // Keys that start so mean something to serde_json.
    if text.contains("$serde_json") {
        return None;
    }
    let theirs = serde_json::from_str::<Value>(text);
    let ours = Json::parse(text).inspect_err(|refusal| {
        let is_strictness = refusal.to_string().contains("repeats a key");
        assert!(theirs.is_err() || is_strictness, "{refusal}");
    });
    let ours = ours.ok()?;
    // Unlike `Value`, this takes numbers of any size.
    serde_json::from_str::<IgnoredAny>(text).unwrap();
    let (theirs, mut numbers) = (theirs.ok()?, Vec::new());
    compare(ours, &theirs, &mut numbers);
    numbers.sort_by(|(a, _), (b, _)| a.cmp(b));
    assert!(numbers.is_sorted_by(|(_, a), (_, b)| a <= b), "{numbers:?}");
    Some(theirs)
}

fn compare(ours: Json, theirs: &Value, numbers: &mut Vec<(Number, f64)>) {
    assert_eq!(ours.is_null(), theirs.is_null());
    assert_eq!(ours.as_bool(), theirs.as_bool());
    assert_eq!(ours.as_str().as_deref(), theirs.as_str());
    assert!(theirs.is_number() || ours.as_number().is_none());
    numbers.extend(ours.as_number().zip(ours.raw().parse().ok()));

    assert_eq!(ours.items().count(), theirs.as_array().map_or(0, Vec::len));
    for (index, item) in ours.items().enumerate() {
        compare(item, &theirs[index], numbers);
    }
    let members = theirs.as_object().map_or(0, |it| it.len());
    assert_eq!(ours.members().count(), members);
    for (key, value) in ours.members() {
        compare(value, theirs.get(&*key).unwrap(), numbers);
    }
}

/// The items of a batch, or the one value.
pub fn batch(value: &Value) -> &[Value] {
    (value.as_array()).map_or(std::slice::from_ref(value), Vec::as_slice)
}
