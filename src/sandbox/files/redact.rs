//! Replaces the secret values in a settings file with placeholders, and keeps the rest so that the
//! project still runs. Apart from the gateway's own secrets, detection is heuristic.

use std::ops::Range;

use regex_lite::Regex;

use crate::sandbox::environment::SHORTEST_SECRET;
use crate::scan::mask::Masker;

pub const PLACEHOLDER: &str = "keystile-placeholder";

/// A name that contains one of these is a secret's.
const SECRET_PARTS: &[&str] = &[
    "apikey",
    "credential",
    "passw",
    "passphrase",
    "secret",
    "token",
];
/// A name that has one of these as a whole word is a secret's.
const SECRET_WORDS: &[&str] = &[
    "auth",
    "authorization",
    "cookie",
    "dsn",
    "extraheader",
    "key",
    "keys",
    "pass",
    "pat",
    "pin",
    "private",
    "pw",
    "pwd",
    "salt",
    "sig",
    "signature",
    "webhook",
];
/// A name whose last word is one of these is not a secret's after all.
const PLAIN_ENDINGS: &[&str] = &[
    "dir", "domain", "enabled", "endpoint", "file", "helper", "host", "method", "name", "path",
    "port", "provider", "region", "ttl", "type", "uri", "url",
];
const PLAIN_VALUES: &[&str] = &[
    "", "true", "false", "null", "none", "yes", "no", "{", "[", "|", ">",
];

/// What to redact, ordered from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Redaction {
    /// Only the gateway's secrets.
    Template,
    /// Private keys, but not certificates.
    Keys,
    /// git's settings, where long random words are the names of branches.
    Git,
    /// Settings, of which some are credentials.
    Settings,
    /// `.env` and its like.
    Variables,
    EveryValue,
    /// The file cannot be redacted, so it is masked whole.
    Opaque,
}

pub struct Redactor {
    gateway_secrets: Masker,
    /// Whether `gateway_secrets` knows every secret that the gateway will hold.
    is_complete: bool,
    /// The policy's placeholders, by variable.
    placeholders: Vec<(String, String)>,
    name: Regex,
    /// In this pattern and those below, the first group is the secret.
    private_key: Regex,
    credentials: [Regex; 3],
    word: Regex,
}

impl Redactor {
    pub fn new(
        gateway_secrets: Masker,
        is_complete: bool,
        placeholders: Vec<(String, String)>,
    ) -> Result<Self, regex_lite::Error> {
        Ok(Self {
            gateway_secrets,
            is_complete,
            placeholders,
            name: Regex::new(r#"([\w.-]+)["']?[ \t]*[:=][ \t]*"#)?,
            private_key: Regex::new(
                r"(?s)PRIVATE KEY[A-Z ]*-----(?:\s|\\n)*([^-\s].*?)(?:\s|\\n)*(?:-----END[A-Z ]*PRIVATE KEY[A-Z ]*-----|\z)",
            )?,
            credentials: [
                Regex::new(r#"(?i)https?://([^\s"'/]+)@"#)?,
                Regex::new(r#"://[^\s"'/:@]*:(\d*[^\s"'/\d][^\s"']*|\d+)@"#)?,
                Regex::new(
                    r#"(?i)(?:\bpassword[ \t]+|--[\w-]*(?:token|key|secret|password)["',\s]+)([^\s"',=:$-][^\s"']*)"#,
                )?,
            ],
            word: Regex::new(r"([A-Za-z0-9+_-]{20,})")?,
        })
    }

    pub fn has_gateway_secret(&self, bytes: &[u8]) -> bool {
        self.gateway_secrets.finds_secret(bytes)
            || self.gateway_secrets.finds_secret(decode(bytes).as_bytes())
    }

    /// `None` if nothing is secret. `same_size` makes each placeholder as long as its value.
    pub fn file(&self, bytes: &[u8], style: Redaction, same_size: bool) -> Option<Vec<u8>> {
        let text = decode(bytes);
        let redacted = self.redact(&text, style, same_size);
        let bom = bytes.strip_suffix(text.as_bytes()).unwrap_or_default();
        (redacted != text).then(|| [bom, redacted.as_bytes()].concat())
    }

    pub fn text(&self, text: &str, style: Redaction) -> String {
        self.redact(text, style, false)
    }

    fn redact(&self, text: &str, style: Redaction, same_size: bool) -> String {
        let masked = self.gateway_secrets.mask_text(text);
        let changed = (masked.bytes().zip(text.bytes()).enumerate()).filter(|(_, (a, b))| a != b);
        let mut secrets: Vec<_> = changed.map(|(at, _)| (at..at + 1, PLACEHOLDER)).collect();
        let text = &*masked;
        let groups = |pattern: &Regex| {
            let groups = pattern.captures_iter(text).filter_map(|found| found.get(1));
            Vec::from_iter(groups.map(|group| (group.range(), PLACEHOLDER)))
        };
        if style >= Redaction::Keys {
            secrets.extend(groups(&self.private_key));
        }
        if style >= Redaction::Git {
            secrets.extend(self.values(text, style));
            secrets.extend(self.credentials.iter().flat_map(groups));
        }
        if style >= Redaction::Settings {
            let words = groups(&self.word).into_iter();
            secrets.extend(words.filter(|(word, _)| text.get(word.clone()).is_some_and(is_random)));
        }
        replace(text, secrets, same_size)
    }

    /// The values whose names say that they are secret.
    fn values(&self, text: &str, style: Redaction) -> Vec<(Range<usize>, &str)> {
        let (mut secrets, mut from) = (Vec::new(), 0);
        while let Some(found) = self.name.captures_at(text, from)
            && let Some((whole, name)) = found.get(0).zip(found.get(1))
        {
            from = whole.end();
            let starts_line = starts_line(text.get(..name.start()).unwrap_or_default());
            let name = name.as_str();
            let own = self.placeholders.iter().find(|(known, _)| known == name);
            let is_named = own.is_some() || is_secret_name(name) || style == Redaction::EveryValue;
            let in_doubt = !self.is_complete && style == Redaction::Variables && starts_line;
            if !is_named && !in_doubt {
                continue;
            }
            let range = value_at(text, from, starts_line);
            let value = text.get(range.clone()).unwrap_or_default();
            if !is_plain(name, value) && (is_named || value.len() >= SHORTEST_SECRET) {
                from = range.end;
                secrets.push((range, own.map_or(PLACEHOLDER, |(_, value)| value)));
            }
        }
        secrets
    }
}

fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

fn starts_line(before: &str) -> bool {
    let indent = [' ', '\t', '#', ';', '-', '"', '\''];
    let before = before.trim_end_matches(indent);
    let before = before.strip_suffix("export").unwrap_or(before);
    let before = before.trim_end_matches(indent);
    before.is_empty() || before.ends_with(['\n', '\r'])
}

/// The value's range, without quotes. If its name starts the line, an unquoted value runs to its
/// end.
fn value_at(text: &str, start: usize, starts_line: bool) -> Range<usize> {
    let rest = text.get(start..).unwrap_or_default();
    for quote in ["\"\"\"", "'''", "\"", "'", "`"] {
        if let Some(inner) = rest.strip_prefix(quote) {
            let is_escaped = |at: usize| {
                let before = inner.bytes().take(at).rev();
                before.take_while(|&byte| byte == b'\\').count() % 2 == 1
            };
            let mut ends = inner.match_indices(quote).map(|(at, _)| at);
            let length = ends.find(|&at| !is_escaped(at)).unwrap_or(inner.len());
            return start + quote.len()..start + quote.len() + length;
        }
    }
    let ends = |c| matches!(c, '\r' | '\n') || (!starts_line && "\"'&;,{[".contains(c));
    let value = rest.split(ends).next().unwrap_or_default();
    start..start + value.trim_end().trim_end_matches(',').len()
}

fn is_secret_name(name: &str) -> bool {
    let mut spaced = String::new();
    for c in name.chars() {
        if c.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push('_');
        }
        spaced.push(c);
    }
    let spaced = spaced.to_lowercase();
    let words: Vec<_> = spaced.split(['_', '-', '.']).collect();
    let is_webhook = words.contains(&"webhook");
    let ends_plainly = words.last().is_some_and(|it| PLAIN_ENDINGS.contains(it));
    (SECRET_PARTS.iter().any(|part| spaced.contains(part))
        || words.iter().any(|word| SECRET_WORDS.contains(word)))
        && (is_webhook || !ends_plainly)
}

/// Whether the value is a boolean, a count of tokens, or a reference to a variable.
fn is_plain(name: &str, value: &str) -> bool {
    let value = value.strip_prefix("Bearer ").unwrap_or(value);
    let is_variable = |name: &str| {
        name.bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"_:".contains(&b))
    };
    let inner = |start| value.strip_prefix(start)?.strip_suffix('}');
    PLAIN_VALUES
        .iter()
        .any(|plain| value.eq_ignore_ascii_case(plain))
        || (inner("${").or(inner("{env:"))).is_some_and(is_variable)
        || (value.strip_prefix('$'))
            .is_some_and(|name| is_variable(name) && name == name.to_uppercase())
        || (name.to_lowercase().ends_with("tokens") && value.parse::<u32>().is_ok())
}

/// Random keys switch between lower case, upper case and digits far more often than words do.
fn is_random(word: &str) -> bool {
    let changes = word.bytes().zip(word.bytes().skip(1)).filter(|(a, b)| {
        (a.is_ascii_lowercase() && b.is_ascii_uppercase())
            || (a.is_ascii_alphabetic() && b.is_ascii_digit())
            || (a.is_ascii_digit() && b.is_ascii_alphabetic())
    });
    changes.count() >= 5
}

fn replace(text: &str, mut secrets: Vec<(Range<usize>, &str)>, same_size: bool) -> String {
    secrets.sort_by_key(|(range, placeholder)| (range.start, *placeholder == PLACEHOLDER));
    let mut merged = Vec::<(Range<usize>, &str)>::new();
    for (range, placeholder) in secrets {
        match merged.last_mut() {
            Some((last, _)) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => merged.push((range, placeholder)),
        }
    }
    let (mut redacted, mut from) = (String::new(), 0);
    for (range, placeholder) in merged {
        redacted.push_str(text.get(from..range.start).unwrap_or_default());
        match same_size {
            true => redacted.extend("placeholder-".chars().cycle().take(range.len())),
            false => redacted.push_str(placeholder),
        }
        from = range.end;
    }
    redacted + text.get(from..).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redactor(is_complete: bool) -> Redactor {
        let placeholders = vec![("MODEL".into(), "sk-placeholder".into())];
        Redactor::new(Masker::default(), is_complete, placeholders).unwrap()
    }

    /// In each text, the secrets stand between `<` and `>`.
    fn assert_redacts(style: Redaction, texts: &[&str]) {
        let marks = Regex::new("(?s)<.*?>").unwrap();
        for marked in texts {
            let text = marked.replace(['<', '>'], "");
            let expected = marks.replace_all(marked, PLACEHOLDER);
            assert_eq!(redactor(true).text(&text, style), expected);
            let same_size = redactor(true).file(text.as_bytes(), style, true);
            assert!(same_size.is_none_or(|bytes| bytes.len() == text.len()));
        }
    }

    #[test]
    fn variables_lose_their_secrets_and_keep_their_settings() {
        assert_redacts(
            Redaction::Variables,
            &[
                "PORT=3000\r\nDB_PASSWORD=<two words # and more>\r\nDEBUG=true\r\n",
                "export STRIPE_KEY = '<short>' # a comment\n# OLD_TOKEN=<retired>\n",
                "JWT_SECRET=\"<one \\\" line\nand another>\"\nNEXT=1",
                "DATABASE_URL=postgres://app:<p@ss/word>@db:5432/app",
                "CACHE=redis://:<1234>@localhost\nSITE=http://localhost:8080/@me",
                "HOOK=https://hooks.test/<Zq7Xw9Kd2Lm4Np6Rt8Vb3c>\nAPI=https://a.test/?token=<abc>&page=2",
                "CONNECTION=Server=db;Password=<abc>;Pooling=true",
                "NAME=claude-sonnet-4-5-20250929\nMAX_TOKENS=4096\nAUTH_URL=http://localhost\nKEY=${OTHER}",
                "X=\"-----BEGIN PRIVATE KEY-----\\n<abc\\ndef>\\n-----END PRIVATE KEY-----\\n\"",
                "PASSWORD=<$uper>\nEMPTY_KEY=\nPIN=<1234>",
            ],
        );
    }

    #[test]
    fn other_formats_lose_their_logins() {
        assert_redacts(
            Redaction::Settings,
            &[
                "//npm.test/:_authToken=<abc>\nregistry=https://npm.test/",
                "machine a.test login me password <abc>\n",
                r#"{"env": {"apiKey": "<abc>", "TOKEN": "${TOKEN}"}, "args": ["--api-key", "<abc>"]}"#,
                "{\n  \"auth\": {\n    \"headers\": {\"Authorization\": \"<Bearer abc>\"}\n  }\n}",
            ],
        );
        assert_redacts(
            Redaction::Git,
            &[
                "https://<me:abc>@a.test/x.git",
                "ssh://git@a.test:2222/Zq7Xw9Kd2Lm4Np6Rt8Vb3c",
            ],
        );
        assert_redacts(
            Redaction::Keys,
            &["-----BEGIN CERTIFICATE-----\nZq7Xw9Kd2Lm4Np6Rt8Vb3c\n"],
        );
    }

    #[test]
    fn a_variable_gets_the_policys_placeholder() {
        let redacted = redactor(true).text("MODEL=abc\n", Redaction::Variables);
        assert_eq!(redacted, "MODEL=sk-placeholder\n");
    }

    #[test]
    fn while_a_secret_is_unread_no_long_value_shows() {
        let redacted = redactor(false).text("A=plain words\nB=3000\n", Redaction::Variables);
        assert_eq!(redacted, format!("A={PLACEHOLDER}\nB=3000\n"));
    }

    #[test]
    fn a_file_in_utf16_is_read() {
        let units = "\u{feff}TOKEN=abc\r\n".encode_utf16();
        let bytes: Vec<_> = units.flat_map(u16::to_le_bytes).collect();
        let redacted = redactor(true)
            .file(&bytes, Redaction::Variables, false)
            .unwrap();
        assert_eq!(redacted, format!("TOKEN={PLACEHOLDER}\r\n").as_bytes());
    }
}
