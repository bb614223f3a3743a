//! Convolution with taps in time. Its frames are read where they lie.

use super::choice::Wish;
use super::{Call, Conv, Filter};
use crate::ops::launch::extents;
use crate::ops::matrix::pixel_norm::has_consecutive_channels;
use crate::ops::matrix::steps::{Clip, LISTED_FRAMES, Places};
use crate::{Device, Error, Result, Tensor};

const OP: &str = "conv_frames";

/// A stretch of a clip. Output `t` reads as many frames as the filter has taps in time, from `t * stride` on.
#[derive(Debug, Clone, Copy)]
pub struct Frames<'a> {
    /// Each is `[frames, channels, height, width]`, and they follow each other in time. One may come twice.
    pub runs: &'a [Tensor],
    /// The frames of zeros before and after the runs. They cost no work.
    pub zeros: [usize; 2],
    /// The frames between outputs.
    pub stride: usize,
}

/// Whether a pixel lies at the same offset in the frames of both.
fn lie_alike(a: &Tensor, b: &Tensor) -> bool {
    (1..4).all(|axis| a.shape[axis] == 1 || a.strides[axis] == b.strides[axis])
}

impl Device {
    /// Convolves frames with a filter from [`Device::filter_in_time`]. The result, the residual and the output are
    /// `[outputs, channels, height, width]`.
    ///
    /// Nothing is copied if the runs are channels last, with the same steps between rows and between pixels.
    #[doc(hidden)]
    pub fn conv_frames(&self, frames: Frames, filter: &Filter, conv: Conv) -> Result<Tensor> {
        let (Frames { zeros: [before, after], stride, .. }, taps) = (frames, filter.window.time_taps);
        let runs = self.checked_runs(frames.runs)?;
        let count = runs.iter().fold(0, |count: usize, run| count.saturating_add(run.shape[0]));
        let length = count.saturating_add(before).saturating_add(after);
        if stride == 0 || length < taps || taps > LISTED_FRAMES {
            let given = format!("{taps} taps with a stride of {stride} over {length} frames");
            return Err(Error::invalid(
                OP,
                format!("{given}: it takes 1 to {LISTED_FRAMES} taps, as many frames, and a stride"),
            ));
        }
        if conv.norm.is_some() {
            return Err(Error::invalid(OP, "a GroupNorm cannot be fused in; normalise the frames first"));
        }
        let outputs = (length - taps) / stride + 1;
        let (first, others) = (runs[0].narrow(0, 0, 1)?, runs.iter().collect::<Vec<_>>());
        let output = self.checked_output((&first, &others), outputs, filter, &conv)?;
        let run = |clip: Clip, conv: Conv, output: &Tensor| {
            let (input, others, wish) = (&first, &others[..], conv.wish());
            self.run_conv(Call { input, clip, others, filter, conv, output, wish, wants_moments: false }).map(drop)
        };
        if let [only] = &runs[..] {
            let places = Places::Strided { frames: count, step: only.strides[0] };
            return run(Clip { outputs, stride, dilation: 1, before, places }, conv, &output).map(|()| output);
        }

        let step = |run: &Tensor| (run.strides[0] * run.dtype.size()) as u64;
        let addresses =
            runs.iter().flat_map(|run| (0..run.shape[0] as u64).map(move |i| run.address() + i * step(run)));
        let addresses: Vec<u64> = addresses.collect();
        let at_once = outputs.div_ceil(outputs.div_ceil((LISTED_FRAMES - taps) / stride + 1));
        for start in (0..outputs).step_by(at_once) {
            let outputs = at_once.min(outputs - start);
            let read = [start * stride, (start + outputs - 1) * stride + taps];
            let [from, to] = read.map(|frame| frame.saturating_sub(before).min(count));
            let places = Places::Listed(&addresses[from..to]);
            let clip = Clip { outputs, stride, dilation: 1, before: before.saturating_sub(read[0]), places };
            let part = |tensor: Option<&Tensor>| tensor.map(|tensor| tensor.narrow(0, start, outputs)).transpose();
            let (residual, second) = (part(conv.residual)?, part(conv.pixel_norm.and_then(|(_, second)| second))?);
            let pixel_norm = conv.pixel_norm.map(|(norm, _)| (norm, second.as_ref()));
            run(clip, Conv { residual: residual.as_ref(), pixel_norm, ..conv }, &output.narrow(0, start, outputs)?)?;
        }
        Ok(output)
    }

    /// The runs that have frames, in one layout with consecutive channels.
    fn checked_runs(&self, given: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut runs: Vec<Tensor> = Vec::new();
        for run in given {
            self.float_operands(OP, &given[0], &[run])?;
            let [frames, ..] = extents::<4>(OP, run, "frames, channels, height, width")?;
            if run.shape[1..] != given[0].shape[1..] {
                return Err(Error::invalid(
                    OP,
                    format!("runs of {:?} and {:?} differ in their frames", given[0].shape, run.shape),
                ));
            }
            runs.extend((frames > 0).then(|| run.clone()));
        }
        let first = runs.first().ok_or_else(|| Error::invalid(OP, "there are no frames"))?;
        if has_consecutive_channels(first) && runs.iter().all(|run| lie_alike(first, run)) {
            return Ok(runs);
        }
        let is_dense = |run: &Tensor| run.narrow(0, 0, 1).is_ok_and(|frame| super::is_dense(&frame));
        runs.into_iter().map(|run| if is_dense(&run) { Ok(run) } else { self.copy_channels_last(&run) }).collect()
    }

    /// Convolves `[clips, channels, frames, height, width]`, which has a frame at least, along `[outputs, stride, dilation,
    /// zeros before]` in time. The result's images run through each clip's outputs in turn.
    pub(crate) fn conv_clips(&self, clips: &Tensor, time: [usize; 4], filter: &Filter, conv: Conv) -> Result<Tensor> {
        self.conv_clips_by(clips, time, filter, conv, conv.wish())
    }

    pub(super) fn conv_clips_by(
        &self,
        clips: &Tensor,
        [outputs, stride, dilation, before]: [usize; 4],
        filter: &Filter,
        conv: Conv,
        wish: Option<Wish>,
    ) -> Result<Tensor> {
        let clips = &if filter.in_channels.is_multiple_of(8) { self.channels_last(clips)? } else { clips.clone() };
        let without_time = |values: &[usize]| [0, 1, 3, 4].iter().map(|&axis| values[axis]).collect();
        let input = &clips.view(without_time(&clips.shape), without_time(&clips.strides));
        let output = self.checked_output((input, &[clips]), outputs, filter, &conv)?;
        let places = Places::Strided { frames: clips.shape[2], step: clips.strides[2] };
        let clip = Clip { outputs, stride, dilation, before, places };
        self.run_conv(Call { input, clip, others: &[], filter, conv, output: &output, wish, wants_moments: false })?;
        Ok(output)
    }
}
