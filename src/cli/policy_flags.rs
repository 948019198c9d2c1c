#[derive(clap::Args)]
pub struct PolicyFlags {}
