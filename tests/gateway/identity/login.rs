//! Issued tokens, static tokens and networks.

use super::*;

const TWO_ROLES: &str = "coder: { services: [api] }\nreader: { services: [other] }";

#[test]
fn a_bare_connect_is_challenged_and_may_retry_on_the_same_socket() {
    let origin = Origin::ok();
    let gateway = setup(&origin, TWO_ROLES).start();
    let token = create(&gateway, "--role coder --name job-1");

    let mut raw = gateway.raw();
    let challenge = connect(&mut raw, "a.test", None);
    challenge.assert_refused(407, "unauthenticated");
    assert!(challenge.header("proxy-authenticate")[0].starts_with("Basic "));
    assert_eq!(challenge.header("content-length").len(), 1);
    connect(&mut raw, "a.test", Some(&token)).assert_ok();
    let mut raw = raw.tls(gateway.trust(), "a.test").unwrap();
    raw.ask("GET /", "a.test").assert_ok();

    assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
    let record = gateway.events("request").pop().unwrap();
    assert_fields(&record, json!({ "sandbox": "job-1", "role": "coder" }));
    assert_eq!(
        record["sandbox_id"],
        gateway.event("sandbox", 0)["sandbox_id"]
    );
}

#[test]
fn a_wrong_token_is_recorded_and_reaches_nothing() {
    let origin = Origin::ok();
    let gateway = setup(&origin, TWO_ROLES).start();
    let [token, other] = [(); 2].map(|()| create(&gateway, "--role coder"));
    let spliced = format!("{}{}", token.get(..21).unwrap(), other.get(21..).unwrap());
    let wrong = [
        &spliced,
        &format!("{token}0"),
        &admin_token(&gateway),
        SECRET,
        "a.b.c",
    ];

    for (index, password) in wrong.into_iter().enumerate() {
        assert_login_refused(&gateway, Some(password), "unknown, expired or revoked");
        let expected = json!({ "code": "unauthenticated", "host": "a.test", "sandbox": null });
        assert_fields(&gateway.event("request", index), expected);
    }
    assert_eq!(
        (origin.connections(), gateway.setup.dns.queries()),
        (0, vec![])
    );
}

#[test]
fn a_sandbox_has_only_its_own_role() {
    let origin = Origin::ok();
    let gateway = setup(&origin, TWO_ROLES).start();
    let token = create(&gateway, "--role reader");
    let get = |host| enter(&gateway, host, Some(&token)).ask("GET /", host);
    get("c.test").assert_ok();
    get("a.test").assert_refused(403, "no_rule");
}

#[test]
fn a_token_survives_a_restart_and_is_written_nowhere() {
    let origin = Origin::ok();
    let mut gateway = setup(&origin, TWO_ROLES).start();
    let token = create(&gateway, "--role coder");
    let before = visit(&gateway, Some(&token));
    let mut written = gateway.stderr();
    gateway.restart();

    assert_eq!(
        visit(&gateway, Some(&token))["sandbox_id"],
        before["sandbox_id"]
    );
    for file in std::fs::read_dir(gateway.setup.path("state")).unwrap() {
        written += &text(&std::fs::read(file.unwrap().path()).unwrap_or_default());
    }
    assert_has(&written, &string(&before["sandbox_id"]));
    written += &gateway.setup.read("audit.jsonl");
    assert_lacks(&written, token.rsplit('_').next().unwrap());
}

#[test]
fn a_wrong_password_never_falls_back_to_the_network() {
    let origin = Origin::ok();
    let roles = "coder: { services: [api], identify: [{ network: 127.0.0.0/8 }] }\n\
                 reader: { services: [other] }";
    let gateway = setup(&origin, roles).start();

    assert_eq!(visit(&gateway, None)["sandbox"], "coder:network:127.0.0.1");
    assert_login_refused(&gateway, Some("wrong"), "unknown");
    let unreadable = "Proxy-Authorization: Basic !\r\n\r\n";
    let mut raw = gateway.raw();
    raw.send(format!(
        "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\n{unreadable}"
    ));
    raw.reply().assert_refused(407, "unauthenticated");

    let same_role = create(&gateway, "--role coder --name own");
    assert_eq!(visit(&gateway, Some(&same_role))["sandbox"], "own");
    assert_login_refused(
        &gateway,
        Some(&create(&gateway, "--role reader")),
        "two roles",
    );
}

#[test]
fn a_client_that_matches_two_roles_is_refused() {
    let origin = Origin::ok();
    let roles = |first: &str, second: &str| {
        format!(
            "coder: {{ services: [api], identify: [{{ {first} }}] }}\n\
             reader: {{ services: [other], identify: [{{ {second} }}] }}"
        )
    };
    let gateway = setup(
        &origin,
        &roles("network: 127.0.0.0/8", "network: 127.0.0.0/24"),
    )
    .start();
    assert_login_refused(&gateway, None, "two roles");

    let twins = policy(&origin, &roles("token: login", "token: twin"));
    gateway.reload(&twins.replace("secrets:\n", "secrets:\n  twin: { file: login }\n"));
    assert_login_refused(&gateway, Some(STATIC_TOKEN), "two roles");
}

#[test]
fn create_prints_the_whole_environment() {
    let origin = Origin::ok();
    let gateway = setup(&origin, TWO_ROLES).start();
    let variables = |flags| -> Value {
        let printed = command(
            &gateway,
            &format!("sandbox create --format json {flags}"),
            0,
        );
        serde_json::from_str(&printed).unwrap()
    };

    let coder = variables("--role coder");
    let url = string(&coder["HTTPS_PROXY"]);
    let (token, address) = (url.strip_prefix("http://sandbox:").unwrap().split_once('@')).unwrap();
    assert_eq!(address, gateway.proxy.to_string());
    visit(&gateway, Some(token));
    assert!(coder["API_KEY"].is_string() && coder["API_KEY"] != SECRET);

    let reader = variables("--role reader --advertise gateway:3128 --bundle-path /ca/bundle.pem");
    assert!(string(&reader["HTTPS_PROXY"]).ends_with("@gateway:3128"));
    assert_fields(
        &reader,
        json!({ "API_KEY": null, "SSL_CERT_FILE": "/ca/bundle.pem" }),
    );
}

#[test]
fn create_says_what_is_wrong_and_makes_nothing() {
    let origin = Origin::ok();
    let roles = "ci: { services: [api, other], params: [repo], lifetime: 1h }";
    let gateway = setup(&origin, roles).start();
    let first = report(
        &gateway,
        "sandbox create --role ci --param repo=a --name job --ttl 9h",
    );
    let time = |name| humantime::parse_rfc3339(&string(&first[name])).unwrap();
    let life = time("expires_at")
        .duration_since(time("created_at"))
        .unwrap();
    assert_eq!(life.as_secs(), 3600);

    for (flags, status, why) in [
        ("--role cii", 2, "no role `cii`; there is ci"),
        ("--role ci", 2, "needs the parameter `repo`"),
        ("--role ci --param repo=*", 2, "may hold only"),
        ("--role ci --param repo", 2, "NAME=VALUE"),
        ("--role ci --param repo=a --param repo=b", 2, "twice"),
        ("--role ci --param repo=a --ttl 0s", 2, "above zero"),
        (
            "--role ci --param repo=a --name ci:token:login",
            2,
            "a name is",
        ),
        (
            "--role ci --param repo=a --format shell --bundle-path ca.pem",
            2,
            "absolute",
        ),
        (
            "--role ci --param repo=a --name job",
            1,
            "already called `job`",
        ),
    ] {
        assert_has(
            &command(&gateway, &format!("sandbox create {flags}"), status),
            why,
        );
    }
    assert_eq!(
        report(&gateway, "sandbox list").as_array().unwrap().len(),
        1
    );
    assert_has(&command(&gateway, "sandbox list", 0), "repo=a");
}
