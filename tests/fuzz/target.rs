//! Targets and paths. Input: a line each for the request's target, its `Host` and the tunnel's
//! host; the last two may be empty.

use http::header::HOST;
use http::{HeaderMap, Request, Uri};

use super::input::text_line;
use super::model;
use crate::common::target::escape_target;
use crate::common::{Host, Origin, Scheme, Target, parse_authority};

pub fn target(mut input: &[u8]) -> Option<()> {
    let [uri, host, tunnel] = [(); 3].map(|()| text_line(&mut input));
    let (uri, host) = (uri?, host?);
    let tunnel = one_spelling(tunnel?).map(|host| Origin {
        scheme: Scheme::Https,
        host,
        port: 443,
    });
    let escaped = escape_target(uri.as_bytes());
    assert_eq!(escape_target(escaped.as_bytes()), escaped);
    // A target that needs no escape keeps its bytes, apart from a fragment, which is refused.
    assert!(uri.parse::<Uri>().is_err() || uri.contains('#') || escaped == uri);
    let mut request = Request::get(escaped);
    if !host.is_empty() {
        request = request.header(HOST, host);
    }
    let (head, ()) = request.body(()).ok()?.into_parts();
    let target = Target::parse(&head, tunnel.as_ref()).ok()?;

    let origin = target.origin();
    assert!(tunnel.is_none_or(|tunnel| tunnel == *origin));
    let names = [head.uri.authority().map_or("", |it| it.as_str()), host];
    for name in names.into_iter().filter(|name| !name.is_empty()) {
        let (host, port) = parse_authority(name).unwrap();
        assert_eq!(host, origin.host);
        assert_eq!(port.unwrap_or(origin.scheme.default_port()), origin.port);
    }
    assert_eq!(target.path(), head.uri.path());
    assert_eq!(target.query(), head.uri.query());

    let url = format!("{origin}{}", target.path_and_query());
    let again = Target::from_url("GET", &url, &HeaderMap::new()).unwrap();
    assert_eq!((again.origin(), again.path()), (origin, target.path()));

    for path in model::served(target.path()) {
        let foreseen = target.readings().any(|(reading, _)| reading == path);
        assert!(foreseen, "a server reads {path:?} in {target:?}");
    }
    Some(())
}

fn one_spelling(text: &str) -> Option<Host> {
    let host = Host::parse(text).ok()?;
    for same in [host.to_string(), text.to_ascii_uppercase()] {
        assert_eq!(Host::parse(&same).as_ref(), Ok(&host));
    }
    if host.ip().is_none() {
        let valid = |b: u8| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
        assert!(host.as_str().bytes().all(valid));
        let bare = text.strip_suffix('.').unwrap_or(text);
        assert!(!text.is_ascii() || bare.eq_ignore_ascii_case(host.as_str()));
    }
    Some(host)
}
