//! Parses `sandbox create --limit K=V`. The role's limits still apply, so this cannot raise one.

use std::sync::Arc;
use std::time::Duration;

use crate::common::limit::{Limit, Measure};

const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Reads `AMOUNT` or `AMOUNT/PERIOD`. Without a period it lowers the role's limit of that kind.
pub fn parse_override(
    of_role: &[Arc<Limit>],
    key: &str,
    value: &str,
) -> Result<Arc<Limit>, String> {
    let measure = Measure::ALL.into_iter().find(|it| it.name() == key).ok_or(
        "a limit is one of `requests`, `concurrent`, `upload`, `tokens`, `spend` and `refusals`",
    )?;
    let fail = |why: &str| format!("the limit `{key}`: {why}");
    let (amount, per) = match value.split_once('/') {
        Some(_) if measure == Measure::Concurrent => return Err(fail("it has no period")),
        Some((amount, per)) => (amount, Some(period(per).map_err(fail)?)),
        None => (value, None),
    };
    let amount = measure.parse(amount).map_err(fail)?;
    let same_measure =
        || (of_role.iter()).filter(|limit| limit.measure == measure && !limit.shared);
    let lowered = match same_measure().find(|limit| limit.per == per) {
        None if per.is_none() && same_measure().count() > 1 => {
            return Err(fail(
                "the role has several; name the period, as in `100/1m`",
            ));
        }
        None if per.is_none() => same_measure().next(),
        same_period => same_period,
    };
    Ok(Arc::new(match lowered {
        Some(limit) if amount > limit.amount => {
            return Err(fail(&format!("it can only lower the limit of {limit}")));
        }
        Some(limit) => Limit {
            amount,
            ..Limit::clone(limit)
        },
        None => Limit::new("this sandbox", measure, amount, per, false),
    }))
}

fn period(text: &str) -> Result<Duration, &'static str> {
    (humantime::parse_duration(text).ok())
        .filter(|per| (Duration::from_millis(1)..=YEAR).contains(per) && !text.contains('M'))
        .ok_or("expected a period from 1ms to 365d after the `/`, as in `100/1m`")
}
