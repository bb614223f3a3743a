//! YUV4MPEG2: a line of header, and then each frame as a line and its uncompressed planes.

mod colour;
mod header;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};

pub(crate) use self::header::Header;
use super::{MAX_FRAMES, failed_download, host};

pub(crate) const MAGIC: &[u8] = b"YUV4MPEG2 ";
const FRAME: &[u8] = b"FRAME";

/// Real lines have under 100 bytes.
const MAX_LINE: u64 = 1024;

/// The next line with its newline, or as much of it as there is.
fn read_line(stream: &mut impl BufRead) -> Result<Vec<u8>, String> {
    let mut line = Vec::new();
    stream.take(MAX_LINE).read_until(b'\n', &mut line).map_err(|error| error.to_string())?;
    Ok(line)
}

fn read_header(stream: &mut impl BufRead) -> Result<Header, String> {
    let line = read_line(stream)?;
    match line.strip_prefix(MAGIC).map(|fields| fields.strip_suffix(b"\n")) {
        Some(Some(fields)) => Header::parse(&String::from_utf8_lossy(fields)),
        Some(None) => Err("the Y4M header is damaged or truncated".into()),
        None if line.is_empty() => Err("it is empty; whatever should have made the clip failed".into()),
        None => Err(failed_download(&line).unwrap_or("this is no Y4M; ffmpeg writes that with -f yuv4mpegpipe").into()),
    }
}

/// Reads the line before the frame with the number `index`. It is false at the end of the clip.
fn begin_frame(stream: &mut impl BufRead, index: usize) -> Result<bool, String> {
    let line = read_line(stream)?;
    match (line.is_empty(), index) {
        (true, 0) => Err("the clip has no frames".into()),
        (true, _) => Ok(false),
        _ if !line.starts_with(FRAME) || !line.ends_with(b"\n") => {
            Err(format!("the clip is damaged or truncated: no frame begins after its first {index}"))
        }
        (_, MAX_FRAMES) => Err(format!("the clip is past the limit of {MAX_FRAMES} frames")),
        _ => Ok(true),
    }
}

fn truncated(whole: usize) -> String {
    format!("the clip is truncated: it ends inside a frame, after {whole} whole ones")
}

/// A file whose frames have all been found.
pub(crate) struct Reader {
    file: File,
    pub header: Header,
    /// Where each frame's planes begin. The lines between them may differ in length.
    starts: Vec<u64>,
}

impl Reader {
    pub fn open(file: File, length: u64) -> Result<Self, String> {
        let mut stream = BufReader::with_capacity(MAX_LINE as usize, &file);
        let (header, mut starts) = (read_header(&mut stream)?, Vec::new());
        while begin_frame(&mut stream, starts.len())? {
            let start = stream.stream_position().map_err(|error| error.to_string())?;
            if start + header.frame_bytes() as u64 > length {
                return Err(truncated(starts.len()));
            }
            starts.push(start);
            stream.seek_relative(header.frame_bytes() as i64).map_err(|error| error.to_string())?;
        }
        Ok(Self { file, header, starts })
    }

    /// Copies a stream's planes to a file that has no name, and so cannot be left behind.
    pub fn spool(stream: impl Read) -> Result<Self, String> {
        let failed = |error: io::Error| {
            format!("the clip could not be copied to a temporary file in {}: {error}", std::env::temp_dir().display())
        };
        let mut stream = BufReader::with_capacity(1 << 16, stream);
        let (header, mut starts) = (read_header(&mut stream)?, Vec::new());
        let (mut file, bytes) = (tempfile::tempfile().map_err(failed)?, header.frame_bytes() as u64);
        while begin_frame(&mut stream, starts.len())? {
            if io::copy(&mut stream.by_ref().take(bytes), &mut file).map_err(failed)? < bytes {
                return Err(truncated(starts.len()));
            }
            starts.push(starts.len() as u64 * bytes);
        }
        Ok(Self { file, header, starts })
    }

    pub fn frames(&self) -> usize {
        self.starts.len()
    }

    /// Appends one frame's planes, from -1 to 1.
    pub fn read(&mut self, frame: usize, channels: usize, values: &mut Vec<f32>) -> Result<(), String> {
        let mut bytes = host::zeros(self.header.frame_bytes())?;
        let read = self.file.seek(SeekFrom::Start(self.starts[frame])).and_then(|_| self.file.read_exact(&mut bytes));
        read.map_err(|error| format!("frame {frame} could not be read: {error}"))?;
        colour::to_planes(&self.header, &bytes, channels, values);
        Ok(())
    }
}

/// Writes one frame of a clip whose header is [`Header::line`].
pub(crate) fn write_frame(stream: &mut dyn Write, channels: usize, planes: &[f32]) -> io::Result<()> {
    let mut bytes = host::zeros(planes.len()).map_err(io::Error::other)?;
    colour::from_planes(planes, channels, &mut bytes);
    stream.write_all(b"FRAME\n")?;
    stream.write_all(&bytes)
}
