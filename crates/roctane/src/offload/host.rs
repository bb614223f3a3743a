//! Weights off the card: in pinned memory up to a cap, and beyond it in their files or in ordinary memory.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::shelf::{Entry, Id, Shelf};
use crate::context::{Buffer, Context};
use crate::driver::Pinned;
use crate::driver::amd::{available_ram, number_in};
use crate::size::GIB;
use crate::{ByteSize, Error, Result};

/// The most to pin unless the user says, and why. Pinned pages cannot be swapped out.
pub(super) fn default_cap() -> (usize, &'static str) {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let container = limit_files(&groups).iter().filter_map(|file| number_in(file)).min().unwrap_or(usize::MAX);
    match available_ram(Path::new("/proc/meminfo")) {
        Some(free) => (free.min(container) / 2, "that is half of the free RAM"),
        None => (4 * GIB, "the free RAM is not known"),
    }
}

/// The files that may limit the memory of a process in these control groups, of either version, or in any above them.
fn limit_files(groups: &str) -> Vec<PathBuf> {
    let of_line = |line| match *str::splitn(line, 3, ':').collect::<Vec<_>>() {
        [_, "", path] => Some((path, "/sys/fs/cgroup", "memory.max")),
        [_, "memory", path] => Some((path, "/sys/fs/cgroup/memory", "memory.limit_in_bytes")),
        _ => None,
    };
    let mut files = Vec::new();
    for (path, root, name) in groups.lines().filter_map(of_line) {
        files.extend(Path::new(path.trim_start_matches('/')).ancestors().map(|to| Path::new(root).join(to).join(name)));
    }
    files
}

/// The weights that all the devices of this process have pinned.
static PINNED: AtomicUsize = AtomicUsize::new(0);

/// Bytes that count in [`PINNED`] while it lives.
pub(super) struct Share(usize);

impl Share {
    fn new(len: usize) -> Self {
        PINNED.fetch_add(len, Relaxed);
        Self(len)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.0, Relaxed);
    }
}

pub(super) enum HostCopy {
    Pinned { pinned: Pinned, _share: Share },
    Plain(Vec<u8>),
}

impl HostCopy {
    pub fn is_pinned(&self) -> bool {
        matches!(self, Self::Pinned { .. })
    }
}

#[derive(Default)]
pub(super) struct Pinning {
    cap: usize,
    /// The cap is the host's, and so counts what other devices have pinned too.
    is_shared: bool,
    /// What was pinned when the driver last refused more. It is not asked again until another weight is loaded.
    refused_at: Option<usize>,
}

impl Pinning {
    pub fn up_to(cap: usize, is_shared: bool) -> Self {
        Self { cap, is_shared, refused_at: None }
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
        let Pinning { cap, is_shared, refused_at } = self.pinning;
        let own = refused_at.unwrap_or(cap).saturating_sub(self.pinned());
        if is_shared { own.min(cap.saturating_sub(PINNED.load(Relaxed))) } else { own }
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
                Some(HostCopy::Pinned { pinned, .. }) => unsafe { context.transfers.upload_pinned(span, pinned) }?,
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
        entry.copy = Some(HostCopy::Pinned { pinned, _share: Share::new(len) });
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
            && let Some(HostCopy::Pinned { pinned, .. }) = &entry.copy
        {
            // SAFETY: its download has finished, and later copies only read it.
            plain.insert(plain_memory(entry.len)?).copy_from_slice(unsafe { pinned.contents() });
        }
        entry.copy = plain.map(HostCopy::Plain);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_may_stand_in_any_group_above_the_process() {
        let expected =
            ["memory/job/memory.limit_in_bytes", "memory/memory.limit_in_bytes", "a/memory.max", "memory.max"];
        assert_eq!(
            limit_files("5:cpu:/x\n4:memory:/job\n0::/a\n"),
            expected.map(|to| Path::new("/sys/fs/cgroup").join(to))
        );
    }

    #[test]
    fn the_default_cap_is_shared_with_other_devices_and_one_that_was_asked_for_is_not() {
        let _other_device = Share::new(1000);
        let pinnable = |is_shared| Shelf::new(0, Pinning::up_to(1000, is_shared)).pinnable();
        assert_eq!([pinnable(true), pinnable(false)], [0, 1000]);
    }
}
