//! Wraps the relay's ports so that it can be stopped before and after any call it makes.
//!
//! The relay holds no test hook. The simulator puts this wrapper around its models, and the crash
//! harness puts it around the real adapters.
#![allow(clippy::enum_glob_use, reason = "this file uses every crash point")]

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use booblik_relay::core::batch::Batch;
use booblik_relay::core::delivery::Report;
use booblik_relay::core::error::{Error, Result};
use booblik_relay::core::position::{Bounds, Positions};
use booblik_relay::core::transaction::Spans;
use booblik_relay::format::commit_metadata::Stamp;
use booblik_relay::ports::{
    Dial, Disk, Group, Isolation, LastValue, Membership, OpenTransaction, Page, Polled, Producer,
    ReadBackError, ReadError, Reader, Revocation, Sink, StateTopic, TopicDescription, Transactor,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::plan::crash_point::CrashPoint::{self, *};

/// Decides at every crash point whether the process survives. Once the function has returned false,
/// it must keep doing so, because the process's other futures still run for a while and must have
/// no effect.
#[derive(Clone)]
pub struct Gate(Rc<dyn Fn(CrashPoint) -> bool>);

impl Gate {
    pub fn new(survives: impl Fn(CrashPoint) -> bool + 'static) -> Self {
        Self(Rc::new(survives))
    }

    pub fn wrap<P>(&self, port: P) -> Gated<P> {
        Gated { port, gate: self.clone() }
    }

    async fn pass(&self, point: CrashPoint) {
        if !self.0(point) {
            pending::<()>().await;
        }
    }

    fn poll_pass(&self, point: CrashPoint) -> Poll<()> {
        if self.0(point) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Runs one of the many requests that have no crash points of their own.
    async fn check<T>(&self, call: impl Future<Output = T>) -> T {
        self.between(BeforeCheck, AfterCheck, call).await
    }

    async fn between<T>(
        &self,
        before: CrashPoint,
        after: CrashPoint,
        call: impl Future<Output = T>,
    ) -> T {
        self.pass(before).await;
        let result = call.await;
        self.pass(after).await;
        result
    }
}

/// A port whose calls pass a [`Gate`].
#[derive(Clone)]
pub struct Gated<P> {
    port: P,
    gate: Gate,
}

impl<D: Dial> Dial for Gated<D> {
    type Stream = Gated<D::Stream>;

    async fn dial(&self) -> io::Result<Self::Stream> {
        let stream = self.gate.between(BeforeDial, AfterDial, self.port.dial()).await?;
        Ok(self.gate.wrap(stream))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Gated<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        let result = ready!(Pin::new(&mut self.port).poll_read(cx, buffer));
        let passed = self.gate.poll_pass(AfterFetch);
        if passed.is_pending() {
            buffer.set_filled(filled);
        }
        passed.map(|()| result)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gated<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.gate.poll_pass(BeforeRequest));
        let result = ready!(Pin::new(&mut self.port).poll_write(cx, bytes));
        self.gate.poll_pass(AfterRequest).map(|()| result)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.port).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.port).poll_shutdown(cx)
    }
}

impl<K: Sink> Sink for Gated<K> {
    type Producer = Gated<K::Producer>;

    async fn connect(&self, batch_bytes: usize) -> Result<Self::Producer> {
        let producer =
            self.gate.between(BeforeConnect, AfterConnect, self.port.connect(batch_bytes)).await?;
        Ok(self.gate.wrap(producer))
    }
}

impl<P: Producer> Producer for Gated<P> {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let flush = self.gate.0(BeforeSend).then(|| self.port.send(partition, batch));
        let flush = flush.filter(|_| self.gate.0(MidSend));
        async move {
            let Some(flush) = flush else { return pending().await };
            let report = flush.await;
            self.gate.pass(AfterFlush).await;
            report
        }
    }

    async fn check(&self) -> Result<()> {
        self.gate.check(self.port.check()).await
    }

    async fn work(&self) -> Error {
        self.port.work().await
    }
}

impl<G: Membership> Membership for Gated<G> {
    async fn join(&self) -> Result<Vec<u32>> {
        self.gate.between(BeforeJoin, AfterJoin, self.port.join()).await
    }

    async fn revoked(&self) -> Revocation {
        self.port.revoked().await
    }

    async fn reassigned(&self, current: &[u32]) -> Vec<u32> {
        self.port.reassigned(current).await
    }

    fn release(&self, partition: u32) {
        self.port.release(partition);
    }

    async fn leave(&self) {
        self.gate.between(BeforeJoin, AfterJoin, self.port.leave()).await;
    }
}

impl<G: Group> Group for Gated<G> {
    type Reader = Gated<G::Reader>;

    async fn describe(&self) -> Result<TopicDescription> {
        self.gate.check(self.port.describe()).await
    }

    async fn commit(&self, positions: &Positions, stamp: &Stamp) -> Result<()> {
        self.gate.between(BeforeCommit, AfterCommit, self.port.commit(positions, stamp)).await
    }

    fn read(&self, from: &BTreeMap<u32, u64>) -> Self::Reader {
        self.gate.wrap(self.port.read(from))
    }
}

impl<T: StateTopic> StateTopic for Gated<T> {
    type Producer = Gated<T::Producer>;

    fn name(&self) -> &str {
        self.port.name()
    }

    async fn partitions(&self) -> Result<Option<u32>> {
        self.gate.check(self.port.partitions()).await
    }

    async fn extend(&self, partitions: u32, is_new: bool) -> Result<()> {
        self.gate.check(self.port.extend(partitions, is_new)).await
    }

    async fn confirm(&self, partition: u32) -> Result<()> {
        self.gate.check(self.port.confirm(partition)).await
    }

    async fn fence(&self, partition: u32, batch_bytes: usize) -> Result<Self::Producer> {
        let fence = self.port.fence(partition, batch_bytes);
        Ok(self.gate.wrap(self.gate.between(BeforeFence, AfterFence, fence).await?))
    }

    async fn work(&self) -> Infallible {
        self.port.work().await
    }

    async fn bounds(&self, partition: u32) -> Result<Bounds> {
        self.gate.check(self.port.bounds(partition)).await
    }

    async fn mark(&self) -> Result<()> {
        self.gate.check(self.port.mark()).await
    }

    async fn is_marked(&self) -> Result<bool> {
        self.gate.check(self.port.is_marked()).await
    }

    async fn read_back(
        &self,
        partition: u32,
        from: u64,
        records: u64,
        isolation: Isolation,
    ) -> Result<Page, ReadBackError> {
        let page = self.port.read_back(partition, from, records, isolation).await;
        self.gate.pass(AfterPoll).await;
        page
    }

    async fn open_transactions(&self) -> Result<Vec<OpenTransaction>> {
        self.gate.check(self.port.open_transactions()).await
    }

    async fn last(
        &self,
        partition: u32,
        key: &str,
        from: u64,
        isolation: Isolation,
    ) -> Result<LastValue> {
        let found = self.port.last(partition, key, from, isolation).await;
        self.gate.pass(AfterPoll).await;
        found
    }
}

impl<P: Transactor> Transactor for Gated<P> {
    async fn write(&self, partition: u32, key: &str, value: &str) -> Result<()> {
        let write = self.port.write(partition, key, value);
        self.gate.between(BeforePosition, AfterPosition, write).await
    }

    fn take_spans(&self) -> Spans {
        self.port.take_spans()
    }

    async fn commit(&self) -> Result<()> {
        self.gate.between(BeforeCommit, AfterCommit, self.port.commit()).await
    }
}

impl<R: Reader> Reader for Gated<R> {
    async fn poll(&mut self) -> Result<Polled, ReadError> {
        let polled = self.port.poll().await;
        self.gate.pass(AfterPoll).await;
        polled
    }
}

impl<D: Disk> Disk for Gated<D> {
    type File = D::File;
    type Lock = D::Lock;

    fn user(&self) -> String {
        self.port.user()
    }

    async fn create_dir_all(&self, dir: &Path) -> io::Result<()> {
        self.gate.between(BeforeMkdir, AfterMkdir, self.port.create_dir_all(dir)).await
    }

    async fn lock(&self, path: &Path) -> io::Result<D::Lock> {
        self.gate.between(BeforeLock, AfterLock, self.port.lock(path)).await
    }

    async fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.gate.between(BeforeList, AfterList, self.port.list(dir)).await
    }

    async fn read(&self, path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
        self.gate.between(BeforeRead, AfterRead, self.port.read(path, max_bytes)).await
    }

    async fn create(&self, path: &Path) -> io::Result<D::File> {
        self.gate.between(BeforeCreate, AfterCreate, self.port.create(path)).await
    }

    async fn write(&self, file: &D::File, bytes: &[u8]) -> io::Result<()> {
        self.gate.between(BeforeWrite, AfterWrite, self.port.write(file, bytes)).await
    }

    async fn fsync(&self, file: &D::File) -> io::Result<()> {
        self.gate.between(BeforeFsync, AfterFsync, self.port.fsync(file)).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.gate.between(BeforeRename, AfterRename, self.port.rename(from, to)).await
    }

    async fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        self.gate.between(BeforeDirFsync, AfterDirFsync, self.port.fsync_dir(dir)).await
    }
}
