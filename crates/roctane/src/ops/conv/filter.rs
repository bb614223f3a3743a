//! A convolution's weights, prepared once for the chip.

use crate::ops::launch::{extents, int};
use crate::ops::matrix::pack::Side;
use crate::ops::matrix::product::Window;
use crate::{Device, Error, Result, Tensor};

const OP: &str = "filter";

/// How a filter slides over its input. The default is a dense convolution with stride 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct FilterOptions(pub(super) Window);

impl Default for FilterOptions {
    fn default() -> Self {
        Self(Window::POINTWISE)
    }
}

impl FilterOptions {
    /// The steps between outputs, down and across.
    pub fn stride(self, y: usize, x: usize) -> Self {
        Self(Window { stride: [y, x], ..self.0 })
    }

    /// The steps between taps, down and across.
    pub fn dilation(self, y: usize, x: usize) -> Self {
        Self(Window { dilation: [y, x], ..self.0 })
    }

    /// Divides the input and output channels into groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self(Window { groups, ..self.0 })
    }

    /// Upsamples the input 2x (nearest) first, for a dense 3x3 filter with stride 1.
    ///
    /// The larger image is never made, and the convolution does 4/9 of the work. Padding then counts the input's own
    /// pixels: a side with 1 is the image's border, and on a side with 0 the last pixel is only a neighbour to the rest.
    pub fn upsample(self) -> Self {
        Self(Window { upsample: true, ..self.0 })
    }
}

/// A convolution's weight and bias on one device, in the form that its kernels read. Cloning shares the memory.
#[derive(Debug, Clone)]
pub struct Filter {
    pub(crate) packed: Tensor,
    /// Dense f32.
    pub(super) bias: Option<Tensor>,
    pub(super) window: Window,
    pub(super) in_channels: usize,
    pub(super) out_channels: usize,
}

impl Filter {
    /// The same weight with a bias of dense f32, or with none.
    pub(crate) fn with_bias(&self, bias: Option<Tensor>) -> Self {
        Self { bias, ..self.clone() }
    }

    pub(crate) fn upsamples(&self) -> bool {
        self.window.upsample
    }
}

impl Device {
    /// Prepares a weight of `[output channels, input channels of a group, height, width]` and its bias. Convolutions
    /// with it compute in the weight's type. The filter keeps neither tensor's memory.
    pub fn filter(&self, weight: &Tensor, bias: Option<&Tensor>, options: FilterOptions) -> Result<Filter> {
        extents::<4>(OP, weight, "outputs, inputs, height, width")?;
        self.prepare_filter(weight, bias, options)
    }

    /// The same for a weight of `[output channels, input channels of a group, time, height, width]`, which
    /// [`Device::conv_frames`] takes.
    #[doc(hidden)]
    pub fn filter_in_time(&self, weight: &Tensor, bias: Option<&Tensor>, options: FilterOptions) -> Result<Filter> {
        extents::<5>(OP, weight, "outputs, inputs, time, height, width")?;
        self.prepare_filter(weight, bias, options)
    }

    fn prepare_filter(&self, weight: &Tensor, bias: Option<&Tensor>, options: FilterOptions) -> Result<Filter> {
        let dtype = self.float_operands(OP, weight, &[])?;
        let rank = weight.shape.len();
        let [out_channels, channels, height, width] = [0, 1, rank - 2, rank - 1].map(|axis| weight.shape[axis]);
        let time_taps = if rank == 5 { weight.shape[2] } else { 1 };
        let window = Window { kernel: [height, width], time_taps, ..options.0 };
        let Window { stride, dilation, groups, upsample, .. } = window;
        let refuse =
            |problem: String| Err(Error::invalid(OP, format!("the weight is {:?}, but {problem}", weight.shape)));
        if weight.is_empty() {
            return refuse("no axis may be empty".into());
        }
        if !out_channels.is_multiple_of(groups) {
            return refuse(format!("its outputs do not divide into {groups} groups"));
        }
        if stride.contains(&0) || dilation.contains(&0) {
            return refuse(format!("its stride {stride:?} or its dilation {dilation:?} is zero"));
        }
        if upsample && !window.is_dense_3x3() {
            return refuse("only a dense 3x3 filter with stride 1 can follow a folded upsample".into());
        }
        if let Some(bias) = bias.filter(|bias| bias.shape != [out_channels]) {
            return refuse(format!("the bias is {:?}", bias.shape));
        }
        for axis in 0..2 {
            int(OP, stride[axis].max(dilation[axis].saturating_mul(window.kernel[axis])))?;
        }

        let side = if upsample { Side::FoldedUpsample } else { Side::Right };
        let grouped = weight.reshape(&[groups, out_channels / groups, channels, time_taps, height, width])?;
        let packed = self.pack(self.target(dtype)?, side, &grouped.permute(&[0, 1, 2, 4, 5, 3])?, [0, 0])?;
        let own_bias = |bias| {
            let own = self.empty(&[out_channels], crate::DType::F32)?;
            self.copy(bias, &own).map(|()| own)
        };
        Ok(Filter {
            packed,
            bias: bias.map(own_bias).transpose()?,
            window,
            in_channels: channels * groups,
            out_channels,
        })
    }
}
