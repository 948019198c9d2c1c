//! Tests of which mirror settings reach the sandbox.

use std::fs;

use super::*;

const KNOWN_SECRET: &str = "heldvalue";

/// The files and variables for the sandbox, by name, and the warnings.
fn list_local_copy(
    files: &[(&str, &str)],
    variables: &[(&str, &str)],
) -> (BTreeMap<String, String>, Vec<String>) {
    let home = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let hosts = ["a.test", "*.b.test:8443", "http://plain.test:81"];
    let hosts = hosts.map(|host| HostPattern::parse(host).unwrap());
    let variables = variables.iter().map(|&(n, v)| (n.into(), v.into()));
    let holds = |text: &str| text.contains(KNOWN_SECRET);
    let found = MirrorSettings::collect(
        home.path().into(),
        variables.collect(),
        &hosts,
        &holds,
        &|_| false,
    );
    let files = found.additions.files.into_iter().map(|file| {
        let text = String::from_utf8(file.content).unwrap();
        (file.path.to_str().unwrap().to_owned(), text)
    });
    let all = files.chain(found.additions.variables).collect();
    (all, found.warnings)
}

/// The filtered file. Also asserts that a byte order mark and CRLF make no difference.
fn file_of(name: &str, text: &str) -> String {
    let (mut all, warnings) = list_local_copy(&[(name, text)], &[]);
    assert_eq!(warnings, [""; 0]);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(
        list_local_copy(&[(name, &windows)], &[]).0.get(name),
        all.get(name)
    );
    all.remove(name).unwrap_or_default()
}

fn address(url: &str) -> (Option<String>, usize) {
    let variables = [("YARN_REGISTRY", url), ("MY_TOKEN", "plainwords")];
    let (mut all, warnings) = list_local_copy(&[], &variables);
    (all.remove("YARN_REGISTRY"), warnings.len())
}

#[test]
fn the_usual_mirrors_pass_unchanged() {
    for url in [
        "https://a.test",
        "https://x.b.test:8443/",
        "http://plain.test:81/repository/maven2/",
        "https://a.test/artifactory/api/npm/npm-virtual/",
        "https://a.test/api/v4/projects/12345678/packages/pypi/simple",
        "https://a.test/MyOrg/_packaging/MyFeed%40Release/PyPI/simple/",
        "https://a.test/root/pypi/+simple/",
        "https://a.test/whl/rocm6.2.4",
        "https://a.test/my-project-123456/python-repo/simple/",
        "sparse+https://a.test/crates.io-index/",
    ] {
        assert_eq!(address(url), (Some(url.into()), 0), "{url}");
    }
}

#[test]
fn a_login_is_left_outside() {
    for login in [
        "token",
        "ci:pa,s'@s",
        "ci:${UNSET}",
        "ci:${MY_TOKEN}",
        KNOWN_SECRET,
    ] {
        let url = format!("https://{login}@a.test/simple");
        assert_eq!(address(&url), (Some("https://a.test/simple".into()), 0));
    }
}

#[test]
fn a_url_that_may_hold_a_token_stays_outside_with_a_warning() {
    for rest in [
        "/simple?token=x",
        "?x",
        "/simple#x",
        "/simple;key=x",
        "/Zk3pQ9vLm2XwB7aT/acme/simple/",
        "/ZkdpQevLmaXwBuaT/acme/",
        "/0123456789abcdef0123456789abcdef/",
        "/ab12-cd34-ef56-ab78/",
        "/%5Ak3pQ9vLm2XwB7aT/",
        "/xkcdqwrtzpbn/",
        "/t/word/channel",
        "/plainwords/simple",
        "/${MY_TOKEN}/simple",
        "/${UNSET}/simple",
        "/heldvalue/simple",
        "/a\nb=c",
    ] {
        let url = format!("https://a.test{rest}");
        assert_eq!(address(&url), (None, 1), "{url}");
    }
    assert_eq!(address("https://ci:password@a.test/password/"), (None, 1));
    for label in [
        "heldvalue",
        "PlainWords",
        "Zk3pQ9vLm2XwB7aT",
        "ci:password@password",
    ] {
        let url = format!("https://{label}.b.test:8443/");
        assert_eq!(address(&url), (None, 1), "{url}");
    }
}

#[test]
fn an_unlisted_origin_stays_outside_silently() {
    for url in [
        "https://other.test/",
        "http://a.test/",
        "https://a.test:8443/",
        "https://a.test@other.test/",
        "https://to/ken@a.test/",
        "file:///srv/mirror",
        "",
    ] {
        assert_eq!(address(url), (None, 0), "{url}");
    }
}

#[test]
fn npm_and_yarn_keep_their_registries_and_scopes() {
    let npmrc = "; registry=https://a.test/old\nregistry=https://a.test/first\n\
        registry = \"https://u:p@a.test/npm/\" \n@acme:registry=https://a.test/acme/ # ours\n\
        @other:registry=https://other.test/\n//a.test/npm/:_authToken=hunter2\n\
        [section]\nregistry=https://a.test/no\n";
    let kept = "@acme:registry=https://a.test/acme/\nregistry=https://a.test/npm/\n";
    assert_eq!(file_of(".npmrc", npmrc), kept);
    let overridden = "registry=https://a.test/\nregistry=https://other.test/\n";
    assert_eq!(file_of(".npmrc", overridden), "");

    let yarnrc = "# yarn lockfile v1\n\n\"@acme:registry\" \"https://a.test/\"\nemail a@b\n";
    let kept = "\"@acme:registry\" \"https://a.test/\"\n";
    assert_eq!(file_of(".yarnrc", yarnrc), kept);

    let yaml = "npmAuthToken: hunter2\nunsafeHttpWhitelist: [plain.test, a.test]\nnpmScopes:\n  \
        acme:\n    npmRegistryServer: ${UNSET:-https://a.test}\n    npmAuthToken: hunter2\n  \
        other: {npmRegistryServer: 'https://other.test'}\n";
    let kept = "\"unsafeHttpWhitelist\": [\"plain.test\"]\n\"npmScopes\":\n  \"acme\":\n    \
        \"npmRegistryServer\": \"https://a.test\"\n";
    assert_eq!(file_of(".yarnrc.yml", yaml), kept);
    assert_eq!(file_of(".yarnrc.yml", "# nothing\n"), "");
}

#[test]
fn bun_and_uv_keep_their_tables_less_the_logins() {
    let bunfig = "[install]\nregistry = { url = 'https://a.test/', token = 'hunter2' }\n\
        [install.scopes]\n'@acme' = 'https://u:p@a.test/acme/'\n";
    let kept = "[install.registry]\nurl = \"https://a.test/\"\n\n\
        [install.scopes]\n\"@acme\" = \"https://a.test/acme/\"\n";
    assert_eq!(file_of(".bunfig.toml", bunfig), kept);

    let uv = "[[index]]\nname = 'other'\nurl = 'https://other.test/'\n\
        [[index]]\nurl = 'https://u:p@a.test/simple'\ndefault = true\nauthenticate = 'always'\n";
    let kept = file_of(".config/uv/uv.toml", uv);
    let kept: serde_json::Value = toml::from_str(&kept).unwrap();
    let index = serde_json::json!({"url": "https://a.test/simple", "default": true});
    assert_eq!(kept, serde_json::json!({"index": [index]}));
}

#[test]
fn pip_keeps_lists_that_span_lines() {
    let text = "[global]\nIndex_URL: https://u:p@a.test/simple\nproxy = http://u:p@a.test\n\
        extra-index-url =\n    https://other.test/\n    # https://a.test/old\n\n    \
        http://plain.test:81/\ntrusted-host = plain.test other.test\n\
        [install]\n  find-links = https://a.test/wheels\n  user = true\n";
    let kept = "[global]\nextra-index-url = http://plain.test:81/\n\
        index-url = https://a.test/simple\ntrusted-host = plain.test\n\
        [install]\nfind-links = https://a.test/wheels\n";
    assert_eq!(file_of(".config/pip/pip.conf", text), kept);
}

#[test]
fn conda_keeps_the_order_of_its_channels() {
    let text = "channels:\n  - https://a.test/conda\n  - conda-forge\n  - t/word/private\n";
    let kept = "\"channels\": [\"https://a.test/conda\",\"conda-forge\"]\n";
    assert_eq!(file_of(".condarc", text), kept);
    assert_eq!(file_of(".condarc", "channels: [conda-forge]\n"), "");
}

#[test]
fn cargo_keeps_a_replacement_only_with_its_source() {
    let config = |host| {
        let text = format!(
            "[source.crates-io]\nreplace-with = 'corp'\n\
             [registries.corp]\nindex = 'sparse+https://{host}/index/'\ntoken = 'hunter2'\n"
        );
        file_of(".cargo/config.toml", &text)
    };
    let kept = "[registries.corp]\nindex = \"sparse+https://a.test/index/\"\n\n\
        [source.crates-io]\nreplace-with = \"corp\"\n";
    assert_eq!(config("a.test"), kept);
    assert_eq!(config("other.test"), "");
}

#[test]
fn go_keeps_its_fallbacks_and_private_patterns() {
    let text = "GOPROXY=https://other.test,u:p@a.test/go|direct\nGOPRIVATE=*.corp.test\nGOAUTH=x\n";
    let kept = "GOPRIVATE=*.corp.test\nGOPROXY=https://a.test/go|direct\n";
    assert_eq!(file_of(".config/go/env", text), kept);
    let unlisted = "GOPROXY=https://other.test,direct\nGOSUMDB=off\n";
    assert_eq!(file_of(".config/go/env", unlisted), "");
}

#[test]
fn maven_keeps_mirrors_and_repositories_but_no_servers() {
    let text = r#"<?xml version="1.0"?>
        <settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
          <servers><server><id>m</id><password>hunter2</password></server></servers>
          <mirrors>
            <mirror><id>m</id><mirrorOf>*</mirrorOf><url> https://u:p@a.test/m2 </url></mirror>
            <!-- <mirror><url>https://a.test/old</url></mirror> -->
            <mirror><id>o</id><mirrorOf>x</mirrorOf><url>https://other.test/</url></mirror>
          </mirrors>
          <profiles>
            <profile><id>sign</id><properties><passphrase>hunter2</passphrase></properties></profile>
            <profile><id>corp</id><repositories>
              <repository><id>r</id><url>https://a.test/r</url></repository>
            </repositories></profile>
          </profiles>
          <activeProfiles><activeProfile>sign</activeProfile><activeProfile>corp</activeProfile></activeProfiles>
        </settings>"#;
    let kept = "<settings><mirrors><mirror><id>m</id><url>https://a.test/m2</url>\
        <mirrorOf>*</mirrorOf></mirror></mirrors><profiles><profile><id>corp</id><activation/>\
        <repositories><repository><id>r</id><url>https://a.test/r</url></repository></repositories>\
        <pluginRepositories/></profile></profiles>\
        <activeProfiles><activeProfile>corp</activeProfile></activeProfiles></settings>\n";
    assert_eq!(file_of(".m2/settings.xml", text), kept);
}

#[test]
fn variables_stay_variables() {
    let (all, _) = list_local_copy(
        &[],
        &[
            ("npm_config_@acme:registry", "https://a.test/"),
            ("UV_INDEX", "corp=https://u:p=q@a.test/ https://other.test/"),
            (
                "CONDA_CHANNELS",
                "https://u:p,q@a.test/x,https://a.test/c,main",
            ),
            ("GOPROXY", "https://a.test,off"),
            ("GOSUMDB", "off"),
            ("NPM_CONFIG__AUTH", "https://a.test/"),
        ],
    );
    let all: Vec<_> = all.iter().map(|(n, v)| format!("{n}={v}")).collect();
    let expected = [
        "CONDA_CHANNELS=https://a.test/c,main",
        "GOPROXY=https://a.test,off",
        "GOSUMDB=off",
        "UV_INDEX=corp=https://a.test/",
        "npm_config_@acme:registry=https://a.test/",
    ];
    assert_eq!(all, expected);
}

#[test]
fn a_broken_file_is_named_but_not_quoted() {
    for name in [".bunfig.toml", ".condarc", ".m2/settings.xml"] {
        let (all, warnings) = list_local_copy(&[(name, "<a>[: 'hunter2\n: {")], &[]);
        assert!(all.is_empty());
        assert!(matches!(&*warnings, [line] if line.contains(name) && !line.contains("hunter2")));
    }
}
