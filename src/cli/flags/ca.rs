//! The flags that import a CA.

use std::path::PathBuf;

use crate::net::tls;

#[derive(clap::Args)]
pub struct CaFlags {
    /// Sign with this CA (PEM): a root, or an intermediate with its chain [default: make one]
    #[arg(long, env = "KEYSTILE_CA_CERT", value_name = "FILE")]
    #[arg(requires = "ca_key")]
    ca_cert: Option<PathBuf>,
    /// That CA's private key (PEM): RSA or EC, with no passphrase
    #[arg(long, env = "KEYSTILE_CA_KEY", value_name = "FILE")]
    #[arg(requires = "ca_cert")]
    ca_key: Option<PathBuf>,
}

impl CaFlags {
    pub fn imported(&self) -> Option<tls::ImportedCa> {
        let (cert, key) = self.ca_cert.clone().zip(self.ca_key.clone())?;
        Some(tls::ImportedCa { cert, key })
    }
}
