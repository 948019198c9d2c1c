//! A model's vendor is no relay, a stranger's key reaches no preset's origin, and credentials in
//! ordinary responses do not reach the sandbox.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::support::*;

const JSON: (&str, &str) = ("content-type", "application/json");
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

fn echo() -> Origin {
    Origin::start(Http::H1, |mut call| {
        let body = call.body.rest();
        call.reply(200, &[], body);
    })
}

fn send(gateway: &Gateway, path: &str, body: &Value) -> Reply {
    let request = post(path, &body.to_string()).header(JSON.0, JSON.1);
    gateway.client("a.test", Http::H1).send(request)
}

fn image_at(url: &str) -> Value {
    let image = json!({ "type": "image", "source": { "type": "url", "url": url } });
    json!({ "model": "m", "messages": [{ "role": "user", "content": [image] }] })
}

#[test]
fn no_model_preset_has_its_vendor_contact_an_unlisted_host() {
    let tools = |tool| json!({ "tools": [tool] });
    let mcp = json!({ "mcp_servers": [{ "type": "url", "url": "https://b.test/mcp" }] });
    let file = |uri| json!({ "contents": [{ "parts": [{ "fileData": { "fileUri": uri } }] }] });
    let s3 = json!({ "image": { "source": { "s3Location": { "uri": "s3://theirs/x" } } } });
    let vertex = "/v1/projects/p/locations/global/publishers";
    let cases = [
        ("anthropic", "/v1/messages".into(), mcp.clone()),
        (
            "anthropic",
            "/v1/messages".into(),
            tools(json!({ "type": "web_fetch_20250910" })),
        ),
        (
            "anthropic",
            "/v1/messages/count_tokens".into(),
            image_at("https://b.test/x"),
        ),
        ("claude-code", "/v1/messages?beta=true".into(), mcp.clone()),
        (
            "openai",
            "/v1/responses".into(),
            tools(json!({ "type": "web_search" })),
        ),
        (
            "openai",
            "/v1/moderations".into(),
            json!({ "input": [{ "image_url": { "url": "https://b.test" } }] }),
        ),
        (
            "codex",
            "/v1/responses".into(),
            tools(json!({ "type": "mcp", "server_url": "https://b.test" })),
        ),
        (
            "gemini",
            "/v1beta/models/m:generateContent".into(),
            tools(json!({ "urlContext": {} })),
        ),
        (
            "gemini-cli",
            "/v1beta/models/m:countTokens".into(),
            file("https://b.test/x"),
        ),
        (
            "google-cloud",
            format!("{vertex}/google/models/m:generateContent"),
            file("gs://theirs/x"),
        ),
        (
            "google-cloud",
            format!("{vertex}/anthropic/models/m:rawPredict"),
            mcp,
        ),
        (
            "bedrock",
            "/model/m/converse".into(),
            json!({ "messages": [{ "content": [s3] }] }),
        ),
    ];
    let origin = echo();
    for (preset, path, call) in &cases {
        let gateway = Gateway::start(&api(origin.address, &format!("preset: {preset}")));
        let reply = send(&gateway, path, call);
        assert_has(
            &reply.assert_refused(403, "denied").text(),
            "`vendor_fetch`",
        );
        let plain = json!({ "system": "see https://b.test/x" });
        assert_eq!(
            send(&gateway, path, &plain).assert_ok().text(),
            plain.to_string()
        );
        assert_eq!(gateway.event("request", 0)["rule"], "api.vendor_fetch");
    }
    assert_eq!(origin.seen().len(), cases.len());
}

#[test]
fn vendor_fetch_opens_the_hosts_that_it_lists_unless_they_are_blocked() {
    let origin = echo();
    let policy = |hosts| {
        api(
            origin.address,
            &format!("preset: anthropic\nvendor_fetch: {hosts}"),
        )
    };
    let gateway = Gateway::start(&(policy("[b.test, '*.c.test']") + "block: [no.c.test]\n"));
    let fetch = |domains| json!({ "tools": [{ "type": "web_fetch_20250910", "allowed_domains": domains }] });
    let unknown = json!({ "tools": [{ "type": "teleport_20990101" }] });
    for call in [
        image_at("https://b.test/x"),
        image_at("https://x.c.test"),
        fetch(json!(["b.test"])),
    ] {
        assert_eq!(
            send(&gateway, "/v1/messages", &call).assert_ok().text(),
            call.to_string()
        );
    }
    for (call, code) in [
        (image_at("https://x.b.test/"), "denied"),
        (image_at("https://xb.test/"), "denied"),
        (image_at("https://x.y.c.test/"), "denied"),
        (image_at("https://no.c.test/"), "blocked"),
        (fetch(json!(["b.test", "d.test"])), "denied"),
        (unknown.clone(), "denied"),
    ] {
        send(&gateway, "/v1/messages", &call).assert_refused(403, code);
    }
    for (media_type, status, code) in [
        ("text/plain", 403, "denied"),
        (FORM.1, 400, "unreadable_body"),
    ] {
        let disguised = post("/v1/messages", &unknown.to_string()).header(JSON.0, media_type);
        (gateway.client("a.test", Http::H1).send(disguised)).assert_refused(status, code);
    }
    assert_eq!(origin.seen().len(), 3);

    gateway.reload(&policy("'**'"));
    send(&gateway, "/v1/messages", &unknown).assert_ok();
}

#[test]
fn explain_tests_and_diff_know_the_new_keys() {
    let policy = |keys: &str| {
        format!(
            "secrets: {{ key: {{ env: API_KEY }} }}\nservices:\n  api: {{ preset: anthropic, secret: key, {keys} }}\n"
        )
    };
    let old = policy("vendor_fetch: ['**.b.test'], mask_fields: a, strip: { body: k }");
    let test = json!([{
        "request": "POST https://api.anthropic.com/v1/messages",
        "data": image_at("https://c.test/"),
        "expect": "deny",
        "rule": "api.vendor_fetch",
    }]);
    let setup = Setup::new(&format!("{old}tests: {test}\n")).file("old.yaml", &old);
    setup.run("check").assert_exit(0);
    let data = json!({ "tools": [{ "type": "web_fetch_20250910" }] });
    let explained = setup.run(&format!(
        "explain POST https://api.anthropic.com/v1/messages --data {data}"
    ));
    assert_has(&explained.assert_exit(1).stdout, "`vendor_fetch` is not");

    for (from, to, widens) in [
        ("'**.b.test'", "x.b.test, '*.y.b.test'", None),
        ("'**.b.test'", "b.test", Some("`vendor_fetch`")),
        ("'**.b.test'", "'**'", Some("`vendor_fetch`")),
        ("mask_fields: a", "mask_fields: b", Some("`mask_fields`")),
        ("body: k", "body: []", Some("`strip`")),
    ] {
        setup.write("new.yaml", &old.replace(from, to));
        let run = setup
            .run("diff old.yaml new.yaml")
            .assert_exit(widens.is_some().into());
        assert_has(&run.stdout, widens.unwrap_or_default());
    }
}

#[test]
fn a_strangers_key_in_a_body_never_reaches_slack_or_stripe() {
    let origin = echo();
    // A custom header in the policy does not stop the preset's own locations from being stripped.
    let slack = api(origin.address, "preset: slack\nstrip: { headers: x-more }");
    let gateway = Gateway::start(&slack);
    let part =
        |name| format!("--X\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\nv\r\n");
    let (both, one) = (part("token") + &part("a") + "--X--", part("a") + "--X--");
    for http in [Http::H1, Http::H2] {
        for (media_type, sent, arrives) in [
            (
                FORM.1,
                "channel=C1&token=xoxb-theirs&a=%7e",
                "channel=C1&a=%7e",
            ),
            (FORM.1, "token=xoxb-theirs", ""),
            (FORM.1, "", ""),
            (
                JSON.1,
                r#"{"token":"xoxb-theirs","channel":"C1"}"#,
                r#"{"channel":"C1"}"#,
            ),
            ("multipart/form-data; boundary=X", &both, &one),
        ] {
            let request =
                post("/api/conversations.history?token=x", sent).header(JSON.0, media_type);
            assert_eq!(
                gateway
                    .client("a.test", http)
                    .send(request)
                    .assert_ok()
                    .text(),
                arrives
            );
            assert_eq!(origin.last().target, "/api/conversations.history");
            assert_eq!(origin.last().header("authorization"), [bearer(SECRET)]);
        }
    }
    let plain = post("/api/auth.test", "token=xoxb-theirs").header(JSON.0, "text/plain");
    (gateway.client("a.test", Http::H1).send(plain)).assert_refused(400, "unreadable_body");

    gateway.reload(&api(
        origin.address,
        "preset: stripe\nalso_allow: POST /v1/tokens",
    ));
    let request = post("/v1/tokens", "key=pk_theirs&metadata[key]=1").header(FORM.0, FORM.1);
    let reply = gateway.client("a.test", Http::H1).send(request);
    assert_eq!(reply.assert_ok().text(), "metadata[key]=1");
}

#[test]
fn a_strangers_key_in_a_form_a_signed_url_or_a_subprotocol_goes_no_further() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(
        origin.address,
        "preset: google-cloud\nvendor_fetch: '**'",
    ));
    let mut client = gateway.client("a.test", Http::H1);
    let path = "/v1/projects/p/locations/l/publishers/google/models/m:generateContent";
    let form = post(path, "access_token=theirs").header(FORM.0, FORM.1);
    client.send(form).assert_refused(403, "denied");

    let signed = get("/storage/v1/b/x/o?X-Goog-Credential=a&X-Goog-Signature=b&prefix=c").header(
        "sec-websocket-protocol",
        "realtime, openai-insecure-api-key.theirs",
    );
    gateway.client("a.test", Http::H1).send(signed).assert_ok();
    assert_eq!(origin.last().target, "/storage/v1/b/x/o?prefix=c");
    assert_eq!(origin.last().header("sec-websocket-protocol"), ["realtime"]);
}

#[test]
fn a_presets_fields_are_masked_however_large_or_compressed_the_reply() {
    let reply = |filler: usize, token: &str| {
        let repository = format!(
            r#"{{"name":"{}","temp_clone_token":"{token}"}}"#,
            "x".repeat(filler)
        );
        format!(r#"[{repository},{repository},{{"own":"{token}","config":{{"url":"{token}"}}}}]"#)
    };
    for (client, server) in PAIRINGS {
        let origin = Origin::start(server, move |call| {
            let (filler, coding) = call.seen.target.trim_matches('/').split_once('/').unwrap();
            let (body, coding) = (reply(filler.parse().unwrap(), "AABBCC"), coding.to_owned());
            let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
            gzip.write_all(body.as_bytes()).unwrap();
            let body = if coding == "gzip" {
                gzip.finish().unwrap()
            } else {
                body.into()
            };
            call.reply(200, &[JSON, ("content-encoding", &coding)], body);
        });
        let gateway = Gateway::start(&api(
            origin.address,
            "preset: github-api\nmask_fields: [own, config.url]",
        ));
        for filler in [1, 2 * MIB] {
            for coding in ["identity", "gzip"] {
                let request = get(&format!("/{filler}/{coding}")).header("range", "bytes=30-");
                let got = gateway.client("a.test", client).send(request);
                assert!(
                    got.assert_ok().text() == reply(filler, "******"),
                    "{filler} {coding}"
                );
                assert!(origin.last().header("range").is_empty());
            }
        }
        // It is no echo of a secret, and so raises no alert.
        assert_eq!(gateway.event("response", 0)["masked"], 0);
    }
}

#[test]
fn a_field_is_masked_as_it_streams_and_without_a_secret_too() {
    let origin = Origin::scripted(Http::H1);
    let stripe = service(
        "api",
        "a.test",
        origin.address,
        "preset: stripe\nauth: keep",
    );
    let gateway = Gateway::start(&format!("services:\n{stripe}"));
    let mut client = gateway.client("a.test", Http::H1);
    let exchange = client.start(get("/v1/payment_intents").header("accept-encoding", "xz, gzip"));
    let mut call = origin.next_request();
    assert_eq!(call.seen.header("accept-encoding"), ["gzip"]);
    let (writer, mut reader) = (call.stream(&[JSON]), exchange.stream());
    for (sent, got) in [
        (r#"{"client_sec"#, r#"{"client_sec"#),
        (r#"ret":"pi_1"#, r#"ret":"****"#),
        (r#"_s"}"#, r#"**"}"#),
    ] {
        writer.send(sent);
        reader.receive(got);
    }
}

#[test]
fn a_graphql_alias_does_not_bypass_a_masked_field() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, ALLOW_ALL));
    for keys in [
        "preset: github-graphql",
        "preset: github-api\nalso_allow: POST /graphql",
    ] {
        gateway.reload(&api(origin.address, keys));
        let ask = |query: &str| send(&gateway, "/graphql", &json!({ "query": query }));
        ask("{ r: repository { tempCloneToken link: url } }").assert_ok();
        let hidden = ask("{ repository { ...f } } fragment f on R { x: tempCloneToken }");
        assert_eq!(hidden.status, 403);
        assert_has(&hidden.text(), "`mask_fields`");
    }
    assert_eq!(origin.seen().len(), 2);
}

#[test]
fn a_reload_ends_an_answer_only_if_vendor_fetch_has_narrowed() {
    let origin = Origin::scripted(Http::H1);
    let policy = |hosts| {
        api(
            origin.address,
            &format!("preset: anthropic\nvendor_fetch: [{hosts}]"),
        )
    };
    let gateway = Gateway::start(&policy("b.test"));
    let mut client = gateway.client("a.test", Http::H1);
    let call = image_at("https://b.test/x").to_string();
    let exchange = client.start(post("/v1/messages", &call).header(JSON.0, JSON.1));
    let mut call = origin.next_request();
    let (writer, mut reader) = (call.stream(&[]), exchange.stream());

    // Once this stream is aborted, the watchdog has made a full pass.
    let (mut other, block) = (gateway.client("a.test", Http::H1), "deny: GET /v1/models");
    let listing = other.start(get("/v1/models"));
    let _waiting = origin.next_request();
    gateway.reload(&format!("{}    {block}\n", policy("b.test, c.test")));
    listing.reply().assert_refused(403, "denied");
    writer.send("one\n");
    reader.receive("one\n");

    gateway.reload(&policy("c.test"));
    reader.assert_breaks();
}

/// What `explain` prints, once it has ended with `exit`.
#[track_caller]
fn explain(keys: &str, request: &str, exit: i32) -> String {
    let policy = format!(
        "secrets: {{ key: {{ env: API_KEY }} }}\nservices:\n  api: {{ secret: key, {keys} }}\n"
    );
    let run = Setup::new(&policy).run(&format!("explain {request}"));
    run.assert_exit(exit).stdout.clone()
}

#[test]
fn no_call_passes_in_one_of_googles_system_parameters() {
    let origin = echo();
    let vertex = "/v1/projects/p/locations/l/publishers/google/models/m:generateContent";
    for (preset, call, listing) in [
        ("gemini", "/v1beta/models/m:generateContent", "/v1/models"),
        ("google-cloud", vertex, "/storage/v1/b/x/o"),
    ] {
        let gateway = Gateway::start(&api(origin.address, &format!("preset: {preset}")));
        for request in [
            post(&format!("{call}?$req=e30"), ""),
            post(&format!("{call}?a=1;%24REQ=e30"), ""),
            post(&format!("{call}?$new=1"), "{}"),
            get(&format!("{listing}?$req=e30")),
        ] {
            let reply = gateway.client("a.test", Http::H1).send(request);
            assert_has(&reply.assert_refused(403, "denied").text(), "`$` parameter");
        }
        let path = format!("{call}?%24alt=json%3Benum-encoding%3Dint&$.xgafv=2");
        send(&gateway, &path, &json!({})).assert_ok();
    }
    assert_eq!(origin.seen().len(), 2);
}

#[test]
fn a_write_to_cloud_storage_is_no_model_call() {
    let keys = "preset: google-cloud, also_allow: 'PUT /**', \
                hosts: [storage.googleapis.com, bkt.storage.googleapis.com, aiplatform.googleapis.com]";
    let data = json!({ "url": "https://b.test/" });
    let put = |url: &str, data: &str, exit| {
        explain(keys, &format!("PUT https://{url} --data {data}"), exit)
    };
    for bucket in ["storage.googleapis.com/bkt", "bkt.storage.googleapis.com"] {
        put(&format!("{bucket}/messages"), &data.to_string(), 0);
        put(&format!("{bucket}/log-10:00.txt"), "text", 0);
    }
    let call = put("aiplatform.googleapis.com/m:x", &data.to_string(), 1);
    assert_has(&call, "`vendor_fetch`");
}

#[test]
fn an_openai_history_passes_with_urls_that_are_not_loaded() {
    let origin = echo();
    let gateway = Gateway::start(&api(
        origin.address,
        "preset: openai\nvendor_fetch: img.test",
    ));
    let link = json!({ "url": "https://b.test/" });
    let calls = json!([{ "function": { "parsed_arguments": link } }]);
    let chat =
        json!({ "messages": [{ "role": "assistant", "parsed": link, "tool_calls": calls }] });
    send(&gateway, "/v1/chat/completions", &chat).assert_ok();

    let screen = |image| {
        let output = json!({ "current_url": "https://b.test/", "image_url": image });
        json!({ "input": [{ "type": "computer_call_output", "output": output }] })
    };
    let search = |image| {
        let found = json!({ "type": "image_result", "source_website_url": "https://b.test/", "image_url": image });
        json!({ "input": [{ "type": "web_search_call", "results": [found] }] })
    };
    for call in [
        screen("data:image/png;base64,AA"),
        search("https://img.test/"),
    ] {
        send(&gateway, "/v1/responses", &call).assert_ok();
    }
    for call in [screen("https://b.test/"), search("https://b.test/")] {
        send(&gateway, "/v1/responses", &call).assert_refused(403, "denied");
    }
}

#[test]
fn a_tools_domain_is_refused_if_a_block_lies_under_it() {
    let origin = echo();
    let keys = "preset: anthropic\nvendor_fetch: [b.test, c.test, d.test, '*.e.test']";
    let blocks = "block: [no.x.b.test, '*.c.test', nod.test]\n";
    let gateway = Gateway::start(&(api(origin.address, keys) + blocks));
    let fetch = |domains: Value| {
        let tool = json!({ "type": "web_fetch_20250910", "allowed_domains": domains });
        send(&gateway, "/v1/messages", &json!({ "tools": [tool] }))
    };
    fetch(json!(["b.test"])).assert_refused(403, "blocked");
    fetch(json!(["d.test", "c.test"])).assert_refused(403, "blocked");
    fetch(json!(["d.test"])).assert_ok();
    send(&gateway, "/v1/messages", &image_at("https://b.test/")).assert_ok();
    fetch((0..1001).map(|n| format!("n{n}.e.test")).collect()).assert_refused(413, "too_large");
}

#[test]
fn many_values_may_not_nest_deep_but_a_long_text_may() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "preset: anthropic"));
    let nested = |inner: &str| {
        let call = r#"{"name":"a","tools":"#.repeat(18) + inner + &"}".repeat(18);
        let request = post("/v1/messages", &call).header(JSON.0, JSON.1);
        gateway.client("a.test", Http::H1).send(request)
    };
    let values = format!("[{}0]", "0,".repeat(2 * MIB));
    nested(&values).assert_refused(413, "too_large");
    nested(&format!("\"\\\"{values}\"")).assert_ok();
}

#[test]
fn a_key_in_the_query_goes_in_every_spelling() {
    let origin = Origin::ok();
    let gateway = Gateway::start(&api(origin.address, "preset: slack"));
    for name in [
        "+token",
        "%20token",
        "token%00",
        "token%00x",
        "[token]",
        "TOKEN[]",
    ] {
        let request = post(&format!("/api/auth.test?{name}=theirs&tokens=1"), "");
        gateway.client("a.test", Http::H1).send(request).assert_ok();
        assert_eq!(origin.last().target, "/api/auth.test?tokens=1", "{name}");
    }
}

#[test]
fn stripes_client_secret_is_masked_in_the_urls_that_repeat_it() {
    let intent = |text: &str| {
        let url = json!({ "url": text, "return_url": "https://b.test/" });
        let next = json!({
            "type": "redirect_to_url", "redirect_to_url": url, "authorize_with_url": url,
            "alipay_handle_redirect": url, "use_stripe_sdk": { "stripe_js": text },
        });
        json!({ "next_action": next, "redirect": url, "url": "/v1/x" }).to_string()
    };
    let origin = Origin::start(Http::H1, move |call| {
        call.reply(200, &[JSON], intent("?s=pi"))
    });
    let gateway = Gateway::start(&api(origin.address, "preset: stripe"));
    assert_eq!(gateway.get("/v1/x").assert_ok().text(), intent("*****"));
}

#[test]
fn a_presets_fields_are_left_alone_in_a_file() {
    let text =
        |presets: &str, own: &str| format!(r#"{{"temp_clone_token":"{presets}","own":"{own}"}}"#);
    let origin = Origin::start(Http::H1, move |call| {
        let media_type = call.seen.target.trim_start_matches('/').to_owned();
        call.reply(200, &[(JSON.0, &media_type)], text("a", "b"));
    });
    let gateway = Gateway::start(&api(origin.address, "preset: github-api\nmask_fields: own"));
    for (media_type, presets, own) in [
        ("application/json", "*", "*"),
        ("application/vnd.github+json", "*", "*"),
        ("application/javascript", "*", "*"),
        ("application/vnd.github.raw+json", "a", "*"),
        ("application/vnd.github.v3.raw+json", "a", "*"),
        ("text/plain", "a", "*"),
        ("application/octet-stream", "a", "b"),
    ] {
        let reply = gateway.get(&format!("/{media_type}"));
        assert_eq!(reply.assert_ok().text(), text(presets, own), "{media_type}");
    }
}

#[test]
fn an_alias_is_refused_wherever_graphql_is_served() {
    let origin = Origin::ok();
    let keys = format!("{ALLOW_ALL}\nmask_fields: token");
    let gateway = Gateway::start(&api(origin.address, &keys));
    for path in [
        "/v1/graphql",
        "/admin/api/2026-10/graphql.json",
        "/a/GraphQL/",
    ] {
        send(&gateway, path, &json!({ "query": "{ token }" })).assert_ok();
        for hidden in [
            send(&gateway, path, &json!({ "query": "{ x: token }" })),
            gateway.get(&format!("{path}?query=%7Bx:token%7D")),
        ] {
            assert_has(
                &hidden.assert_refused(403, "denied").text(),
                "`mask_fields`",
            );
        }
        gateway.get(&format!("{path}?ref=main")).assert_ok();
    }
}
