//! One half of a VAE, running on a device: what a decoder and an encoder have in common.

mod ends;
mod fit;
mod job;
mod pace;
mod parameters;
mod piece;
mod steps;
mod turns;
mod widening;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use roctane::{ALIGNMENT, Available, DType, Device, MemoryLimit, Tensor};

use self::ends::{Ends, Port};
use self::fit::Fit;
use self::job::Job;
pub(crate) use self::pace::Callback;
use self::pace::Pace;
use self::parameters::Parameters;
pub(crate) use self::steps::{Op, Skip, Step, lower};
use crate::model::Half;
use crate::tiling::{Geometry, Problem, Schedule, Speed};
use crate::{Error, Options, Precision, Report, Result, Scaling, formats};

const REMEMBERED_PLANS: usize = 16;

/// All that a plan depends on, but for the room.
#[derive(Clone, Copy, PartialEq)]
struct Task {
    input_shape: [usize; 4],
    output_shape: [usize; 4],
    dtype: DType,
    /// The type of the caller's tensors and the number of scalings, unless the ends are on the host.
    tensors: Option<(DType, usize)>,
}

struct Remembered {
    task: Task,
    room: usize,
    fit: Arc<Fit>,
}

impl Remembered {
    /// Free memory wavers, and a little more of it is not worth a new search.
    fn serves(&self, task: Task, room: usize) -> bool {
        let fits = self.fit.plan.peak_bytes() <= room || self.room == room;
        self.task == task && fits && (self.fit.is_best || room - room / 8 <= self.room)
    }
}

pub(crate) struct Engine {
    device: Device,
    half: Half,
    steps: Vec<Step>,
    /// Whether an overflow leads to a wider type.
    widens: bool,
    first_dtype: DType,
    /// `None` if those of the first type had to make room for a retry in f32, which then failed or is still under way.
    parameters: Mutex<Option<Arc<Parameters>>>,
    /// The most recently used come first.
    plans: Mutex<VecDeque<Remembered>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Engine {
    pub fn load(device: &Device, half: &Half, options: Options<'_>) -> Result<Self> {
        let dtype = match options.precision {
            Precision::Auto => device.fastest_dtype()?,
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
        };
        let steps = lower(&half.network, options.padding);
        let mut progress = options.progress.unwrap_or_else(|| Box::new(|_| {}));
        let parameters = turns::take(device, |turn| {
            Parameters::load(device, half, &steps, dtype, &mut |step| turn.call_back(|| progress(step)))
        })?;
        let parameters = Mutex::new(Some(Arc::new(parameters)));
        let widens = options.precision == Precision::Auto;
        Ok(Self {
            device: device.clone(),
            half: half.clone(),
            steps,
            widens,
            first_dtype: dtype,
            parameters,
            plans: Mutex::default(),
        })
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
            self.run(&mut Ends::Host { input, output: &mut output }, shapes, callback)
        })?;
        Ok((output, report))
    }

    /// From a tensor, which messages call `what`, to a row-major one of its type.
    pub fn run_on_device(
        &self,
        input: (&str, &Tensor),
        scalings: &[Scaling],
        shapes: [[usize; 4]; 2],
        mut progress: Option<Callback>,
    ) -> Result<(Tensor, Report)> {
        turns::take(&self.device, |turn| {
            let mut callback = progress.as_mut().map(|progress| |step| turn.call_back(|| progress(step)));
            self.run_to_tensor(input, scalings, shapes, callback.as_mut().map(|callback| callback as Callback))
        })
    }

    fn run_to_tensor(
        &self,
        (what, input): (&str, &Tensor),
        scalings: &[Scaling],
        shapes: [[usize; 4]; 2],
        progress: Option<Callback>,
    ) -> Result<(Tensor, Report)> {
        let output = match self.device.empty(&shapes[1], input.dtype()) {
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
    pub fn predict(&self, shapes: [[usize; 4]; 2], budget: Option<usize>) -> Result<Report> {
        if shapes[0].contains(&0) {
            return Err(Error::Input(format!("the shape {:?} has an empty axis", shapes[0])));
        }
        formats::value_count(&shapes[0]).map_err(Error::Input)?;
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

    /// Runs the fastest plan that fits, and smaller ones for as long as the memory turns out not to be there.
    fn run_in(
        &self,
        parameters: &Parameters,
        ends: &mut Ends,
        shapes: [[usize; 4]; 2],
        progress: &mut Option<Callback>,
    ) -> Result<Report> {
        let mut ceiling = usize::MAX;
        loop {
            let available = self.device.available()?;
            let room = available.bytes.min(ceiling);
            let fit = self.fit(parameters, ends, shapes, room)?;
            let peak = fit.plan.peak_bytes();
            if peak > available.bytes && available.limit == MemoryLimit::Budget {
                return Err(no_room(peak, self.held(available), available.bytes, available.limit));
            }
            // With no budget, the smallest plan is tried anyway: drivers under-report, and some allocators spill.
            let outcome = self.device.run(&fit.plan, |device| {
                let seconds = fit.schedule.seconds() * shapes[0][0].div_ceil(fit.schedule.images) as f64;
                let pace = progress.as_mut().map(|callback| Pace::start(&mut **callback, seconds)).transpose()?;
                self.job(device, parameters, Port::new(ends, shapes, false), &fit.schedule, pace)?;
                Ok(device.memory().reserved)
            });
            match outcome {
                Err(Error::Runtime(roctane::Error::OutOfMemory { available: left, limit, .. })) if peak > room => {
                    return Err(no_room(peak, self.held(available), left.min(available.bytes), limit));
                }
                Err(Error::Runtime(error)) if error.is_out_of_memory() => {
                    tracing::warn!("{error}; trying a smaller plan");
                    ceiling = peak / 4 * 3;
                }
                reserved => return self.report(&fit, parameters.dtype, available, reserved?),
            }
        }
    }

    fn job(
        &self,
        device: &Device,
        parameters: &Parameters,
        port: Port,
        schedule: &Schedule,
        pace: Option<Pace>,
    ) -> Result<()> {
        let geometry = &self.geometry(port.input_shape);
        Job { device, geometry, parameters, input_range: self.half.network.input, port, pace }.run(schedule)
    }

    fn geometry(&self, [_, _, height, width]: [usize; 4]) -> Geometry<'_> {
        Geometry::new(&self.steps, [height, width])
    }

    fn fit(&self, parameters: &Parameters, ends: &mut Ends, shapes: [[usize; 4]; 2], room: usize) -> Result<Arc<Fit>> {
        let ([input_shape, output_shape], dtype) = (shapes, parameters.dtype);
        let tensors = match ends {
            Ends::Host { .. } => None,
            Ends::Device { input, scalings, .. } => Some((input.dtype(), scalings.len())),
        };
        let (task, on_host) = (Task { input_shape, output_shape, dtype, tensors }, tensors.is_none());
        let mut plans = lock(&self.plans);
        let serves = |known: &Remembered| known.serves(task, room) && known.fit.plan.is_current(&self.device);
        let known = plans.iter().position(serves).and_then(|index| plans.remove(index));
        let entry = match known {
            Some(known) => known,
            None => {
                let speed = Speed::of(self.device.chip(), self.device.matrix_path(dtype)?);
                let (geometry, element_bytes) = (self.geometry(input_shape), dtype.size());
                let problem = Problem { geometry, images: 1, element_bytes, on_host, speed, slack: 1.0 };
                let fit = fit::fit(&problem, input_shape[0], room, |schedule, room| {
                    self.device.plan_within(room, |device| {
                        self.job(device, parameters, Port::new(ends, shapes, true), schedule, None)
                    })
                })?;
                tracing::debug!(room, plan = ?fit.plan, tiles = fit.schedule.tiles(), "chose a plan");
                Remembered { task, room, fit: Arc::new(fit) }
            }
        };
        let fit = Arc::clone(&entry.fit);
        plans.push_front(entry);
        plans.truncate(REMEMBERED_PLANS);
        Ok(fit)
    }

    /// The working memory that other tensors keep from a plan.
    fn held(&self, available: Available) -> usize {
        let memory = self.device.memory();
        let unavailable = |budget: usize| budget.saturating_sub(available.bytes) / ALIGNMENT * ALIGNMENT;
        memory.budget.map_or(memory.in_use, unavailable)
    }

    fn report(&self, fit: &Fit, dtype: DType, available: Available, peak_bytes: usize) -> Result<Report> {
        Ok(Report::new(&fit.plan, fit.schedule.tiles(), dtype, self.device.matrix_path(dtype)?, available, peak_bytes))
    }
}

fn no_room(needed: usize, held: usize, left: usize, limit: MemoryLimit) -> Error {
    Error::NoRoom { least: held.saturating_add(needed), available: held + left, limit }
}

/// The shape of a caller's tensor, which messages call `what`.
pub(crate) fn tensor_shape(what: &str, tensor: &Tensor) -> Result<[usize; 4]> {
    let refuse = |problem| Err(Error::Input(format!("the {what} is {tensor:?}, but {problem}")));
    match *tensor.shape() {
        _ if !matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16 | DType::F64) => {
            refuse("it must be of f32, f16, bf16 or f64")
        }
        _ if tensor.is_empty() => refuse("no axis may be empty"),
        [batch, channels, height, width] => Ok([batch, channels, height, width]),
        [_, _, _, _, _] => refuse("video VAEs are not supported"),
        _ => refuse("it needs batch, channels, height and width"),
    }
}
