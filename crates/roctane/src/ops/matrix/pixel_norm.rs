//! The RMS norm of each pixel's channels, which video autoencoders have in place of GroupNorm.

use bytemuck::{Pod, Zeroable};

use super::steps::pixel_strides;
use crate::ops::launch::{PIECE_BYTES, THREADS, extents, int};
use crate::ops::programs;
use crate::{DType, Device, Error, Result, Tensor};

/// `x / sqrt(mean(x^2) + epsilon) * weight` over each pixel's channels, and perhaps SiLU after it.
#[derive(Debug, Clone, Copy)]
pub struct PixelNorm<'a> {
    /// Dense f32, one for each channel.
    pub weight: Option<&'a Tensor>,
    /// Added under the root.
    pub epsilon: f32,
    /// Whether SiLU follows.
    pub silu: bool,
}

/// `PixelNorm` in `steps.h`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct NormedArgs {
    output: u64,
    weight: u64,
    strides: [i64; 3],
    epsilon: f32,
    silu: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PixelNormArgs {
    input: u64,
    input_strides: [i64; 3],
    norm: NormedArgs,
    channels: i32,
    width: i32,
    height: i32,
    pixels: i32,
    team_bits: u32,
    first_block: u32,
}

impl PixelNorm<'_> {
    /// Whether a kernel can write the norm to `output` in runs of `run` channels.
    pub(super) fn writes_runs(&self, output: &Tensor, run: usize) -> bool {
        output.has_aligned_runs(1, run) && self.weight.is_none_or(|weight| weight.has_aligned_runs(0, run))
    }

    pub(super) fn args(&self, output: &Tensor) -> NormedArgs {
        NormedArgs {
            output: output.address(),
            weight: self.weight.map_or(0, Tensor::address),
            strides: pixel_strides(output),
            epsilon: self.epsilon,
            silu: self.silu.into(),
        }
    }
}

pub(crate) fn has_consecutive_channels(images: &Tensor) -> bool {
    images.strides[1] == 1 || images.shape[1] == 1
}

impl Device {
    /// Normalises NCHW images in one pass. `output` is channels last, and may be the input itself.
    #[doc(hidden)]
    pub fn pixel_norm(&self, input: &Tensor, norm: PixelNorm, output: &Tensor) -> Result<()> {
        const OP: &str = "pixel_norm";
        /// The runs that a lane holds in registers.
        const HELD: usize = 4;
        /// A block's traffic takes a compute unit about as long as this much arithmetic.
        const BLOCK_FLOP: u64 = 400_000;
        let dtype = self.float_operands(OP, input, &[])?;
        let [images, channels, height, width] = extents(OP, input, "batch, channels, height, width")?;
        self.check_pixel_norm(OP, norm, input, output)?;
        output.check_writable(OP, norm.weight.as_slice(), &[input])?;
        if output.is_empty() {
            return Ok(());
        }
        let input = &self.channels_last(input)?;
        let piece = PIECE_BYTES / dtype.size();
        let wide = input.has_aligned_runs(1, piece) && norm.writes_runs(output, piece);
        let runs = if wide { channels / piece } else { channels };
        let team = runs.div_ceil(HELD).next_power_of_two().min(self.chip().wave_size() as usize) as u32;
        let args = PixelNormArgs {
            input: input.address(),
            input_strides: pixel_strides(input),
            norm: norm.args(output),
            channels: int(OP, channels)?,
            width: int(OP, width)?,
            height: int(OP, height)?,
            pixels: int(OP, images * height * width)?,
            team_bits: team.ilog2(),
            first_block: 0,
        };
        let (program, blocks) = (programs::pixels(self.chip(), dtype), (args.pixels as u32).div_ceil(THREADS / team));
        let kernel = if wide { "pixel_norm_wide" } else { "pixel_norm" };
        let from = |block| PixelNormArgs { first_block: block as u32, ..args };
        self.launch_blocks(&program, kernel, blocks.into(), BLOCK_FLOP, THREADS, from)?;
        self.inherit(output, norm.weight.into_iter().chain([input]));
        Ok(())
    }

    /// Checks that `norm` fits `images`, and that `output` can take its result.
    pub(crate) fn check_pixel_norm(
        &self,
        op: &'static str,
        norm: PixelNorm,
        images: &Tensor,
        output: &Tensor,
    ) -> Result<()> {
        self.check_output(op, images, &images.shape, output)?;
        if !has_consecutive_channels(output) {
            return Err(Error::invalid(op, "the norm's output is not channels last"));
        }
        if !(norm.epsilon.is_finite() && norm.epsilon >= 0.0) {
            return Err(Error::invalid(op, format!("epsilon is {}", norm.epsilon)));
        }
        norm.weight.map_or(Ok(()), |weight| self.check_per_channel(op, "the norm's weights", weight, images.shape[1]))
    }

    /// Checks that a kernel can read one f32 of `values` for each of `channels`.
    pub(crate) fn check_per_channel(
        &self,
        op: &'static str,
        name: &str,
        values: &Tensor,
        channels: usize,
    ) -> Result<()> {
        self.check_owns(values)?;
        if values.dtype != DType::F32 || values.shape != [channels] || !values.is_contiguous() {
            let found = format!("{:?} of {} with strides {:?}", values.shape, values.dtype, values.strides);
            return Err(Error::invalid(op, format!("{name} must be {channels} consecutive f32 values, not {found}")));
        }
        Ok(())
    }

    /// The images with consecutive channels, shared if they already have them.
    pub(crate) fn channels_last(&self, images: &Tensor) -> Result<Tensor> {
        if has_consecutive_channels(images) { Ok(images.clone()) } else { self.copy_channels_last(images) }
    }

    pub(crate) fn copy_channels_last(&self, images: &Tensor) -> Result<Tensor> {
        let copy = self.empty_channels_last(&images.shape, images.dtype)?;
        self.copy(images, &copy)?;
        Ok(copy)
    }
}
