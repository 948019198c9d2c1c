//! The fields of a request's audit record that the summary groups by.

use serde::Deserialize;

use crate::policy::Remedy;

#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default)]
pub struct LoggedRequest {
    pub host: Option<String>,
    pub port: Option<u16>,
    pub scheme: Option<String>,
    pub path: Option<String>,
    pub method: Option<String>,
    pub service: Option<String>,
    pub code: Option<String>,
    pub rule: Option<String>,
    #[serde(skip)]
    pub remedy: Remedy,
}

impl LoggedRequest {
    /// The origin, spelled as in a service's `hosts`.
    pub fn origin(&self) -> String {
        let host = match self.host.as_deref().unwrap_or("?") {
            host if host.contains(':') => format!("[{host}]"),
            host => host.to_owned(),
        };
        match (self.scheme.as_deref(), self.port) {
            (Some("https"), Some(443)) | (_, None) => host,
            (Some("http"), Some(80)) => format!("http://{host}"),
            (Some("http"), Some(port)) => format!("http://{host}:{port}"),
            (_, Some(port)) => format!("{host}:{port}"),
        }
    }

    pub fn describe(&self) -> String {
        let [method, path, code, rule] = [&self.method, &self.path, &self.code, &self.rule]
            .map(|text| text.as_deref().unwrap_or_default());
        let line = format!("{method} {}{path}  {code} {rule}", self.origin());
        line.trim().to_owned()
    }
}
