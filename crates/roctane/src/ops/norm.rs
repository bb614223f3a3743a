//! GroupNorm in three steps (moments, a scale and shift, their application), so that convolutions can take over the
//! first and the last, and so that an image's statistics can be gathered tile by tile.

use bytemuck::{Pod, Zeroable};

use super::general::elementwise::Formula;
use super::general::functions::{Activation, Function};
use super::launch::{PIECE_BYTES, THREADS, extents, int};
use super::programs;
use crate::{Binary, DType, Device, Error, Result, Tensor};

/// The count, mean and variance of each group of channels of each image, on the device.
#[derive(Debug, Clone)]
pub struct Moments {
    /// `[image, group, 4]` of f32: `Moment` in `values.h`.
    merged: Tensor,
    /// The images' type. Every type's program has the kernels that follow, and this one's is already compiled.
    dtype: DType,
}

/// A GroupNorm whose statistics are known: a scale and a shift for each channel of each image.
#[derive(Debug, Clone)]
pub struct Norm {
    /// `[image, 2, channel]` of f32.
    pub(crate) affine: Tensor,
}

impl Norm {
    /// Checks that the norm was made for `images`.
    pub(crate) fn check_fits(&self, op: &'static str, images: &Tensor) -> Result<()> {
        let (own, given) = ([self.affine.shape[0], self.affine.shape[2]], &images.shape[..2]);
        if own != given {
            return Err(Error::invalid(op, format!("the norm is for {own:?} images and channels, not {given:?}")));
        }
        Ok(())
    }
}

/// The pixels that one block of `gather_moments` sums. More would lose precision, and fewer would cost memory.
const SLOT_PIXELS: usize = 256;
/// The runs of channels that it takes.
const BAND: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GatherArgs {
    input: u64,
    partial: u64,
    strides: [i64; 4],
    channels: i32,
    width: i32,
    pixels: i32,
    slots: i32,
    first_block: u32,
    wide: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MergeArgs {
    partial: u64,
    earlier: u64,
    merged: u64,
    group_size: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AffineArgs {
    moments: u64,
    weight: u64,
    bias: u64,
    affine: u64,
    count: i32,
    channels: i32,
    group_channels: i32,
    epsilon: f32,
}

pub(crate) fn check_groups(op: &'static str, channels: usize, groups: usize) -> Result<()> {
    if channels == 0 || !channels.is_multiple_of(groups) {
        return Err(Error::invalid(op, format!("{channels} channels do not divide into {groups} groups")));
    }
    Ok(())
}

impl Device {
    /// GroupNorm of NCHW images and the activation after it, in two passes over the input.
    pub fn group_norm(
        &self,
        images: &Tensor,
        groups: usize,
        weight: &Tensor,
        bias: &Tensor,
        epsilon: f32,
        activation: Activation,
    ) -> Result<Tensor> {
        let norm = self.norm(&self.moments(images, groups)?, weight, bias, epsilon)?;
        self.normalize(images, &norm, activation)
    }

    /// The moments of NCHW images. [`Device::conv2d_with_moments`] gives them without this pass.
    pub fn moments(&self, images: &Tensor, groups: usize) -> Result<Moments> {
        const OP: &str = "moments";
        let dtype = self.float_operands(OP, images, &[])?;
        let [n, channels, height, width] = extents(OP, images, "batch, channels, height, width")?;
        check_groups(OP, channels, groups)?;
        let piece = PIECE_BYTES / dtype.size();
        let slots = (height * width).div_ceil(SLOT_PIXELS);
        let partial = self.empty(&[n, channels, slots, 4], DType::F32)?;
        if !images.is_empty() {
            let wide = images.has_aligned_runs(1, piece);
            let blocks = int(OP, n * slots * if wide { channels / piece } else { channels }.div_ceil(BAND))?;
            let args = GatherArgs {
                input: images.address(),
                partial: partial.address(),
                strides: [0, 1, 2, 3].map(|axis| images.strides[axis] as i64),
                channels: int(OP, channels)?,
                width: int(OP, width)?,
                pixels: int(OP, height * width)?,
                first_block: 0,
                slots: int(OP, slots)?,
                wide: wide.into(),
            };
            let from = |block| GatherArgs { first_block: block as u32, ..args };
            self.launch_blocks(&programs::norm(self.chip(), dtype), "gather_moments", blocks as u64, 1, THREADS, from)?;
        }
        self.inherit(&partial, [images]);
        self.merge_partial(&partial, groups, None, dtype)
    }

    /// The moments of two disjoint parts of the same images together.
    pub fn merge_moments(&self, a: &Moments, b: &Moments) -> Result<Moments> {
        self.float_operands("merge_moments", &a.merged, &[&b.merged])?;
        if a.merged.shape != b.merged.shape {
            let (a, b) = (&a.merged.shape[..2], &b.merged.shape[..2]);
            return Err(Error::invalid("merge_moments", format!("their images and groups differ: {a:?} and {b:?}")));
        }
        self.merge_partial(&b.merged, b.merged.shape[1], Some(a), b.dtype)
    }

    /// Reduces `[image, .., 4]` partial moments, in which each group's are consecutive.
    pub(crate) fn merge_partial(
        &self,
        partial: &Tensor,
        groups: usize,
        earlier: Option<&Moments>,
        dtype: DType,
    ) -> Result<Moments> {
        let merged = self.empty(&[partial.shape[0], groups, 4], DType::F32)?;
        if !merged.is_empty() {
            let args = MergeArgs {
                partial: partial.address(),
                earlier: earlier.map_or(0, |moments| moments.merged.address()),
                merged: merged.address(),
                group_size: (partial.len() / merged.len()) as u64,
            };
            let blocks = int("moments", merged.len() / 4)? as u32;
            self.launch(&programs::norm(self.chip(), dtype), "merge_moments", [blocks, 1, 1], THREADS, &args)?;
        }
        self.inherit(&merged, earlier.map(|moments| &moments.merged).into_iter().chain([partial]));
        Ok(Moments { merged, dtype })
    }

    /// Joins moments with a GroupNorm's weight and bias, one of each for a channel. They cost no cast if they are f32.
    pub fn norm(&self, moments: &Moments, weight: &Tensor, bias: &Tensor, epsilon: f32) -> Result<Norm> {
        const OP: &str = "norm";
        self.check_owns(&moments.merged)?;
        let [channels] = extents(OP, weight, "channels")?;
        let (n, groups) = (moments.merged.shape[0], moments.merged.shape[1]);
        check_groups(OP, channels, groups)?;
        if bias.shape != weight.shape {
            return Err(Error::invalid(
                OP,
                format!("the weight has {channels} channels, but the bias {:?}", bias.shape),
            ));
        }
        if !(epsilon.is_finite() && epsilon >= 0.0) {
            return Err(Error::invalid(OP, format!("epsilon is {epsilon}")));
        }
        let (weight, bias) = (self.dense_f32(weight)?, self.dense_f32(bias)?);
        let affine = self.empty(&[n, 2, channels], DType::F32)?;
        if !affine.is_empty() {
            let args = AffineArgs {
                moments: moments.merged.address(),
                weight: weight.address(),
                bias: bias.address(),
                affine: affine.address(),
                count: int(OP, n * channels)?,
                channels: int(OP, channels)?,
                group_channels: int(OP, channels / groups)?,
                epsilon,
            };
            let blocks = (args.count as u32).div_ceil(THREADS);
            self.launch(&programs::norm(self.chip(), moments.dtype), "norm_affine", [blocks, 1, 1], THREADS, &args)?;
        }
        self.inherit(&affine, [&moments.merged, &weight, &bias]);
        Ok(Norm { affine })
    }

    /// The mean and the variance that moments hold, each as `[image, group]` of f32.
    pub fn mean_and_variance(&self, moments: &Moments) -> Result<(Tensor, Tensor)> {
        let field = |index| moments.merged.narrow(2, index, 1)?.reshape(&moments.merged.shape[..2]);
        Ok((field(1)?, self.binary(Binary::Div, &field(2)?, &field(0)?)?))
    }

    /// The norm that is `x * scale + shift`, for `images` images of `channels`. Both broadcast to those two axes.
    pub fn affine_norm(&self, [images, channels]: [usize; 2], scale: &Tensor, shift: &Tensor) -> Result<Norm> {
        let affine = self.empty(&[images, 2, channels], DType::F32)?;
        for (index, part) in [scale, shift].into_iter().enumerate() {
            self.copy(part, &affine.narrow(1, index, 1)?.reshape(&[images, channels])?)?;
        }
        Ok(Norm { affine })
    }

    /// Applies a norm and an activation in one pass. [`Conv::norm`](crate::Conv::norm) does it without the pass.
    pub fn normalize(&self, images: &Tensor, norm: &Norm, activation: Activation) -> Result<Tensor> {
        const OP: &str = "normalize";
        let dtype = self.float_operands(OP, images, &[])?;
        let [n, channels, _, _] = extents(OP, images, "batch, channels, height, width")?;
        norm.check_fits(OP, images)?;
        let part = |index| norm.affine.narrow(1, index, 1)?.reshape(&[n, channels, 1, 1]);
        let (scales, shifts) = (part(0)?, part(1)?);
        let operands = &[images.into(), (&scales).into(), (&shifts).into()];
        self.evaluate(Formula { op: OP, function: Function::MultiplyAdd(activation), dtype, operands })
    }

    pub(crate) fn dense_f32(&self, tensor: &Tensor) -> Result<Tensor> {
        self.contiguous(&self.cast(tensor, DType::F32)?)
    }
}
