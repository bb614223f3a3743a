//! The launch of a built-in convolution: `conv.hip` where it applies, else `gemm.hip`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::pack::chunk;
use super::parts;
use super::pixel_norm::{NormedArgs, PixelNorm};
use super::steps::{Border, Clip, ClipArgs, Closing, ClosingArgs, pixel_strides};
use super::tiles::{TILE_ROWS, Tiles};
use crate::compile::Program;
use crate::ops::general::functions::Activation;
use crate::ops::launch::{Divisor, PIECE_BYTES, int};
use crate::ops::norm::Norm;
use crate::ops::programs::{ConvKind, Target, Writes};
use crate::{DType, Device, Result, Tensor};

/// The channels that a lane stores at once.
const RUN: usize = 8;

/// How a filter slides over an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Window {
    pub kernel: [usize; 2],
    pub time_taps: usize,
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    /// The filter is 3x3, and follows a nearest 2x upsample.
    pub upsample: bool,
}

impl Window {
    pub const POINTWISE: Self =
        Self { kernel: [1, 1], time_taps: 1, stride: [1, 1], dilation: [1, 1], groups: 1, upsample: false };

    /// Whether this is the dense 3x3 window of `conv.hip`.
    pub fn is_dense_3x3(&self) -> bool {
        (self.kernel, self.stride, self.dilation, self.groups) == ([3, 3], [1, 1], [1, 1], 1)
    }
}

/// One checked product over NCHW tensors. The outputs and the residual have consecutive channels.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub op: &'static str,
    pub target: Target<'a>,
    pub window: Window,
    /// Before and after, down and then across.
    pub padding: [[usize; 2]; 2],
    pub border: Border,
    pub input: &'a Tensor,
    pub clip: Clip<'a>,
    pub packed: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub norm: Option<(&'a Norm, Activation)>,
    pub residual: Option<&'a Tensor>,
    pub closing: Closing<'a>,
    pub output: &'a Tensor,
    /// The result's norm and its place, which may be the output.
    pub normed: Option<(PixelNorm<'a>, &'a Tensor)>,
    pub wants_moments: bool,
    /// The bytes that it may take to divide its depth.
    pub scratch: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ProductArgs {
    input: u64,
    filter: u64,
    bias: u64,
    affine: u64,
    residual: u64,
    output: u64,
    moments: u64,
    parts: u64,
    input_strides: [i64; 3],
    residual_strides: [i64; 3],
    output_strides: [i64; 3],
    input_channel_stride: i64,
    channels: i32,
    out_channels: i32,
    phase_bits: i32,
    size: [i32; 2],
    out_size: [i32; 2],
    kernel: [i32; 2],
    stride: [i32; 2],
    dilation: [i32; 2],
    padding: [i32; 2],
    input_activation: i32,
    border: i32,
    groups: Divisor,
    column_blocks: Divisor,
    row_blocks: Divisor,
    frame_chunks: Divisor,
    line: Divisor,
    part_count: Divisor,
    part_size: i32,
    first_block: u32,
    first_column: i32,
    closing: ClosingArgs,
    norm: NormedArgs,
    clip: ClipArgs,
}

/// The blocks that make some of a product's columns.
struct Grid {
    kernel: &'static str,
    program: Program,
    tiles: Tiles,
    aligned: bool,
    first_column: usize,
    column_blocks: usize,
    row_blocks: usize,
    line: usize,
    blocks: usize,
}

impl<'a> Product<'a> {
    /// A 1x1 convolution with nothing around it.
    pub fn pointwise(op: &'static str, target: Target<'a>, [input, packed, output]: [&'a Tensor; 3]) -> Self {
        Self {
            op,
            target,
            window: Window::POINTWISE,
            padding: [[0; 2]; 2],
            border: Border::Zeros,
            input,
            clip: Clip::STILL,
            packed,
            bias: None,
            norm: None,
            residual: None,
            closing: Closing::default(),
            output,
            normed: None,
            wants_moments: false,
            scratch: 0,
        }
    }

    fn channels(&self) -> usize {
        self.input.shape[1] / self.window.groups
    }

    fn out_channels(&self) -> usize {
        self.output.shape[1] / self.window.groups
    }

    /// The output's height and width in one phase.
    fn out_size(&self) -> [usize; 2] {
        [2, 3].map(|axis| self.output.shape[axis] >> usize::from(self.window.upsample))
    }

    fn phases(&self) -> usize {
        if self.window.upsample { 4 } else { 1 }
    }

    /// The filter's height and width in one phase.
    fn kernel(&self) -> [usize; 2] {
        if self.window.upsample { [2, 2] } else { self.window.kernel }
    }

    /// The chunks of a frame's channels, and the taps of each.
    fn depth(&self) -> (usize, usize) {
        let [height, width] = self.kernel();
        (self.channels().div_ceil(chunk(self.target.dtype)), height * width * self.window.time_taps)
    }

    /// In place of padding, such kernels may read the input's first piece, so it must have one.
    fn reads_pieces(&self) -> bool {
        let (input, size) = (self.input, self.input.dtype.size());
        let whole = input.has_aligned_runs(1, PIECE_BYTES / size) && self.channels().is_multiple_of(PIECE_BYTES / size);
        !input.is_empty() && whole && self.clip.is_aligned(size)
    }

    fn writes_runs(&self) -> bool {
        let in_runs = |tensor: &Tensor| tensor.has_aligned_runs(1, RUN);
        in_runs(self.output) && self.residual.is_none_or(in_runs) && self.out_channels().is_multiple_of(RUN)
    }

    /// The variant of `conv.hip` that can run this, if any.
    fn conv_variant(&self) -> Option<(ConvKind, Writes)> {
        let (zeros, still) = (self.border == Border::Zeros, self.clip.is_still(self.window.time_taps));
        let kind = match (self.norm.map(|(_, activation)| activation), self.window.upsample) {
            // The layer that widens a latent is too little work to be worth a program of its own at a cold start.
            (None, false) if self.channels() <= 16 && self.out_channels() >= 256 && zeros && still => return None,
            (None, false) => ConvKind::Plain,
            (None, true) => ConvKind::AfterUpsample,
            (Some(Activation::Silu), false) if zeros && still && self.closing.is_lean() => ConvKind::AfterNormAndSilu,
            _ => return None,
        };
        // Offsets within a patch, which is under 32 pixels a side, are 32-bit.
        let near = self.input.strides[2..].iter().all(|&stride| stride < 1 << 25);
        let thin = zeros || self.padding.as_flattened().iter().all(|&side| side <= 1);
        let writes = if self.writes_runs() { Some(Writes::Runs) } else { kind.ragged(self.out_channels()) };
        writes
            .filter(|_| self.window.is_dense_3x3() && self.reads_pieces() && near && thin)
            .map(|writes| (kind, writes))
    }

    /// With `lean`, the product needs nothing that a lean kernel lacks.
    fn grid(&self, variant: Option<(ConvKind, Writes)>, columns: Range<usize>, lean: bool) -> Result<Grid> {
        let [height, width] = self.out_size();
        let (kernel, aligned, program, tiles, line, row_blocks);
        if let Some((kind, writes)) = variant {
            (kernel, aligned) = ("conv", writes == Writes::Runs);
            (program, tiles) = self.target.conv(columns.len(), kind, writes, lean);
            line = width.div_ceil(TILE_ROWS);
            row_blocks = height.div_ceil(tiles.block_tiles()) * line;
        } else {
            (kernel, aligned) = ("gemm", self.reads_pieces() && self.writes_runs() && self.border == Border::Zeros);
            (program, tiles) = self.target.gemm(columns.len(), aligned);
            line = width;
            row_blocks = (int(self.op, height * width)? as usize).div_ceil(tiles.block_rows());
        }
        let column_blocks = columns.len().div_ceil(tiles.block_columns());
        let blocks = self.output.shape[0] * row_blocks * self.window.groups * self.phases() * column_blocks;
        Ok(Grid {
            kernel,
            program,
            tiles,
            aligned,
            first_column: columns.start,
            column_blocks,
            row_blocks,
            line,
            blocks,
        })
    }

    fn args(&self) -> Result<ProductArgs> {
        let one = |value| int(self.op, value);
        let pair = |[y, x]: [usize; 2]| Ok::<_, crate::Error>([one(y)?, one(x)?]);
        Ok(ProductArgs {
            input: self.input.address(),
            filter: self.packed.address(),
            bias: self.bias.map_or(0, Tensor::address),
            affine: self.norm.map_or(0, |(norm, _)| norm.affine.address()),
            residual: self.residual.map_or(0, Tensor::address),
            output: self.output.address(),
            input_strides: pixel_strides(self.input),
            residual_strides: self.residual.map(pixel_strides).unwrap_or_default(),
            output_strides: pixel_strides(self.output),
            input_channel_stride: self.input.strides[1] as i64,
            channels: one(self.channels())?,
            out_channels: one(self.out_channels())?,
            groups: Divisor::new(self.window.groups),
            frame_chunks: Divisor::new(self.depth().0.max(1)),
            phase_bits: self.window.upsample.into(),
            size: pair([self.input.shape[2], self.input.shape[3]])?,
            out_size: pair(self.out_size())?,
            kernel: pair(self.kernel())?,
            stride: pair(self.window.stride)?,
            dilation: pair(self.window.dilation)?,
            padding: pair(self.padding.map(|[before, _]| before))?,
            input_activation: self.norm.map_or(0, |(_, activation)| activation.code()),
            border: self.border as i32,
            part_count: Divisor::new(1),
            closing: self.closing.args(),
            clip: self.clip.args(self.op, self.window.time_taps)?,
            ..Zeroable::zeroed()
        })
    }
}

impl Device {
    /// Queues the product. If moments are wanted and its kernel gathers them, they come back as partial ones for each
    /// four channels.
    pub(crate) fn product(&self, product: &Product) -> Result<Option<Tensor>> {
        let (output, columns, variant) = (product.output, product.out_channels(), product.conv_variant());
        if output.is_empty() {
            return Ok(None);
        }
        let (mut args, mut normed, mut moments) = (product.args()?, product.normed, None);
        let still = product.clip.is_still(product.window.time_taps);
        let lean = still && product.border == Border::Zeros && normed.is_none();
        let grid = product.grid(variant, 0..columns, lean)?;
        match self.product_in_parts(product, &grid) {
            Some(Err(error)) if error.is_out_of_memory() => {}
            Some(outcome) => return outcome,
            None => {}
        }
        if product.wants_moments && grid.aligned {
            let slots = grid.row_blocks * product.phases() * grid.tiles.waves_down;
            let partial = moments.insert(self.empty(&[output.shape[0], output.shape[1] / 4, slots, 4], DType::F32)?);
            self.launch_grid(product, &grid, ProductArgs { moments: partial.address(), ..args })?;
        } else if let Some(cut) = variant.and_then(|(kind, _)| product.target.conv_cut(columns, kind)) {
            for columns in [0..cut, cut..columns] {
                self.launch_grid(product, &product.grid(variant, columns, lean)?, args)?;
            }
        } else {
            let holds_pixels = variant.is_some() && product.norm.is_none() && grid.aligned && grid.column_blocks == 1;
            if let Some((norm, place)) = normed.take_if(|(norm, place)| holds_pixels && norm.writes_runs(place, RUN)) {
                args.norm = norm.args(place);
                args.output = if place.is_same_view(output) { 0 } else { args.output };
            }
            self.launch_grid(product, &grid, args)?;
        }
        normed.map_or(Ok(()), |(norm, place)| self.pixel_norm(output, norm, place))?;
        Ok(moments)
    }

    /// Queues the product in parts, if `grid` is too small for the chip and they fit its scratch. When memory runs out,
    /// nothing has been written.
    fn product_in_parts(&self, product: &Product, grid: &Grid) -> Option<Result<Option<Tensor>>> {
        let (&Product { input, output, .. }, (chunks, taps)) = (product, product.depth());
        let count = parts::count(grid.blocks, chunks, taps, self.chip().compute_units() as usize);
        // Each block of columns would repeat a norm, and a small image has many of them.
        let norm = product.norm.filter(|_| grid.kernel == "conv");
        let bytes =
            (count + 1) * output.len() * size_of::<f32>() + norm.map_or(0, |_| input.len() * input.dtype.size());
        (count > 1 && grid.aligned && bytes <= product.scratch).then(|| {
            let normalized = norm.map(|(norm, activation)| self.normalize(input, norm, activation)).transpose()?;
            let product = &normalized.as_ref().map_or(*product, |input| Product { input, norm: None, ..*product });
            let shape = [count * output.shape[0], output.shape[1], output.shape[2], output.shape[3]];
            let parts = self.empty_channels_last(&shape, DType::F32)?;
            let grid = product.grid(product.conv_variant(), 0..product.out_channels(), false)?;
            let args = ProductArgs {
                parts: parts.address(),
                output_strides: pixel_strides(&parts),
                bias: 0,
                part_count: Divisor::new(count),
                part_size: int(product.op, output.len())?,
                ..product.args()?
            };
            self.launch_grid(product, &grid, args)?;
            let moments = self.join_parts(product, &parts)?;
            product.normed.map_or(Ok(()), |(norm, place)| self.pixel_norm(output, norm, place))?;
            Ok(moments)
        })
    }

    fn launch_grid(&self, product: &Product, grid: &Grid, args: ProductArgs) -> Result<()> {
        let (op, tiles, (chunks, taps)) = (product.op, grid.tiles, product.depth());
        let blocks = int(op, grid.blocks)? as u64;
        let args = ProductArgs {
            first_column: int(op, grid.first_column)?,
            column_blocks: Divisor::new(grid.column_blocks),
            row_blocks: Divisor::new(grid.row_blocks),
            line: Divisor::new(grid.line),
            ..args
        };
        let (depth, parts) = ((chunks * chunk(product.target.dtype) * taps) as u64, u64::from(args.part_count.value));
        let block_flop = 2 * (tiles.block_rows() * tiles.block_columns()) as u64 * depth;
        self.rehearse(|notes| notes.flop += blocks as f64 * block_flop as f64);
        let (from, threads) = (|block| ProductArgs { first_block: block as u32, ..args }, tiles.threads(self.chip()));
        self.launch_blocks(&grid.program, grid.kernel, blocks * parts, block_flop / parts, threads, from)
    }

    pub(crate) fn target(&self, dtype: DType) -> Result<Target<'_>> {
        Ok(Target { chip: self.chip(), dtype, unit: self.matrix_unit(dtype)? })
    }
}
