//! The sandbox's /etc/hosts and /etc/resolv.conf.

use std::fmt::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::listed_hosts::{ListedHosts, loopback_names};
use super::name_server;
use crate::common::Host;
use crate::sandbox::{GeneratedFile, Placement};

/// The host's folders that the sandbox has too, and that may hold the two files.
const MOUNTED: [&str; 3] = ["/etc", "/nix", "/gnu"];

/// `named` holds the listed names that were assigned an address in advance.
pub fn generate(listed: &ListedHosts, named: &[(Host, IpAddr)]) -> Vec<GeneratedFile> {
    let hosts = hosts(listed, named);
    let resolv = format!("nameserver {}\nsearch .\n", name_server::ADDRESS);
    let file = |(path, content): (&str, String)| {
        // A symlink into /run dangles in the sandbox. Resolvers then default to loopback.
        let path = Path::new(path).canonicalize().ok();
        let is_mounted = |path: &PathBuf| MOUNTED.iter().any(|top| path.starts_with(top));
        Some(GeneratedFile {
            path: path.filter(is_mounted)?,
            content: content.into(),
            placement: Placement::ReadOnly,
        })
    };
    let files = [("/etc/hosts", hosts), ("/etc/resolv.conf", resolv)];
    files.into_iter().filter_map(file).collect()
}

/// Keeps only the loopback entries of the host's file. Other addresses are unreachable inside, and
/// would override the name server's answers.
fn hosts(listed: &ListedHosts, named: &[(Host, IpAddr)]) -> String {
    let mut text = String::new();
    for (name, address) in named {
        let _ = writeln!(text, "{address} {name}");
    }
    let hostname = listed.hostname.as_ref();
    let alias = hostname.map_or("", Host::as_str);
    let _ = writeln!(text, "127.0.0.1 localhost {alias}");
    for (name, address) in loopback_names() {
        let is_written =
            Some(&name) == hostname || name.as_str() == "localhost" && address.is_ipv4();
        if !is_written && listed.names.get(&name).next().is_none() {
            let _ = writeln!(text, "{address} {name}");
        }
    }
    text
}
