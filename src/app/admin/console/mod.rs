//! Serves the console's static files, which are the same for everyone and hold no data.
//!
//! The page calls the API with an operator's token in a header, as any client does. There is no
//! cookie, so CSRF and DNS rebinding gain nothing, even from another port of this host.

use std::sync::Arc;

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderName, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};

use super::Admin;

/// Trusted types without a policy make the browser refuse to parse any string as markup.
const CSP: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'; \
                      trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 17] = [
    ("", "text/html; charset=utf-8", include_str!("index.html")),
    (
        "style.css",
        "text/css; charset=utf-8",
        include_str!("style.css"),
    ),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("api.js", SCRIPT, include_str!("api.js")),
    ("approvals.js", SCRIPT, include_str!("approvals.js")),
    ("chart.js", SCRIPT, include_str!("chart.js")),
    ("dom.js", SCRIPT, include_str!("dom.js")),
    ("explain.js", SCRIPT, include_str!("explain.js")),
    ("grants.js", SCRIPT, include_str!("grants.js")),
    ("history.js", SCRIPT, include_str!("history.js")),
    ("main.js", SCRIPT, include_str!("main.js")),
    ("oidc.js", SCRIPT, include_str!("oidc.js")),
    ("records.js", SCRIPT, include_str!("records.js")),
    ("sandbox.js", SCRIPT, include_str!("sandbox.js")),
    ("sandboxes.js", SCRIPT, include_str!("sandboxes.js")),
    ("secrets.js", SCRIPT, include_str!("secrets.js")),
    ("traffic.js", SCRIPT, include_str!("traffic.js")),
];

pub fn router() -> Router<Arc<Admin>> {
    // Relative, so that it works behind a reverse proxy's prefix.
    let redirect = || get(async || Redirect::temporary("console/"));
    let mut router = Router::new()
        .route("/", redirect())
        .route("/console", redirect());
    for (name, kind, text) in FILES {
        let file = get(move || async move { (headers(kind), text) });
        router = router.route(&format!("/console/{name}"), file);
    }
    router
}

fn headers(kind: &'static str) -> [(HeaderName, &'static str); 6] {
    [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, CSP),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "no-referrer"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (
            HeaderName::from_static("cross-origin-opener-policy"),
            "same-origin",
        ),
    ]
}
