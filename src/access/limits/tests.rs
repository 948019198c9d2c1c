//! Counters as two processes on one store see them, and amounts as people write them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;

use super::counter::{Counter, Shortfall};
use super::{format, parse_override, record};
use crate::common::Refusal;
use crate::common::limit::{Limit, MONEY_UNIT, Measure, Price, Prices};
use crate::store::Store;
use crate::store::tests::pair;

const MINUTE: Duration = Duration::from_secs(60);

fn limit(measure: Measure, amount: u64, per: Option<Duration>) -> Arc<Limit> {
    Arc::new(Limit::new("role r", measure, amount, per, false))
}

fn counter(store: &Store, measure: Measure, per: Option<Duration>) -> Arc<Counter> {
    let limit = limit(measure, 0, per);
    Arc::new(Counter::new(store.clone(), "k".into(), &limit, None))
}

/// How many of `tries` single units were granted.
async fn spend(counter: &Arc<Counter>, tries: usize, ceiling: u64) -> usize {
    let mut granted = 0;
    for _ in 0..tries {
        if let Ok(reservation) = counter.reserve(1, ceiling).await.unwrap() {
            reservation.settle(1);
            granted += 1;
        }
    }
    granted
}

async fn shortfall(counter: &Arc<Counter>, amount: u64, ceiling: u64) -> Shortfall {
    let reserved = counter.reserve(amount, ceiling).await.unwrap();
    reserved.err().unwrap()
}

#[tokio::test]
async fn two_processes_admit_exactly_the_limit() {
    let (a, b, _dir) = pair().await;
    let counters = [&a, &b].map(|store| counter(store, Measure::Requests, None));
    let racers = counters.iter().cycle().take(20).map(|c| spend(c, 40, 400));
    let granted = join_all(racers);
    let flusher = async {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            join_all(counters.iter().map(|counter| counter.flush())).await;
        }
    };
    tokio::select! {
        granted = granted => assert_eq!(granted.iter().sum::<usize>(), 400),
        () = flusher => {}
    }
}

#[tokio::test]
async fn a_busy_counter_books_ahead_and_a_flush_releases_that() {
    let (a, b, _dir) = pair().await;
    let [here, there] = [&a, &b].map(|store| counter(store, Measure::Requests, None));
    assert_eq!(spend(&here, 5000, 1_000_000).await, 5000);
    let after_a_crash = there.total().await.unwrap().0;
    assert!((5001..5000 + 1_000_000 / 64).contains(&after_a_crash));
    here.flush().await.unwrap();
    assert_eq!(there.total().await.unwrap().0, 5000);
}

#[tokio::test]
async fn what_was_booked_ahead_does_not_outlast_a_lowered_limit() {
    let (a, _b, _dir) = pair().await;
    let counter = counter(&a, Measure::Requests, None);
    assert_eq!(spend(&counter, 100, 1_000_000).await, 100);
    assert_eq!(spend(&counter, 10, 103).await, 3);
}

#[tokio::test]
async fn a_counter_that_is_made_again_goes_on_counting() {
    let (a, _b, _dir) = pair().await;
    for granted in [3, 2, 0] {
        let counter = counter(&a, Measure::Requests, None);
        assert_eq!(spend(&counter, 3, 5).await, granted);
    }
}

#[tokio::test]
async fn a_period_ends_for_both() {
    let (a, b, _dir) = pair().await;
    let per = Some(Duration::from_millis(300));
    static SKIPPED_MS: AtomicU64 = AtomicU64::new(0);
    let [here, there] = [&a, &b].map(|store| {
        let mut counter = counter(store, Measure::Requests, per);
        Arc::get_mut(&mut counter).unwrap().clock = || record::now() + SKIPPED_MS.load(Relaxed);
        counter
    });
    let refused = loop {
        match here.reserve(2, 2).await.unwrap() {
            Ok(reservation) => reservation.settle(2),
            Err(shortfall) => break shortfall,
        }
    };
    SKIPPED_MS.store(record::millis(refused.renews_in.unwrap()) + 5, Relaxed);
    assert_eq!(spend(&there, 1, 2).await + spend(&here, 1, 2).await, 2);
}

#[tokio::test]
async fn a_process_that_is_gone_frees_its_slots_and_forfeits_its_reservations() {
    for (measure, left) in [(Measure::Concurrent, 10), (Measure::Tokens, 2)] {
        let (a, b, _dir) = pair().await;
        let [here, there] = [&a, &b].map(|store| counter(store, measure, None));
        let _held = there.reserve(8, 10).await.unwrap().ok().unwrap();
        assert_eq!(shortfall(&here, 3, 10).await.left, 2);
        b.close().await;
        let refused = shortfall(&here, left + 1, 10).await;
        assert_eq!((refused.left, refused.is_temporary), (left, false));
    }
}

#[tokio::test]
async fn a_settlement_may_be_less_or_more_than_its_reservation() {
    let (a, b, _dir) = pair().await;
    let [here, there] = [&a, &b].map(|store| counter(store, Measure::Tokens, None));
    for (used, total) in [(5, 5), (200, 205)] {
        let reservation = here.reserve(80, 100).await.unwrap().ok().unwrap();
        assert!(shortfall(&there, 80, 100).await.is_temporary);
        reservation.settle(used);
        here.flush().await.unwrap();
        assert_eq!(there.total().await.unwrap().0, total);
    }
    assert!(!shortfall(&there, 1, 100).await.is_temporary);
}

#[test]
fn the_refusal_says_whether_to_wait() {
    let wait = |measure, wanted, is_temporary, renews: Option<u64>| {
        let renews_in = renews.map(Duration::from_millis);
        let shortfall = Shortfall {
            left: 0,
            is_temporary,
            renews_in,
        };
        match format::refusal(&limit(measure, 10, renews_in), wanted, &shortfall) {
            Refusal::RateLimited { retry_after, .. } => Some(retry_after.as_secs()),
            _ => None,
        }
    };
    assert_eq!(wait(Measure::Requests, 1, false, Some(90_001)), Some(91));
    assert_eq!(wait(Measure::Requests, 1, false, None), None);
    assert_eq!(wait(Measure::Concurrent, 1, false, None), Some(1));
    assert_eq!(wait(Measure::Upload, 11, false, Some(1000)), None);
    assert_eq!(wait(Measure::Tokens, 5, true, None), Some(1));
    assert_eq!(wait(Measure::Spend, 5, false, Some(60_000)), Some(60));
    assert_eq!(wait(Measure::Spend, 5, false, Some(61_000)), None);
}

#[test]
fn amounts_are_read_and_shown_exactly() {
    for (measure, text, amount, shown) in [
        (Measure::Spend, "5", 5 * MONEY_UNIT, "5.00"),
        (Measure::Spend, "0.01875", 18_750_000, "0.01875"),
        (Measure::Upload, "50MiB", 50 << 20, "50MiB"),
        (Measure::Upload, "1.5 kb", 1500, "1.5KiB"),
        (Measure::Tokens, "2_000_000", 2_000_000, "2000000"),
    ] {
        assert_eq!(measure.parse(text), Ok(amount));
        assert_eq!(format::amount(measure, amount), shown);
    }
    let too_long = "9".repeat(50);
    for text in ["", ".", "-1", "+1", "1e3", "$5", "5,00", "1M", &too_long] {
        let is_refused = Measure::ALL.iter().all(|m| m.parse(text).is_err());
        assert!(is_refused, "{text}");
    }
    assert!(Measure::Requests.parse("1.000").is_err());
}

#[test]
fn the_most_specific_price_wins() {
    let patterns = ["*", "gpt-*", "gpt-5*", "gpt-5", "gpt-*-mini*"];
    let prices = (0..).zip(patterns).map(|(input, pattern)| {
        let price = Price {
            input,
            ..Price::default()
        };
        (pattern.to_owned(), price)
    });
    let prices = Prices::new(prices.collect());
    let models = ["o3", "gpt-4", "gpt-5.1", "gpt-5", "gpt-5-mini"];
    let found = models.map(|model| prices.for_model(model).unwrap().input);
    assert_eq!(found, [0, 1, 2, 3, 4]);
}

#[test]
fn a_sandbox_can_only_lower_a_limit() {
    let role = [
        limit(Measure::Requests, 600, Some(MINUTE)),
        limit(Measure::Tokens, 10, Some(MINUTE)),
        limit(Measure::Tokens, 100, Some(60 * MINUTE)),
    ];
    let read = |key, value| parse_override(&role, key, value).map(|limit| limit.to_string());
    assert_eq!(read("requests", "5").unwrap(), "5 requests per 1m (role r)");
    assert_eq!(
        read("spend", "0.5").unwrap(),
        "0.50 in spend (this sandbox)"
    );
    assert_eq!(read("tokens", "9/1h").unwrap(), "9 tokens per 1h (role r)");
    for (key, value, expected) in [
        ("requests", "601", "only lower"),
        ("requests", "601/60s", "only lower"),
        ("tokens", "1", "name the period"),
        ("concurrent", "1/1m", "no period"),
        ("request", "1", "one of"),
    ] {
        assert!(read(key, value).unwrap_err().contains(expected), "{value}");
    }
}
