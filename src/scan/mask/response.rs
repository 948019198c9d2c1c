//! Chooses how a response is masked: as it streams or, if it is small and compressed, as a whole.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;

use super::body::{Filter, Guard};
use super::compressed::Compressed;
use super::patterns::Case;
use super::plain::Plain;
use super::{Error, Hits, Masked, Masker, count, headers};
use crate::common::body::BoxError;
use crate::common::message::stated_length;
use crate::common::runtime::cold::rare;
use crate::scan::framing::Framing;
use crate::scan::inflate::{self, Coding};

/// The largest compressed response that can be rewritten, before and after inflating.
const SMALL: usize = 256 * 1024;
const SMALL_INFLATED: usize = 1024 * 1024;

/// How long the headers are held back for a body that is known to be small.
const WAIT: Duration = Duration::from_secs(2);
/// The same for JSON of unknown length, which is nearly always one document but may be a stream.
const BRIEF_WAIT: Duration = Duration::from_millis(100);

/// The start of a body, read before the headers are forwarded.
#[derive(Default)]
struct Start {
    data: BytesMut,
    complete: bool,
    trailers: Option<HeaderMap>,
}

impl Masker {
    /// Masks a response's headers now, and its body as it is read.
    pub async fn reply<B>(
        &self,
        reply: Response<B>,
        hits: Hits,
    ) -> Result<Response<Masked<B>>, Error>
    where
        B: Body<Data = Bytes> + Unpin + Send,
        B::Error: Into<BoxError>,
    {
        if self.is_empty() {
            return Ok(reply.map(|body| Masked::new(body, None)));
        }
        let (mut head, mut body) = reply.into_parts();
        let coding = if body.is_end_stream() {
            Ok(None)
        } else {
            headers::coding(&head)
        };
        let length = body
            .size_hint()
            .exact()
            .or_else(|| stated_length(&head.headers));
        let framing = Framing::of(&headers::media_type(&head.headers));
        self.head(&mut head, &hits);

        let guard = match coding {
            Ok(None) => {
                let filter = Filter::Plain(Plain::new(self.clone(), framing));
                Guard::new(self.clone(), hits, filter, length)
            }
            Ok(Some(coding)) => {
                rare(self.compressed(&mut head, &mut body, coding, length, hits)).await?
            }
            Err(reason) => {
                // HTTP/2 may signal an empty body only after the headers.
                let start = rare(read_start(&mut body, 0, WAIT)).await?;
                if !start.complete {
                    return Err(Error::Unreadable(reason));
                }
                self.searched(Bytes::new(), start.trailers, hits)
            }
        };
        Ok(Response::from_parts(head, Masked::new(body, Some(guard))))
    }

    async fn compressed<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin>(
        &self,
        head: &mut Parts,
        body: &mut B,
        coding: Coding,
        length: Option<u64>,
        hits: Hits,
    ) -> Result<Guard, Error> {
        let start = match patience(head, length) {
            Some(wait) => read_start(body, SMALL, wait).await?,
            None => Start::default(),
        };
        let (mut data, mut trailers) = (start.data.freeze(), start.trailers);
        let mut compressed = Box::new(Compressed::new(self.clone(), coding));
        if !start.complete {
            let mut guard = Guard::new(self.clone(), hits, Filter::Compressed(compressed), length);
            guard.push(data, false)?;
            return Ok(guard);
        }

        compressed.push(data.clone(), true);
        match work_through(&mut compressed).await {
            Err(Error::Echo) => {
                data = self.rewrite(coding, &data, &hits)?;
                headers::forget_encoded_body(&mut head.headers);
                if let Some(trailers) = &mut trailers {
                    headers::forget_encoded_body(trailers);
                } else {
                    head.headers.insert(CONTENT_LENGTH, data.len().into());
                }
            }
            other => other?,
        }
        Ok(self.searched(data, trailers, hits))
    }

    /// Decodes and masks a body that is known to hold a secret.
    fn rewrite(&self, coding: Coding, body: &[u8], hits: &Hits) -> Result<Bytes, Error> {
        let Some(decoded) = inflate::whole(coding, body, SMALL_INFLATED) else {
            count(hits, 1);
            return Err(Error::Echo);
        };
        let found = self.search(&decoded, Case::Exact);
        // The match may have been in a gzip header, which decoding has dropped.
        count(hits, found.count.max(1));
        Ok(found.overwritten(&decoded).unwrap_or(decoded).into())
    }

    fn searched(&self, body: Bytes, trailers: Option<HeaderMap>, hits: Hits) -> Guard {
        let mut guard = Guard::new(self.clone(), hits, Filter::Searched(body), None);
        guard.end(trailers);
        guard
    }
}

/// How long to wait for all of a compressed body, if it is one that could be rewritten.
fn patience(head: &Parts, length: Option<u64>) -> Option<Duration> {
    let media_type = headers::media_type(&head.headers);
    if head.status == StatusCode::PARTIAL_CONTENT || media_type == "text/event-stream" {
        return None;
    }
    let json = media_type == "application/json" || media_type.ends_with("+json");
    match length {
        Some(length) => (length <= SMALL as u64).then_some(WAIT),
        None => json.then_some(BRIEF_WAIT),
    }
}

/// Reads until the body ends, more than `limit` has come, or the wait is over.
async fn read_start<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin>(
    body: &mut B,
    limit: usize,
    wait: Duration,
) -> Result<Start, Error> {
    let mut start = Start::default();
    let read = async {
        while !start.complete && start.data.len() <= limit {
            let frame = body.frame().await.transpose().map_err(Error::body)?;
            match frame.map(|frame| frame.into_data()) {
                Some(Ok(chunk)) => start.data.extend_from_slice(&chunk),
                end => {
                    start.trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    start.complete = true;
                }
            }
        }
        Ok::<(), Error>(())
    };
    tokio::time::timeout(wait, read).await.unwrap_or(Ok(()))?;
    Ok(start)
}

async fn work_through(compressed: &mut Compressed) -> Result<(), Error> {
    while !compressed.work()? {
        tokio::task::yield_now().await;
    }
    Ok(())
}
