//! The type that an engine computes in: its first, until f16 overflows and a run in f32 succeeds.

use std::sync::Arc;

use roctane::{DType, MemoryLimit};

use super::ends::{Ends, Shapes};
use super::parameters::{self, Parameters};
use super::{Callback, Engine, lock};
use crate::{Error, Report, Result};

impl Engine {
    pub(super) fn parameters(&self) -> Result<Arc<Parameters>> {
        let mut current = lock(&self.parameters);
        match &*current {
            Some(parameters) => Ok(Arc::clone(parameters)),
            None => Ok(Arc::clone(current.insert(self.load_again(self.first_dtype)?))),
        }
    }

    fn load_again(&self, dtype: DType) -> Result<Arc<Parameters>> {
        Parameters::load(&self.device, &self.half, dtype, &mut |_| {}).map(Arc::new)
    }

    pub(super) fn run(&self, ends: &mut Ends, shapes: Shapes, mut progress: Option<Callback>) -> Result<Report> {
        let outcome = self.run_in(&*self.parameters()?, ends, shapes, &mut progress);
        // bf16 has the range of f32 already, and a wider type does not mend an input.
        if !(self.widens && matches!(outcome, Err(Error::Overflow { dtype: DType::F16, .. })))
            || matches!(ends, Ends::Device { input, .. } if !self.is_finite(input)?)
        {
            return outcome;
        }
        // The f16 weights stay if they can: should this fail, they may not be there to load again.
        let mut outcome = self.run_wide(ends, shapes, &mut progress);
        let is_over_budget = matches!(outcome, Err(Error::NoRoom { limit: MemoryLimit::Budget, .. }));
        if outcome.as_ref().is_err_and(Error::is_lack_of_room) && !is_over_budget && self.can_load_again() {
            lock(&self.parameters).take_if(|parameters| parameters.dtype == DType::F16);
            outcome = self.run_wide(ends, shapes, &mut progress);
        }
        match outcome {
            Err(error) if error.is_lack_of_room() => {
                // They take their room back before anything else does. If they cannot, the next run tries and says why.
                let _ = self.parameters();
                Err(Error::Overflow { dtype: DType::F16, retry: Some(Box::new(error)) })
            }
            outcome => outcome,
        }
    }

    /// Whether the weights that are held could be dropped and loaded again, which takes room for their file's form too.
    /// With less, the f32 ones would not fit in their place either.
    fn can_load_again(&self) -> bool {
        self.device.for_weights().empty(&[parameters::count(&self.half)], DType::F32).is_ok()
    }

    fn run_wide(&self, ends: &mut Ends, shapes: Shapes, progress: &mut Option<Callback>) -> Result<Report> {
        let is_wide = |parameters: &Arc<Parameters>| parameters.dtype == DType::F32;
        let known = lock(&self.parameters).clone().filter(is_wide);
        let wide = known.map_or_else(|| self.load_again(DType::F32), Ok)?;
        let report = self.run_in(&wide, ends, shapes, progress)?;
        if !lock(&self.parameters).replace(wide).as_ref().is_some_and(is_wide) {
            tracing::warn!("{} overflows f16; computing in f32 from now on", self.half.path.display());
        }
        Ok(report)
    }
}
