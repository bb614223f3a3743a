//! From images to larger ones.

mod margins;

use std::borrow::Cow;
use std::fmt;
use std::ops::ControlFlow;

use roctane::{DType, Device, Tensor};

use crate::network::{Engine, tensor_shape};
use crate::{Image, Options, Progress, Report, Result, UpscalerModel};

/// An upscaler on a device. Threads may share it: a run that lacks memory waits for the device's others.
///
/// It keeps the handle that it was loaded with, and so that handle's convolution policy.
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// use roctane::{Device, DeviceOptions};
/// use roctane_vae::{Image, Options, Upscaler, UpscalerModel};
///
/// let model = UpscalerModel::open("RealESRGAN_x4plus.pth")?;
/// let upscaler = Upscaler::load(&Device::open(DeviceOptions::new())?, &model, Options::new())?;
/// let (image, _report) = upscaler.upscale(&Image::read_with_alpha("small.png")?, |_| ControlFlow::Continue(()))?;
/// image.write("large.png")?;
/// # Ok::<(), roctane_vae::Error>(())
/// ```
pub struct Upscaler {
    device: Device,
    model: UpscalerModel,
    engine: Engine,
}

impl Upscaler {
    /// Loads the weights onto `device`.
    ///
    /// [`Precision::Auto`](crate::Precision::Auto) takes f16 where a VAE would take bf16, whose steps are as large as
    /// those of an 8-bit picture.
    pub fn load(device: &Device, model: &UpscalerModel, options: Options<'_>) -> Result<Self> {
        let engine = Engine::load_with(device, &model.half, options, DType::F16)?;
        Ok(Self { device: device.clone(), model: model.clone(), engine })
    }

    /// The type that it computes in. Under [`Precision::Auto`](crate::Precision::Auto), an overflow that f32 mends
    /// makes it f32 for good.
    pub fn dtype(&self) -> DType {
        self.engine.dtype()
    }

    /// Upscales a batch, whole if it fits in memory and in exact tiles if not. A fourth channel that the model does not
    /// take is alpha, which is enlarged bilinearly.
    ///
    /// `progress` is called as the GPU advances. A `Break` ends it with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn upscale(
        &self,
        image: &Image,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Image, Report)> {
        let (shape, ends) = (self.model.upscaled_shape(image.shape())?, self.model.network_shapes(image.shape()));
        let input = match ends[0] == image.shape() {
            true => Cow::Borrowed(image.values()),
            false => Cow::Owned(margins::input_of_image(image, ends[0])?),
        };
        let (mut values, report) = self.engine.run_on_host(&input, ends, Some(&mut progress))?;
        if ends[1] != shape {
            values = margins::finish_image(image, (&values, ends[1]), shape)?;
        }
        Ok((Image::from_finite(values, shape), report))
    }

    /// The same for an NCHW tensor of any float type and strides, from -1 to 1, with no copy through the host.
    ///
    /// The result is row-major and has the image's type. Its colours are finished, and known to be finite, when this
    /// returns. Like any tensor, it counts against the device's budget, and twice with alpha or a side that is padded.
    pub fn upscale_tensor(
        &self,
        image: &Tensor,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        let given = tensor_shape("image", image)?;
        let (shape, ends) = (self.model.upscaled_shape(given)?, self.model.network_shapes(given));
        // It is made first, so that the plan leaves room for it.
        let whole = (ends[1] != shape).then(|| margins::result_with_alpha(&self.device, image, ends[0], shape));
        let (whole, input) = (whole.transpose()?, margins::input_of_tensor(&self.device, image, ends[0])?);
        let (colours, report) = self.engine.run_on_device(("image", &input), &[], ends, Some(&mut progress))?;
        let Some(whole) = whole else { return Ok((colours, report)) };
        self.device.copy(&colours.narrow(2, 0, shape[2])?.narrow(3, 0, shape[3])?, &whole.narrow(1, 0, ends[1][1])?)?;
        Ok((whole, report))
    }

    /// What [`upscale`](Self::upscale) would report for an image of `shape`, or [`Error::NoRoom`](crate::Error::NoRoom).
    /// It allocates nothing and upscales nothing.
    ///
    /// It plans for the memory that is available now or, given a `budget`, for an idle device with that budget.
    pub fn plan(&self, shape: [usize; 4], budget: Option<usize>) -> Result<Report> {
        self.model.upscaled_shape(shape)?;
        self.engine.predict(self.model.network_shapes(shape), budget)
    }
}

impl fmt::Debug for Upscaler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Upscaler").field("model", &self.model).finish_non_exhaustive()
    }
}
