//! Tests of the variables and their formats.

use std::collections::HashMap;
use std::process::Command;

use super::*;

fn placeholder(name: &str, value: &str) -> Placeholder {
    Placeholder {
        env: vec![name.into()],
        value: value.into(),
    }
}

fn list(url: &str, bundle: &str, with: &[Placeholder]) -> anyhow::Result<HashMap<String, String>> {
    let all = variables(&url.parse()?, &[], Path::new(bundle), with)?;
    Ok(all.into_iter().collect())
}

#[test]
fn clients_that_ignore_the_usual_variables_get_their_own() {
    let all = list("gateway:3128", "/ca/all.pem", &[]).unwrap();
    assert_eq!(
        [&all["HTTPS_PROXY"], &all["http_proxy"]],
        ["http://gateway:3128"; 2]
    );
    assert_eq!([&all["no_proxy"], &all["NODE_USE_ENV_PROXY"]], ["", "1"]);
    assert_eq!(all["REQUESTS_CA_BUNDLE"], "/ca/all.pem");
    let java = &all["JAVA_TOOL_OPTIONS"];
    assert!(java.starts_with("-Dhttps.proxyHost=gateway -Dhttps.proxyPort=3128 "));
    assert!(java.contains(" -Djavax.net.ssl.trustStore=/ca/ca-bundle.jks "));
    assert!(list("gateway:3128", "all.pem", &[]).is_err());
}

#[test]
fn a_login_and_an_odd_path_reach_the_jvm_whole() {
    let all = list("http://box:p%40ss@[::1]:8080/", "/a \"b/all.pem", &[]).unwrap();
    assert_eq!(all["https_proxy"], "http://box:p%40ss@[::1]:8080");
    let java = &all["JAVA_TOOL_OPTIONS"];
    assert!(java.contains(" -Dhttps.proxyPassword=p@ss "));
    assert!(java.contains(r#" "-Djavax.net.ssl.trustStore=/a "'"'"b/ca-bundle.jks" "#));
}

#[test]
fn placeholders_may_share_a_variable_but_not_take_ours() {
    let shared = [placeholder("KEY", "first"), placeholder("KEY", "second")];
    assert_eq!(list("g:1", "/b", &shared).unwrap()["KEY"], "first");
    assert!(list("g:1", "/b", &[placeholder("no_proxy", "*")]).is_err());
}

#[test]
fn the_proxy_url_is_one_that_a_client_can_dial() {
    let of = |listen: &str| ProxyUrl::from_listener(listen.parse().unwrap()).map(|u| u.to_string());
    assert_eq!(of("0.0.0.0:3128").unwrap(), "http://127.0.0.1:3128");
    assert_eq!(of("[::]:3128").unwrap(), "http://[::1]:3128");
    assert!(of("127.0.0.1:0").is_err());
    let bare: ProxyUrl = "http://g".parse().unwrap();
    assert_eq!(bare.to_string(), "http://g:80");
    for bad in [
        "",
        "socks5://g:1",
        "g:99999",
        "g:x",
        "g:1/path",
        ":1",
        "a b:1",
    ] {
        assert!(bad.parse::<ProxyUrl>().is_err(), "{bad}");
    }
}

#[test]
fn each_format_gives_an_odd_value_back() {
    let odd = r#"it's $(echo "x") `y` \ #"#;
    let render =
        |format: EnvFormat, name: &str, value: &str| format.render(&[(name.into(), value.into())]);
    let script = render(EnvFormat::Shell, "A", odd).unwrap() + r#"printf %s "$A""#;
    let shell = Command::new("sh").args(["-c", &script]).output().unwrap();
    assert_eq!(shell.stdout, odd.as_bytes());
    assert_eq!(
        render(EnvFormat::Docker, "A", odd).unwrap(),
        format!("A={odd}\n")
    );
    let json = render(EnvFormat::Json, "A", odd).unwrap();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["A"],
        odd
    );
    assert!(render(EnvFormat::Docker, "A", "x\nB=y").is_err());
    assert!(render(EnvFormat::Shell, "A;b", "x").is_err());
}
