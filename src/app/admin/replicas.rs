//! Which gateways have used a shared store, so that each can say whose history it lacks.

use std::time::{Duration, SystemTime};

use crate::store::Store;

const KIND: &str = "gateway";
/// A gateway that has stopped is named for this long.
const REMEMBERED: Duration = Duration::from_secs(30 * 24 * 3600);
const RENEWAL: Duration = Duration::from_secs(24 * 3600);
const MAX_NAMED: usize = 10;

pub struct Replicas {
    pub own_name: String,
}

impl Replicas {
    /// Without a name, a gateway goes by its machine's and its port.
    pub fn new(name: Option<String>, proxy_port: u16) -> Self {
        let machine = || {
            format!(
                "{}:{proxy_port}",
                rustix::system::uname().nodename().to_string_lossy()
            )
        };
        Self {
            own_name: name.unwrap_or_else(machine),
        }
    }

    pub async fn register(&self, store: &Store) -> std::convert::Infallible {
        loop {
            let expires = Some(SystemTime::now() + REMEMBERED);
            let is_done = !store.is_shared()
                || store
                    .put(KIND, &self.own_name, &true, expires)
                    .await
                    .is_ok();
            tokio::time::sleep(if is_done {
                RENEWAL
            } else {
                Duration::from_secs(60)
            })
            .await;
        }
    }

    /// A sentence, if other gateways may have records that this one lacks.
    pub async fn describe_others(&self, store: &Store) -> Option<String> {
        if !store.is_shared() {
            return None;
        }
        let own = format!("This is the log of {} alone.", self.own_name);
        let Ok(mut others) = store.list::<bool>(KIND).await else {
            return Some(format!(
                "{own} The store is down, so the other replicas cannot be named."
            ));
        };
        others.retain(|entry| entry.key != self.own_name);
        others.sort_by_key(|entry| std::cmp::Reverse(entry.expires));
        let names =
            Vec::from_iter(others.iter().take(MAX_NAMED).map(|entry| &*entry.key)).join(", ");
        match others.len() {
            0 => None,
            1..=MAX_NAMED => Some(format!("{own} It lacks the records of {names}.")),
            all => Some(format!(
                "{own} It lacks the records of {names} and {} more.",
                all - MAX_NAMED
            )),
        }
    }
}
