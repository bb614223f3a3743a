//! The simulator's code objects.
//!
//! `hipModuleLoadData` is given no length, and a damaged shared object would crash the loader, so one is wrapped:
//! the magic, then the body's length and checksum as little-endian `u64`s, then the body. The body is a line of
//! text, `FINGERPRINT ARCH TLS_BYTES TLS_ANCHOR [KERNEL LDS_BYTES]...`, and then the shared object.

use std::sync::LazyLock;

use super::{PRELUDE, ThreadBlock};
use crate::arch::Arch;

/// Its last byte is the format's version.
const MAGIC: &[u8] = b"roctane-sim-obj\x01";
const HEADER_BYTES: usize = MAGIC.len() + 16;
const MAX_BODY_BYTES: u64 = 1 << 28;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CodeObject {
    pub arch: Arch,
    pub thread_block: ThreadBlock,
    /// Each kernel's name and bytes of LDS.
    pub kernels: Vec<(String, usize)>,
    pub library: Vec<u8>,
}

impl CodeObject {
    pub fn to_bytes(&self) -> Vec<u8> {
        let ThreadBlock { bytes, anchor } = self.thread_block;
        let kernels: String = self.kernels.iter().map(|(name, lds)| format!(" {name} {lds}")).collect();
        let line = format!("{} {} {bytes} {anchor}{kernels}\n", host_fingerprint(), self.arch);
        let body = [line.as_bytes(), &self.library].concat();
        [MAGIC, &(body.len() as u64).to_le_bytes(), &checksum(&body).to_le_bytes(), &body].concat()
    }

    /// Nothing, if the image is damaged, cut short, or made for another simulator or CPU.
    pub fn read(image: *const u8) -> Option<Self> {
        let header = copy_if_readable(image, HEADER_BYTES)?;
        let (length, sum) = header.strip_prefix(MAGIC)?.split_at(8);
        let length = Some(u64::from_le_bytes(length.try_into().ok()?)).filter(|&length| length <= MAX_BODY_BYTES)?;
        let body = copy_if_readable(image.wrapping_add(HEADER_BYTES), length as usize)?;
        if checksum(&body).to_le_bytes() != sum {
            return None;
        }
        let (line, library) = body.split_at(body.iter().position(|&byte| byte == b'\n')? + 1);
        let words: Vec<_> = str::from_utf8(line).ok()?.split_whitespace().collect();
        let [fingerprint, arch, bytes, anchor, kernels @ ..] = words.as_slice() else { return None };
        let kernels = kernels.chunks_exact(2).map(|pair| Some((pair[0].to_owned(), pair[1].parse().ok()?)));
        (fingerprint.parse() == Ok(host_fingerprint())).then_some(Self {
            arch: Arch::parse(arch)?,
            thread_block: ThreadBlock { bytes: bytes.parse().ok()?, anchor: anchor.parse().ok()? },
            kernels: kernels.collect::<Option<_>>()?,
            library: library.to_vec(),
        })
    }
}

/// Copies through a pipe, so that the kernel does the reading, and the end of a truncated image is an error and not
/// a crash.
#[cfg(unix)]
fn copy_if_readable(from: *const u8, bytes: usize) -> Option<Vec<u8>> {
    use std::io::Read;
    use std::os::fd::AsRawFd;

    let (mut reader, writer) = std::io::pipe().ok()?;
    let mut copy = Vec::new();
    while copy.len() < bytes {
        // Every pipe holds a page, so this never blocks.
        let (done, step) = (copy.len(), (bytes - copy.len()).min(4096));
        // SAFETY: `write` checks the range itself.
        let written = unsafe { libc::write(writer.as_raw_fd(), from.wrapping_add(done).cast(), step) };
        copy.resize(done + usize::try_from(written).ok().filter(|&written| written > 0)?, 0);
        reader.read_exact(&mut copy[done..]).ok()?;
    }
    Some(copy)
}

/// No code object is made for this system, so none is valid.
#[cfg(not(unix))]
fn copy_if_readable(_from: *const u8, _bytes: usize) -> Option<Vec<u8>> {
    None
}

/// Covers what loaded code relies on: the prelude's structs, and the CPU's instructions.
pub(super) fn host_fingerprint() -> u64 {
    static FINGERPRINT: LazyLock<u64> = LazyLock::new(|| {
        let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let features = cpu.lines().find(|line| line.starts_with("flags") || line.starts_with("Features"));
        checksum([PRELUDE, std::env::consts::ARCH, features.unwrap_or_default()].concat().as_bytes())
    });
    *FINGERPRINT
}

/// FNV-1a. It guards against accidents only.
pub(super) fn checksum(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
