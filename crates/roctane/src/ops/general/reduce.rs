//! Reductions and cumulative folds: the ops of `reduce.hip`.

use bytemuck::{Pod, Zeroable};

use super::team::{Teams, rows};
use super::walk::{Axis, MAX_STEPS, Walk, WalkArgs};
use crate::ops::launch::{Class, Data, THREADS, check_axes, check_index_type};
use crate::ops::programs;
use crate::{DType, Device, Error, Result, Tensor};

/// `WIDE` in `reduce.hip`.
const WIDE: usize = 4;

/// The most parts of a row in one launch, which is the limit of a grid's second axis.
const MAX_PARTS: usize = 65_535;

/// A way to combine many elements into one. Integers wrap, and floats are combined in f32 or f64.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fold {
    /// The sum, which is 0 for no elements.
    Sum,
    /// The product, which is 1 for no elements.
    Product,
    /// The least, or NaN if there is one.
    Min,
    /// The greatest, or NaN if there is one.
    Max,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ReduceArgs {
    rows: WalkArgs<2>,
    elements: WalkArgs<2>,
    output: Data,
    input: Data,
    places: Data,
    earlier_places: u64,
    part_stride: u64,
    divisor: u64,
    teams: Teams,
    part_length: u32,
    fold: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ScanArgs {
    rows: WalkArgs<3>,
    output: Data,
    input: Data,
    carries: u64,
    length: u64,
    part_length: u64,
    strides: [u64; 3],
    teams: Teams,
    fold: i32,
    unused: i32,
}

/// What a reduction gives.
#[derive(Clone, Copy)]
enum Goal<'a> {
    /// The fold, divided by this.
    Value(usize),
    /// The place of the extreme. Each element's place is its own, or that in a tensor of the input's layout.
    Place(Option<&'a Tensor>),
}

/// Reductions. The axes that are reduced stay in the shape, with an extent of 1. The order of the arithmetic depends
/// only on the layout and the chip, so results repeat exactly.
impl Device {
    /// Folds `axes`, into the tensor's own type.
    ///
    /// ```
    /// # use roctane::{Device, DeviceOptions, Fold};
    /// # let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?))?;
    /// let x = device.tensor_from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
    /// assert_eq!(device.reduce(Fold::Sum, &x, &[0])?.to_vec::<f32>()?, [4.0, 6.0]);
    /// # Ok::<(), roctane::Error>(())
    /// ```
    pub fn reduce(&self, fold: Fold, tensor: &Tensor, axes: &[usize]) -> Result<Tensor> {
        let (output, count) = self.reduced("reduce", fold, tensor, axes, tensor.dtype)?;
        if count == 0 {
            return self.full(&output.shape, fold == Fold::Product, tensor.dtype);
        }
        self.reduce_into(fold, Goal::Value(1), tensor, axes, &output).map(|()| output)
    }

    /// The mean over `axes`. That of integers is rounded towards zero; that of no elements is NaN, or 0 for integers.
    pub fn mean(&self, tensor: &Tensor, axes: &[usize]) -> Result<Tensor> {
        let (output, count) = self.reduced("mean", Fold::Sum, tensor, axes, tensor.dtype)?;
        if count == 0 {
            return self.full(&output.shape, f64::NAN, tensor.dtype);
        }
        self.reduce_into(Fold::Sum, Goal::Value(count), tensor, axes, &output).map(|()| output)
    }

    /// Where along `axis` the first NaN lies, or else the first least element, as integers of 32 or 64 bits.
    pub fn argmin(&self, tensor: &Tensor, axis: usize, indices: DType) -> Result<Tensor> {
        self.find_extreme("argmin", Fold::Min, tensor, axis, indices)
    }

    /// Where along `axis` the first NaN lies, or else the first greatest element, as integers of 32 or 64 bits.
    pub fn argmax(&self, tensor: &Tensor, axis: usize, indices: DType) -> Result<Tensor> {
        self.find_extreme("argmax", Fold::Max, tensor, axis, indices)
    }

    /// For each element, the fold of `axis` up to and with it.
    pub fn cumulative(&self, fold: Fold, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        self.check_owns(tensor)?;
        check_axes("cumulative", tensor, &[axis])?;
        let output = self.empty_like(tensor, tensor.dtype)?;
        if output.is_empty() {
            return Ok(output);
        }
        let (length, plain) = (tensor.shape[axis], rows(tensor, &[axis], [&output, tensor]));
        let teams = Teams::new(self.chip(), &plain, length, tensor.strides[axis] as isize);
        let part_length = teams.part_length(self.chip(), plain.count(), length).max(length.div_ceil(MAX_PARTS));
        let parts = length.div_ceil(part_length);
        let carries = (parts > 1).then(|| self.carries(fold, tensor, axis, part_length)).transpose()?;

        let operands = [&output, tensor, carries.as_ref().unwrap_or(&output)];
        let program = programs::general(&roctane_kernels::REDUCE, self.chip(), Class::of(tensor.dtype));
        rows(tensor, &[axis], operands).pieces(MAX_STEPS / length, &mut |rows| {
            let args = ScanArgs {
                rows,
                output: output.data(),
                input: tensor.data(),
                carries: operands[2].address(),
                length: length as u64,
                part_length: part_length as u64,
                strides: operands.map(|operand| operand.strides[axis] as u64),
                teams,
                fold: fold as i32,
                unused: 0,
            };
            self.launch(&program, "scan", [teams.blocks(rows.count as usize) as u32, parts as u32, 1], THREADS, &args)
        })?;
        self.inherit(&output, [tensor]);
        Ok(output)
    }

    /// The fold of `axis` up to the end of each part but the last, in the type of the arithmetic.
    fn carries(&self, fold: Fold, tensor: &Tensor, axis: usize, part_length: usize) -> Result<Tensor> {
        let parts = (tensor.shape[axis] - 1) / part_length;
        let mut split = tensor.clone();
        split.shape[axis] = part_length;
        split.shape.insert(axis, parts);
        split.strides.insert(axis, part_length * tensor.strides[axis]);
        let (mut totals, _) = self.reduced("cumulative", fold, &split, &[axis + 1], tensor.dtype.arithmetic())?;
        self.reduce_into(fold, Goal::Value(1), &split, &[axis + 1], &totals)?;
        totals.shape.remove(axis + 1);
        totals.strides.remove(axis + 1);
        self.cumulative(fold, &totals, axis)
    }

    fn find_extreme(&self, op: &'static str, fold: Fold, tensor: &Tensor, axis: usize, dtype: DType) -> Result<Tensor> {
        let (output, count) = self.reduced(op, fold, tensor, &[axis], dtype)?;
        check_index_type(op, dtype, count)?;
        self.reduce_into(fold, Goal::Place(None), tensor, &[axis], &output).map(|()| output)
    }

    /// Checks a reduction, and returns room for its result and the number of elements that go into each of its own.
    fn reduced(
        &self,
        op: &'static str,
        fold: Fold,
        tensor: &Tensor,
        axes: &[usize],
        dtype: DType,
    ) -> Result<(Tensor, usize)> {
        self.check_owns(tensor)?;
        check_axes(op, tensor, axes)?;
        let mut shape = tensor.shape.clone();
        let count = axes.iter().map(|&axis| std::mem::replace(&mut shape[axis], 1)).product();
        if count == 0 && !shape.contains(&0) && matches!(fold, Fold::Min | Fold::Max) {
            return Err(Error::invalid(
                op,
                format!("axes {axes:?} of {:?} are empty, and have no extreme", tensor.shape),
            ));
        }
        Ok((self.empty_in_order(&shape, dtype, &tensor.axis_order())?, count))
    }

    fn reduce_into(&self, fold: Fold, goal: Goal, input: &Tensor, axes: &[usize], output: &Tensor) -> Result<()> {
        if input.is_empty() {
            return Ok(());
        }
        let finds = matches!(goal, Goal::Place(_));
        let mut rows = rows(input, axes, [output, input]);
        let folded = input.axis_order().into_iter().rev().filter(|axis| axes.contains(axis));
        let mut elements = Walk::new(
            folded.map(|axis| Axis { size: input.shape[axis], strides: [input.strides[axis] as isize, finds.into()] }),
        );
        let kernel = if finds {
            "find_extreme"
        } else if elements.has_runs(0, input, WIDE) && rows.aligns(1, input, WIDE, 0) {
            elements.widen(WIDE);
            "reduce_along"
        } else if rows.has_runs(0, output, WIDE) && rows.has_runs(1, input, WIDE) && elements.aligns(0, input, WIDE, 0)
        {
            rows.widen(WIDE);
            "reduce_across"
        } else {
            "reduce"
        };
        // A run of a few loads does not keep a team's reads together, so the stride beyond it decides.
        let leading = elements.axes.iter().find(|axis| axis.size >= 8).unwrap_or(&elements.axes[0]);
        let teams = Teams::new(self.chip(), &rows, elements.count(), leading.strides[0]);
        let part_length = teams.part_length(self.chip(), rows.count(), elements.count());
        let mut stretches = Vec::new();
        elements.pieces(MAX_STEPS.min(MAX_PARTS * part_length), &mut |stretch| {
            stretches.push((stretch, (stretch.count as usize).div_ceil(part_length)));
            Ok(())
        })?;
        let parts: usize = stretches.iter().map(|&(_, parts)| parts).sum();

        // Parts lie one whole output after another, along a new first axis.
        let of_parts = |dtype| {
            let shape = [&[parts], output.shape()].concat();
            Ok::<_, Error>(
                self.empty(&shape, dtype)?.view(shape.into(), [&[output.len()], output.strides()].concat().into()),
            )
        };
        let (values, places) = match (parts, finds) {
            (1, false) => (Some(output.clone()), None),
            (1, true) => (None, Some(output.clone())),
            _ => (Some(of_parts(input.dtype.arithmetic())?), finds.then(|| of_parts(DType::I64)).transpose()?),
        };
        let program = programs::general(&roctane_kernels::REDUCE, self.chip(), Class::of(input.dtype));
        let (divisor, earlier_places) = match goal {
            Goal::Value(divisor) => (divisor, 0),
            Goal::Place(earlier) => (1, earlier.map_or(0, Tensor::address)),
        };
        for (elements, own_parts) in stretches {
            rows.pieces(MAX_STEPS / elements.count as usize, &mut |rows| {
                let args = ReduceArgs {
                    rows,
                    elements,
                    output: Data::optional(values.as_ref()),
                    input: input.data(),
                    places: Data::optional(places.as_ref()),
                    earlier_places,
                    part_stride: output.len() as u64,
                    divisor: if parts == 1 { divisor as u64 } else { 1 },
                    teams,
                    part_length: part_length as u32,
                    fold: fold as i32,
                };
                let grid = [teams.blocks(rows.count as usize) as u32, own_parts as u32, 1];
                self.launch(&program, kernel, grid, THREADS, &args)
            })?;
            rows.starts[0] += (own_parts * output.len()) as isize;
        }
        self.inherit(values.as_ref().unwrap_or(output), [input]);
        match values.filter(|_| parts > 1) {
            Some(values) => {
                let goal = if finds { Goal::Place(places.as_ref()) } else { goal };
                self.reduce_into(fold, goal, &values, &[0], &output.broadcast_to(&[&[1], output.shape()].concat())?)
            }
            None => Ok(()),
        }
    }
}
