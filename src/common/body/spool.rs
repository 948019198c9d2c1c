//! Holds bytes in memory while they are few, and otherwise in a file that has no name.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::StreamExt;
use http_body::{Frame, SizeHint};
use tempfile::{SpooledData, SpooledTempFile};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use super::budget::{BodyBudget, MEMORY, Reservation};
use super::{Body, BoxError, PollFrame};
use crate::common::Refusal;

const MAX_IN_MEMORY: usize = 2 << 20;
static DISK: BodyBudget = BodyBudget::new(12_usize.saturating_mul(1 << 30));

/// Its methods may block on the disk.
pub struct Spool {
    file: SpooledTempFile,
    length: u64,
    folder: Arc<Path>,
    memory: Reservation,
    disk: Reservation,
}

impl Spool {
    /// `owner` is the sandbox's id.
    pub fn new(folder: &Arc<Path>, owner: &str) -> Self {
        Self {
            file: tempfile::spooled_tempfile_in(MAX_IN_MEMORY, folder),
            length: 0,
            folder: folder.clone(),
            memory: MEMORY.reserve(owner),
            disk: DISK.reserve(owner),
        }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Returns where the bytes are.
    pub fn append(&mut self, bytes: &[u8]) -> Result<Range<u64>, Refusal> {
        let range = self.length..self.length + bytes.len() as u64;
        let length = range.end as usize;
        if length <= MAX_IN_MEMORY {
            self.memory.grow_to(length)?;
        } else if length > self.disk.size() {
            self.check_free_space()?;
            self.disk.grow_to(length)?;
        }
        let written = self.file.seek(SeekFrom::Start(range.start));
        (written.and_then(|_| self.file.write_all(bytes))).map_err(disk_failure)?;
        self.length = range.end;
        Ok(range)
    }

    pub fn read(&mut self, range: &Range<u64>) -> Result<Vec<u8>, Refusal> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read = self.file.seek(SeekFrom::Start(range.start));
        (read.and_then(|_| self.file.read_exact(&mut bytes))).map_err(disk_failure)?;
        Ok(bytes)
    }

    /// A body that replays the bytes, and then streams `rest`.
    pub fn followed_by(mut self, rest: Body) -> Result<Body, Refusal> {
        self.file.rewind().map_err(disk_failure)?;
        let stored: StoredBytes = match self.file.into_inner() {
            SpooledData::InMemory(bytes) => Box::new(bytes),
            SpooledData::OnDisk(file) => Box::new(tokio::fs::File::from_std(file)),
        };
        Ok(Body::new(SpooledBody {
            stored: Some((
                ReaderStream::with_capacity(stored, 128 << 10),
                [self.memory, self.disk],
            )),
            left: self.length,
            rest,
        }))
    }

    /// The audit log may be on the same disk, so a tenth of it stays free, up to 1 GiB.
    fn check_free_space(&self) -> Result<(), Refusal> {
        let disk = rustix::fs::statvfs(&*self.folder).map_err(|it| disk_failure(it.into()))?;
        let [free, total] = [disk.f_bavail, disk.f_blocks].map(|it| it * disk.f_frsize);
        match free > (total / 10).min(1 << 30) {
            true => Ok(()),
            false => Err(disk_failure(io::ErrorKind::StorageFull.into())),
        }
    }
}

fn disk_failure(error: io::Error) -> Refusal {
    let why = format!(
        "it cannot hold so large a body in its state folder ({})",
        error.kind()
    );
    Refusal::Overloaded(why.into())
}

type StoredBytes = Box<dyn AsyncRead + Send + Unpin>;

struct SpooledBody {
    stored: Option<(ReaderStream<StoredBytes>, [Reservation; 2])>,
    left: u64,
    rest: Body,
}

impl http_body::Body for SpooledBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        let this = self.get_mut();
        let Some((stored, _)) = this.stored.as_mut().filter(|_| this.left > 0) else {
            this.stored = None;
            return Pin::new(&mut this.rest).poll_frame(cx);
        };
        let read = ready!(stored.poll_next_unpin(cx));
        let read = read.unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
        let bytes = read.map_err(disk_failure)?;
        this.left = this.left.saturating_sub(bytes.len() as u64);
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0 && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.size_hint().exact();
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest.saturating_add(self.left))
        })
    }
}

#[cfg(test)]
mod tests {
    use http_body::Body as _;
    use http_body_util::{BodyExt, Full};

    use super::*;

    #[tokio::test]
    async fn the_bytes_come_back_from_memory_or_disk_and_leave_nothing_behind() {
        let folder = tempfile::tempdir().unwrap();
        for length in [0, 9, MAX_IN_MEMORY + 1] {
            let bytes = Vec::from_iter((0..length).map(|at| (at % 251) as u8));
            let mut spool = Spool::new(&folder.path().into(), "spool");
            let first = spool.append(b"ab").unwrap();
            assert_eq!(spool.read(&first).unwrap(), b"ab");
            spool.append(&bytes).unwrap();
            assert_eq!(DISK.held_by("spool").is_some(), length > MAX_IN_MEMORY);
            assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);

            let rest = Body::new(Full::from("z").map_err(Into::into));
            let body = spool.followed_by(rest).unwrap();
            assert_eq!(body.size_hint().exact(), Some(length as u64 + 3));
            let replayed = body.collect().await.unwrap().to_bytes();
            assert!(replayed == [b"ab", &bytes[..], b"z"].concat());
            assert_eq!([&DISK, &MEMORY].map(|it| it.held_by("spool")), [None; 2]);
        }
    }
}
