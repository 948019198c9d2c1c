//! Chooses how a response is masked: as it streams or, if it is small and compressed, as a whole.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;

use super::body::{BodyFilter, BodyMasker, PlainMasker};
use super::compressed_scanner::CompressedScanner;
use super::headers::{ObjectPart, ResponseDecoding};
use super::patterns::LetterCase;
use super::{EchoCounter, MaskedBody, Masker, ScanError, count_echoes, headers};
use crate::common::headers::content_length;
use crate::common::{BoxError, boxed_cold};
use crate::scan::framing::MessageFraming;
use crate::scan::inflate::{self, ContentCoding, Inflater};

/// The largest compressed response that can be rewritten, before and after inflating.
const MAX_REWRITE: usize = 256 * 1024;
const MAX_REWRITE_INFLATED: usize = 1024 * 1024;

/// How long the headers are held back for a body that is known to be small.
const WAIT: Duration = Duration::from_secs(2);
/// The same for JSON of unknown length, which is nearly always one document but may be a stream.
const BRIEF_WAIT: Duration = Duration::from_millis(100);

/// An extension of a response: a range of a compressed object, which is not all searched.
#[derive(Clone)]
pub struct UnsearchedRange;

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
        decoding: ResponseDecoding,
    ) -> Result<Response<MaskedBody<B>>, ScanError> {
        if self.is_empty() {
            return Ok(response.map(|body| MaskedBody::new(body, None)));
        }
        let (mut head, mut body) = response.into_parts();
        let coding = match body.is_end_stream() {
            true => Ok(None),
            false => searchable_coding(&mut head, decoding.asked_for_range),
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
                let inflater = Box::new(Inflater::new(coding, decoding.memory));
                boxed_cold(self.mask_compressed(&mut head, &mut body, inflater, length, hits))
                    .await?
            }
            Err(unreadable) => {
                // HTTP/2 may signal an empty body only after the headers.
                let start = boxed_cold(read_start(&mut body, 0, WAIT)).await?;
                if !start.complete {
                    return Err(unreadable);
                }
                self.mask_whole_body(Bytes::new(), start.trailers, hits)
            }
        };
        let body = MaskedBody::new(body, Some(masking));
        Ok(Response::from_parts(head, body))
    }

    async fn mask_compressed<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin>(
        &self,
        head: &mut Parts,
        body: &mut B,
        inflater: Box<Inflater>,
        length: Option<u64>,
        hits: EchoCounter,
    ) -> Result<BodyMasker, ScanError> {
        let start = match buffering_timeout(head, length) {
            Some(wait) => read_start(body, MAX_REWRITE, wait).await?,
            None => BodyPrefix::default(),
        };
        let (mut data, mut trailers) = (start.data.freeze(), start.trailers);
        let (coding, part) = (inflater.coding(), headers::object_part(head));
        let mut compressed = Box::new(CompressedScanner::new(self.clone(), inflater, part));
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
        Ok(self.mask_whole_body(data, trailers, hits))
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

    fn mask_whole_body(
        &self,
        body: Bytes,
        trailers: Option<HeaderMap>,
        hits: EchoCounter,
    ) -> BodyMasker {
        let mut masking = BodyMasker::new(self.clone(), hits, BodyFilter::Searched(body), None);
        masking.end(trailers);
        masking
    }
}

/// The coding to decode for the search. Bytes that cannot be decoded are searched as they are.
fn searchable_coding(
    head: &mut Parts,
    asked_for_range: bool,
) -> Result<Option<ContentCoding>, ScanError> {
    let Some(coding) = headers::coding(head)? else {
        return Ok(None);
    };
    let searched = match headers::object_part(head) {
        // The range may end inside a block, which cannot be decoded.
        ObjectPart::Start if coding == ContentCoding::Zstd => Some(coding),
        ObjectPart::Whole | ObjectPart::Start => return Ok(Some(coding)),
        ObjectPart::Other => None,
    };
    if !asked_for_range {
        let why = "it is a range of compressed data, which was not asked for";
        return Err(ScanError::Unreadable(why));
    }
    head.extensions.insert(UnsearchedRange);
    Ok(searched)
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
