//! Tests of the mount plan. `tests/e2e/test_run.py` tests the isolation itself.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use super::{GatewayFiles, Grants, Mount, MountPlan};

/// A home folder with the working folder `app` in it.
struct TestHome(tempfile::TempDir);

impl TestHome {
    fn with(files: &[&str]) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        fs::create_dir(home.path("app")).unwrap();
        for file in files.iter().map(|file| home.path(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, "").unwrap();
            fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).unwrap();
        }
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn link(&self, name: &str, target: &str) {
        symlink(self.path(target), self.path(name)).unwrap();
    }

    fn gateway_files(&self, secret: &[&str], fixed: &[&str]) -> GatewayFiles {
        let paths = |names: &[&str]| names.iter().map(|name| self.path(name)).collect();
        GatewayFiles {
            secret: paths(secret),
            read_only: paths(fixed),
            replaceable: Vec::new(),
        }
    }

    fn plan(&self, secret: &[&str], fixed: &[&str]) -> Result<MountPlan, String> {
        let grants = Grants {
            working: self.path("app"),
            home: Some(self.path("")),
            state_dir: self.path("state"),
            ..Grants::default()
        };
        MountPlan::new(&grants, &self.gateway_files(secret, fixed))
            .map_err(|error| format!("{error:#}"))
    }
}

#[test]
fn two_secrets_leave_their_folder_and_its_other_files_stay() {
    let home = TestHome::with(&["app/a/b/one", "app/a/b/two", "app/a/b/notes"]);
    let plan = (home.plan(&["app/a/b/one", "app/a/b/two", "app/a/b/later"], &[])).unwrap();
    let mount = |name| plan.mounts.get(&home.path(name));
    assert!(plan.pins.contains(&home.path("app/a")));
    assert_eq!(mount("app/a/b"), Some(&Mount::ReadOnlyTmpfs));
    assert_eq!(mount("app/a/b/notes"), Some(&Mount::ReadWrite));
    assert_eq!([mount("app/a/b/one"), mount("app/a/b/two")], [None, None]);
}

#[test]
fn what_cannot_be_protected_is_refused() {
    let home = TestHome::with(&["policy"]);
    home.link("app/policy", "policy");
    let refusal = |secret, fixed| home.plan(secret, fixed).err().unwrap();
    assert!(refusal(&[], &["app/policy"]).contains("could point the link"));
    assert!(refusal(&["app/key"], &[]).contains("does not exist yet"));
    assert!(refusal(&[], &["app/keys.json"]).contains("does not exist yet"));
    assert!(refusal(&["app"], &[]).contains("is to be given"));
}

#[test]
fn a_file_that_a_reload_brings_is_exposed_only_if_the_command_can_get_at_it() {
    let home = TestHome::with(&["app/policy", "app/old", "app/new", "outside"]);
    let plan = home.plan(&["app/old"], &["app/policy"]).unwrap();
    let exposes = |secret, fixed| {
        plan.first_exposed(&home.gateway_files(secret, fixed))
            .is_some()
    };
    assert!(!exposes(
        &["app/old", "outside"],
        &["app/policy", "outside"]
    ));
    assert!(exposes(&["app/new"], &[]) && exposes(&[], &["app/new"]));
}

#[test]
fn links_that_a_command_could_have_made_mount_nothing() {
    let home = TestHome::with(&["private/bin/tool", "app/bin/own"]);
    home.link("app/bin/tool", "private/bin/tool");
    home.link("app/tools", "private/bin");
    let mut plan = home.plan(&[], &[]).unwrap();
    plan.mount_tools(&[home.path("app/bin"), home.path("app/tools"), home.path("")]);
    assert!(!plan.is_visible(&home.path("private/bin/tool")));
}
