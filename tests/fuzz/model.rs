//! Plain models that several properties share: what servers make of a path, what a pattern means,
//! and how a client reads events.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;

/// What each kind of server would serve for `path`, alone and behind a proxy that decodes it.
/// A slash within a segment is written `\x1f`.
pub fn served(path: &str) -> Vec<String> {
    let decoded = decode(path);
    let proxied = decoded.split(['?', '#']).next().unwrap();
    let servers = [router, file_server, servlet, windows];
    let mut all = Vec::from_iter(servers.iter().flat_map(|it| [it(path), it(proxied)]));
    // A URL parser takes the `x` of `//x/y` for a host.
    if path.starts_with("//") {
        let rest = path.trim_start_matches('/').split_once('/');
        let rest = format!("/{}", rest.unwrap_or_default().1);
        all.extend([router(&rest), file_server(&rest)]);
    }
    all
}

fn router(path: &str) -> String {
    let segments = path.split('/').map(|it| decode(it).replace('/', "\x1f"));
    Vec::from_iter(segments).join("/")
}

fn file_server(path: &str) -> String {
    resolve(decode(path).split('/'))
}

fn servlet(path: &str) -> String {
    let segments = path.split('/').filter_map(|it| it.split(';').next());
    file_server(&Vec::from_iter(segments).join("/"))
}

fn windows(path: &str) -> String {
    let path = resolve(decode(path).split(['/', '\\']));
    resolve(path.split('/').map(|it| it.trim_end_matches(['.', ' '])))
}

fn resolve<'a>(segments: impl Iterator<Item = &'a str>) -> String {
    let (mut kept, mut is_folder) = (vec![""], false);
    for segment in segments {
        is_folder = matches!(segment, "" | "." | "..");
        match segment {
            ".." if kept.len() > 1 => drop(kept.pop()),
            _ if is_folder => {}
            _ => kept.push(segment),
        }
    }
    kept.join("/") + if is_folder { "/" } else { "" }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// A path pattern as its alternatives, in which `\x01` is `*` and `\x02` is `**`.
pub struct Pattern(pub Vec<String>);

impl Pattern {
    pub fn new(text: &str) -> Self {
        let text = text.replace("**", "\x02").replace('*', "\x01");
        let mut all = vec![String::new()];
        for (position, part) in text.split(['{', '}']).enumerate() {
            let options = part.split(|c| c == ',' && position % 2 == 1);
            let longer = options.flat_map(|end| all.iter().map(move |start| start.clone() + end));
            all = longer.collect();
        }
        Self(all)
    }

    pub fn allows(&self, path: &str) -> bool {
        self.0.iter().any(|pattern| matches(pattern, path))
    }

    /// In any letter case, and with a final slash or without.
    pub fn denies(&self, path: &str) -> bool {
        let bare = path.strip_suffix('/').unwrap_or(path).to_ascii_lowercase();
        let mut patterns = self.0.iter().map(|it| it.to_ascii_lowercase());
        patterns.any(|it| matches(&it, &bare) || matches(&it, &format!("{bare}/")))
    }
}

/// Tries every way, each once.
fn matches(pattern: &str, path: &str) -> bool {
    let mut ways = vec![(pattern.as_bytes(), path.as_bytes())];
    let mut tried = HashSet::new();
    while let Some((pattern, path)) = ways.pop() {
        if !tried.insert((pattern.len(), path.len())) {
            continue;
        }
        if let [b'/', 2] | [b'/', 2, b'/', ..] = pattern {
            ways.push((&pattern[2..], path));
        }
        if let [1 | 2, rest @ ..] = pattern {
            ways.push((rest, path));
        }
        match (pattern, path) {
            ([], []) => return true,
            ([1, ..], [b'/', ..]) => {}
            ([1 | 2, ..], [_, rest @ ..]) => ways.push((pattern, rest)),
            ([a, pattern @ ..], [b, path @ ..]) if a == b => ways.push((pattern, path)),
            _ => {}
        }
    }
    false
}

/// The data of each finished event, as the HTML standard reads a stream.
pub fn events(stream: &str) -> Vec<String> {
    let stream = stream.replace("\r\n", "\n").replace('\r', "\n");
    let (mut events, mut data) = (Vec::new(), Vec::new());
    for line in stream.split_inclusive('\n') {
        let Some(line) = line.strip_suffix('\n') else {
            break;
        };
        match line.split_once(':').unwrap_or((line, "")) {
            ("data", value) => data.push(value.strip_prefix(' ').unwrap_or(value)),
            _ if line.is_empty() && !data.is_empty() => events.push(data.split_off(0).join("\n")),
            _ => {}
        }
    }
    events
}
