//! Clips in files and pipes, a few frames at a time, so that host memory does not grow with their length.

mod numbering;
mod options;
mod reader;
mod writer;

pub use self::options::{FrameRate, WriteOptions};
pub use self::reader::ClipReader;
pub use self::writer::ClipWriter;
use crate::formats::{self, MAX_FRAMES};

/// The five axes of a batch of clips or stills, if it is within the limits. Only a frame need fit in memory.
fn check_shape(stated: &[usize]) -> Result<[usize; 5], String> {
    let shape @ [batch, channels, frames, height, width] = formats::ncthw("image", stated)?;
    if shape.contains(&0) {
        return Err(format!("the image is empty: its shape is {stated:?}"));
    }
    if stated.len() == 5 && batch.saturating_mul(frames) > MAX_FRAMES {
        return Err(format!("the shape {stated:?} is past the limit of {MAX_FRAMES} frames"));
    }
    formats::value_count(&[channels, height, width])?;
    formats::value_count(&[batch]).map(|_| shape)
}
