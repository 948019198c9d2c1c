//! The shared backend: Redis or Valkey. `remote.lua` holds the layout and does the work.

use std::time::SystemTime;

use redis::{FromRedisValue, Script, ToRedisArgs};

use super::link::Link;
use super::location::Server;
use super::{Changes, Cursor, Entry, Error, Expect, MEMORY_MS, Write, millis, unavailable};
use crate::secret::Secret;
use crate::text;

pub struct Remote {
    link: Link,
    script: Script,
    prefix: String,
    owner: String,
}

impl Remote {
    pub async fn open(url: &Secret, owner: &str) -> Result<Self, Error> {
        let server = Server::of(url).map_err(|why| Error::Setting(why.into()))?;
        let prefix = server.prefix.clone();
        let remote = Self {
            link: Link::open(server, &alive(&prefix, owner)).await?,
            script: Script::new(include_str!("remote.lua")),
            prefix,
            owner: owner.to_owned(),
        };
        // Shows now whether the format is ours and the login may run scripts.
        remote.get("lock", "").await?;
        Ok(remote)
    }

    pub async fn close(&self) {
        let _ = self.on_heartbeat("DEL", &self.owner).await;
        self.link.close().await;
    }

    pub async fn get(&self, kind: &str, key: &str) -> Result<Option<Entry<String>>, Error> {
        let found: Option<(u64, String)> = self.run(kind, |_| ("get", key)).await?.0;
        Ok(found.map(|(revision, value)| Entry {
            key: key.to_owned(),
            value,
            revision,
        }))
    }

    pub async fn write(&self, write: Write) -> Result<Option<u64>, Error> {
        let expect = match write.expect {
            Expect::Anything => "anything".to_owned(),
            Expect::Absent => "absent".to_owned(),
            Expect::Present => "present".to_owned(),
            Expect::Revision(revision) => revision.to_string(),
        };
        let life = |expires| (millis(expires) - millis(SystemTime::now())).to_string();
        let life = write.expires.map(life).unwrap_or_default();
        let value = write.value.unwrap_or_default();
        let arguments = ("write", write.key, expect, value, life, MEMORY_MS);
        Ok(self.run(write.kind, |_| arguments).await?.0)
    }

    pub async fn changes(
        &self,
        kind: &str,
        since: Option<Cursor>,
    ) -> Result<Changes<String>, Error> {
        // After a failover or a restart, the server may lack writes that the caller has seen.
        let arguments = |epoch| {
            let since = since.filter(|cursor| cursor.epoch == epoch);
            ("list", since.map_or(0, |cursor| cursor.revision))
        };
        type Listing = (u64, bool, Vec<(String, u64, String)>, Vec<String>);
        let ((revision, complete, put, deleted), epoch): (Listing, _) =
            self.run(kind, arguments).await?;
        let put = put.into_iter().map(|(key, revision, value)| Entry {
            key,
            value,
            revision,
        });
        Ok(Changes {
            cursor: Cursor { epoch, revision },
            complete,
            put: put.collect(),
            deleted,
        })
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, Error> {
        self.on_heartbeat("EXISTS", owner).await
    }

    async fn on_heartbeat(&self, command: &str, owner: &str) -> Result<bool, Error> {
        let (mut connection, _) = self.link.connection()?;
        let mut command = redis::cmd(command);
        command.arg(alive(&self.prefix, owner));
        (command.query_async(&mut connection).await).map_err(unavailable)
    }

    /// `arguments` is told the connection's epoch, which is also returned.
    async fn run<T: FromRedisValue, A: ToRedisArgs>(
        &self,
        kind: &str,
        arguments: impl FnOnce(u64) -> A,
    ) -> Result<(T, u64), Error> {
        let (mut connection, epoch) = self.link.connection()?;
        let prefix = &self.prefix;
        let mut call = self.script.key(format!("{prefix}:history"));
        for part in ["records", "changes", "expiry"] {
            call.key(format!("{prefix}:{part}:{kind}"));
        }
        call.arg(arguments(epoch));
        match call.invoke_async(&mut connection).await {
            Ok(answer) => Ok((answer, epoch)),
            Err(error) if error.code() == Some("FORMAT") => Err(unavailable(format!(
                "it was written by a newer Keystile (format {}) and was left as it is. \
                 Upgrade Keystile, or use another prefix",
                text::printable(error.detail().unwrap_or_default())
            ))),
            Err(error) => Err(unavailable(error)),
        }
    }
}

fn alive(prefix: &str, owner: &str) -> String {
    format!("{prefix}:running:{owner}")
}
