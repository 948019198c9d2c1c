#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host(std::sync::Arc<str>);
