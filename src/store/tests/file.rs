//! The embedded store's file.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use crate::store::embedded::schema::FILE;
use crate::store::{MergeRule, Store, StoreError, StoreLocation};

async fn open(dir: &TempDir) -> Result<Store, StoreError> {
    Store::open(&StoreLocation::Embedded, dir.path()).await
}

async fn dir_with_record() -> TempDir {
    let dir = TempDir::new().unwrap();
    let store = open(&dir).await.unwrap();
    let long = "x".repeat(20_000);
    store.put("n", "k", &long, None).await.unwrap();
    store.close().await;
    dir
}

#[tokio::test]
async fn records_survive_a_restart_in_private_files() {
    let dir = dir_with_record().await;
    let store = open(&dir).await.unwrap();
    assert!(store.get::<String>("n", "k").await.unwrap().is_some());
    for entry in fs::read_dir(dir.path()).unwrap() {
        let mode = entry.unwrap().metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0);
    }
}

#[tokio::test]
async fn a_bad_file_is_refused_and_left_untouched() {
    type Corruption = fn(&mut Vec<u8>);
    let cases: [(Corruption, &str); 6] = [
        (|file| file.clear(), "is damaged"),
        (|file| file.truncate(10_000), "is damaged"),
        (|file| file.fill(b'x'), "is damaged"),
        (|file| file[8192..12288].fill(0xff), "is damaged"),
        (|file| file[68] = 0, "not a Keystile store"),
        (|file| file[63] = 99, "newer Keystile (format 99"),
    ];
    for (corrupt, expected) in cases {
        let dir = dir_with_record().await;
        let path = dir.path().join(FILE);
        let mut bytes = fs::read(&path).unwrap();
        corrupt(&mut bytes);
        fs::write(&path, &bytes).unwrap();
        let opened = open(&dir).await;
        let error = opened.err().unwrap().to_string();
        assert!(error.contains(expected) && error.contains(FILE), "{error}");
        assert!(fs::read(&path).unwrap() == bytes, "{error}");
    }
}

async fn open_with_recovery(dir: &TempDir) -> Store {
    let store = open(dir).await.unwrap();
    let merges = vec![MergeRule::newest("kept"), MergeRule::discard("once")];
    let enabled = store.enable_recovery(dir.path(), merges, None);
    enabled.await.unwrap();
    store
}

#[tokio::test]
async fn a_file_that_is_gone_or_older_is_refused_until_accepted_and_gets_its_records_back() {
    for is_restored in [false, true] {
        let dir = TempDir::new().unwrap();
        let (path, backup) = (dir.path().join(FILE), dir.path().join("backup"));
        let store = open_with_recovery(&dir).await;
        store.put("kept", "k", &1, None).await.unwrap();
        store.put("once", "k", &1, None).await.unwrap();
        store.close().await;
        fs::copy(&path, &backup).unwrap();
        let store = open_with_recovery(&dir).await;
        assert!(!store.accept().await.unwrap());
        store.put("kept", "k", &2, None).await.unwrap();
        store.close().await;

        match is_restored {
            true => fs::rename(&backup, &path).unwrap(),
            false => fs::remove_file(&path).unwrap(),
        }

        // The merge's own writes must not hide the loss from the next process.
        open_with_recovery(&dir).await.close().await;
        let store = open_with_recovery(&dir).await;
        let refused = store.get::<u32>("kept", "k").await;
        assert!(matches!(refused, Err(StoreError::Lost)));
        assert!(store.accept().await.unwrap());
        store.close().await;
        let store = open_with_recovery(&dir).await;
        let kept = store.get::<u32>("kept", "k").await.unwrap();
        assert_eq!(kept.unwrap().value, 2);
        assert_eq!(store.get::<u32>("once", "k").await.unwrap(), None);
    }
}
