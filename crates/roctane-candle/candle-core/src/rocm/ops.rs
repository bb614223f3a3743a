//! Candle's ops, each as the runtime's.

use roctane::lazy::{Input, Pointwise};
use roctane::{Binary, Fold, Indices, Interpolation, Order, Pool, Resize, Slide, Tensor, Unary, Update};

use super::{RocmDevice, RocmStorage, conv, dtype};
use crate::backend::BackendStorage;
use crate::conv::{ParamsConv1D, ParamsConv2D, ParamsConvTranspose1D, ParamsConvTranspose2D};
use crate::op::{BinaryOpT, CmpOp, ReduceOp, UnaryOpT};
use crate::scalar::Scalar;
use crate::{CpuStorage, DType, Layout, Result, Shape};

/// Candle's indices of positions.
const INDEX: roctane::DType = roctane::DType::U32;

fn unary_named(name: &str) -> Result<Unary> {
    Ok(match name {
        "abs" => Unary::Abs,
        "ceil" => Unary::Ceil,
        "cos" => Unary::Cos,
        "erf" => Unary::Erf,
        "exp" => Unary::Exp,
        "floor" => Unary::Floor,
        "gelu" => Unary::GeluTanh,
        "gelu_erf" => Unary::Gelu,
        "log" => Unary::Log,
        "neg" => Unary::Neg,
        "recip" => Unary::Recip,
        "relu" => Unary::Relu,
        "round" => Unary::Round,
        "sign" => Unary::Sign,
        "silu" => Unary::Silu,
        "sin" => Unary::Sin,
        "sqr" => Unary::Square,
        "sqrt" => Unary::Sqrt,
        "tanh" => Unary::Tanh,
        _ => crate::bail!("the rocm device has no unary op `{name}`"),
    })
}

fn binary_named(name: &str) -> Result<Binary> {
    Ok(match name {
        "add" => Binary::Add,
        "sub" => Binary::Sub,
        "mul" => Binary::Mul,
        "div" => Binary::Div,
        "minimum" => Binary::Min,
        "maximum" => Binary::Max,
        _ => crate::bail!("the rocm device has no binary op `{name}`"),
    })
}

fn pools((height, width): (usize, usize), (down, across): (usize, usize)) -> [Pool; 2] {
    [(height, down), (width, across)].map(|(size, stride)| Pool::new(size, Slide::default().stride(stride)))
}

/// `rows` runs of `len` elements.
fn runs(rows: usize, len: usize, stride: usize, offset: usize) -> Layout {
    Layout::new((rows, len).into(), vec![stride, 1], offset)
}

impl RocmStorage {
    /// Runs an eager op on the view that `layout` describes.
    fn map(&self, layout: &Layout, op: impl Fn(&roctane::Device, &Tensor) -> roctane::Result<Tensor>) -> Result<Self> {
        let x = self.read(layout)?;
        self.device.eager(|device| op(device, &x))
    }

    /// Records a pointwise op of that view and `others`.
    fn step(&self, layout: &Layout, op: Pointwise, others: &[Input]) -> Result<Self> {
        let first = self.value(layout)?;
        let mut inputs = [(&first).into(); 3];
        inputs[1..=others.len()].copy_from_slice(others);
        self.device.hold(self.graph().pointwise(op, &inputs[..=others.len()]))
    }

    fn binary(&self, function: Binary, other: &Self, layout: &Layout, other_layout: &Layout) -> Result<Self> {
        self.step(layout, Pointwise::Binary(function), &[(&other.value(other_layout)?).into()])
    }

    fn scatter(&mut self, update: Update, layout: &Layout, ids: Tensor, source: Tensor, axis: usize) -> Result<()> {
        let destination = self.write(layout)?;
        Ok(self.device.runtime().scatter(update, &destination, axis, Indices::with_gaps(&ids), &source)?)
    }

    pub(crate) fn arg_sort(&self, layout: &Layout, ascending: bool) -> Result<(Self, Shape)> {
        let (last, order) = (layout.dims().len() - 1, if ascending { Order::Ascending } else { Order::Descending });
        Ok((self.map(layout, |device, x| device.argsort(x, last, order, INDEX))?, layout.shape().clone()))
    }
}

impl BackendStorage for RocmStorage {
    type Device = RocmDevice;

    fn try_clone(&self, _: &Layout) -> Result<Self> {
        Ok(Self { device: self.device.clone(), dtype: self.dtype, all: self.graph().copy(&self.all)? })
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &RocmDevice {
        &self.device
    }

    fn to_cpu_storage(&self) -> Result<CpuStorage> {
        dtype::download(&self.graph().read(&self.all)?, self.dtype)
    }

    fn affine(&self, layout: &Layout, scale: f64, shift: f64) -> Result<Self> {
        self.step(layout, Pointwise::Affine, &[scale.into(), shift.into()])
    }

    fn powf(&self, layout: &Layout, exponent: f64) -> Result<Self> {
        if self.dtype.is_int() {
            return Err(crate::Error::UnsupportedDTypeForOp(self.dtype, "powf").bt());
        }
        self.step(layout, Pointwise::Binary(Binary::Pow), &[exponent.into()])
    }

    fn elu(&self, layout: &Layout, alpha: f64) -> Result<Self> {
        self.step(layout, Pointwise::Binary(Binary::Elu), &[alpha.into()])
    }

    fn reduce_op(&self, op: ReduceOp, layout: &Layout, axes: &[usize]) -> Result<Self> {
        let fold = match (op, axes) {
            (ReduceOp::Sum, _) => Fold::Sum,
            (ReduceOp::Min, _) => Fold::Min,
            (ReduceOp::Max, _) => Fold::Max,
            (ReduceOp::ArgMin, &[axis]) => return self.map(layout, |device, x| device.argmin(x, axis, INDEX)),
            (ReduceOp::ArgMax, &[axis]) => return self.map(layout, |device, x| device.argmax(x, axis, INDEX)),
            _ => crate::bail!("{op:?} takes one dimension, not {axes:?}"),
        };
        self.device.hold(self.graph().reduce(fold, &self.value(layout)?, axes))
    }

    fn cmp(&self, op: CmpOp, other: &Self, layout: &Layout, other_layout: &Layout) -> Result<Self> {
        let function = match op {
            CmpOp::Eq => Binary::Equal,
            CmpOp::Ne => Binary::NotEqual,
            CmpOp::Lt => Binary::Less,
            CmpOp::Le => Binary::LessEqual,
            CmpOp::Gt => Binary::Greater,
            CmpOp::Ge => Binary::GreaterEqual,
        };
        self.binary(function, other, layout, other_layout)
    }

    fn to_dtype(&self, layout: &Layout, dtype: DType) -> Result<Self> {
        self.step(layout, Pointwise::Cast(dtype::native(dtype)?), &[])
    }

    fn unary_impl<B: UnaryOpT>(&self, layout: &Layout) -> Result<Self> {
        self.step(layout, Pointwise::Unary(unary_named(B::NAME)?), &[])
    }

    fn binary_impl<B: BinaryOpT>(&self, other: &Self, layout: &Layout, other_layout: &Layout) -> Result<Self> {
        self.binary(binary_named(B::NAME)?, other, layout, other_layout)
    }

    fn where_cond(&self, layout: &Layout, a: &Self, a_layout: &Layout, b: &Self, b_layout: &Layout) -> Result<Self> {
        self.step(layout, Pointwise::Select, &[(&a.value(a_layout)?).into(), (&b.value(b_layout)?).into()])
    }

    fn conv1d(&self, layout: &Layout, weight: &Self, taps: &Layout, p: &ParamsConv1D) -> Result<Self> {
        conv::convolve(&self.device, &self.value(layout)?, &weight.value(taps)?, [p.padding, p.stride, p.dilation, 1])
    }

    fn conv2d(&self, layout: &Layout, weight: &Self, taps: &Layout, p: &ParamsConv2D) -> Result<Self> {
        conv::convolve(&self.device, &self.value(layout)?, &weight.value(taps)?, [p.padding, p.stride, p.dilation, 1])
    }

    fn conv_transpose1d(
        &self,
        layout: &Layout,
        weight: &Self,
        taps: &Layout,
        p: &ParamsConvTranspose1D,
    ) -> Result<Self> {
        let geometry = [p.padding, p.stride, p.dilation, 1];
        conv::transpose(&self.device, &self.value(layout)?, &weight.value(taps)?, geometry, p.output_padding)
    }

    fn conv_transpose2d(
        &self,
        layout: &Layout,
        weight: &Self,
        taps: &Layout,
        p: &ParamsConvTranspose2D,
    ) -> Result<Self> {
        let geometry = [p.padding, p.stride, p.dilation, 1];
        conv::transpose(&self.device, &self.value(layout)?, &weight.value(taps)?, geometry, p.output_padding)
    }

    fn avg_pool2d(&self, layout: &Layout, size: (usize, usize), stride: (usize, usize)) -> Result<Self> {
        self.map(layout, |device, x| device.average_pool(x, &pools(size, stride)))
    }

    fn max_pool2d(&self, layout: &Layout, size: (usize, usize), stride: (usize, usize)) -> Result<Self> {
        self.map(layout, |device, x| device.max_pool(x, &pools(size, stride)))
    }

    fn upsample_nearest1d(&self, layout: &Layout, length: usize) -> Result<Self> {
        self.map(layout, |device, x| device.interpolate(x, &[Resize::new(length, Interpolation::Nearest)]))
    }

    fn upsample_nearest2d(&self, layout: &Layout, height: usize, width: usize) -> Result<Self> {
        if layout.dims().iter().skip(2).map(|side| 2 * side).eq([height, width]) {
            return self.device.hold(self.graph().doubled(&self.value(layout)?));
        }
        let sizes = [height, width].map(|size| Resize::new(size, Interpolation::Nearest));
        self.map(layout, |device, x| device.interpolate(x, &sizes))
    }

    fn upsample_bilinear2d(
        &self,
        layout: &Layout,
        height: usize,
        width: usize,
        align_corners: bool,
        down: Option<f64>,
        across: Option<f64>,
    ) -> Result<Self> {
        let sizes = [(height, down), (width, across)].map(|(size, scale)| {
            scale.into_iter().fold(Resize::new(size, Interpolation::Linear).align_corners(align_corners), Resize::scale)
        });
        self.map(layout, |device, x| device.interpolate(x, &sizes))
    }

    fn gather(&self, layout: &Layout, ids: &Self, ids_layout: &Layout, axis: usize) -> Result<Self> {
        let ids = ids.read(ids_layout)?;
        self.map(layout, |device, x| device.gather(x, axis, Indices::with_gaps(&ids)))
    }

    fn scatter_set(
        &mut self,
        to: &Layout,
        ids: &Self,
        at: &Layout,
        source: &Self,
        from: &Layout,
        axis: usize,
    ) -> Result<()> {
        self.scatter(Update::Set, to, ids.read(at)?, source.read(from)?, axis)
    }

    fn scatter_add_set(
        &mut self,
        to: &Layout,
        ids: &Self,
        at: &Layout,
        source: &Self,
        from: &Layout,
        axis: usize,
    ) -> Result<()> {
        self.scatter(Update::Add, to, ids.read(at)?, source.read(from)?, axis)
    }

    fn index_select(&self, ids: &Self, layout: &Layout, ids_layout: &Layout, axis: usize) -> Result<Self> {
        let ids = ids.read(ids_layout)?;
        self.device.hold(self.graph().index_select(&self.value(layout)?, axis, Indices::with_gaps(&ids)))
    }

    fn index_add(
        &self,
        layout: &Layout,
        ids: &Self,
        at: &Layout,
        source: &Self,
        from: &Layout,
        axis: usize,
    ) -> Result<Self> {
        let (ids, source) = (ids.read(at)?, source.read(from)?);
        self.map(layout, |device, x| {
            let sums = device.empty_like(x, x.dtype())?;
            device.copy(x, &sums)?;
            device.index_update(Update::Add, &sums, axis, Indices::with_gaps(&ids), &source).map(|()| sums)
        })
    }

    fn matmul(
        &self,
        other: &Self,
        (_, _, n, k): (usize, usize, usize, usize),
        layout: &Layout,
        other_layout: &Layout,
    ) -> Result<Self> {
        // Candle asks only that the two have as many matrices, however their batch axes divide them.
        let shape = [&layout.dims()[..layout.dims().len() - 2], &[k, n]].concat();
        let right = self.graph().reshape(&other.value(other_layout)?, &shape)?;
        self.device.hold(self.graph().matmul(&self.value(layout)?, &right))
    }

    fn copy_strided_src(&self, destination: &mut Self, offset: usize, layout: &Layout) -> Result<()> {
        let to = Layout::contiguous_with_offset(layout.shape(), offset);
        if destination.is_replaced_by(&to) && destination.dtype == self.dtype {
            destination.all = destination.graph().copy(&self.value(layout)?)?;
            return Ok(());
        }
        Ok(self.device.runtime().copy(&self.read(layout)?, &destination.write(&to)?)?)
    }

    fn copy2d(
        &self,
        destination: &mut Self,
        rows: usize,
        len: usize,
        from_stride: usize,
        to_stride: usize,
        from_offset: usize,
        to_offset: usize,
    ) -> Result<()> {
        let source = self.read(&runs(rows, len, from_stride, from_offset))?;
        Ok(self.device.runtime().copy(&source, &destination.write(&runs(rows, len, to_stride, to_offset))?)?)
    }

    fn const_set(&mut self, value: Scalar, layout: &Layout) -> Result<()> {
        if value.dtype() != self.dtype {
            return Err(
                crate::Error::DTypeMismatchBinaryOp { lhs: self.dtype, rhs: value.dtype(), op: "const_set" }.bt()
            );
        }
        if self.is_replaced_by(layout) {
            self.all = self.graph().full(layout.dims(), dtype::scalar(value), self.all.dtype())?;
            return Ok(());
        }
        // A broadcast dimension's one element is written once.
        let dims =
            layout.dims().iter().zip(layout.stride()).map(|(&dim, &stride)| if stride == 0 { dim.min(1) } else { dim });
        let distinct = Layout::new(dims.collect::<Vec<_>>().into(), layout.stride().to_vec(), layout.start_offset());
        let destination = self.write(&distinct)?;
        let device = destination.device();
        Ok(device.copy(&device.full(&[], dtype::scalar(value), destination.dtype())?, &destination)?)
    }
}
