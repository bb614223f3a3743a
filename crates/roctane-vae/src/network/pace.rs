//! Progress that follows the GPU. The host queues work far faster than it runs, so the count of what is queued would
//! reach the end at once, and there would be nothing left to cancel.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use roctane::{Device, Marker};

use crate::{Error, Progress, Result};

pub(crate) type Callback<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

const TOTAL: usize = 1000;
/// A stretch of work between two reports is this share of the whole, or this long by the cost model if that is less.
const STRETCH_SHARE: f64 = 1.0 / 32.0;
const STRETCH_SECONDS: f64 = 0.02;
/// The stretches that stay queued while the host waits, so that the GPU never does.
const AHEAD: usize = 2;

pub(crate) struct Pace<'a> {
    callback: Callback<'a>,
    /// These three are in the cost model's seconds.
    total: f64,
    queued: f64,
    marked: f64,
    markers: VecDeque<(Marker, f64)>,
}

impl<'a> Pace<'a> {
    pub fn start(callback: Callback<'a>, total: f64) -> Result<Self> {
        let mut pace = Self { callback, total, queued: 0.0, marked: 0.0, markers: VecDeque::new() };
        pace.report(0).map(|()| pace)
    }

    /// Notes that `seconds` more of work are queued.
    pub fn advance(&mut self, device: &Device, seconds: f64) -> Result<()> {
        self.queued += seconds;
        if self.queued - self.marked < STRETCH_SECONDS.min(self.total * STRETCH_SHARE) {
            return Ok(());
        }
        self.marked = self.queued;
        self.markers.push_back((device.marker()?, self.queued));
        let oldest = if self.markers.len() > AHEAD { self.markers.pop_front() } else { None };
        let Some((marker, done)) = oldest else { return Ok(()) };
        marker.wait()?;
        self.report((done / self.total * TOTAL as f64) as usize)
    }

    /// For when the result has been waited for.
    pub fn finish(&mut self) -> Result<()> {
        self.report(TOTAL)
    }

    fn report(&mut self, done: usize) -> Result<()> {
        match (self.callback)(Progress { done, total: TOTAL }) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::Cancelled),
        }
    }
}
