//! A network running on a device: what decoders, encoders and upscalers have in common.

mod clips;
mod ends;
mod fit;
mod frames;
mod job;
mod pace;
mod parameters;
mod piece;
mod plans;
mod slots;
mod step;
mod stream;
mod transformer;
pub(crate) mod turns;
mod widening;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use roctane::{DType, Device, MemoryLimit, Tensor};

pub(crate) use self::ends::{Ends, Shapes};
use self::frames::Callers;
pub(crate) use self::frames::{Sink, Source};
pub(crate) use self::pace::Callback;
use self::parameters::Parameters;
use self::plans::Remembered;
use crate::model::Half;
use crate::{Error, Options, Precision, Report, Result, Scaling, formats};

/// It runs stills, or clips if its network has an axis of time.
pub(crate) struct Engine {
    device: Device,
    half: Half,
    /// Whether an overflow leads to a wider type.
    widens: bool,
    first_dtype: DType,
    /// `None` if those of the first type had to make room for a retry in f32, which then failed or is still under way.
    parameters: Mutex<Option<Arc<Parameters>>>,
    /// The most recently used come first.
    plans: Mutex<VecDeque<Remembered>>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Engine {
    pub fn load(device: &Device, half: &Half, options: Options<'_>) -> Result<Self> {
        Self::load_with(device, half, options, DType::BF16)
    }

    /// [`Precision::Auto`] takes `narrow` on a chip that is as fast in either 16-bit type.
    pub fn load_with(device: &Device, half: &Half, options: Options<'_>, narrow: DType) -> Result<Self> {
        let dtype = match options.precision {
            Precision::Auto => Some(device.fastest_dtype()?).filter(|&dtype| dtype != DType::BF16).unwrap_or(narrow),
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
        };
        let half = half.with_network(half.network.clone().with_padding(options.padding));
        let mut progress = options.progress.unwrap_or_else(|| Box::new(|_| {}));
        let parameters = turns::take(device, |turn| {
            Parameters::load(device, &half, dtype, &mut |step| turn.call_back(|| progress(step)))
        })?;
        let parameters = Mutex::new(Some(Arc::new(parameters)));
        let widens = options.precision == Precision::Auto;
        Ok(Self { device: device.clone(), half, widens, first_dtype: dtype, parameters, plans: Mutex::default() })
    }

    pub fn dtype(&self) -> DType {
        lock(&self.parameters).as_ref().map_or(self.first_dtype, |parameters| parameters.dtype)
    }

    /// From finite, row-major values on the host to the same.
    pub fn run_on_host(
        &self,
        input: &[f32],
        shapes: [[usize; 4]; 2],
        mut progress: Option<Callback>,
    ) -> Result<(Vec<f32>, Report)> {
        let mut output = bytemuck::allocation::try_zeroed_vec(shapes[1].iter().product()).map_err(|()| {
            Error::Input(format!("the host has no room for a result of {:?} (out of memory)", shapes[1]))
        })?;
        let report = turns::take(&self.device, |turn| {
            let mut callback = progress.as_mut().map(|progress| |step| turn.call_back(|| progress(step)));
            let callback = callback.as_mut().map(|callback| callback as Callback);
            self.run(&mut Ends::Host { input, output: &mut output }, shapes.into(), callback)
        })?;
        Ok((output, report))
    }

    /// From a source of finite frames to a sink, which gets each frame once.
    pub fn run_on_frames(&self, source: Source, sink: Sink, shapes: Shapes, progress: Callback) -> Result<Report> {
        let mut delivered = 0;
        turns::take(&self.device, |turn| {
            let source = &mut |clip, frames| turn.call_back(|| source(clip, frames));
            let sink = &mut |frames| turn.call_back(|| sink(frames));
            let ends = &mut Ends::Frames(Callers::new(source, sink, &mut delivered));
            self.run(ends, shapes, Some(&mut |step| turn.call_back(|| progress(step))))
        })
    }

    /// From a tensor, which messages call `what`, to a row-major one of its type.
    pub fn run_on_device<const AXES: usize>(
        &self,
        input: (&str, &Tensor),
        scalings: &[Scaling],
        shapes: [[usize; AXES]; 2],
        mut progress: Option<Callback>,
    ) -> Result<(Tensor, Report)>
    where
        Shapes: From<[[usize; AXES]; 2]>,
    {
        turns::take(&self.device, |turn| {
            let mut callback = progress.as_mut().map(|progress| |step| turn.call_back(|| progress(step)));
            let callback = callback.as_mut().map(|callback| callback as Callback);
            self.run_to_tensor(input, scalings, (shapes.into(), &shapes[1]), callback)
        })
    }

    fn run_to_tensor(
        &self,
        (what, input): (&str, &Tensor),
        scalings: &[Scaling],
        (shapes, output_shape): (Shapes, &[usize]),
        progress: Option<Callback>,
    ) -> Result<(Tensor, Report)> {
        let output = match self.device.empty(output_shape, input.dtype()) {
            Err(roctane::Error::OutOfMemory { needed, available, limit, .. }) => {
                let ends = &mut Ends::Device { input, scalings, output: None };
                let (smallest, held) =
                    (self.fit(&*self.parameters()?, ends, shapes, 0)?, self.held(self.device.available()?));
                return Err(no_room(needed + smallest.plan.peak_bytes(), held, available, limit));
            }
            output => output?,
        };
        match self.run(&mut Ends::Device { input, scalings, output: Some(&output) }, shapes, progress) {
            Err(Error::Overflow { .. }) if !self.is_finite(input)? => Err(Error::Input(format!(
                "the {what} holds NaN or infinity; whatever made it failed, often by overflowing f16"
            ))),
            report => Ok((output, report?)),
        }
    }

    /// What a run on the host would report, from a rehearsal alone.
    pub fn predict(&self, shapes: impl Into<Shapes>, budget: Option<usize>) -> Result<Report> {
        let shapes @ Shapes { input, .. } = shapes.into();
        if input.contains(&0) {
            return Err(Error::Input(format!("the shape {input:?} has an empty axis")));
        }
        formats::value_count(&input[usize::from(!self.half.network.is_still())..]).map_err(Error::Input)?;
        let (parameters, mut available, mut held) = (self.parameters()?, self.device.available()?, 0);
        match budget {
            Some(budget) => (available.bytes, available.limit) = (budget, MemoryLimit::Budget),
            None => held = self.held(available),
        }
        let fit = self.fit(&parameters, &mut Ends::Host { input: &[], output: &mut [] }, shapes, available.bytes)?;
        if fit.plan.peak_bytes() > available.bytes {
            return Err(no_room(fit.plan.peak_bytes(), held, available.bytes, available.limit));
        }
        self.report(&fit, parameters.dtype, available, held + fit.plan.peak_bytes())
    }

    fn is_finite(&self, tensor: &Tensor) -> Result<bool> {
        Ok(self.device.sum(tensor)?.is_finite())
    }
}

pub(crate) fn no_room(needed: usize, held: usize, left: usize, limit: MemoryLimit) -> Error {
    Error::NoRoom { least: held.saturating_add(needed), available: held + left, limit }
}

/// The shape of a caller's tensor, which messages call `what`.
pub(crate) fn tensor_shape<const AXES: usize>(what: &str, tensor: &Tensor) -> Result<[usize; AXES]> {
    let refuse = |problem| Err(Error::Input(format!("the {what} is {tensor:?}, but {problem}")));
    match tensor.shape().try_into() {
        _ if !matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16 | DType::F64) => {
            refuse("it must be of f32, f16, bf16 or f64")
        }
        _ if tensor.is_empty() => refuse("no axis may be empty"),
        Ok(shape) => Ok(shape),
        _ if AXES == 5 => refuse("it needs batch, channels, frames, height and width"),
        _ if tensor.shape().len() == 5 => refuse("video is for VideoDecoder and VideoEncoder"),
        _ => refuse("it needs batch, channels, height and width"),
    }
}
