//! Copies, casts and pointwise arithmetic: the ops of `elementwise.hip`.

use bytemuck::{Pod, Zeroable};

use super::launch::{PIECE_BYTES, THREADS, dtype_code, extents, grid, launches};
use super::programs;
use crate::{DType, Device, Error, Result, Tensor};

/// A function applied to each element.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`, with NaN kept.
    Relu,
    /// `x / (1 + exp(-x))`.
    Silu,
    /// The hyperbolic tangent.
    Tanh,
}

impl Activation {
    /// Its code in `values.h`.
    pub(super) fn code(self) -> i32 {
        self as i32
    }
}

const MAX_RANK: usize = 6;
const WIDE: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ElementwiseArgs {
    output: u64,
    input: u64,
    other: u64,
    scales: u64,
    shifts: u64,
    count: u64,
    first_block: u64,
    sizes: [u64; MAX_RANK],
    strides: [[i64; MAX_RANK]; 4],
    output_type: i32,
    input_type: i32,
    copies: i32,
    rank: i32,
    multiplies: i32,
    activation: i32,
    rescales: i32,
    unused: i32,
    scale: f32,
    shift: f32,
}

/// The steps between reading an element and writing it, in their order. Tensors broadcast to the output's shape.
#[derive(Clone, Copy, Default)]
pub(super) struct Steps<'a> {
    /// f32 factors.
    pub scales: Option<&'a Tensor>,
    /// f32 terms, with the strides of the factors if there are both.
    pub shifts: Option<&'a Tensor>,
    /// One factor and one term for all.
    pub rescale: Option<(f32, f32)>,
    /// A tensor of the output's type to add, or to multiply by.
    pub other: Option<&'a Tensor>,
    pub multiplies: bool,
    pub activation: Activation,
}

/// One dimension of a walk, with each operand's stride.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Dimension {
    size: usize,
    strides: [usize; 4],
}

/// The fewest dimensions that walk the operands together, innermost first. The first operand sets the order.
fn dimensions(operands: [Option<&Tensor>; 4], output: &Tensor) -> Vec<Dimension> {
    let mut walk: Vec<Dimension> = Vec::new();
    for axis in output.axis_order().into_iter().rev().filter(|&axis| output.shape[axis] != 1) {
        let strides = operands.map(|operand| operand.map_or(0, |tensor| tensor.strides[axis]));
        match walk.last_mut() {
            Some(inner) if inner.strides.map(|stride| stride * inner.size) == strides => {
                inner.size *= output.shape[axis]
            }
            _ => walk.push(Dimension { size: output.shape[axis], strides }),
        }
    }
    walk
}

/// Whether a thread can take [`WIDE`] elements of this operand at once.
fn allows_wide(walk: &[Dimension], operand: usize, tensor: &Tensor) -> bool {
    let bytes = PIECE_BYTES.min(WIDE * tensor.dtype.size());
    let aligned = |outer: &Dimension| (outer.strides[operand] * tensor.dtype.size()).is_multiple_of(bytes);
    walk.split_first().is_some_and(|(inner, outer)| {
        inner.size % WIDE == 0 && inner.strides[operand] == 1 && outer.iter().all(aligned)
    }) && tensor.address().is_multiple_of(bytes as u64)
}

impl Device {
    /// Writes `source` into `destination`, converting its type and broadcasting it as needed.
    ///
    /// Every tensor that shares the destination's memory sees the change.
    pub fn copy(&self, source: &Tensor, destination: &Tensor) -> Result<()> {
        self.elementwise("copy", source, Steps::default(), destination)
    }

    /// The tensor in another type, rounded to nearest, with the same order in memory. In its own type it is shared.
    pub fn cast(&self, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        self.check_owns(tensor)?;
        if tensor.dtype == dtype {
            return Ok(tensor.clone());
        }
        self.map("cast", tensor, Steps::default(), dtype)
    }

    /// The tensor in row-major order with no gaps. One that already is, is shared.
    pub fn contiguous(&self, tensor: &Tensor) -> Result<Tensor> {
        self.check_owns(tensor)?;
        if tensor.is_contiguous() {
            return Ok(tensor.clone());
        }
        let output = self.empty(&tensor.shape, tensor.dtype)?;
        self.copy(tensor, &output)?;
        Ok(output)
    }

    /// `a + b`, broadcast together.
    pub fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.binary("add", a, b, false)
    }

    /// `a * b`, broadcast together.
    pub fn mul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.binary("mul", a, b, true)
    }

    /// `tensor * scale + shift`.
    pub fn affine(&self, tensor: &Tensor, scale: f32, shift: f32) -> Result<Tensor> {
        let dtype = self.float_operands("affine", tensor, &[])?;
        self.map("affine", tensor, Steps { rescale: Some((scale, shift)), ..Steps::default() }, dtype)
    }

    /// The activation of each element.
    pub fn activate(&self, tensor: &Tensor, activation: Activation) -> Result<Tensor> {
        let dtype = self.float_operands("activate", tensor, &[])?;
        self.map("activate", tensor, Steps { activation, ..Steps::default() }, dtype)
    }

    /// Repeats each pixel of NCHW images `factor` times down and across.
    ///
    /// Before a 3x3 convolution, [`FilterOptions::upsample`](crate::FilterOptions::upsample) does this for free.
    pub fn upsample_nearest(&self, images: &Tensor, factor: usize) -> Result<Tensor> {
        let [n, c, h, w] = extents("upsample", images, "batch, channels, height, width")?;
        if factor == 0 {
            return Err(Error::invalid("upsample", "the factor is 0"));
        }
        let shape = [n, c, h.saturating_mul(factor), w.saturating_mul(factor)];
        let output = self.empty_in_order(&shape, images.dtype, &images.axis_order())?;
        self.copy(&images.reshape(&[n, c, h, 1, w, 1])?, &output.reshape(&[n, c, h, factor, w, factor])?)?;
        Ok(output)
    }

    fn binary(&self, op: &'static str, a: &Tensor, b: &Tensor, multiplies: bool) -> Result<Tensor> {
        let dtype = self.float_operands(op, a, &[b])?;
        let rank = a.shape.len().max(b.shape.len());
        let extent = |t: &Tensor, axis: usize| (axis + t.shape.len()).checked_sub(rank).map_or(1, |own| t.shape[own]);
        let shape: Vec<_> = (0..rank).map(|i| if extent(a, i) == 1 { extent(b, i) } else { extent(a, i) }).collect();
        self.map(op, &a.broadcast_to(&shape)?, Steps { other: Some(b), multiplies, ..Steps::default() }, dtype)
    }

    /// Runs `steps` into a new tensor that is ordered in memory as `input` is.
    pub(super) fn map(&self, op: &'static str, input: &Tensor, steps: Steps, dtype: DType) -> Result<Tensor> {
        let output = self.empty_in_order(&input.shape, dtype, &input.axis_order())?;
        self.elementwise(op, input, steps, &output)?;
        Ok(output)
    }

    pub(super) fn elementwise(&self, op: &'static str, input: &Tensor, steps: Steps, output: &Tensor) -> Result<()> {
        self.check_owns(output)?;
        let prepare = |tensor: &Tensor| self.check_owns(tensor).and_then(|()| tensor.broadcast_to(&output.shape));
        let optional = |tensor: Option<&Tensor>| tensor.map(prepare).transpose();
        let (input, other) = (prepare(input)?, optional(steps.other)?);
        let (scales, shifts) = (optional(steps.scales)?, optional(steps.shifts)?);
        let operands = [Some(output), Some(&input), other.as_ref(), scales.as_ref(), shifts.as_ref()];
        let sources: Vec<&Tensor> = operands[1..].iter().flatten().copied().collect();
        output.check_writable(op, &[], &sources)?;

        let plain = sources.len() == 1 && steps.rescale.is_none() && steps.activation == Activation::Identity;
        let copies = plain && input.dtype == output.dtype;
        if !copies && matches!(output.dtype, DType::F8E4M3 | DType::F8E5M2) {
            return Err(Error::invalid(op, format!("{} can be read, but nothing rounds to it", output.dtype)));
        }
        if output.is_empty() {
            return Ok(());
        }
        let mut walk = dimensions([operands[0], operands[1], operands[2], operands[3].or(operands[4])], output);
        if walk.len() > MAX_RANK {
            let problem =
                format!("the layouts have {} separate axes, and at most {MAX_RANK} are supported", walk.len());
            return Err(Error::invalid(op, problem));
        }
        let wide =
            operands.iter().enumerate().all(|(i, tensor)| tensor.is_none_or(|t| allows_wide(&walk, i.min(3), t)));
        if wide {
            walk[0] = Dimension { size: walk[0].size / WIDE, strides: walk[0].strides.map(|stride| stride * WIDE) };
        }

        let [_, _, other, scales, shifts] = operands.map(|operand| operand.map_or(0, Tensor::address));
        let (scale, shift) = steps.rescale.unwrap_or_default();
        let mut args = ElementwiseArgs {
            output: output.address(),
            input: input.address(),
            other,
            scales,
            shifts,
            count: walk.iter().map(|dimension| dimension.size as u64).product(),
            output_type: dtype_code(output.dtype),
            input_type: dtype_code(input.dtype),
            copies: copies.into(),
            rank: walk.len() as i32,
            multiplies: steps.multiplies.into(),
            activation: steps.activation.code(),
            rescales: steps.rescale.is_some().into(),
            scale,
            shift,
            ..Zeroable::zeroed()
        };
        for (d, dimension) in walk.iter().enumerate() {
            args.sizes[d] = dimension.size as u64;
            for (strides, stride) in args.strides.iter_mut().zip(dimension.strides) {
                strides[d] = stride as i64;
            }
        }
        let program = programs::untyped(&roctane_kernels::ELEMENTWISE, self.chip());
        let kernel = if wide { "elementwise_wide" } else { "elementwise" };
        // A block's 16 KiB of traffic takes a compute unit about as long as this much arithmetic.
        const BLOCK_FLOP: u64 = 200_000;
        for blocks in launches(args.count.div_ceil(THREADS.into()), BLOCK_FLOP, self.chip().compute_units()) {
            args.first_block = blocks.start;
            self.launch(&program, kernel, grid(&blocks), THREADS, &args)?;
        }
        Ok(())
    }
}
