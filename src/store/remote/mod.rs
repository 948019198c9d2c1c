//! The shared backend: Redis or Valkey. `remote.lua` holds the layout and does the work.

mod connection;

use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use redis::{FromRedisValue, Script, ToRedisArgs};

use super::error::{StoreError, unavailable};
use super::location::RedisServer;
use super::record::{
    BackendResult, ChangeCursor, LossStatus, Precondition, StoreChanges, StoreEntry, StoreWrite,
    TOMBSTONE_TTL_MS, Watermark, WatermarkCheck, millis, time,
};
use crate::common::{Secret, text};
use connection::RedisConnection;

pub struct RedisBackend {
    connection: RedisConnection,
    script: Script,
    prefix: String,
    owner: String,
    /// A hash of the server, database and prefix, for the local copy's file name.
    pub suffix: String,
}

/// A record's revision, value and the milliseconds that it has left.
type RedisRecord = (u64, String, Option<i64>);

impl RedisBackend {
    pub async fn open(url: &Secret, owner: &str) -> Result<Self, StoreError> {
        let server = RedisServer::of(url).map_err(|why| StoreError::Setting(why.into()))?;
        let prefix = server.prefix.clone();
        let (host, port, database) = (&server.host, server.port, server.database);
        let address = format!("{host}:{port}/{database}/{prefix}");
        let suffix = format!("-{:.16}", hex::encode(digest(&SHA256, address.as_bytes())));
        let remote = Self {
            suffix,
            connection: RedisConnection::open(server, &heartbeat_key(&prefix, owner)).await?,
            script: Script::new(include_str!("remote.lua")),
            prefix,
            owner: owner.to_owned(),
        };
        // Fail early if the format is unknown or the login may not run scripts.
        remote.check_for_loss(&WatermarkCheck::default()).await?;
        Ok(remote)
    }

    pub async fn close(&self) {
        let _ = self.on_heartbeat("DEL", &self.owner).await;
        self.connection.close().await;
    }

    pub async fn get(
        &self,
        check: &WatermarkCheck,
        kind: &str,
        key: &str,
    ) -> BackendResult<Option<StoreEntry<String>>> {
        let (found, latest): (Option<RedisRecord>, _) = self.run(check, kind, ("get", key)).await?;
        Ok((found.map(|found| entry(key.to_owned(), found)), latest))
    }

    pub async fn write(
        &self,
        check: &WatermarkCheck,
        write: StoreWrite,
    ) -> BackendResult<Option<u64>> {
        let expect = match write.expect {
            Precondition::Anything => "anything".to_owned(),
            Precondition::Absent => "absent".to_owned(),
            Precondition::Present => "present".to_owned(),
            Precondition::Revision(revision) => revision.to_string(),
        };
        let life = |expires| (millis(expires) - millis(SystemTime::now())).to_string();
        let life = write.expires.map(life).unwrap_or_default();
        let value = write.value.unwrap_or_default();
        let arguments = ("write", write.key, expect, value, life, TOMBSTONE_TTL_MS);
        self.run(check, write.kind, arguments).await
    }

    pub async fn changes(
        &self,
        check: &WatermarkCheck,
        kind: &str,
        since: Option<u64>,
    ) -> BackendResult<StoreChanges<String>> {
        type RedisListing = (bool, Vec<(String, u64, String, Option<i64>)>, Vec<String>);
        let ((complete, put, deleted), latest): (RedisListing, _) =
            self.run(check, kind, ("list", since.unwrap_or(0))).await?;
        let put = put.into_iter();
        let put = put.map(|(key, revision, value, life)| entry(key, (revision, value, life)));
        let revision = latest.revision;
        let changes = StoreChanges {
            cursor: ChangeCursor { epoch: 0, revision },
            complete,
            put: put.collect(),
            deleted,
        };
        Ok((changes, latest))
    }

    pub async fn check_for_loss(&self, check: &WatermarkCheck) -> Result<LossStatus, StoreError> {
        let ((is_intact, loss), latest) = self.run(check, "", "review").await?;
        Ok(LossStatus {
            latest,
            is_intact,
            loss,
        })
    }

    pub async fn accept(&self, check: &WatermarkCheck) -> Result<(), StoreError> {
        self.run::<bool>(check, "", "accept").await.map(drop)
    }

    pub async fn is_running(&self, owner: &str) -> Result<bool, StoreError> {
        self.on_heartbeat("EXISTS", owner).await
    }

    async fn on_heartbeat(&self, command: &str, owner: &str) -> Result<bool, StoreError> {
        let (mut connection, _) = self.connection.connection()?;
        let mut command = redis::cmd(command);
        command.arg(heartbeat_key(&self.prefix, owner));
        (command.query_async(&mut connection).await).map_err(unavailable)
    }

    async fn run<T: FromRedisValue>(
        &self,
        check: &WatermarkCheck,
        kind: &str,
        arguments: impl ToRedisArgs,
    ) -> BackendResult<T> {
        let (mut connection, connections) = self.connection.connection()?;
        let prefix = &self.prefix;
        let mut call = self.script.key(format!("{prefix}:history"));
        for part in ["records", "changes", "expiry"] {
            call.key(format!("{prefix}:{part}:{kind}"));
        }
        call.key(format!("{prefix}:writers"));
        let (seen, is_strict) = (&check.seen, check.is_strict);
        call.arg((format!("{}/{connections}", self.owner), is_strict));
        call.arg((seen.first, &seen.writer, seen.revision));
        call.arg(arguments);
        match call.invoke_async(&mut connection).await {
            Ok((answer, first, writer, revision)) => {
                let latest = Watermark {
                    first,
                    writer,
                    revision,
                };
                Ok((answer, latest))
            }
            Err(error) if error.code() == Some("LOST") => Err(StoreError::Lost),
            Err(error) if error.code() == Some("FORMAT") => Err(unavailable(format!(
                "it was written by a newer Keystile (format {}) and was left as it is. \
                 Upgrade Keystile, or use another prefix",
                text::printable(error.detail().unwrap_or_default())
            ))),
            Err(error) => Err(unavailable(error)),
        }
    }
}

fn entry(key: String, (revision, value, life): RedisRecord) -> StoreEntry<String> {
    StoreEntry {
        key,
        value,
        revision,
        expires: life.map(|life| time(millis(SystemTime::now()).saturating_add(life))),
    }
}

fn heartbeat_key(prefix: &str, owner: &str) -> String {
    format!("{prefix}:running:{owner}")
}
