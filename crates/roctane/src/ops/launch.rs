//! What every op needs to reach its kernel: type codes, checked sizes, and launches of bounded length.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::compile::Program;
use crate::{DType, Device, Error, Result, Tensor};

/// The threads of a block, in every kernel that has no matrix tile.
pub(crate) const THREADS: u32 = 256;

/// The bytes of the widest load or store.
pub(crate) const PIECE_BYTES: usize = 16;

/// The work that one launch gives each compute unit. The slowest supported one takes about 0.3 s over it, well short
/// of the two seconds after which a desktop driver resets the GPU.
pub(crate) const FLOP_PER_UNIT: u64 = 16_000_000_000;

/// The most terms of one sum that a product's kernel takes. One block walks them all, and at this many does about as
/// much as a compute unit may in one launch.
pub(crate) const MAX_DEPTH: usize = 1 << 19;

/// With up to 512 threads each, this keeps a launch below HIP's limit of 2^32 threads.
const MAX_BLOCKS: u64 = 1 << 22;

/// The type's code in `chip.h`.
pub(crate) fn dtype_code(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 1,
        DType::BF16 => 2,
        DType::F64 => 3,
        DType::U8 => 4,
        DType::F8E4M3 => 5,
        DType::F8E5M2 => 6,
        DType::I8 => 7,
        DType::U16 => 8,
        DType::I16 => 9,
        DType::U32 => 10,
        DType::I32 => 11,
        DType::U64 => 12,
        DType::I64 => 13,
    }
}

/// The arithmetic that a general program does, in the order of its codes in `numbers.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// f32, for it and every narrower float.
    Single,
    Double,
    Integer,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Single, Self::Double, Self::Integer];

    /// The steps of a launch that calls the maths library, where f32 may take `steps`. Radeons are 16 or 32 times
    /// slower in f64.
    pub fn library_steps(self, steps: usize) -> usize {
        if self == Self::Double { steps / 16 } else { steps }
    }

    pub fn of(dtype: DType) -> Self {
        match dtype.arithmetic() {
            DType::F32 => Self::Single,
            DType::F64 => Self::Double,
            _ => Self::Integer,
        }
    }
}

/// `Divisor` in `steps.h`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Divisor {
    pub value: u32,
    pub reciprocal: u32,
    pub shift: u32,
}

impl Divisor {
    /// For a value from 1 to 2^31.
    pub fn new(value: usize) -> Self {
        let (size, power) = (value as u64, value.next_power_of_two() as u64);
        Self { value: value as u32, reciprocal: (((power - size) << 32) / size + 1) as u32, shift: power.ilog2() }
    }
}

/// A tensor as the general kernels take it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Data {
    pub address: u64,
    pub dtype: i32,
    pub unused: i32,
}

impl Data {
    pub fn optional(tensor: Option<&Tensor>) -> Self {
        tensor.map_or(Self::zeroed(), Tensor::data)
    }
}

impl Tensor {
    pub(crate) fn data(&self) -> Data {
        Data { address: self.address(), dtype: dtype_code(self.dtype), unused: 0 }
    }
}

pub(crate) fn check_axes(op: &'static str, tensor: &Tensor, axes: &[usize]) -> Result<()> {
    if axes.iter().enumerate().any(|(i, axis)| *axis >= tensor.shape.len() || axes[..i].contains(axis)) {
        return Err(Error::invalid(op, format!("{axes:?} are not distinct axes of {:?}", tensor.shape)));
    }
    Ok(())
}

pub(crate) fn check_float(op: &'static str, dtype: DType) -> Result<()> {
    if dtype.is_float() { Ok(()) } else { Err(Error::invalid(op, format!("it takes floats, not {dtype}; cast first"))) }
}

/// Checks that kernels can write indices below `count` in this type.
pub(crate) fn check_index_type(op: &'static str, dtype: DType, count: usize) -> Result<()> {
    if dtype.size() < 4 || dtype.integer_range().is_none_or(|range| count as i128 > range.end() + 1) {
        let problem =
            format!("indices are integers of 32 or 64 bits that can count {count} places, and {dtype} is not");
        return Err(Error::invalid(op, problem));
    }
    Ok(())
}

/// The types that the matrix kernels compute in.
pub(crate) const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// A size that a kernel holds in 32 bits. The margin lets kernels round it up to whole tiles.
pub(crate) fn int(op: &'static str, value: usize) -> Result<i32> {
    const LIMIT: usize = (1 << 31) - (1 << 16);
    if value > LIMIT {
        return Err(Error::invalid(op, format!("an extent of {value} is over the limit of {LIMIT}; split the work")));
    }
    Ok(value as i32)
}

/// Divides `blocks` of `flop` each into launches. All but the last fill the chip evenly.
fn launches(blocks: u64, flop: u64, compute_units: u32) -> impl Iterator<Item = Range<u64>> {
    let per_unit = (FLOP_PER_UNIT / flop.max(1) / 2 * 2).max(1);
    let size = per_unit.saturating_mul(compute_units.max(1).into()).min(MAX_BLOCKS);
    (0..blocks.div_ceil(size)).map(move |index| index * size..blocks.min((index + 1) * size))
}

impl Device {
    /// Runs `blocks` of `flop` each, in launches of bounded length. `args` is given each launch's first block.
    pub(crate) fn launch_blocks<A: Pod>(
        &self,
        program: &Program,
        kernel: &'static str,
        blocks: u64,
        flop: u64,
        threads: u32,
        args: impl Fn(u64) -> A,
    ) -> Result<()> {
        launches(blocks, flop, self.chip().compute_units()).try_for_each(|range| {
            self.launch(program, kernel, [(range.end - range.start) as u32, 1, 1], threads, &args(range.start))
        })
    }

    /// Checks that the tensors are on this device and of one type that the matrix kernels compute in, and returns that type.
    pub(crate) fn float_operands(&self, op: &'static str, first: &Tensor, others: &[&Tensor]) -> Result<DType> {
        if !FLOATS.contains(&first.dtype) {
            return Err(Error::invalid(
                op,
                format!("it computes in f32, f16 or bf16, not {}; cast first", first.dtype),
            ));
        }
        self.operands(first, others)
    }

    /// Checks that an output that the caller gave has the result's shape, and the device and the type of `operand`.
    pub(crate) fn check_output(
        &self,
        op: &'static str,
        operand: &Tensor,
        shape: &[usize],
        output: &Tensor,
    ) -> Result<()> {
        self.operands(operand, &[output])?;
        if output.shape != shape {
            return Err(Error::invalid(op, format!("the result is {shape:?}, but its output is {:?}", output.shape)));
        }
        Ok(())
    }

    /// Checks that the tensors are on this device and of one type, and returns that type.
    pub(crate) fn operands(&self, first: &Tensor, others: &[&Tensor]) -> Result<DType> {
        for tensor in std::iter::once(&first).chain(others) {
            self.check_owns(tensor)?;
            if tensor.dtype != first.dtype {
                return Err(Error::DTypeMismatch { expected: first.dtype, found: tensor.dtype });
            }
        }
        Ok(first.dtype)
    }
}

/// The shape of a tensor that must have `N` axes, which `axes` names.
pub(crate) fn extents<const N: usize>(op: &'static str, tensor: &Tensor, axes: &str) -> Result<[usize; N]> {
    let wrong = |_| Error::invalid(op, format!("expected a shape of [{axes}], but got {:?}", tensor.shape));
    tensor.shape.as_slice().try_into().map_err(wrong)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_cover_every_block_once_and_none_is_long() {
        for (blocks, flop, units) in [(1, 1, 1), (1 << 33, 100, 48), (100_000, 600_000_000, 6), (9, 1 << 40, 2)] {
            let mut next = 0;
            for launch in launches(blocks, flop, units) {
                let size = launch.end - launch.start;
                assert_eq!(launch.start, next);
                assert!(size > 0 && size * 512 < 1 << 32);
                assert!(size * flop <= FLOP_PER_UNIT.max(flop) * u64::from(units));
                next = launch.end;
            }
            assert_eq!(next, blocks);
        }
    }
}
