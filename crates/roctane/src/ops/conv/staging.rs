//! The copies that put a convolution's operands in a library's form, and its result in ours: the ops of `staging.hip` and `unpack.hip`.

use bytemuck::{Pod, Zeroable};

use super::problem::Shape;
use super::{Filter, OP};
use crate::driver::Layout;
use crate::ops::launch::{PIECE_BYTES, THREADS, int};
use crate::ops::matrix::product::{Product, Window};
use crate::ops::matrix::steps::{ClipArgs, ClosingArgs, pixel_strides};
use crate::ops::programs::{self, Target};
use crate::ops::views::CHANNELS_LAST;
use crate::{DType, Device, Result, Tensor};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Im2colArgs {
    input: u64,
    affine: u64,
    output: u64,
    strides: [i64; 4],
    corner: [i64; 2],
    count: u32,
    first_block: u32,
    first_image: u32,
    images: u32,
    groups: u32,
    channels: u32,
    size: [u32; 2],
    out_size: [u32; 2],
    kernel: [u32; 2],
    stride: [u32; 2],
    dilation: [u32; 2],
    activation: i32,
    planar: i32,
    border: i32,
    unused: i32,
    clip: ClipArgs,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FinishArgs {
    sums: u64,
    bias: u64,
    residual: u64,
    output: u64,
    strides: [[i64; 3]; 3],
    sum_channel_stride: i64,
    count: u32,
    first_block: u32,
    channels: u32,
    size: [u32; 2],
    phase_bits: i32,
    planar: i32,
    unused: i32,
    closing: ClosingArgs,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct UnpackArgs {
    packed: u64,
    plain: u64,
    strides: [i64; 3],
    chunk_count: u32,
    lines: i32,
    depth: i32,
    tiles: i32,
    chunks: i32,
    taps: i32,
    time_taps: i32,
    unused: i32,
}

fn one(value: usize) -> Result<u32> {
    int(OP, value).map(|value| value as u32)
}

fn pair([y, x]: [usize; 2]) -> Result<[u32; 2]> {
    Ok([one(y)?, one(x)?])
}

impl Device {
    pub(super) fn empty_dense(&self, shape: &Shape, extents: [usize; 4], layout: Layout) -> Result<Tensor> {
        self.empty_in_order(
            &extents,
            shape.dtype,
            if layout == Layout::Planar { &[0, 1, 2, 3] } else { &CHANNELS_LAST },
        )
    }

    /// The plain filter. It is made at each call, so that weights are never held twice.
    pub(super) fn unpack(&self, product: &Product, shape: &Shape, layout: Layout) -> Result<Tensor> {
        let plain = self.empty_dense(shape, shape.plain_filter(), layout)?;
        self.unpack_into(product.target, product.packed, shape.window.time_taps, plain)
    }

    /// The row-major weight that a filter with no upsample and no taps in time was made from.
    pub(crate) fn plain_weight(&self, filter: &Filter) -> Result<Tensor> {
        let (Window { kernel: [height, width], groups, .. }, dtype) = (filter.window, filter.packed.dtype);
        let plain = self.empty(&[filter.out_channels, filter.in_channels / groups, height, width], dtype)?;
        self.inherit(&plain, [&filter.packed]);
        self.unpack_into(self.target(dtype)?, &filter.packed, 1, plain)
    }

    fn unpack_into(&self, target: Target, packed: &Tensor, time_taps: usize, plain: Tensor) -> Result<Tensor> {
        let chunk_count = one(packed.shape[..5].iter().product())?;
        let args = UnpackArgs {
            packed: packed.address(),
            plain: plain.address(),
            strides: [0, 1, 3].map(|axis| plain.strides[axis] as i64),
            chunk_count,
            lines: int(OP, plain.shape[0] / packed.shape[0])?,
            depth: int(OP, plain.shape[1] / time_taps)?,
            tiles: int(OP, packed.shape[1])?,
            chunks: int(OP, packed.shape[2] / time_taps)?,
            time_taps: int(OP, time_taps)?,
            unused: 0,
            taps: int(OP, plain.shape[2] * plain.shape[3])?,
        };
        self.launch(&target.unpack(), "unpack_filter", [chunk_count.min(1 << 16), 1, 1], THREADS, &args)?;
        Ok(plain)
    }

    /// Fills `staged` with the normalised pixels under `window`, from the output position `origin` on.
    pub(super) fn im2col(
        &self,
        product: &Product,
        origin: [usize; 3],
        window: Window,
        staged: &Tensor,
        layout: Layout,
    ) -> Result<()> {
        let input = product.input;
        let (channels, run) = (input.shape[1] / window.groups, PIECE_BYTES / input.dtype.size());
        let wide = input.has_aligned_runs(1, run)
            && channels.is_multiple_of(run)
            && product.clip.is_aligned(input.dtype.size());
        let corner =
            |axis: usize| (origin[1 + axis] * product.window.stride[axis]) as i64 - product.padding[axis][0] as i64;
        let args = Im2colArgs {
            input: input.address(),
            affine: product.norm.map_or(0, |(norm, _)| norm.affine.address()),
            output: staged.address(),
            strides: [0, 1, 2, 3].map(|axis| input.strides[axis] as i64),
            corner: [corner(0), corner(1)],
            count: one(staged.len() / if wide { run } else { 1 })?,
            first_image: one(origin[0])?,
            images: one(product.output.shape[0])?,
            border: product.border as i32,
            clip: product.clip.args(OP, product.window.time_taps)?,
            groups: one(window.groups)?,
            channels: one(channels)?,
            size: pair([input.shape[2], input.shape[3]])?,
            out_size: pair([staged.shape[2], staged.shape[3]])?,
            kernel: pair(window.kernel)?,
            stride: pair(window.stride)?,
            dilation: pair(window.dilation)?,
            activation: product.norm.map_or(0, |(_, activation)| activation.code()),
            planar: (layout == Layout::Planar).into(),
            ..Zeroable::zeroed()
        };
        let kernel = if wide { "im2col_wide" } else { "im2col" };
        self.stage(kernel, input.dtype, args.count, |first_block| Im2colArgs { first_block, ..args })
    }

    /// Adds the bias to a piece's sums, closes them, and after an upsample interleaves the phases.
    pub(super) fn finish_piece(
        &self,
        product: &Product,
        sums: &Tensor,
        residual: Option<&Tensor>,
        output: &Tensor,
        layout: Layout,
    ) -> Result<()> {
        let run = PIECE_BYTES / output.dtype.size();
        let wide = residual.into_iter().chain([output]).all(|tensor| tensor.has_aligned_runs(1, run));
        let args = FinishArgs {
            sums: sums.address(),
            bias: product.bias.map_or(0, Tensor::address),
            residual: residual.map_or(0, Tensor::address),
            output: output.address(),
            strides: [sums, residual.unwrap_or(output), output].map(pixel_strides),
            sum_channel_stride: sums.strides[1] as i64,
            count: one(output.len() / if wide { run } else { 1 })?,
            first_block: 0,
            channels: one(output.shape[1])?,
            size: pair([output.shape[2], output.shape[3]])?,
            phase_bits: product.window.upsample.into(),
            closing: product.closing.args(),
            unused: 0,
            planar: (layout == Layout::Planar).into(),
        };
        let kernel = if wide { "finish_wide" } else { "finish" };
        self.stage(kernel, output.dtype, args.count, |first_block| FinishArgs { first_block, ..args })
    }

    fn stage<A: Pod>(&self, kernel: &'static str, dtype: DType, threads: u32, args: impl Fn(u32) -> A) -> Result<()> {
        // A block's 8 KiB of traffic takes a compute unit about as long as this much arithmetic.
        const BLOCK_FLOP: u64 = 100_000;
        let program = programs::staging(self.chip(), dtype);
        let blocks = threads.div_ceil(THREADS).into();
        self.launch_blocks(&program, kernel, blocks, BLOCK_FLOP, THREADS, |block| args(block as u32))
    }
}
