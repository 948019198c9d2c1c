//! `ca-key.pem`: the CAs that the gateway made, each with its key and its dates, oldest first.
//!
//! It is one file so that one rename commits a rotation, and the dates are in it so that nothing
//! needs to be running when an overlap ends. `certs/README.md` gives the format.

use std::time::{Duration, SystemTime};

use humantime::{format_rfc3339_seconds, parse_rfc3339};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};

use super::signer::{self, DAY};
use crate::net::tls::{TlsError, pem};

const ENTRY_START: &str = "Keystile-CA:";
const VERSION: &str = "1";
const SIGNS_FROM: &str = "Signs-From:";
const TRUSTED_UNTIL: &str = "Trusted-Until:";

pub struct CaKeyFile {
    older: Vec<CaGeneration>,
    newest: CaGeneration,
}

pub struct CaGeneration {
    pub certificate: CertificateDer<'static>,
    pub key: PrivatePkcs8KeyDer<'static>,
    pub signs_from: SystemTime,
    /// Set once it has a successor.
    pub trusted_until: Option<SystemTime>,
}

impl CaKeyFile {
    pub fn generate(now: SystemTime) -> Result<Self, TlsError> {
        Ok(Self {
            older: Vec::new(),
            newest: CaGeneration::generate(now, now)?,
        })
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut older = (text.split(ENTRY_START).skip(1).map(CaGeneration::parse))
            .collect::<Result<Vec<_>, _>>()?;
        let newest = older.pop().ok_or(
            "not a file that keystile wrote; \
             keep a CA of your own elsewhere, and pass --ca-cert and --ca-key",
        )?;
        Ok(Self { older, newest })
    }

    pub fn encode(&self) -> String {
        self.generations().map(CaGeneration::encode).collect()
    }

    /// Adds a CA that signs after `overlap`, and forgets those that are no longer trusted.
    pub fn with_next_ca(self, overlap: Duration, now: SystemTime) -> Result<Self, TlsError> {
        // Gateways that share the folder switch a moment apart, so the old CA stays a little longer.
        let end = now + overlap + overlap.min(DAY);
        let mut older = self.older;
        older.push(self.newest);
        for entry in &mut older {
            entry.trusted_until = Some(entry.trusted_until.map_or(end, |until| until.min(end)));
        }
        older.retain(|entry| entry.is_trusted(now));
        let newest = CaGeneration::generate(now, now + overlap)?;
        Ok(Self { older, newest })
    }

    /// The newest CA whose time has come; if the clock was set back before them all, the oldest.
    pub fn signer(&self, now: SystemTime) -> &CaGeneration {
        let due = self.generations().rfind(|entry| entry.signs_from <= now);
        due.or(self.older.first()).unwrap_or(&self.newest)
    }

    pub fn trusted(&self, now: SystemTime) -> Vec<CertificateDer<'static>> {
        let trusted = self.generations().filter(|entry| entry.is_trusted(now));
        trusted.map(|entry| entry.certificate.clone()).collect()
    }

    pub fn generations(&self) -> impl DoubleEndedIterator<Item = &CaGeneration> {
        self.older.iter().chain([&self.newest])
    }
}

impl CaGeneration {
    fn generate(now: SystemTime, signs_from: SystemTime) -> Result<Self, TlsError> {
        let (certificate, key) = signer::generate(now)?;
        Ok(Self {
            certificate,
            key: key.into(),
            signs_from,
            trusted_until: None,
        })
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        if text.lines().next().map(str::trim) != Some(VERSION) {
            return Err("written by a later version of keystile");
        }
        let date = |label| {
            let value = text.lines().find_map(|line| line.strip_prefix(label));
            let date = value.map(|value| parse_rfc3339(value.trim())).transpose();
            date.map_err(|_| "a date is not of the form 2030-01-31T12:00:00Z")
        };
        let PrivateKeyDer::Pkcs8(key) = pem::key(text)? else {
            return Err("a key is not in PKCS#8 form");
        };
        Ok(Self {
            certificate: pem::certificates(text)?.swap_remove(0),
            key,
            signs_from: date(SIGNS_FROM)?.ok_or("a Signs-From line is missing")?,
            trusted_until: date(TRUSTED_UNTIL)?,
        })
    }

    fn encode(&self) -> String {
        let line = |label, date| format!("{label} {}\n", format_rfc3339_seconds(date));
        [
            format!("{ENTRY_START} {VERSION}\n"),
            line(SIGNS_FROM, self.signs_from),
            (self.trusted_until.map(|date| line(TRUSTED_UNTIL, date))).unwrap_or_default(),
            pem::encode("CERTIFICATE", &self.certificate),
            pem::encode("PRIVATE KEY", self.key.secret_pkcs8_der()),
        ]
        .concat()
    }

    fn is_trusted(&self, now: SystemTime) -> bool {
        self.trusted_until.is_none_or(|until| now < until)
    }
}
