//! Weights off the card: in pinned memory up to a cap, and beyond it in their files or in ordinary memory.

use std::path::Path;
use std::sync::Arc;

use super::shelf::{Entry, Id, Shelf};
use crate::context::{Buffer, Context};
use crate::driver::Pinned;
use crate::driver::amd::{available_ram, number_in};
use crate::size::GIB;
use crate::{ByteSize, Error, Result};

/// The most to pin unless the user says, and why. Pinned pages cannot be swapped out.
pub(super) fn default_cap() -> (usize, &'static str) {
    let container = number_in(Path::new("/sys/fs/cgroup/memory.max")).unwrap_or(usize::MAX);
    match available_ram(Path::new("/proc/meminfo")) {
        Some(free) => (free.min(container) / 2, "that is half of the free RAM"),
        None => (4 * GIB, "the free RAM is not known"),
    }
}

pub(super) enum HostCopy {
    Pinned(Pinned),
    Plain(Vec<u8>),
}

impl HostCopy {
    pub fn is_pinned(&self) -> bool {
        matches!(self, Self::Pinned(_))
    }
}

#[derive(Default)]
pub(super) struct Pinning {
    cap: usize,
    /// What was pinned when the driver last refused more. It is not asked again until another weight is loaded.
    refused_at: Option<usize>,
}

impl Pinning {
    pub fn up_to(cap: usize) -> Self {
        Self { cap, refused_at: None }
    }

    pub fn forgive(&mut self) {
        self.refused_at = None;
    }
}

impl Entry {
    pub fn is_pinned(&self) -> bool {
        self.copy.as_ref().is_some_and(HostCopy::is_pinned)
    }

    fn is_in_file(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.check().is_ok())
    }

    /// Whether it could be read with no help from the card.
    pub fn is_safe_on_host(&self) -> bool {
        self.copy.is_some() || self.is_in_file()
    }
}

/// Where the staging pool reads a weight that is not pinned.
fn reader(entry: &Entry) -> impl Fn(usize, &mut [u8]) -> Result<()> + Sync {
    let plain = if let Some(HostCopy::Plain(bytes)) = &entry.copy { Some(bytes) } else { None };
    let origin = entry.origin.as_ref();
    move |offset, out| match plain {
        Some(bytes) => {
            out.copy_from_slice(&bytes[offset..][..out.len()]);
            Ok(())
        }
        None => origin.expect("a weight that is nowhere else is in its file").read(offset, out),
    }
}

fn plain_memory(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
        Error::invalid("offload", format!("the host has no room for a weight of {} (out of memory)", ByteSize(len)))
    })
}

impl Shelf {
    pub fn pinned(&self) -> usize {
        self.bytes(Entry::is_pinned)
    }

    fn pinnable(&self) -> usize {
        self.pinning.refused_at.unwrap_or(self.pinning.cap).saturating_sub(self.pinned())
    }

    /// Copies weights that are not resident into these buffers. Later kernels see them, and the host does not wait
    /// for those that are pinned.
    ///
    /// # Safety
    /// No kernel that the transfer streams could overtake uses the buffers.
    pub unsafe fn upload(&self, context: &Context, targets: &[(Id, Arc<Buffer>)]) -> Result<()> {
        let (mut spans, mut readers) = (Vec::new(), Vec::new());
        for (id, buffer) in targets {
            let entry = &self.entries[id];
            let span = buffer.span(0, entry.len)?;
            entry.mark(buffer);
            match &entry.copy {
                // SAFETY: the caller's promise, and a pinned copy is written only once.
                Some(HostCopy::Pinned(pinned)) => unsafe { context.transfers.upload_pinned(span, pinned) }?,
                _ => {
                    spans.push(span);
                    readers.push(reader(entry));
                }
            }
        }
        if spans.is_empty() {
            return Ok(());
        }
        let fill = |index: usize, offset: usize, out: &mut [u8]| readers[index](offset, out);
        // SAFETY: the buffers are borrowed.
        unsafe { context.transfers.upload_large(&spans, true, &fill, &mut |_| ()) }
    }

    /// Takes a resident weight off the card. Only one that the host has no other way to get is copied back.
    pub fn demote(&mut self, context: &Context, id: Id) -> Result<()> {
        if !self.entry(id).is_safe_on_host() && !self.pin(context, id)? {
            let entry = self.entry(id);
            let (buffer, mut bytes) = (entry.resident.as_ref().expect("it is resident"), plain_memory(entry.len)?);
            // SAFETY: the span is checked, and the buffer is borrowed.
            unsafe { context.transfers.download(buffer.span(0, entry.len)?, &mut bytes) }?;
            entry.copy = Some(HostCopy::Plain(bytes));
        }
        self.entry(id).resident = None;
        Ok(())
    }

    /// Gives a weight a pinned copy, and says whether the cap and the driver allowed it.
    fn pin(&mut self, context: &Context, id: Id) -> Result<bool> {
        let len = self.entry(id).len;
        if len > self.pinnable() {
            return Ok(false);
        }
        let Some(mut pinned) = Pinned::new(&context.gpu, len)? else {
            tracing::debug!(bytes = self.pinned(), "the driver pins no more weights");
            self.pinning.refused_at = Some(self.pinned());
            return Ok(false);
        };
        let entry = self.entry(id);
        // SAFETY: both sides have the weight's length, and nothing else knows the pinned memory.
        unsafe {
            match &entry.resident {
                Some(buffer) => context.transfers.download_pinned(buffer.span(0, len)?, &mut pinned),
                None => context.transfers.fill_on_host(pinned.bytes(0..len), reader(entry)),
            }
        }?;
        entry.copy = Some(HostCopy::Pinned(pinned));
        Ok(true)
    }

    /// Pins the weights that are to be streamed again and again, at the expense of any others.
    ///
    /// Those with no file come first, since they take the host's memory either way.
    pub fn pin_for_streaming(&mut self, context: &Context, streamed: &[Id]) -> Result<()> {
        let mut wanting: Vec<_> = streamed.iter().copied().filter(|id| !self.entries[id].is_pinned()).collect();
        if wanting.is_empty() {
            return Ok(());
        }
        wanting.sort_by_key(|id| self.entries[id].origin.is_some());
        let others = self.entries.iter().filter(|(id, entry)| entry.is_pinned() && !streamed.contains(id));
        let mut others: Vec<_> = others.map(|(&id, entry)| (entry.resident.is_some(), id)).collect();
        others.sort_unstable();
        for id in wanting {
            while self.pinnable() < self.entry(id).len
                && let Some((_, other)) = others.pop()
            {
                self.unpin(other)?;
            }
            if !self.pin(context, id)? {
                break;
            }
        }
        Ok(())
    }

    fn unpin(&mut self, id: Id) -> Result<()> {
        let entry = self.entry(id);
        let mut plain = None;
        if entry.resident.is_none()
            && !entry.is_in_file()
            && let Some(HostCopy::Pinned(pinned)) = &entry.copy
        {
            // SAFETY: its download has finished, and later copies only read it.
            plain.insert(plain_memory(entry.len)?).copy_from_slice(unsafe { pinned.contents() });
        }
        entry.copy = plain.map(HostCopy::Plain);
        Ok(())
    }
}
