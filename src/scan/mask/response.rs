//! Chooses how a response is masked: as it streams or, if it is small and compressed, as a whole.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;

use super::body::{BodyFilter, BodyMasker, PlainMasker};
use super::compressed::CompressedScanner;
use super::patterns::LetterCase;
use super::{EchoCounter, MaskedBody, Masker, ScanError, count_echoes, headers};
use crate::common::headers::content_length;
use crate::common::{BoxError, boxed_cold};
use crate::scan::framing::MessageFraming;
use crate::scan::inflate::{self, ContentCoding};

/// The largest compressed response that can be rewritten, before and after inflating.
const MAX_REWRITE: usize = 256 * 1024;
const MAX_REWRITE_INFLATED: usize = 1024 * 1024;

/// How long the headers are held back for a body that is known to be small.
const WAIT: Duration = Duration::from_secs(2);
/// The same for JSON of unknown length, which is nearly always one document but may be a stream.
const BRIEF_WAIT: Duration = Duration::from_millis(100);

/// The start of a body, read before the headers are forwarded.
#[derive(Default)]
struct BodyPrefix {
    data: BytesMut,
    complete: bool,
    trailers: Option<HeaderMap>,
}

impl Masker {
    /// Masks a response's headers now, and its body as it is read.
    pub async fn response<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send>(
        &self,
        response: Response<B>,
        hits: EchoCounter,
    ) -> Result<Response<MaskedBody<B>>, ScanError> {
        if self.is_empty() {
            return Ok(response.map(|body| MaskedBody::new(body, None)));
        }
        let (mut head, mut body) = response.into_parts();
        let coding = match body.is_end_stream() {
            true => Ok(None),
            false => headers::coding(&head),
        };
        let exact_size = body.size_hint().exact();
        let length = exact_size.or_else(|| content_length(&head.headers));
        let framing = MessageFraming::of(&headers::media_type(&head.headers));
        self.mask_head(&mut head, &hits);

        let masking = match coding {
            Ok(None) => {
                let filter = BodyFilter::Plain(PlainMasker::new(self.clone(), framing));
                BodyMasker::new(self.clone(), hits, filter, length)
            }
            Ok(Some(coding)) => {
                boxed_cold(self.compressed(&mut head, &mut body, coding, length, hits)).await?
            }
            Err(reason) => {
                // HTTP/2 may signal an empty body only after the headers.
                let start = boxed_cold(read_start(&mut body, 0, WAIT)).await?;
                if !start.complete {
                    return Err(ScanError::Unreadable(reason));
                }
                self.searched(Bytes::new(), start.trailers, hits)
            }
        };
        let body = MaskedBody::new(body, Some(masking));
        Ok(Response::from_parts(head, body))
    }

    async fn compressed<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin>(
        &self,
        head: &mut Parts,
        body: &mut B,
        coding: ContentCoding,
        length: Option<u64>,
        hits: EchoCounter,
    ) -> Result<BodyMasker, ScanError> {
        let start = match buffering_timeout(head, length) {
            Some(wait) => read_start(body, MAX_REWRITE, wait).await?,
            None => BodyPrefix::default(),
        };
        let (mut data, mut trailers) = (start.data.freeze(), start.trailers);
        let mut compressed = Box::new(CompressedScanner::new(self.clone(), coding));
        if !start.complete {
            let filter = BodyFilter::Compressed(compressed);
            let mut masking = BodyMasker::new(self.clone(), hits, filter, length);
            masking.push(data, false)?;
            return Ok(masking);
        }

        compressed.push(data.clone(), true);
        match search_to_end(&mut compressed).await {
            Err(ScanError::Echo) => {
                data = self.rewrite(coding, &data, &hits)?;
                headers::remove_encoding_headers(&mut head.headers);
                if let Some(trailers) = &mut trailers {
                    headers::remove_encoding_headers(trailers);
                } else {
                    head.headers.insert(CONTENT_LENGTH, data.len().into());
                }
            }
            other => other?,
        }
        Ok(self.searched(data, trailers, hits))
    }

    /// Decodes and masks a body that is known to hold a secret.
    fn rewrite(
        &self,
        coding: ContentCoding,
        body: &[u8],
        hits: &EchoCounter,
    ) -> Result<Bytes, ScanError> {
        let Some(decoded) = inflate::inflate_whole(coding, body, MAX_REWRITE_INFLATED) else {
            count_echoes(hits, 1);
            return Err(ScanError::Echo);
        };
        let found = self.search(&decoded, LetterCase::Exact);
        // The match may have been in a gzip header, which decoding has dropped.
        count_echoes(hits, found.count.max(1));
        Ok(found.overwritten(&decoded).unwrap_or(decoded).into())
    }

    fn searched(&self, body: Bytes, trailers: Option<HeaderMap>, hits: EchoCounter) -> BodyMasker {
        let mut masking = BodyMasker::new(self.clone(), hits, BodyFilter::Searched(body), None);
        masking.end(trailers);
        masking
    }
}

/// How long to wait for all of a compressed body, if it is one that could be rewritten.
fn buffering_timeout(head: &Parts, length: Option<u64>) -> Option<Duration> {
    let media_type = headers::media_type(&head.headers);
    if head.status == StatusCode::PARTIAL_CONTENT || media_type == "text/event-stream" {
        return None;
    }
    let json = media_type == "application/json" || media_type.ends_with("+json");
    match length {
        Some(length) => (length <= MAX_REWRITE as u64).then_some(WAIT),
        None => json.then_some(BRIEF_WAIT),
    }
}

/// Reads until the body ends, more than `limit` has come, or the wait is over.
async fn read_start<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin>(
    body: &mut B,
    limit: usize,
    wait: Duration,
) -> Result<BodyPrefix, ScanError> {
    let mut start = BodyPrefix::default();
    let read = async {
        while !start.complete && start.data.len() <= limit {
            let frame = body.frame().await.transpose().map_err(ScanError::body)?;
            match frame.map(|frame| frame.into_data()) {
                Some(Ok(chunk)) => start.data.extend_from_slice(&chunk),
                end => {
                    start.trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    start.complete = true;
                }
            }
        }
        Ok::<(), ScanError>(())
    };
    tokio::time::timeout(wait, read).await.unwrap_or(Ok(()))?;
    Ok(start)
}

async fn search_to_end(compressed: &mut CompressedScanner) -> Result<(), ScanError> {
    while !compressed.work()? {
        tokio::task::yield_now().await;
    }
    Ok(())
}
