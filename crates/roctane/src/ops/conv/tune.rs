//! Timing every algorithm on the convolutions of a job. It runs only when it is asked to.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;

use super::ConvAlgorithm::{self, Builtin, Im2col, Vendor};
use super::choice::{Facts, Wish, vendor_route};
use super::problem::{Problem, Shape};
use super::route::{Engine, Route};
use super::{Conv, ConvPolicy, FilterOptions};
use crate::ops::choices::{MARGIN, Met, Winner};
use crate::{DType, Device, Error, Result};

/// The vendor's solutions that are timed, from the top of its ranking.
const MOST_SOLUTIONS: usize = 4;

/// What tuning found for one convolution.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Tuned {
    /// Its type, shape and fused steps, in words.
    pub convolution: String,
    /// Each algorithm's seconds, or why it cannot run.
    pub seconds: BTreeMap<ConvAlgorithm, Result<f64, String>>,
    /// The algorithm that `auto` takes from now on.
    pub winner: ConvAlgorithm,
}

thread_local! {
    /// The device that this thread tunes, and the convolutions that it has run there.
    static MET: Met<Shape> = const { RefCell::new(None) };
}

/// Whether this thread runs a job whose convolutions are to be timed.
pub(super) fn is_tuning() -> bool {
    MET.try_with(|met| met.borrow().is_some()).unwrap_or(false)
}

impl Device {
    /// Runs `job`, times every algorithm on each convolution that it ran on this device and this thread, and stores
    /// the winners for `auto`, in this process and later ones. `report` hears of each convolution as it is done.
    ///
    /// A winner applies to exactly its shape, on this chip and with this version of its library. The result is the
    /// file that holds the winners (see [`DeviceOptions::tuning_file`](crate::DeviceOptions::tuning_file)).
    pub fn tune<T, E: From<Error>>(
        &self,
        job: impl FnOnce() -> Result<T, E>,
        mut report: impl FnMut(&Tuned),
    ) -> Result<PathBuf, E> {
        let (file, shapes) = self.meet(&MET, "convolution", || ConvPolicy::from(Builtin).scope(job))?;
        let mut winners = Vec::new();
        for shape in shapes {
            let (tuned, winner) = self.race(&shape)?;
            report(&tuned);
            winners.push((shape, winner));
        }
        self.context.winners.store(winners, |_, winner| self.is_current(winner))?;
        Ok(file)
    }

    pub(super) fn note_for_tuning(&self, shape: Shape) {
        self.note_met(&MET, shape);
    }

    fn race(&self, shape: &Shape) -> Result<(Tuned, Winner)> {
        let convolve = self.imitate(shape)?;
        let time = |algorithm, solution| {
            self.seconds_of(|| convolve(Wish { solution, ..Wish::require(algorithm, "it is being tuned") }))
        };
        let builtin = time(Builtin, None)?;
        let mut seconds = BTreeMap::from([(Builtin, Ok(builtin))]);
        let mut best = (builtin * MARGIN, Builtin, None);
        let solutions = self.candidate_solutions(shape).into_iter().map(|solution| (Vendor, solution));
        for (algorithm, solution) in solutions.chain([(Im2col, None)]) {
            let outcome = time(algorithm, solution).map_err(|error| match error {
                Error::ConvUnavailable { cause, .. } => cause,
                other => other.to_string(),
            });
            self.context.gpu.check()?;
            if let Some(&time) = outcome.as_ref().ok().filter(|&&time| time < best.0) {
                best = (time, algorithm, solution);
            }
            let known = seconds.get(&algorithm).and_then(|known: &Result<f64, String>| known.as_ref().ok());
            if known.is_none_or(|known| outcome.as_ref().is_ok_and(|time| time < known)) {
                seconds.insert(algorithm, outcome);
            }
        }
        let (_, algorithm, solution) = best;
        let winner = Winner { algorithm, engine: self.conv_engine(algorithm)?, solution };
        Ok((Tuned { convolution: shape.to_string(), seconds, winner: algorithm }, winner))
    }

    /// The vendor's best solutions. If it has none, one attempt at any is left, which gives the reason.
    fn candidate_solutions(&self, shape: &Shape) -> Vec<Option<u64>> {
        let (problem, mut found) = (Problem { shape: *shape, dense_input: true, dense_output: true }, Vec::new());
        while found.len() < MOST_SOLUTIONS {
            let is_new = |id| !found.contains(&Some(id));
            match vendor_route(&problem, self, self.memory_left(), is_new) {
                Ok(Route { engine: Engine::Vendor(_, solution), .. }) => found.push(Some(solution.id)),
                _ => break,
            }
        }
        if found.is_empty() { vec![None] } else { found }
    }

    /// A convolution of this shape on random values, since a GPU multiplies zeros faster.
    fn imitate(&self, shape: &Shape) -> Result<impl Fn(Wish) -> Result<()>> {
        let &Shape { dtype, input: [images, channels, height, width], out_channels, window, moments, .. } = shape;
        let random = |images, channels, [height, width]: [usize; 2]| {
            self.normal(&[images, height, width, channels], 0.0, 1.0, 0, dtype)?.permute(&[0, 3, 1, 2])
        };
        let frames = images + window.time_taps - 1;
        let input = random(frames, channels, [height, width])?;
        let clips = input.reshape(&[1, frames, channels, height, width])?.permute(&[0, 2, 1, 3, 4])?;
        let output = random(images, out_channels, shape.positions.map(|side| side << usize::from(window.upsample)))?;
        let weight_shape =
            [out_channels, channels / window.groups, window.time_taps, window.kernel[0], window.kernel[1]];
        let weight = self.for_weights().normal(&weight_shape, 0.0, (shape.depth() as f64).sqrt().recip(), 1, dtype)?;
        let bias = self.zeros(&[out_channels], DType::F32)?;
        let filter = self.for_weights().filter_in_time(&weight, Some(&bias), FilterOptions(window))?;
        let ones = self.ones(&[channels], DType::F32)?;
        let norm = self.norm(&self.moments(&input, 1)?, &ones, &ones, 1e-6)?;
        let (padding, activation, has_residual) = (shape.padding, shape.norm, shape.residual);
        Ok(move |wish| {
            let (norm, residual) = (activation.map(|activation| (&norm, activation)), has_residual.then_some(&output));
            let conv = Conv { padding, norm, residual, output: Some(&output), ..Conv::default() };
            if window.time_taps > 1 {
                return self.conv_clips_by(&clips, [images, 1, 1, 0], &filter, conv, Some(wish)).map(drop);
            }
            match self.convolve(&input, &filter, conv, Some(wish), moments)? {
                (output, None) if moments => self.moments(&output, 1).map(drop),
                _ => Ok(()),
            }
        })
    }
}
