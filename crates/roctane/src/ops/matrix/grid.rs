//! The launches of a built-in convolution: `conv.hip` where it applies, else `gemm.hip`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::pack::chunk;
use super::parts;
use super::pixel_norm::NormedArgs;
use super::product::{Product, RUN};
use super::steps::{Border, ClipArgs, ClosingArgs, pixel_strides};
use super::tiles::{TILE_ROWS, Tiles};
use crate::compile::Program;
use crate::ops::launch::{Divisor, int};
use crate::ops::programs::{ConvKind, Target, Writes};
use crate::{DType, Device, Result, Tensor};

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

impl Product<'_> {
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
