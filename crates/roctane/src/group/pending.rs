//! A collective's result, while the collective runs beside the device's other work.

use std::fmt;
use std::sync::Arc;

use super::team::{Part, Team};
use crate::{DType, Device, Result, Tensor};

/// A collective that one [`Rank`](super::Rank) has begun. Until it is finished, it runs beside the device's other work.
#[must_use = "its result comes from `finish`"]
pub struct Pending {
    pub(super) part: Arc<Part>,
    pub(super) team: Arc<Team>,
    pub(super) device: Device,
    pub(super) output: Tensor,
    /// The output is wider if the library cannot add in this type.
    pub(super) dtype: DType,
}

impl Pending {
    /// Makes the device's later work wait for the collective, and gives its result. The host does not wait for the GPU.
    ///
    /// It does wait until this process's other ranks have made their calls, so a thread that serves several must begin
    /// the collective on all of them first. If the collective fails later, so does every read of what comes of it.
    pub fn finish(self) -> Result<Tensor> {
        self.result()
    }

    pub(crate) fn result(&self) -> Result<Tensor> {
        self.team.await_launch(&self.part);
        self.part.hold_back_compute()?;
        self.device.rely_on(&self.part.verdict, &self.output)?;
        self.device.cast(&self.output, self.dtype)
    }

    /// Whether it would finish with no wait for other ranks.
    pub(crate) fn is_met(&self) -> bool {
        self.part.is_met()
    }

    /// The shape and the type of its result.
    pub(crate) fn form(&self) -> (&[usize], DType) {
        (&self.output.shape, self.dtype)
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pending({:?}, {}, {})", self.output.shape, self.dtype, self.device.selector())
    }
}
