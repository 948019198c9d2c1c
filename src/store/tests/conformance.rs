//! What every backend must do. Each test stands for two processes with a store each.
//!
//! They run on the embedded store, or on the server that KEYSTILE_TEST_STORE names.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tempfile::TempDir;

use crate::store::{Store, StoreLocation};

pub async fn pair() -> (Store, Store, TempDir) {
    let (dir, id) = (TempDir::new().unwrap(), fastrand::u64(..));
    let location = match std::env::var("KEYSTILE_TEST_STORE") {
        Ok(url) => StoreLocation::from_str(&format!("{url}?prefix=test-{id}")).unwrap(),
        Err(_) => StoreLocation::Embedded,
    };
    let open = || Store::open(&location, dir.path());
    let (a, b) = tokio::join!(open(), open());
    (a.unwrap(), b.unwrap(), dir)
}

async fn value(store: &Store, key: &str) -> Option<u32> {
    let entry = store.get("n", key).await.unwrap();
    entry.map(|entry| entry.value)
}

#[tokio::test]
async fn records_are_shared_and_kinds_kept_apart() {
    let (a, b, _dir) = pair().await;
    let odd = "b:'\" *\0é";
    a.put("n", odd, &2, None).await.unwrap();
    a.put("n", "a", &1, None).await.unwrap();
    a.put("other", "a", &"text", None).await.unwrap();
    let listed = b.list::<u32>("n").await.unwrap();
    let listed: Vec<_> = listed.iter().map(|e| (e.key.as_str(), e.value)).collect();
    assert_eq!(listed, [("a", 1), (odd, 2)]);
    assert!(b.delete("n", "a").await.unwrap());
    assert!(!a.delete("n", "a").await.unwrap());
    assert_eq!(value(&a, "a").await, None);
    let error = a.get::<u32>("other", "a").await.unwrap_err().to_string();
    assert_eq!(error, "the store's other record `a` is not readable");
}

#[tokio::test]
async fn racing_swaps_lose_no_update() {
    let (a, b, _dir) = pair().await;
    join_all([&a, &b].repeat(10).into_iter().map(async |store| {
        loop {
            let seen = store.get::<u32>("n", "k").await.unwrap();
            let (revision, count) = seen.map_or((None, 0), |e| (Some(e.revision), e.value));
            if (store.swap("n", "k", revision, &(count + 1), None).await).unwrap() {
                break;
            }
        }
    }))
    .await;
    assert_eq!(value(&a, "k").await, Some(20));
}

#[tokio::test]
async fn a_revision_never_comes_back() {
    let (a, b, _dir) = pair().await;
    a.put("n", "k", &1, None).await.unwrap();
    let old = a.get::<u32>("n", "k").await.unwrap().unwrap().revision;
    b.delete("n", "k").await.unwrap();
    assert!(b.swap("n", "k", None, &1, None).await.unwrap());
    assert!(!a.swap("n", "k", Some(old), &2, None).await.unwrap());
    assert!(!a.swap("n", "k", None, &2, None).await.unwrap());
}

#[tokio::test]
async fn an_expired_record_is_absent() {
    let (a, b, _dir) = pair().await;
    let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
    a.put("n", "new", &1, Some(now + hour)).await.unwrap();
    a.put("n", "old", &1, Some(now - hour)).await.unwrap();
    assert_eq!(value(&b, "old").await, None);
    assert_eq!(b.list::<u32>("n").await.unwrap().len(), 1);
    assert!(!b.delete("n", "old").await.unwrap());
    assert!(b.swap("n", "old", None, &2, None).await.unwrap());
    assert_eq!(value(&a, "old").await, Some(2));
}

#[tokio::test]
async fn changes_hold_only_what_changed() {
    let (a, b, _dir) = pair().await;
    for key in ["kept", "changed", "deleted"] {
        a.put("n", key, &1, None).await.unwrap();
    }
    let first = b.changes::<u32>("n", None).await.unwrap();
    assert!(first.complete && first.put.len() == 3);

    a.put("n", "changed", &2, None).await.unwrap();
    a.delete("n", "deleted").await.unwrap();
    a.put("other", "k", &1, None).await.unwrap();
    let second = b.changes::<u32>("n", Some(first.cursor)).await.unwrap();
    let put: Vec<_> = second.put.iter().map(|e| (&*e.key, e.value)).collect();
    assert!(!second.complete);
    assert_eq!(put, [("changed", 2)]);
    assert_eq!(second.deleted, ["deleted"]);

    let third = b.changes::<u32>("n", Some(second.cursor)).await.unwrap();
    assert!(!third.complete && third.put.is_empty() && third.deleted.is_empty());
}

#[tokio::test]
async fn a_reader_that_missed_a_forgotten_change_gets_a_full_listing() {
    let (a, b, _dir) = pair().await;
    a.put("n", "gone", &1, None).await.unwrap();
    let cursor = b.changes::<u32>("n", None).await.unwrap().cursor;
    let long_ago = SystemTime::now() - Duration::from_secs(3600);
    a.put("n", "gone", &1, Some(long_ago)).await.unwrap();
    a.put("n", "kept", &1, None).await.unwrap();
    let changes = b.changes::<u32>("n", Some(cursor)).await.unwrap();
    assert!(changes.complete);
    assert_eq!(changes.put.len(), 1);
}

#[tokio::test]
async fn a_lock_has_one_holder() {
    let (a, b, _dir) = pair().await;
    join_all([&a, &b].repeat(3).into_iter().map(async |store| {
        let lock = store.lock("l", Duration::from_secs(60)).await.unwrap();
        let count = value(store, "k").await.unwrap_or(0);
        store.put("n", "k", &(count + 1), None).await.unwrap();
        lock.unlock().await;
    }))
    .await;
    assert_eq!(value(&a, "k").await, Some(6));
}

#[tokio::test]
async fn an_expired_lock_passes_on_and_its_old_holder_cannot_free_it() {
    let (a, b, _dir) = pair().await;
    let stale = a.lock("l", Duration::from_millis(20)).await.unwrap();
    let _held = b.lock("l", Duration::from_secs(60)).await.unwrap();
    stale.unlock().await;
    let holder = a.get::<String>("lock", "l").await.unwrap().unwrap();
    assert_eq!(holder.value, b.owner());
}

#[tokio::test]
async fn a_process_runs_until_it_closes() {
    let (a, b, _dir) = pair().await;
    assert!(a.is_running(a.owner()).await.unwrap());
    assert!(a.is_running(b.owner()).await.unwrap());
    b.close().await;
    assert!(!a.is_running(b.owner()).await.unwrap());
    assert!(b.put("n", "k", &1, None).await.is_err());
}
