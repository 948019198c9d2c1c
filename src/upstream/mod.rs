mod settings;
pub use settings::{Settings, Timeouts};
