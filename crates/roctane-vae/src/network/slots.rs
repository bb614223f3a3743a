//! Memory for the frames that last from one turn of a stream to the next.
//!
//! A turn that a plan repeats must drop all that it allocates. These buffers belong to the stream instead, and a frame
//! becomes history by keeping its buffer, with no copy.

use roctane::{DType, Device, Tensor};

use crate::Result;

/// A value shares the buffers of a larger one if it fills this much of them.
const LEAST_FILL: f64 = 0.85;

pub(super) struct Slots {
    /// The lengths that a buffer may have, from the largest down.
    lengths: Vec<usize>,
    buffers: Vec<Tensor>,
    dtype: DType,
}

impl Slots {
    /// For values that take so many elements at a time.
    pub fn new(mut lengths: Vec<usize>, dtype: DType) -> Self {
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup_by(|smaller, larger| *smaller as f64 >= *larger as f64 * LEAST_FILL);
        Self { lengths, buffers: Vec::new(), dtype }
    }

    pub fn count(&self) -> usize {
        self.buffers.len()
    }

    /// Channels-last frames, in a buffer that no tensor looks into any more or else in a new one.
    pub fn take(&mut self, device: &Device, [frames, channels, height, width]: [usize; 4]) -> Result<Tensor> {
        let wanted = frames * channels * height * width;
        let length = self.lengths.iter().copied().rfind(|&length| length >= wanted).unwrap_or(wanted);
        let free = self.buffers.iter().position(|buffer| buffer.len() == length && !buffer.is_shared());
        if free.is_none() {
            self.buffers.push(device.empty(&[length], self.dtype)?);
        }
        let buffer = self.buffers[free.unwrap_or(self.buffers.len() - 1)].narrow(0, 0, wanted)?;
        Ok(buffer.reshape(&[frames, height, width, channels])?.permute(&[0, 3, 1, 2])?)
    }
}
