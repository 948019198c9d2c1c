//! The binary under test, in a folder of its own, as its operator sees it.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::dns::Dns;
use super::pki::{ORIGIN_CA, PUBLIC_CA};
use super::{RawConnection, Reply, SECRET, SECRET_CORE, Signal, assert_lacks, text, wait_until};

/// A folder, an environment and flags, before anything runs.
pub struct Setup {
    pub dns: Dns,
    dir: TempDir,
    env: Vec<(String, String)>,
    flags: Vec<String>,
    descriptors: Option<u32>,
}

/// What a finished command left.
#[derive(Debug)]
pub struct CommandOutput {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_exit(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }
}

impl Setup {
    pub fn new(policy: &str) -> Self {
        Self::without_policy().file("keystile.yaml", policy)
    }

    pub fn without_policy() -> Self {
        let setup = Self {
            dns: Dns::start(),
            dir: TempDir::new().unwrap(),
            env: Vec::new(),
            flags: Vec::new(),
            descriptors: None,
        };
        (setup.file("origin-ca.pem", &ORIGIN_CA.pem)).file("system-roots.pem", &PUBLIC_CA.pem)
    }

    pub fn file(self, name: &str, content: &str) -> Self {
        self.write(name, content);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Adds flags for `serve`.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split(' ').map(String::from));
        self
    }

    pub fn descriptors(mut self, limit: u32) -> Self {
        self.descriptors = Some(limit);
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A missing file reads as empty.
    pub fn read(&self, name: &str) -> String {
        text(&fs::read(self.path(name)).unwrap_or_default())
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path("incoming"), content).unwrap();
        fs::rename(self.path("incoming"), self.path(name)).unwrap();
    }

    /// Runs a command to its end. `args` are split at spaces.
    #[track_caller]
    pub fn run(&self, args: &str) -> CommandOutput {
        self.finish(self.command(), args)
    }

    #[track_caller]
    pub fn run_without(&self, variable: &str, args: &str) -> CommandOutput {
        let mut command = self.command();
        command.env_remove(variable);
        self.finish(command, args)
    }

    #[track_caller]
    fn finish(&self, mut command: Command, args: &str) -> CommandOutput {
        command.args(args.split(' '));
        self.name_policy(&mut command);
        command.stdout(File::create(self.path("run.out")).unwrap());
        command.stderr(File::create(self.path("run.err")).unwrap());
        CommandOutput {
            status: Process(command.spawn().unwrap()).wait(),
            stdout: self.read("run.out"),
            stderr: self.read("run.err"),
        }
    }

    /// As a script would, since a policy that is merely found needs `keystile trust`.
    fn name_policy(&self, command: &mut Command) {
        let has_preset = command.get_args().any(|arg| arg == "--preset");
        let is_named = (command.get_envs()).any(|(name, _)| name == "KEYSTILE_POLICY");
        let is_trusting = (command.get_args())
            .any(|name| ["check", "env", "run", "serve"].iter().any(|n| name == *n));
        if is_trusting && !has_preset && !is_named && self.path("keystile.yaml").exists() {
            command.env("KEYSTILE_POLICY", "keystile.yaml");
        }
    }

    #[track_caller]
    pub fn start(self) -> Gateway {
        let (process, proxy, admin) = self.spawn();
        Gateway {
            process,
            proxy,
            admin,
            setup: self,
        }
    }

    #[track_caller]
    fn spawn(&self) -> (Process, SocketAddr, SocketAddr) {
        let mut command = self.command();
        command.arg("serve").args(&self.flags);
        self.name_policy(&mut command);
        command.arg(format!("--dns={}", self.dns.address));
        command.stdout(Stdio::piped());
        command.stderr(File::create(self.path("stderr")).unwrap());
        let mut process = Process(command.spawn().unwrap());
        let address = |stderr: &str, name: &str| -> Option<SocketAddr> {
            let (_, rest) = stderr.split_once(&format!("{name} listening on "))?;
            let (line, _) = rest.split_once('\n')?;
            line.split([' ', ',', ';']).next()?.parse().ok()
        };
        let mut addresses = None;
        wait_until("the gateway listens", || {
            let exited = process.0.try_wait().unwrap();
            let stderr = self.read("stderr");
            assert!(exited.is_none(), "serve ended with {exited:?}:\n{stderr}");
            addresses = address(&stderr, "proxy").zip(address(&stderr, "admin"));
            addresses.is_some()
        });
        let (proxy, admin) = addresses.unwrap();
        (process, proxy, admin)
    }

    fn command(&self) -> Command {
        let binary = env!("CARGO_BIN_EXE_keystile");
        let mut command = Command::new(binary);
        if let Some(limit) = self.descriptors {
            let script = format!("ulimit -n {limit} && exec \"$@\"");
            command = Command::new("/bin/sh");
            command.args(["-c", &script, "sh", binary]);
        }
        command.current_dir(self.dir.path()).stdin(Stdio::null());
        command.env_clear().env("HOME", self.dir.path());
        command.env("API_KEY", SECRET);
        command.env("SSL_CERT_FILE", self.path("system-roots.pem"));
        command.env("KEYSTILE_STATE_DIR", self.path("state"));
        command.env("KEYSTILE_AUDIT_LOG", self.path("audit.jsonl"));
        command.env("KEYSTILE_DNS", self.dns.address.to_string());
        command.env("KEYSTILE_LISTEN", "127.0.0.1:0");
        command.env("KEYSTILE_ADMIN", "127.0.0.1:0");
        command.env("KEYSTILE_LOG_LEVEL", "debug");
        command.env("KEYSTILE_THREADS", "2");
        command.envs(self.env.iter().cloned());
        command
    }
}

/// A child that does not outlive its test.
struct Process(Child);

impl Process {
    #[track_caller]
    fn wait(&mut self) -> Option<i32> {
        wait_until("keystile exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A running `keystile serve`, at its most verbose. When it is dropped, its output is searched
/// for the secret and for panics, so every test of an error path is also a test for leaks.
pub struct Gateway {
    process: Process,
    pub proxy: SocketAddr,
    pub admin: SocketAddr,
    pub setup: Setup,
}

impl Gateway {
    #[track_caller]
    pub fn start(policy: &str) -> Self {
        Setup::new(policy).start()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.0), signal).unwrap();
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> Option<i32> {
        self.process.wait()
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit_status(), Some(0));
    }

    /// Sends SIGTERM and waits until readiness fails.
    #[track_caller]
    pub fn begin_drain(&self) {
        self.signal(Signal::TERM);
        wait_until("the gateway is no longer ready", || {
            self.admin_get("/readyz").status == 503
        });
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        (self.process, self.proxy, self.admin) = self.setup.spawn();
    }

    /// Puts a valid policy in force.
    #[track_caller]
    pub fn reload(&self, policy: &str) {
        let reloads = || self.metric("keystile_policy_reloads_total", &["result=\"ok\""]);
        let before = reloads();
        self.setup.write("keystile.yaml", policy);
        self.signal(Signal::HUP);
        wait_until("the policy is reloaded", || reloads() > before);
    }

    pub fn take_stdout(&mut self) -> std::process::ChildStdout {
        self.process.0.stdout.take().unwrap()
    }

    pub fn stderr(&self) -> String {
        self.setup.read("stderr")
    }

    /// Every complete audit record so far.
    pub fn audit(&self) -> Vec<Value> {
        let log = self.setup.read("audit.jsonl");
        let lines = log.split_inclusive('\n').filter(|l| l.ends_with('\n'));
        lines.map(|l| serde_json::from_str(l).unwrap()).collect()
    }

    pub fn events(&self, event: &str) -> Vec<Value> {
        let records = self.audit().into_iter();
        records.filter(|record| record["event"] == event).collect()
    }

    /// Waits for the audit record of this kind with this index.
    #[track_caller]
    pub fn event(&self, event: &str, index: usize) -> Value {
        let what = format!("the audit log has `{event}` record {index}");
        wait_until(&what, || self.events(event).len() > index);
        self.events(event).swap_remove(index)
    }

    #[track_caller]
    pub fn admin_get(&self, path: &str) -> Reply {
        RawConnection::connect(self.admin).ask(&format!("GET {path}"), &self.admin.to_string())
    }

    /// The sum over the series of this name that have all these labels.
    pub fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        let metrics = self.admin_get("/metrics").text();
        (metrics.lines())
            .filter(|line| line.split(['{', ' ']).next() == Some(name))
            .filter(|line| labels.iter().all(|label| line.contains(label)))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }

    #[cfg(target_os = "linux")]
    pub fn peak_memory(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.0.id())).unwrap();
        let (_, rest) = status.split_once("VmHWM:").unwrap();
        let kib: usize = rest.split_whitespace().next().unwrap().parse().unwrap();
        kib * 1024
    }

    #[cfg(target_os = "linux")]
    pub fn open_descriptors(&self) -> usize {
        let folder = format!("/proc/{}/fd", self.process.0.id());
        fs::read_dir(folder).unwrap().count()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let stderr = self.stderr();
        if std::thread::panicking() {
            let tail: Vec<_> = stderr.lines().rev().take(12).collect();
            eprintln!(
                "the gateway's last words, newest first:\n{}",
                tail.join("\n")
            );
            return;
        }
        assert_lacks(&stderr, "panicked");
        assert_lacks(&stderr, SECRET_CORE);
        assert_lacks(&self.setup.read("audit.jsonl"), SECRET_CORE);
    }
}
