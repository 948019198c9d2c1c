//! The embedded store's file.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use crate::store::{Location, Store, schema::FILE};

async fn filled() -> TempDir {
    let dir = TempDir::new().unwrap();
    let store = Store::open(&Location::Embedded, dir.path()).await.unwrap();
    let long = "x".repeat(20_000);
    store.put("n", "k", &long, None).await.unwrap();
    store.close().await;
    dir
}

#[tokio::test]
async fn records_survive_a_restart_in_private_files() {
    let dir = filled().await;
    let store = Store::open(&Location::Embedded, dir.path()).await.unwrap();
    assert!(store.get::<String>("n", "k").await.unwrap().is_some());
    for entry in fs::read_dir(dir.path()).unwrap() {
        let mode = entry.unwrap().metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0);
    }
}

#[tokio::test]
async fn a_bad_file_is_refused_and_left_untouched() {
    type Harm = fn(&mut Vec<u8>);
    let cases: [(Harm, &str); 6] = [
        (|file| file.clear(), "is damaged"),
        (|file| file.truncate(10_000), "is damaged"),
        (|file| file.fill(b'x'), "is damaged"),
        (|file| file[8192..12288].fill(0xff), "is damaged"),
        (|file| file[68] = 0, "not a Keystile store"),
        (|file| file[63] = 99, "newer Keystile (format 99"),
    ];
    for (harm, words) in cases {
        let dir = filled().await;
        let path = dir.path().join(FILE);
        let mut bytes = fs::read(&path).unwrap();
        harm(&mut bytes);
        fs::write(&path, &bytes).unwrap();
        let opened = Store::open(&Location::Embedded, dir.path()).await;
        let error = opened.err().unwrap().to_string();
        assert!(error.contains(words) && error.contains(FILE), "{error}");
        assert!(fs::read(&path).unwrap() == bytes, "{error}");
    }
}
