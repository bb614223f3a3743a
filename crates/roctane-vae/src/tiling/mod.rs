//! Exact tiling: which values to keep, which to compute again, and in what tiles. Nothing here touches a device.
//!
//! A GroupNorm needs its input's moments over the whole image, and attention needs all of its keys and values, so no
//! tile can pass either until every tile has reached it. A [`Schedule`] is therefore a list of passes over the image.
//! Each starts from the *checkpoint*, the last value that was kept whole. The untiled run is the schedule that keeps
//! every value and has one tile in each pass.
//!
//! A clip has no GroupNorm, and follows a [`Course`] through its [`Timeline`] instead.

mod cost;
mod course;
mod geometry;
mod passes;
mod search;
mod timeline;

pub(crate) use self::cost::{Problem, Speed};
pub(crate) use self::course::{Course, Stage, Staging};
pub(crate) use self::geometry::{Area, Footprint, Geometry, Reach, Span, runs, tiles};
pub(crate) use self::timeline::Timeline;
use crate::graph::{Network, Value};

/// What a pass does with the value that it reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// Gathers its moments, and lets it go.
    Moments,
    /// Makes attention's keys and values from it.
    Keys,
    /// Makes it the checkpoint, and gathers its moments if a norm follows.
    Keep,
    /// Hands it to the caller.
    Deliver,
}

/// One sweep over the image, from the checkpoint `from` to the value `to`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pass {
    pub from: usize,
    pub to: usize,
    pub goal: Goal,
    /// The height and width of a tile of `to`. A side that is not the whole is a multiple of its grain.
    pub tile: [usize; 2],
    pub tiles: usize,
    /// The cost model's estimates.
    pub seconds: f64,
    pub bytes: f64,
}

/// The residual over which a pass writes the value `to` that it keeps. That must already be whole on the device, and no
/// tile may need it as a halo.
pub(crate) fn overwritten(network: &Network, from: Value, to: Value) -> Option<Value> {
    let is_last_alone = |&source: &Value| network.readers(source).iter().all(|&step| step < from || step + 1 == to);
    network.spent_residual(to - 1).filter(|&source| source <= from).filter(is_last_alone)
}

/// The passes that take some images from the input to the result.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Schedule {
    /// How many images of the batch go through together.
    pub images: usize,
    pub passes: Vec<Pass>,
}

impl Schedule {
    pub fn seconds(&self) -> f64 {
        self.passes.iter().map(|pass| pass.seconds).sum()
    }

    pub fn bytes(&self) -> f64 {
        self.passes.iter().map(|pass| pass.bytes).fold(0.0, f64::max)
    }

    /// The most tiles in any pass.
    pub fn tiles(&self) -> usize {
        self.passes.iter().map(|pass| pass.tiles).max().unwrap_or(1)
    }
}
