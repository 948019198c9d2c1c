//! Checks that a boundary has only keys that can bind another policy.

use crate::common::spanned::{Diagnostic, Map, Position, Spanned};
use crate::config::settings::{PolicySyntax, ServiceSyntax};

/// Returns a warning for each key that a boundary accepts, but that has no effect in it.
pub fn check(file: &PolicySyntax) -> Result<Vec<Diagnostic>, Diagnostic> {
    let of_services = file.services.0.iter().map(|(_, service)| service);
    let refused = [
        ("secrets", first_key(&file.secrets)),
        ("roles", at(&file.roles)),
        ("deciders", first_key(&file.deciders)),
        ("connectors", first_key(&file.connectors)),
        ("include", file.include.at),
        ("boundary", at(&file.boundary)),
        (
            "enforce",
            of_services.clone().find_map(|it| at(&it.enforce)),
        ),
    ];
    if let Some((key, at)) = present(refused).next() {
        let why = format!("a boundary only refuses, asks and limits, so it has no `{key}`");
        return Err(at.error(why));
    }
    let ignored = of_services.flat_map(|service| present(ignored_keys(service)));
    let ignored = ignored.chain(present([(
        "approvals",
        at(&file.approvals.hold).or(at(&file.approvals.expire)),
    )]));
    Ok(Vec::from_iter(ignored.map(|(key, at)| {
        at.error(format!("`{key}` has no effect in a boundary"))
    })))
}

fn ignored_keys(service: &ServiceSyntax) -> [(&'static str, Option<Position>); 6] {
    [
        ("auth", at(&service.auth)),
        ("strip", at(&service.strip)),
        ("cookies", at(&service.cookies)),
        ("mask_fields", service.mask_fields.at),
        ("timeouts", at(&service.timeouts)),
        (
            "networks",
            service.upstream.as_ref().and_then(|it| it.networks.at),
        ),
    ]
}

fn present<const N: usize>(
    keys: [(&'static str, Option<Position>); N],
) -> impl Iterator<Item = (&'static str, Position)> {
    keys.into_iter().filter_map(|(key, at)| Some((key, at?)))
}

fn at<T>(key: &Option<Spanned<T>>) -> Option<Position> {
    key.as_ref().map(|value| value.at)
}

fn first_key<T>(map: &Map<T>) -> Option<Position> {
    map.0.first().map(|(name, _)| name.at)
}
