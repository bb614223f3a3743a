//! Candle's ops, each as the runtime's.

use roctane::{Activation, Binary, Fold, Indices, Interpolation, Order, Pool, Resize, Slide, Tensor, Unary, Update};

use super::scores::Scores;
use super::storage::Contents;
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
    /// Runs an op on the view that `layout` describes.
    fn map(
        &self,
        layout: &Layout,
        op: impl FnOnce(&roctane::Device, &Tensor) -> roctane::Result<Tensor>,
    ) -> Result<Self> {
        self.device.hold(op(self.device.runtime(), &self.view(layout)?))
    }

    fn binary(&self, function: Binary, other: &Self, layout: &Layout, other_layout: &Layout) -> Result<Self> {
        let other = other.view(other_layout)?;
        self.map(layout, |device, x| device.binary(function, x, &other))
    }

    fn scatter(&mut self, update: Update, layout: &Layout, ids: Tensor, source: Tensor, axis: usize) -> Result<()> {
        let destination = self.view_mut(layout)?;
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
        Ok(self.holding(Contents::Ready(self.all()?)))
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &RocmDevice {
        &self.device
    }

    fn to_cpu_storage(&self) -> Result<CpuStorage> {
        dtype::download(&self.all()?, self.dtype)
    }

    fn affine(&self, layout: &Layout, scale: f64, shift: f64) -> Result<Self> {
        if let Some(scores) = self.scores(layout).filter(|_| shift == 0.0).and_then(|scores| scores.scaled(scale)) {
            return Ok(self.holding(Contents::Scores(scores)));
        }
        // Diffusion models divide each block's result by a factor that is nearly always 1.
        match ((scale, shift) == (1.0, 0.0)).then(|| self.whole(layout)).flatten() {
            Some(same) => Ok(self.holding(same)),
            None => self.map(layout, |device, x| device.affine(x, scale, shift)),
        }
    }

    fn powf(&self, layout: &Layout, exponent: f64) -> Result<Self> {
        if self.dtype.is_int() {
            return Err(crate::Error::UnsupportedDTypeForOp(self.dtype, "powf").bt());
        }
        self.map(layout, |device, x| device.binary(Binary::Pow, x, exponent))
    }

    fn elu(&self, layout: &Layout, alpha: f64) -> Result<Self> {
        self.map(layout, |device, x| device.binary(Binary::Elu, x, alpha))
    }

    fn reduce_op(&self, op: ReduceOp, layout: &Layout, axes: &[usize]) -> Result<Self> {
        let only_axis = || match *axes {
            [axis] => Ok(axis),
            _ => crate::bail!("{op:?} takes one dimension, not {axes:?}"),
        };
        let (device, x) = (self.device.runtime(), self.view(layout)?);
        self.device.hold(match op {
            ReduceOp::Sum => device.reduce(Fold::Sum, &x, axes),
            ReduceOp::Min => device.reduce(Fold::Min, &x, axes),
            ReduceOp::Max => device.reduce(Fold::Max, &x, axes),
            ReduceOp::ArgMin => device.argmin(&x, only_axis()?, INDEX),
            ReduceOp::ArgMax => device.argmax(&x, only_axis()?, INDEX),
        })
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
        let dtype = dtype::native(dtype)?;
        self.map(layout, |device, x| device.cast(x, dtype))
    }

    fn unary_impl<B: UnaryOpT>(&self, layout: &Layout) -> Result<Self> {
        let function = unary_named(B::NAME)?;
        match (function == Unary::Silu).then(|| self.whole(layout)).flatten() {
            Some(Contents::Normalized(images, norm, Activation::Identity)) => {
                Ok(self.holding(Contents::Normalized(images, norm, Activation::Silu)))
            }
            _ => self.map(layout, |device, x| device.unary(function, x)),
        }
    }

    fn binary_impl<B: BinaryOpT>(&self, other: &Self, layout: &Layout, other_layout: &Layout) -> Result<Self> {
        self.binary(binary_named(B::NAME)?, other, layout, other_layout)
    }

    fn where_cond(&self, layout: &Layout, a: &Self, a_layout: &Layout, b: &Self, b_layout: &Layout) -> Result<Self> {
        let (chosen, otherwise) = (a.view(a_layout)?, b.view(b_layout)?);
        self.map(layout, |device, mask| device.select(mask, &chosen, &otherwise))
    }

    fn conv1d(&self, layout: &Layout, weight: &Self, taps: &Layout, p: &ParamsConv1D) -> Result<Self> {
        self.device.hold(Ok(conv::convolve(
            (self, layout),
            (weight, taps),
            None,
            [p.padding, p.stride, p.dilation, 1],
        )?))
    }

    fn conv2d(&self, layout: &Layout, weight: &Self, taps: &Layout, p: &ParamsConv2D) -> Result<Self> {
        self.device.hold(Ok(conv::convolve(
            (self, layout),
            (weight, taps),
            None,
            [p.padding, p.stride, p.dilation, 1],
        )?))
    }

    fn conv_transpose1d(
        &self,
        layout: &Layout,
        weight: &Self,
        taps: &Layout,
        p: &ParamsConvTranspose1D,
    ) -> Result<Self> {
        let geometry = [p.padding, p.stride, p.dilation, 1];
        self.device.hold(Ok(conv::transpose((self, layout), (weight, taps), geometry, p.output_padding)?))
    }

    fn conv_transpose2d(
        &self,
        layout: &Layout,
        weight: &Self,
        taps: &Layout,
        p: &ParamsConvTranspose2D,
    ) -> Result<Self> {
        let geometry = [p.padding, p.stride, p.dilation, 1];
        self.device.hold(Ok(conv::transpose((self, layout), (weight, taps), geometry, p.output_padding)?))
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
        let doubled = Contents::Doubled(self.view(layout)?);
        if doubled.shape()[2..] == [height, width] {
            return Ok(self.holding(doubled));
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
        let ids = ids.view(ids_layout)?;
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
        self.scatter(Update::Set, to, ids.view(at)?, source.view(from)?, axis)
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
        self.scatter(Update::Add, to, ids.view(at)?, source.view(from)?, axis)
    }

    fn index_select(&self, ids: &Self, layout: &Layout, ids_layout: &Layout, axis: usize) -> Result<Self> {
        let ids = ids.view(ids_layout)?;
        self.map(layout, |device, x| device.index_select(x, axis, Indices::with_gaps(&ids)))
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
        let (ids, source) = (ids.view(at)?, source.view(from)?);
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
        let (other, shape) = (other.view(other_layout)?, [&layout.dims()[..layout.dims().len() - 2], &[k, n]].concat());
        let device = self.device.runtime();
        let right = device.reshaped(&other, &shape)?;
        if let Some(attention) = self.scores(layout).and_then(|scores| scores.attend(device, &right)) {
            return self.device.hold(attention);
        }
        let left = self.view(layout)?;
        let waits = |scores: &Scores| dtype::has_matrix_kernels(self.dtype) && !scores.are_worth_storing(device);
        match Scores::of(&left, &right).filter(waits) {
            Some(scores) => Ok(self.holding(Contents::Scores(scores))),
            None => self.device.hold(device.matmul(&left, &right)),
        }
    }

    fn copy_strided_src(&self, destination: &mut Self, offset: usize, layout: &Layout) -> Result<()> {
        let source = self.view(layout)?;
        if offset == 0 && destination.adopt(&source) {
            return Ok(());
        }
        let to = destination.view_mut(&Layout::contiguous_with_offset(layout.shape(), offset))?;
        Ok(self.device.runtime().copy(&source, &to)?)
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
        let source = self.view(&runs(rows, len, from_stride, from_offset))?;
        Ok(self.device.runtime().copy(&source, &destination.view_mut(&runs(rows, len, to_stride, to_offset))?)?)
    }

    fn const_set(&mut self, value: Scalar, layout: &Layout) -> Result<()> {
        if value.dtype() != self.dtype {
            return Err(
                crate::Error::DTypeMismatchBinaryOp { lhs: self.dtype, rhs: value.dtype(), op: "const_set" }.bt()
            );
        }
        // A broadcast dimension's one element is written once.
        let dims =
            layout.dims().iter().zip(layout.stride()).map(|(&dim, &stride)| if stride == 0 { dim.min(1) } else { dim });
        let distinct = Layout::new(dims.collect::<Vec<_>>().into(), layout.stride().to_vec(), layout.start_offset());
        let destination = self.view_mut(&distinct)?;
        let device = self.device.handle(false);
        Ok(device.copy(&device.full(&[], dtype::scalar(value), destination.dtype())?, &destination)?)
    }
}
