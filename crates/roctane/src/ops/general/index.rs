//! Gathering and scattering: the ops of `index.hip`.

use bytemuck::{Pod, Zeroable};

use super::sort::Order;
use super::walk::{MAX_STEPS, Walk, WalkArgs};
use crate::compile::Program;
use crate::dims::Dims;
use crate::ops::launch::{Class, Data, check_axes};
use crate::ops::programs;
use crate::{DType, Device, Error, Result, Tensor};

/// The most updates that are sorted together. If all had one index, a single thread would apply them.
const MAX_RUN: usize = 1 << 18;

/// A tensor of any integer type, as indices. A `&Tensor` converts into one.
///
/// An index that is negative or too large touches no memory: gathering gives 0 for it, and scattering passes it over.
/// The device stays usable, and [`Error::IndexOutOfRange`] goes to those whom it concerns:
///
/// - The thread that queued the op gets it from its next synchronisation or read. Once it has had it from a
///   synchronisation or from the result itself, it can read what the op left.
/// - Any other thread gets it from every read of the op's result, or of what is computed from that. This holds for all
///   views of a result's memory, until an op overwrites the whole of it.
#[derive(Debug, Clone, Copy)]
pub struct Indices<'a> {
    tensor: &'a Tensor,
    skips_greatest: bool,
}

impl<'a> Indices<'a> {
    /// Indices in which the greatest value of their type means "none". It acts as one out of range, but is no error.
    pub fn with_gaps(tensor: &'a Tensor) -> Self {
        Self { tensor, skips_greatest: true }
    }

    fn data(self, record: u64) -> IndexData {
        let skipped = self.tensor.dtype.integer_range().filter(|_| self.skips_greatest);
        IndexData { data: self.tensor.data(), record, skipped: skipped.map_or(0, |range| *range.end() as u64) }
    }
}

impl<'a> From<&'a Tensor> for Indices<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { tensor, skips_greatest: false }
    }
}

/// What scattering does to an element. Those that share an index are applied in their order, so results repeat exactly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Update {
    /// Adds to it.
    Add,
    /// Multiplies it.
    Mul,
    /// Keeps the lesser, or NaN.
    Min,
    /// Keeps the greater, or NaN.
    Max,
    /// Replaces it.
    Set,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct IndexData {
    data: Data,
    record: u64,
    skipped: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GatherArgs {
    walk: WalkArgs<3>,
    output: u64,
    input: u64,
    indices: IndexData,
    bound: u64,
    stride_bytes: u64,
    bytes: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ScatterArgs {
    walk: WalkArgs<5>,
    output: Data,
    source: Data,
    indices: IndexData,
    order: u64,
    bound: u64,
    length: u64,
    strides: [u64; 4],
    fold: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct OffsetArgs {
    walk: WalkArgs<2>,
    offsets: u64,
    indices: IndexData,
    bound: u64,
    stride: u64,
}

/// Every kind of indexing, in one form: `indices` pick entries of one axis of `table`.
struct Lookup {
    op: &'static str,
    table: Tensor,
    axis: usize,
    /// They broadcast to `shape`, and have its extent on `axis`.
    indices: Tensor,
    skips_greatest: bool,
    /// That of what is picked.
    shape: Dims,
    /// What divides every offset that an index can stand for.
    grains: Vec<usize>,
}

/// Indexing. The three ops that read give row-major results; the three that write change `destination` in place.
impl Device {
    /// The entries of `axis` that a vector of indices names: `out[a, i, b] = tensor[a, indices[i], b]`.
    ///
    /// ```
    /// # use roctane::{Device, DeviceOptions};
    /// # let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?))?;
    /// let table = device.tensor_from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
    /// let tokens = device.tensor_from_slice(&[1u32, 0], &[2])?;
    /// assert_eq!(device.index_select(&table, 0, &tokens)?.to_vec::<f32>()?, [3.0, 4.0, 1.0, 2.0]);
    /// # Ok::<(), roctane::Error>(())
    /// ```
    pub fn index_select<'a>(&self, tensor: &Tensor, axis: usize, indices: impl Into<Indices<'a>>) -> Result<Tensor> {
        self.pick(&self.entries("index_select", tensor, axis, indices.into())?)
    }

    /// `out[a, i, b] = tensor[a, indices[a, i, b], b]`. The indices' other axes may be shorter than the tensor's.
    pub fn gather<'a>(&self, tensor: &Tensor, axis: usize, indices: impl Into<Indices<'a>>) -> Result<Tensor> {
        self.pick(&self.elements("gather", tensor, axis, indices.into())?)
    }

    /// `out[i, b] = tensor[indices[i, 0], .., indices[i, k - 1], b]`, where `i` and `b` stand for any number of axes.
    pub fn gather_nd<'a>(&self, tensor: &Tensor, indices: impl Into<Indices<'a>>) -> Result<Tensor> {
        let (lookup, shape) = self.slices("gather_nd", tensor, indices.into())?;
        self.pick(&lookup)?.reshape(&shape)
    }

    /// The reverse of [`Device::index_select`]: `source[a, i, b]` updates `destination[a, indices[i], b]`.
    pub fn index_update<'a>(
        &self,
        update: Update,
        destination: &Tensor,
        axis: usize,
        indices: impl Into<Indices<'a>>,
        source: &Tensor,
    ) -> Result<()> {
        let lookup = self.entries("index_update", destination, axis, indices.into())?;
        self.put(update, destination, &lookup, source)
    }

    /// The reverse of [`Device::gather`]: `source[a, i, b]` updates `destination[a, indices[a, i, b], b]`.
    pub fn scatter<'a>(
        &self,
        update: Update,
        destination: &Tensor,
        axis: usize,
        indices: impl Into<Indices<'a>>,
        source: &Tensor,
    ) -> Result<()> {
        self.put(update, destination, &self.elements("scatter", destination, axis, indices.into())?, source)
    }

    /// The reverse of [`Device::gather_nd`]: `source[i, b]` updates `destination[indices[i, 0], .., b]`.
    pub fn scatter_nd<'a>(
        &self,
        update: Update,
        destination: &Tensor,
        indices: impl Into<Indices<'a>>,
        source: &Tensor,
    ) -> Result<()> {
        let (lookup, shape) = self.slices("scatter_nd", destination, indices.into())?;
        self.put(update, destination, &lookup, &self.reshaped(&source.broadcast_to(&shape)?, &lookup.shape)?)
    }

    fn entries(&self, op: &'static str, table: &Tensor, axis: usize, indices: Indices) -> Result<Lookup> {
        check_axes(op, table, &[axis])?;
        let [count] = crate::ops::launch::extents(op, indices.tensor, "indices")?;
        let (mut spread, mut shape) = (vec![1; table.shape.len()], table.shape.clone());
        (spread[axis], shape[axis]) = (count, count);
        self.lookup(op, table, axis, Indices { tensor: &indices.tensor.reshape(&spread)?, ..indices }, shape)
    }

    fn elements(&self, op: &'static str, table: &Tensor, axis: usize, indices: Indices) -> Result<Lookup> {
        check_axes(op, table, &[axis])?;
        let shape = indices.tensor.shape.clone();
        if shape.len() != table.shape.len() || (0..shape.len()).any(|i| i != axis && shape[i] > table.shape[i]) {
            return Err(Error::invalid(
                op,
                format!("indices of {shape:?} do not fit axis {axis} of {:?}", table.shape),
            ));
        }
        self.lookup(op, table, axis, indices, shape)
    }

    /// Turns coordinates into offsets, which index a view that has an entry for each. Also returns the whole shape.
    fn slices(&self, op: &'static str, table: &Tensor, indices: Indices) -> Result<(Lookup, Vec<usize>)> {
        self.check_indexing(op, table, indices)?;
        let given = indices.tensor.shape();
        let Some((&depth, batch)) = given.split_last().filter(|(depth, _)| **depth <= table.shape.len()) else {
            return Err(Error::invalid(op, format!("coordinates of {given:?} do not fit {:?}", table.shape)));
        };
        let offsets = self.zeros(&[batch, &[1]].concat(), DType::U64)?;
        for axis in 0..depth {
            let coordinates = indices.tensor.narrow(batch.len(), axis, 1)?;
            let walk = Walk::over(&offsets, [Some(&offsets), Some(&coordinates)]);
            let (bound, stride) = (table.shape[axis] as u64, table.strides[axis] as u64);
            self.recording_faults(&offsets, &[&offsets, &coordinates], |record| {
                let indices = Indices { tensor: &coordinates, ..indices }.data(record);
                let args = |walk| OffsetArgs { walk, offsets: offsets.address(), indices, bound, stride };
                self.launch_walk(&self.index_program(Class::Integer), "add_coordinate", &walk, MAX_STEPS, args)
            })?;
        }
        let span = 1 + (0..depth).map(|axis| table.shape[axis].saturating_sub(1) * table.strides[axis]).sum::<usize>();
        let slice = &table.shape[depth..];
        let by_offset = table.view([&[span], slice].concat().into(), [&[1], &table.strides[depth..]].concat().into());
        let lookup = self.entries(op, &by_offset, 0, Indices::with_gaps(&offsets.reshape(&[offsets.len()])?))?;
        Ok((Lookup { grains: table.strides[..depth].to_vec(), ..lookup }, [batch, slice].concat()))
    }

    fn lookup(&self, op: &'static str, table: &Tensor, axis: usize, indices: Indices, shape: Dims) -> Result<Lookup> {
        self.check_indexing(op, table, indices)?;
        let (Indices { tensor, skips_greatest }, grains) = (indices, vec![table.strides[axis]]);
        Ok(Lookup { op, table: table.clone(), axis, indices: tensor.clone(), skips_greatest, shape, grains })
    }

    fn check_indexing(&self, op: &'static str, table: &Tensor, indices: Indices) -> Result<()> {
        if indices.tensor.dtype.is_float() {
            return Err(Error::invalid(op, format!("indices are integers, not {}; cast first", indices.tensor.dtype)));
        }
        self.check_owns(table).and_then(|()| self.check_owns(indices.tensor))
    }

    fn index_program(&self, class: Class) -> Program {
        programs::general(&roctane_kernels::INDEX, self.chip(), class)
    }

    fn pick(&self, lookup: &Lookup) -> Result<Tensor> {
        let &Lookup { ref table, axis, ref indices, skips_greatest, ref shape, .. } = lookup;
        let output = self.empty(shape, table.dtype)?;
        let mut walk = Walk::along(&output, |i| {
            let in_table = if i == axis { 0 } else { table.strides[i] as isize };
            [output.strides[i] as isize, in_table, indices.stride_in(shape.len(), i)]
        });
        let bytes = walk.widen_to_bytes([&output, table], &lookup.grains) as u64;
        let (bound, stride_bytes) = (table.shape[axis] as u64, (table.strides[axis] * table.dtype.size()) as u64);
        self.recording_faults(&output, &[table, indices], |record| {
            let (output, input) = (output.address(), table.address());
            let indices = Indices { tensor: indices, skips_greatest }.data(record);
            let args = |walk| GatherArgs { walk, output, input, indices, bound, stride_bytes, bytes };
            self.launch_walk(&self.index_program(Class::Integer), "gather", &walk, MAX_STEPS, args)
        })?;
        Ok(output)
    }

    fn put(&self, update: Update, destination: &Tensor, lookup: &Lookup, source: &Tensor) -> Result<()> {
        let &Lookup { op, ref table, axis, skips_greatest, ref shape, .. } = lookup;
        self.operands(table, &[source])?;
        let source = source.broadcast_to(shape)?;
        destination.check_writable(op, &[&source, &lookup.indices], &[])?;
        for start in (0..if source.is_empty() { 0 } else { shape[axis] }).step_by(MAX_RUN) {
            let length = MAX_RUN.min(shape[axis] - start);
            let (source, indices) = (source.narrow(axis, start, length)?, lookup.indices.narrow(axis, start, length)?);
            let order = (length > 1).then(|| self.argsort(&indices, axis, Order::Ascending, DType::U32)).transpose()?;
            let operands = [table, &source, &indices, order.as_ref().unwrap_or(&indices)];
            let walk = Walk::along(&source, |i| {
                let [a, b, c, d] = operands.map(|tensor| tensor.stride_in(shape.len(), i));
                if i == axis { [0, 0, 0, 0, 1] } else { [a, b, c, d, 0] }
            });
            self.recording_faults(destination, &[destination, &source, &indices], |record| {
                let args = |walk| ScatterArgs {
                    walk,
                    output: table.data(),
                    source: source.data(),
                    indices: Indices { tensor: &indices, skips_greatest }.data(record),
                    order: order.as_ref().map_or(0, Tensor::address),
                    bound: table.shape[axis] as u64,
                    length: length as u64,
                    strides: operands.map(|tensor| tensor.strides[axis] as u64),
                    fold: update as u64,
                };
                self.launch_walk(&self.index_program(Class::of(table.dtype)), "scatter", &walk, MAX_STEPS, args)
            })?;
        }
        Ok(())
    }
}
