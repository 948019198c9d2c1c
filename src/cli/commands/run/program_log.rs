//! Records the programs that the command starts: each path at its first start, and the number of
//! its further starts at the end. So a long build adds little to the log.

use std::collections::BTreeMap;
use std::path::Path;

use parking_lot::Mutex;
use serde::Serialize;

use super::RunPlan;
use crate::app::App;
use crate::common::{Sandbox, text};
use crate::telemetry::audit::MAX_PATH;

/// Past either limit, new paths are only counted, so that the final records fit the log's queue.
const MAX_PATHS: usize = 5000;
const MAX_BYTES: usize = 512 * 1024;

#[derive(Serialize)]
struct ProgramRecord<'a> {
    sandbox: &'a str,
    sandbox_id: &'a str,
    role: &'a str,
    path: Option<&'a str>,
    count: u64,
}

struct ProgramLog<'a> {
    app: &'a App,
    sandbox: &'a Sandbox,
    /// For each path, the number of starts that are not yet in the log.
    unlisted: BTreeMap<Option<String>, u64>,
    bytes: usize,
}

/// Returns the callback for each program start. Dropping it writes the remaining counts.
pub fn recorder<'a>(plan: &'a RunPlan, app: &'a App) -> impl Fn(Option<&Path>) {
    let programs = Mutex::new(ProgramLog {
        app,
        sandbox: &plan.sandbox,
        unlisted: BTreeMap::new(),
        bytes: 0,
    });
    move |path| programs.lock().add(path)
}

impl ProgramLog<'_> {
    fn add(&mut self, path: Option<&Path>) {
        let mut path = path.map(|path| {
            let path = path.to_string_lossy();
            text::truncate(&self.app.secret_masker().mask_text(&path), MAX_PATH).to_owned()
        });
        let is_full = self.unlisted.len() >= MAX_PATHS || self.bytes >= MAX_BYTES;
        if is_full && !self.unlisted.contains_key(&path) {
            path = None;
        }
        if let Some(count) = self.unlisted.get_mut(&path) {
            *count += 1;
        } else {
            self.record(path.as_deref(), 1);
            // Count the path's size in the log, escapes included.
            self.bytes += serde_json::to_vec(&path).map_or(0, |json| json.len());
            self.unlisted.insert(path, 0);
        }
    }

    fn record(&self, path: Option<&str>, count: u64) {
        let record = ProgramRecord {
            sandbox: &self.sandbox.name,
            sandbox_id: &self.sandbox.id,
            role: &self.sandbox.role,
            path,
            count,
        };
        self.app.audit().record("program", &record);
    }
}

impl Drop for ProgramLog<'_> {
    fn drop(&mut self) {
        for (path, &count) in self.unlisted.iter().filter(|(_, count)| **count > 0) {
            self.record(path.as_deref(), count);
        }
    }
}
