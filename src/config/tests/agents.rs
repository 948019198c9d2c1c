//! Agent presets and the `run` block.

use super::*;
use crate::config::preset_catalog::AGENT_PRESETS;

const KEY: &str = "secrets: { k: { env: K } }\n";

#[test]
fn every_agent_preset_loads_without_a_warning_and_keeps_a_home() {
    assert_eq!(AgentPreset::all().count(), AGENT_PRESETS.len());
    for agent in AgentPreset::all() {
        let name = agent.preset;
        assert!(preset(name).unwrap().yaml.starts_with("# "), "{name}");
        assert!(!agent.programs.is_empty(), "{name}");
        let named = match agent.variable {
            Some(_) => format!("{KEY}services: {{ x: {{ preset: {name}, secret: k }} }}"),
            None => format!("services: {{ x: {{ preset: {name} }} }}"),
        };
        for config in [load(&named), load_with("", &[name]).unwrap()] {
            assert!(config.warnings.is_empty(), "{name}: {:?}", config.warnings);
            assert_eq!(config.run.home.as_deref(), Some(PROJECT_HOME));
        }
        let config = load(&named);
        let services = config.policy.services();
        let keyed = services.iter().filter(|s| s.credential.is_some());
        let keyed: Vec<_> = keyed.map(|service| &*service.name).collect();
        assert_eq!(keyed, Vec::from_iter(agent.variable.map(|_| "x")), "{name}");
    }
    let all: Vec<_> = all_presets()
        .take(AGENT_PRESETS.len() + 3)
        .map(|p| p.name)
        .collect();
    assert!(load_with("", &all).is_ok());
}

#[test]
fn a_preset_without_a_key_takes_no_secret() {
    for name in ["claude-code-login", "codex-login", "opencode"] {
        let policy = format!("{KEY}services: {{ x: {{ preset: {name}, secret: k }} }}");
        assert!(error(&policy).contains("takes no `secret`"), "{name}");
    }
}

#[test]
fn a_role_has_the_presets_other_services_which_are_reached_alike() {
    let config = load(&format!(
        "{KEY}services:
  x: {{ preset: claude-code, secret: k, upstream: {{ address: 'a.test:1' }}, leak_guard: refuse }}
  own: {{ hosts: platform.claude.com, allow: GET /** }}
roles: {{ with: {{ services: [x] }}, both: {{ services: [x, own] }}, without: {{ services: [own] }} }}"
    ));
    assert!(config.warnings.is_empty(), "{:?}", config.warnings);
    let hello = "https://platform.claude.com/v1/oauth/hello";
    let dry_run = DryRun::parse("GET", hello, Default::default(), Vec::new()).unwrap();
    let service = |role| {
        let sandbox =
            DryRunSandbox::new(&config.policy, Some(role), Default::default(), &[]).unwrap();
        let decision = dry_run.judge(&config.policy, &sandbox).0.unwrap();
        let permit = decision.permit();
        permit.service().unwrap().clone()
    };
    let brought = service("with");
    assert_eq!(&*brought.name, "x.platform");
    assert!(brought.upstream.address.is_some() && brought.leak_guard.is_some());
    assert_eq!(&*service("both").name, "own");
    let agents = ["with", "without"].map(|role| config.agents_of(role).count());
    assert_eq!(agents, [1, 0]);
}

#[test]
fn the_run_block_gives_absolute_paths_and_ports() {
    let run = load(
        "run: { home: work, read: ~/.config/tool, write: [./out/], env: [A, B=c=d], \
         publish: [5173, '8080:80'], nested: true }",
    )
    .run;
    assert_eq!(run.home.as_deref(), Some("work"));
    assert_eq!(run.read, [dirs::home_dir().unwrap().join(".config/tool")]);
    assert!(run.write[0].is_absolute() && run.write[0].ends_with("out"));
    assert_eq!(run.env, ["A", "B=c=d"]);
    let ports: Vec<_> = run.publish.iter().map(|p| (p.host_port, p.port)).collect();
    assert_eq!(ports, [(5173, 5173), (8080, 80)]);
    assert!(run.nested);
    assert_eq!(load("run:").run, RunSettings::default());
    assert_eq!(load("run: { publish: 80 }").run.publish.len(), 1);
    let without = load_with("run: { home: false }", &["codex"]).unwrap();
    assert_eq!(without.run.home, None);
}

#[test]
fn mistakes_in_the_run_block() {
    for (keys, words) in [
        ("home: ..", "a home's name"),
        ("home: a/b", "a home's name"),
        ("home: true", "write `project`"),
        ("read: ~other/x", "only `~/`"),
        ("write: $HOME", "only `~/`"),
        ("env: $A", "name of a variable"),
        ("publish: 0", "from 1 to 65535"),
        ("publish: '0.0.0.0:80:80'", "HOST_PORT:PORT"),
        ("publish: [80, '80:81']", "earlier entry"),
        ("ports: 80", "unknown key"),
    ] {
        let error = error(&format!("run: {{ {keys} }}"));
        assert!(error.contains(words), "{keys}: {error}");
    }
}
