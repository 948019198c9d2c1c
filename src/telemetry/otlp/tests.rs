//! The settings that flags and variables give, the headers file, and `Retry-After`.

use std::time::{Duration, SystemTime};

use http::HeaderMap;

use super::settings::{Encoding, ExporterSettings};
use super::*;

/// `variables` is `NAME=VALUE` pairs between spaces, where `~` stands for `OTEL_EXPORTER_OTLP_`.
/// Without an `endpoint`, the flag is `--otlp`.
fn collector(endpoint: Option<&str>, variables: &str) -> Result<Option<OtlpCollector>, String> {
    let variables = variables.replace('~', "OTEL_EXPORTER_OTLP_");
    let get = |name: &str| {
        let mut pairs = variables.split(' ').filter_map(|it| it.split_once('='));
        pairs.find(|it| it.0 == name).map(|it| it.1.to_owned())
    };
    let flags = OtlpFlags {
        from_variables: endpoint.is_none(),
        endpoint: endpoint.map(str::to_owned),
        ..OtlpFlags::default()
    };
    OtlpCollector::new(&flags, &get).map_err(|error| format!("{error:#}"))
}

fn exporters(endpoint: Option<&str>, variables: &str) -> Vec<ExporterSettings> {
    let collector = collector(endpoint, variables).unwrap();
    collector.map(|it| it.exporters).unwrap_or_default()
}

fn lines(headers: &HeaderMap) -> Vec<String> {
    let line =
        |(name, value): (_, &http::HeaderValue)| format!("{name}: {}", value.to_str().unwrap());
    headers.iter().map(line).collect()
}

#[test]
#[rustfmt::skip]
fn each_signal_gets_its_url() {
    for (variables, urls) in [
        ("", "http://localhost:4318/v1/logs http://localhost:4318/v1/traces"),
        ("~ENDPOINT=https://c.test/a/ ~LOGS_ENDPOINT=", "https://c.test/a/v1/logs https://c.test/a/v1/traces"),
        ("~ENDPOINT=http://c.test ~TRACES_ENDPOINT=http://t.test:1", "http://c.test/v1/logs http://t.test:1/"),
        ("~LOGS_ENDPOINT=http://l.test/in/?a=b", "http://l.test/in/?a=b"),
        ("~ENDPOINT=http://c.test OTEL_LOGS_EXPORTER=none", "http://c.test/v1/traces"),
        ("~ENDPOINT=http://c.test OTEL_TRACES_EXPORTER=none OTEL_LOGS_EXPORTER=console,OTLP", "http://c.test/v1/logs"),
        ("~ENDPOINT=http://c.test OTEL_SDK_DISABLED=TRUE", ""),
    ] {
        let found = Vec::from_iter(exporters(None, variables).iter().map(|it| it.url.to_string()));
        assert_eq!(found.join(" "), urls, "{variables}");
    }
}

#[test]
fn a_signals_own_variable_replaces_the_general_one() {
    let variables = "~HEADERS=a=1,b=x%20y== ~LOGS_HEADERS=c=3 ~TIMEOUT=250 ~TRACES_TIMEOUT=0 \
                     ~COMPRESSION=gzip ~LOGS_COMPRESSION=none ~TRACES_PROTOCOL=http/json";
    let [logs, traces] = &exporters(None, variables)[..] else {
        panic!("two signals");
    };
    assert_eq!(lines(&logs.headers), ["c: 3"]);
    assert_eq!(lines(&traces.headers), ["a: 1", "b: x y=="]);
    assert_eq!((logs.encoding, logs.gzip), (Encoding::Protobuf, false));
    assert_eq!((traces.encoding, traces.gzip), (Encoding::Json, true));
    assert_eq!(logs.timeout, Duration::from_millis(250));
    assert!(traces.timeout > Duration::from_secs(3600));
}

#[test]
fn another_collectors_variables_do_not_apply() {
    let rest = "~HEADERS=key=secret OTEL_LOGS_EXPORTER=none OTEL_SDK_DISABLED=true";
    for (endpoint, applies) in [
        ("~ENDPOINT=https://vendor.test", false),
        ("~METRICS_ENDPOINT=http://c.test:4317", false),
        ("~ENDPOINT=http://C.test:80/", true),
        ("", true),
    ] {
        let found = exporters(Some("http://c.test"), &format!("{endpoint} {rest}"));
        let expected = (2, usize::from(applies));
        assert_eq!(
            (found.len(), found[0].headers.len()),
            expected,
            "{endpoint}"
        );
    }
}

#[test]
fn a_bad_variable_is_an_error_only_if_the_variables_were_asked_for() {
    for (variable, words) in [
        ("~PROTOCOL=grpc", "gRPC is not supported"),
        ("~TIMEOUT=10s", "milliseconds"),
        ("~COMPRESSION=zstd", "`gzip` or `none`"),
        ("~HEADERS=hunter2", "`name=value"),
        ("~HEADERS=a=hunter2%0A", "invisible"),
        ("~CERTIFICATE=/nowhere", "/nowhere"),
        ("~CLIENT_KEY=/nowhere", "needs a client certificate"),
        ("~ENDPOINT=https://u:hunter2@c.test", "without a login"),
        ("~ENDPOINT=c.test:4317", "http://"),
    ] {
        let why = collector(None, variable).err().unwrap();
        assert!(why.starts_with("OTEL_") && why.contains(words), "{why}");
        assert!(!why.contains("hunter2"), "{why}");
        assert_eq!(exporters(Some("http://c.test"), variable).len(), 2);
    }
}

#[test]
fn each_process_is_a_resource_of_its_own() {
    let resource = |variables| collector(None, variables).unwrap().unwrap().resource;
    let named = resource("OTEL_RESOURCE_ATTRIBUTES=service.name=a,team=b%2Cc OTEL_SERVICE_NAME=d");
    assert_eq!([&named["service.name"], &named["team"]], ["d", "b,c"]);
    let broken = resource("OTEL_RESOURCE_ATTRIBUTES=team=b,c");
    assert!(broken["service.name"] == "keystile" && !broken.contains_key("team"));
    assert_ne!(named["service.instance.id"], broken["service.instance.id"]);
}

#[test]
fn a_headers_file_means_the_same_however_it_is_typed() {
    for text in [
        "Authorization: Basic YQ==\nX-Tenant: team:a",
        "Authorization: Basic YQ==\rX-Tenant: team:a\r",
        "# The collector\r\n  authorization :\tBasic YQ== \r\n \r\nX-Tenant:team:a\u{a0}\n\n",
        "Authorization: \"Basic YQ==\"\nX-Tenant: 'team:a'\n",
        "Authorization=Basic%20YQ==,X-Tenant=team:a\n",
        "\"Authorization=Basic YQ==, X-Tenant=team:a\"\n",
    ] {
        let found = lines(&parse_headers(text).unwrap());
        assert_eq!(found, ["authorization: Basic YQ==", "x-tenant: team:a"]);
    }
    for (line, words) in [
        ("hunter2", "is not `Name: value`"),
        ("A: Bearer\u{a0}hunter2", "no-break space"),
        ("A: hunter2\u{200b}", "invisible"),
        ("A: \u{201c}hunter2\u{201d}", "curly quotes"),
        ("A: hunter2 # mine", "a line of its own"),
        ("OTEL_EXPORTER_OTLP_HEADERS=a=hunter2", "sets a variable"),
    ] {
        let why = parse_headers(&format!("B: c\r{line}")).unwrap_err();
        assert!(why.starts_with("line 2 ") && why.contains(words), "{why}");
        assert!(!why.contains("hunter2"), "{why}");
    }
}

#[test]
fn retry_after_is_seconds_or_a_date_and_is_bounded() {
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
    for (text, seconds) in [
        ("7", Some(7)),
        ("Thu, 01 Jan 1970 00:01:30 GMT", Some(30)),
        ("Thu, 01 Jan 1970 00:00:30 GMT", None),
        ("18446744073709551615", Some(300)),
        ("soon", None),
    ] {
        let headers = HeaderMap::from_iter([(http::header::RETRY_AFTER, text.parse().unwrap())]);
        let pause = sender::retry_after(&headers, now);
        assert_eq!(pause.map(|it| it.as_secs()), seconds, "{text}");
    }
}
