//! The text of a first policy.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::config::{AgentPreset, PRESETS, Preset, preset};

const HEADER: &str = "\
# What sandboxes may reach through Keystile. Whatever this file does not allow is refused.
# `keystile check` runs the tests below; `keystile explain GET URL` shows any verdict.
version: 1
";

const EXAMPLE: &str = "  # To use a built-in service instead, see `keystile init --help`.
  example:
    hosts: [api.example.com]
    secret: example
    inject: bearer # or { header: X-Api-Key }, { basic: USER }, { query: key }
    placeholder: { env: EXAMPLE_API_KEY } # what the sandbox gets in the key's place
    allow: # * stays within a path segment; ** spans segments
      - GET /v1/**
      - POST /v1/projects/*/comments
    deny: # beats allow, whatever the order
      - name: no-billing
        request: ANY /v1/billing/**
        message: Billing is closed to agents.
";

/// For each preset, a request that it allows and one that it does not, on its first host.
#[rustfmt::skip]
const SAMPLES: &[(&str, &str, &str)] = &[
    ("anthropic", "POST /v1/messages", "POST /v1/files"),
    ("openai", "POST /v1/responses", "POST /v1/files"),
    ("gemini", "GET /v1beta/models", "POST /upload/v1beta/files"),
    ("gemini-interactions", "GET /v1beta/models", "POST /upload/v1beta/files"),
    ("github-api", "GET /repos/acme/app/issues", "DELETE /repos/acme/app"),
    ("github-graphql", "POST /graphql?query=%7Bviewer%7Blogin%7D%7D", "POST /graphql?query=mutation%7BaddStar%7D"),
    ("github-git", "POST /acme/app.git/git-upload-pack", "POST /acme/app.git/git-receive-pack"),
    ("github-downloads", "GET /acme/app/main/README.md", "PUT /acme/app/main/README.md"),
    ("huggingface", "GET /acme/model/resolve/main/config.json", "POST /api/repos/create"),
    ("huggingface-downloads", "GET /repos/ab/cd/model.bin", "PUT /repos/ab/cd/model.bin"),
    ("google-cloud", "GET /storage/v1/b/acme/o", "POST /upload/storage/v1/b/acme/o"),
    ("slack", "POST /api/conversations.history", "POST /api/chat.postMessage"),
    ("stripe", "GET /v1/customers", "POST /v1/refunds"),
    ("pypi", "GET /simple/requests/", "POST /legacy/"),
    ("npm", "GET /@acme%2fwidgets", "PUT /@acme%2fwidgets"),
    ("crates", "GET /se/rd/serde", "PUT /api/v1/crates/new"),
    ("go", "GET /example.com/app/@v/list", "PUT /example.com/app/@v/v1.0.0.zip"),
    ("debian", "GET /debian/dists/stable/InRelease", "PUT /debian/pool/main/a/app.deb"),
    ("container-registry", "GET /v2/acme/app/manifests/latest", "PUT /v2/acme/app/manifests/latest"),
];

/// Presets that need a region: the preset's name, a sample host, and the SigV4 service name.
const AWS: [(&str, &str, &str); 2] = [
    ("aws-s3", "BUCKET.s3.eu-west-1.amazonaws.com", "s3"),
    (
        "bedrock",
        "bedrock-runtime.eu-west-1.amazonaws.com",
        "bedrock",
    ),
];

#[derive(Default)]
pub struct StarterPolicy {
    /// Maps each secret's name to its variable.
    secrets: BTreeMap<&'static str, String>,
    /// The secrets come from the store, and not from their variables.
    pub keys_are_stored: bool,
    services: Vec<String>,
    /// Services that lack hosts, as comments.
    unfinished: Vec<String>,
    tests: Vec<String>,
    /// What the user should review or fill in.
    pub notes: Vec<String>,
    /// The program name of each agent whose preset is in the draft.
    pub programs: Vec<String>,
}

impl StarterPolicy {
    /// `find_hosts` is called for each preset that lists no hosts.
    pub fn new(names: &[String], find_hosts: impl Fn(&str) -> Vec<String>) -> anyhow::Result<Self> {
        let mut draft = Self::default();
        if names.is_empty() {
            draft.add_example();
        }
        let mut names = names.to_vec();
        for agent in AgentPreset::all() {
            if names.iter().any(|name| name == agent.preset) {
                draft.add_agent(&agent)?;
                if !agent.vendors.iter().any(|vendor| names.contains(vendor)) {
                    names.extend(draft.choose_vendors(&agent)?);
                }
            }
        }
        for preset in (PRESETS.iter()).filter(|preset| names.iter().any(|n| n == preset.name)) {
            let block = preset.block()?;
            match first_string(&block, "/hosts") {
                Some(host) => draft.add_api(preset, host, first_string(&block, "/placeholder/env")),
                None if AWS.iter().any(|row| row.0 == preset.name) => draft.add_aws(preset),
                None => draft.add_registry(preset, &find_hosts(preset.name)),
            }
        }
        draft.add_test("GET /", "unlisted.example", "deny");
        Ok(draft)
    }

    pub fn text(&self) -> String {
        let mut text = HEADER.to_owned();
        if !self.secrets.is_empty() {
            text += "\n# Where the gateway finds each key: `env`, `file` or `vault`. ";
            text += "Never the key itself.\n";
            text += "# With `{ stored: true }`, `keystile secret set NAME` keeps it.\nsecrets:\n";
            for (name, variable) in &self.secrets {
                text += &match self.keys_are_stored {
                    true => format!("  {name}: {{ stored: true }}\n"),
                    false => format!("  {name}: {{ env: {variable} }}\n"),
                };
            }
        }
        text += "\n# A secret goes only to the hosts of a service that names it.\n";
        text += "# Beside `preset`, `also_allow` adds rules and `allow` replaces the preset's.\n";
        if self.services.is_empty() {
            text += "# ";
        }
        text += "services:\n";
        text += &[&self.services[..], &self.unfinished].concat().join("\n");
        text + "\ntests:\n" + &self.tests.concat()
    }

    /// The variables that the gateway reads its secrets from.
    pub fn variables(&self) -> impl Iterator<Item = &String> {
        self.secrets.values().filter(|_| !self.keys_are_stored)
    }

    /// The secrets that `keystile secret set` must be given.
    pub fn stored_names(&self) -> impl Iterator<Item = &&'static str> {
        self.secrets.keys().filter(|_| self.keys_are_stored)
    }

    fn add_example(&mut self) {
        self.secrets.insert("example", "EXAMPLE_API_KEY".into());
        self.services.push(EXAMPLE.into());
        self.add_test("GET /v1/projects", "api.example.com", "allow");
        self.add_test("GET /v1/billing/cards", "api.example.com", "deny");
        (self.notes).push("example: put your API's host and paths in its place.".into());
    }

    fn add_agent(&mut self, agent: &AgentPreset) -> anyhow::Result<()> {
        let mut service = service_header(preset(agent.preset)?, "");
        if let Some(variable) = &agent.variable {
            let name = agent.api.unwrap_or(agent.preset);
            self.secrets.insert(name, variable.clone());
            service += &format!("    secret: {name}\n");
        }
        self.services.push(service);
        if let Some(api) = agent.api.map(preset).transpose()?
            && let Some(host) = first_string(&api.block()?, "/hosts")
        {
            self.add_samples(api, host);
        }
        self.programs.extend(agent.programs.first().cloned());
        Ok(())
    }

    /// The agent's vendors whose key variable is set, or all of them if none is.
    fn choose_vendors(&mut self, agent: &AgentPreset) -> anyhow::Result<Vec<String>> {
        let mut found = Vec::new();
        for name in &agent.vendors {
            let vendor = preset(name)?;
            let block = vendor.block()?;
            let names = block.pointer("/placeholder/env").unwrap_or(&Value::Null);
            let names = (names.as_array()).map_or(std::slice::from_ref(names), Vec::as_slice);
            let is_set = |name: &&str| std::env::var_os(name).is_some_and(|key| !key.is_empty());
            if let Some(variable) = names.iter().filter_map(Value::as_str).find(is_set) {
                self.secrets.insert(vendor.name, variable.into());
                found.push(name.clone());
            }
        }
        Ok(match found.is_empty() {
            true => agent.vendors.clone(),
            false => found,
        })
    }

    fn add_api(&mut self, preset: &Preset, host: &str, variable: Option<&str>) {
        let mut service = service_header(preset, "");
        if let Some(variable) = variable {
            // One vendor's presets share a secret.
            let vendor = preset.name.split('-').next().unwrap_or(preset.name);
            self.secrets.entry(vendor).or_insert(variable.into());
            service += &format!("    secret: {vendor}\n");
        }
        self.services.push(service);
        self.add_samples(preset, host);
    }

    fn add_aws(&mut self, preset: &Preset) {
        for (name, host, service) in AWS.iter().filter(|row| row.0 == preset.name) {
            let mut text = service_header(preset, "# ");
            text += &format!("  #   hosts: [{host}]\n");
            text +=
                "  #   secret: aws # { aws: { access_key_id: NAME, secret_access_key: NAME } }\n";
            text += &format!(
                "  #   inject: {{ sigv4: {{ service: {service}, region: eu-west-1 }} }}\n"
            );
            self.unfinished.push(text);
            self.notes.push(format!(
                "{name}: uncomment the service, put in your region, and add the secret `aws`."
            ));
        }
    }

    fn add_registry(&mut self, preset: &Preset, hosts: &[String]) {
        let name = preset.name;
        let Some(host) = hosts.first() else {
            let hosts = format!("  #   hosts: [{name}.corp.example] # index and download hosts\n");
            self.unfinished.push(service_header(preset, "# ") + &hosts);
            return self.notes.push(format!(
                "{name}: found no registry in this machine's settings. \
                 Uncomment the service and fill in `hosts`."
            ));
        };
        let mut service = service_header(preset, "");
        service += &format!("    hosts: {} # from your toolchain\n", Value::from(hosts));
        service += "    # A mirror on a private network also needs its range:\n";
        service += "    # upstream: { networks: [10.0.0.0/8] }\n";
        self.services.push(service);
        self.add_samples(preset, host);
        let hosts = hosts.join(", ");
        (self.notes).push(format!("{name}: took {hosts} from your toolchain."));
    }

    fn add_samples(&mut self, preset: &Preset, host: &str) {
        if let Some((_, allowed, refused)) = SAMPLES.iter().find(|row| row.0 == preset.name) {
            self.add_test(allowed, host, "allow");
            self.add_test(refused, host, "deny");
        }
    }

    fn add_test(&mut self, request: &str, host: &str, expect: &str) {
        let scheme = if host.contains("://") { "" } else { "https://" };
        let request = Value::from(request.replacen(' ', &format!(" {scheme}{host}"), 1));
        (self.tests).push(format!("  - {{ request: {request}, expect: {expect} }}\n"));
    }
}

/// The comment on a preset's first line.
pub fn summary(preset: &Preset) -> &'static str {
    let line = preset.yaml.lines().next().unwrap_or_default();
    line.trim_start_matches(['#', ' '])
}

fn service_header(preset: &Preset, comment: &str) -> String {
    let (name, summary) = (preset.name, summary(preset));
    format!("  # {summary}\n  {comment}{name}:\n  {comment}  preset: {name}\n")
}

/// The string at `pointer`, or the first item if the value is a list.
fn first_string<'a>(block: &'a Value, pointer: &str) -> Option<&'a str> {
    let value = block.pointer(pointer)?;
    value.get(0).unwrap_or(value).as_str()
}
