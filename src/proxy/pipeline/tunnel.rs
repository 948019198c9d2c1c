//! An opaque tunnel, as the shared stages see it.

use super::identified::{PipelineRequest, RequestContext};
use crate::access::limits::LimitGuard;
use crate::common::{Host, Refusal};
use crate::policy::Permit;
use crate::proxy::authenticated::Subject;
use crate::proxy::report::RequestSummary;

pub struct Tunnel {
    pub host: Host,
    pub port: u16,
}

impl PipelineRequest for Tunnel {
    fn host(&self) -> &Host {
        &self.host
    }

    fn summary(&self) -> RequestSummary<'_> {
        RequestSummary::connect(Some((&self.host, self.port)))
    }

    async fn subject(&mut self, _: &RequestContext<'_>) -> Result<Subject, Refusal> {
        Ok(Subject::Tunnel(self.host.clone(), self.port))
    }

    async fn admit(
        &mut self,
        context: &RequestContext<'_>,
        permit: &Permit,
    ) -> Result<LimitGuard, Refusal> {
        context.admit_connection(permit).await
    }
}
