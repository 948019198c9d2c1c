//! The filters that a response passes through: secret masking, `mask_fields`, the MCP tool list,
//! usage events and headers.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, IF_RANGE, RANGE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::BodyExt;

use crate::common::{Body, BoxError, Refusal, Target, boxed_cold};
use crate::net::stream::BoxedStream;
use crate::net::upstream::OriginBody;
use crate::policy::{Permit, ToolFilter};
use crate::protocols::llm::usage::HideUsage;
use crate::protocols::mcp;
use crate::proxy::Snapshot;
use crate::proxy::exchange::Exchange;
use crate::proxy::pipeline::http::WebSocketGuard;
use crate::proxy::pipeline::relay::Relay;
use crate::scan;
use crate::scan::inflate::{ContentCoding, DecoderMemory};
use crate::scan::mask::{
    self, DecodedMessages, JsonFieldMasker, MaskedFieldNames, Masker, ResponseDecoding, Rewrite,
    RewrittenBody, UnsearchedRange,
};

pub struct ResponseFilters {
    masker: Masker,
    /// The service's `mask_fields`, if it has any.
    fields: Option<MaskedFieldNames>,
    is_metered: bool,
    decoding: ResponseDecoding,
    /// Which of an MCP server's tools may be listed.
    tools: Option<Arc<ToolFilter>>,
    /// The request asked for a WebSocket upgrade.
    pub(super) is_websocket: bool,
    /// Searches what the client sends if the response opens a WebSocket.
    guard: Option<Box<WebSocketGuard>>,
}

impl ResponseFilters {
    pub fn new(
        snapshot: &Snapshot,
        target: &Target,
        permit: &Permit,
        guard: Option<Box<WebSocketGuard>>,
        memory: DecoderMemory,
    ) -> Self {
        let service = permit.service();
        let fields = service.map(|service| &service.mask_fields);
        Self {
            fields: fields.filter(|names| !names.is_empty()).cloned(),
            is_metered: permit.metering_service().is_some(),
            decoding: ResponseDecoding::new(memory),
            masker: snapshot.response_masker(target.origin()),
            tools: permit.tool_filter().cloned(),
            is_websocket: target.is_websocket(),
            guard,
        }
    }

    pub fn ask_for_readable_response(&mut self, request: &mut HeaderMap) {
        if self.fields.is_some() {
            // A range could begin after the field's key.
            request.remove(RANGE);
            request.remove(IF_RANGE);
        }
        if self.tools.is_some() {
            request.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if !self.masker.is_empty() || self.fields.is_some() || self.is_metered {
            self.decoding.accept_searchable_encodings(request);
        }
    }

    pub(super) async fn apply(
        &mut self,
        exchange: &Arc<Exchange>,
        response: Response<OriginBody>,
    ) -> Result<(Parts, Body), Refusal> {
        let masked = match self.may_rewrite(exchange, response.headers()) {
            true => boxed_cold(self.rewrite(exchange, response)).await,
            false => self.mask_secrets(exchange, response).await,
        };
        let (mut head, mut body) =
            masked.map_err(|error| exchange.response_refusal(error.into()))?;
        if head.extensions.remove::<UnsearchedRange>().is_some() {
            exchange.note_unsearched();
        }
        if let Some(tools) = self.tools.clone() {
            let may_list = move |name: &str| tools.may_list(name);
            body = Body::new(mcp::ToolListBody::new(&mut head.headers, body, may_list)?);
        }
        exchange.limit_guard().response(head.status, &head.headers);
        exchange.strip_response(&mut head.headers);
        Ok((head, body))
    }

    pub(super) fn apply_to_interim(&self, exchange: &Exchange, head: &mut Parts) {
        self.masker.mask_head(head, &exchange.hits);
        exchange.strip_response(&mut head.headers);
    }

    pub(super) fn websocket_relay(self, origin: BoxedStream, exchange: Arc<Exchange>) -> Relay {
        let frames = self.masker.websocket(exchange.hits.clone());
        let frames = frames.with_fields(self.fields.map(JsonFieldMasker::new));
        Relay::websocket(origin, exchange, frames, self.guard)
    }

    fn may_rewrite(&self, exchange: &Exchange, headers: &HeaderMap) -> bool {
        self.fields.is_some()
            || exchange.limit_guard().asked_for_usage()
            || self.needs_decoded(exchange, headers)
            || self.message_coding(headers).is_some()
    }

    /// Whether the tool filter or the meter could not read the body as it comes.
    fn needs_decoded(&self, exchange: &Exchange, headers: &HeaderMap) -> bool {
        let coding = || ContentCoding::of_body(headers);
        let has_large_window = || {
            coding()
                .ok()
                .flatten()
                .is_some_and(ContentCoding::has_large_window)
        };
        (self.tools.is_some() && coding() != Ok(None))
            || (exchange.limit_guard().is_metered() && has_large_window())
    }

    fn message_coding(&self, headers: &HeaderMap) -> Option<ContentCoding> {
        let is_read = !self.masker.is_empty() || self.fields.is_some();
        is_read.then(|| ContentCoding::of_messages(&mask::media_type(headers), headers))?
    }

    async fn mask_secrets<B>(
        &mut self,
        exchange: &Exchange,
        response: Response<B>,
    ) -> Result<(Parts, Body), scan::ScanError>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
    {
        let (hits, decoding) = (exchange.hits.clone(), mem::take(&mut self.decoding));
        let masked = self.masker.response(response, hits, decoding);
        let (head, body) = masked.await?.into_parts();
        Ok((head, Body::new(body.map_err(Into::into))))
    }

    /// Decodes, masks secrets and `mask_fields`, and removes usage events that only the gateway
    /// asked for.
    async fn rewrite(
        &mut self,
        exchange: &Arc<Exchange>,
        response: Response<OriginBody>,
    ) -> Result<(Parts, Body), scan::ScanError> {
        let media_type = mask::media_type(response.headers());
        let fields = (self.fields.as_ref()).and_then(|names| names.for_response(&media_type));
        let hides_usage =
            exchange.limit_guard().asked_for_usage() && media_type == "text/event-stream";
        let messages = self.message_coding(response.headers());
        let needs_decoded = self.needs_decoded(exchange, response.headers());
        if fields.is_none() && !hides_usage && messages.is_none() && !needs_decoded {
            return self.mask_secrets(exchange, response).await;
        }
        let memory = mem::take(&mut self.decoding.memory);
        let message_memory = memory.another();
        let mut response = mask::decode(response, memory)?.map(Body::new);
        if let Some(coding) = messages {
            response.headers_mut().remove(CONTENT_LENGTH);
            response =
                response.map(|body| Body::new(DecodedMessages::new(body, coding, message_memory)));
        }
        let (mut head, mut body) = self.mask_secrets(exchange, response).await?;
        if let Some(names) = fields {
            body = Body::new(RewrittenBody::new(body, JsonFieldMasker::new(names)));
        }
        if hides_usage {
            exchange.limit_guard().filter_response();
            head.headers.remove(CONTENT_LENGTH);
            let filter = UsageFilter {
                exchange: exchange.clone(),
                hide: HideUsage::default(),
            };
            body = Body::new(RewrittenBody::new(body, filter));
        }
        Ok((head, body))
    }
}

/// Gives the meter the whole stream, and the client the stream without usage events.
struct UsageFilter {
    exchange: Arc<Exchange>,
    hide: HideUsage,
}

impl Rewrite for UsageFilter {
    const KEEPS_LENGTH: bool = false;

    fn push(&mut self, bytes: Bytes) -> Bytes {
        self.exchange.limit_guard().unfiltered_bytes(&bytes);
        let mut shown = Vec::with_capacity(bytes.len());
        self.hide.push(&bytes, &mut shown);
        shown.into()
    }

    fn end(&mut self) -> Bytes {
        let mut shown = Vec::new();
        self.hide.end(&mut shown);
        shown.into()
    }
}
