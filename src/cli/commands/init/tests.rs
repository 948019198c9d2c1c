//! Tests of the drafts that `init` writes, and of the presets in them.

use clap::Parser;

use super::*;
use crate::cli::commands::check;
use crate::config::{AgentPreset, PRESETS};

fn passes_check(path: &Path) -> bool {
    #[derive(Parser)]
    struct CheckCli {
        #[command(flatten)]
        args: check::CheckArgs,
    }
    let line = ["check", "--policy", path.to_str().unwrap()];
    let outcome = check::run(CheckCli::parse_from(line).args);
    matches!(outcome.unwrap(), Outcome::Yes)
}

fn text_passes_check(text: &str) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    passes_check(file.path())
}

fn mirrors(name: &str) -> Vec<String> {
    vec![format!("{name}.test"), format!("http://{name}.test:8080")]
}

fn all_presets() -> Vec<String> {
    PRESETS.iter().map(|preset| preset.name.into()).collect()
}

#[test]
fn every_draft_passes_check() {
    let all = all_presets();
    for names in all.chunks(1).chain([&all[..], &[]]) {
        let found = StarterPolicy::new(names, mirrors).unwrap().text();
        assert!(text_passes_check(&found), "{found}");
        // These services need a region, so they are written as comments.
        let unfinished = found.matches("#   inject: { sigv4").count();
        let services = names.len().max(1) - unfinished;
        assert_eq!(found.matches("expect: allow").count(), services);
        let none = StarterPolicy::new(names, |_| Vec::new()).unwrap().text();
        assert!(text_passes_check(&none), "{none}");
    }
}

#[test]
fn every_agents_draft_passes_check() {
    let all: Vec<_> = AgentPreset::all()
        .map(|agent| agent.preset.to_owned())
        .collect();
    let with_services = [all.clone(), all_presets()].concat();
    for names in all.chunks(1).chain([&all[..], &with_services]) {
        let text = StarterPolicy::new(names, mirrors).unwrap().text();
        assert!(text.contains(&format!("preset: {}\n", names[0])), "{text}");
        assert!(text_passes_check(&text), "{text}");
    }
}

#[test]
fn a_file_is_replaced_only_by_force() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "mine").unwrap();
    let error = save(file.path(), "new", false).unwrap_err();
    assert!(error.to_string().contains("--force"));
    assert_eq!(fs::read(&file).unwrap(), b"mine");
    save(file.path(), "new", true).unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"new");
}

#[test]
fn the_example_policies_pass_check() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("policy-examples");
    let files = fs::read_dir(folder).unwrap().map(|f| f.unwrap().path());
    let files: Vec<_> = files.filter(|f| f.extension().unwrap() == "yaml").collect();
    assert!(files.len() >= 4);
    for file in files {
        assert!(fs::read_to_string(&file).unwrap().contains("\ntests:\n"));
        assert!(passes_check(&file), "{}", file.display());
    }
}

const ORDINARY_REQUESTS: &str = "
POST https://api.anthropic.com/v1/messages?beta=true
POST https://api.openai.com/v1/chat/completions
GET https://api.openai.com/v1/models
POST https://generativelanguage.googleapis.com/v1beta/models/m-2.5:streamGenerateContent?alt=sse
GET https://github.com/acme/app/info/refs?service=git-upload-pack
GET https://github.com/acme/app/releases/latest/download/app.tar.gz
GET https://codeload.github.com/acme/app/tar.gz/refs/heads/main
GET https://github-cloud.githubusercontent.com/alambic/media/1/ab?X-Amz-Signature=x
GET https://api.github.com/user/codespaces/c
HEAD https://huggingface.co/datasets/acme/set/resolve/refs%2Fpr%2F1/a/b.parquet
GET https://huggingface.co/api/models/acme/model/xet-read-token/main
GET https://cas-server.xethub.hf.co/v1/reconstructions/abc
GET https://us.aws.cdn.hf.co/xet-bridge-us/a/b?Signature=x
POST https://npm.test/-/npm/v1/security/advisories/bulk
POST https://npm.test/repository/npm/-/npm/v1/security/audits/quick
GET https://npm.test/artifactory/api/npm/all/@acme/auth/-/auth-1.0.0.tgz
GET https://go.test/lookup/example.com/app@v1.0.0
GET https://go.test/latest
GET https://debian.test/pool/main/g/gcc/g%2b%2b_12.deb";

/// Each hands out a credential, so it stays closed however far the user opens the service.
const CREDENTIALS: &str = "
POST https://api.anthropic.com/v1/organizations/api_keys
POST https://api.anthropic.com/v1/tunnels/t/reveal_token
POST https://api.openai.com/v1/webhook_endpoints/w/rotate_secret
GET https://api.github.com/user/codespaces/c?internal=true&refresh=true
POST https://slack.com/api/apps.auth.external.get
POST https://api.stripe.com/v2/billing/meter_event_session
GET https://pypi.test/service/rest/internal/current-user/user-token
POST https://api.openai.com/v1/realtime/client_secrets
POST https://api.openai.com/v1/organization/admin_api_keys
POST https://generativelanguage.googleapis.com/v1alpha/auth_tokens
GET https://api.github.com/repositories/1/secret-scanning/alerts
GET https://api.github.com/copilot_internal/v2/token
POST https://api.github.com/orgs/acme/actions/runners/registration-token
POST https://api.github.com/app/installations/1/access_tokens
POST https://github.com/login/oauth/access_token
GET https://huggingface.co/api/models/acme/model/xet-write-token/main
GET https://huggingface.co/api/spaces/acme/app/jwt
GET https://npm.test/-/npm/v1/tokens
GET https://npm.test/artifactory/api/npm/auth
GET https://pypi.test/artifactory/api/security/encryptedPassword
PUT https://crates.test/api/v1/me/tokens";

const WRITES: &str = "
POST https://api.github.com/graphql
GET https://github.com/acme/app.git/info/refs?service=git-receive-pack
GET https://github.com/acme/app.git/info/refs?service=git-upload-pack&service=git-receive-pack
POST https://github.com/acme/app.git/info/lfs/objects/batch
POST https://huggingface.co/api/models/acme/model/commit/main
POST https://cas-server.xethub.hf.co/v1/xorbs/default/abc
POST https://api.anthropic.com/v1/messages/batches";

#[test]
fn presets_allow_reads_and_keep_credentials_out() {
    for (requests, expect, extra) in [
        (ORDINARY_REQUESTS, "allow", ""),
        (WRITES, "deny", ""),
        (CREDENTIALS, "deny", "    also_allow: ANY /**\n"),
    ] {
        let draft = StarterPolicy::new(&all_presets(), mirrors).unwrap().text();
        let (policy, _) = draft.split_once("\ntests:\n").unwrap();
        let mut text = policy.replace("    preset:", &format!("{extra}    preset:")) + "tests:\n";
        for request in requests.trim().lines() {
            text += &format!("  - {{ request: {request:?}, expect: {expect} }}\n");
        }
        assert!(text_passes_check(&text), "{requests}");
    }
}
