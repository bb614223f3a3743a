//! Calls to a [`Driver`], as every vendor needs them: bound to the thread, with errors, and none after a fault.

use std::sync::OnceLock;

use super::{Driver, Handle, Status};
use crate::{Error, Result};

/// A device's driver. Every call binds the device and puts the caller's back.
pub(crate) struct Card {
    pub(super) driver: Box<dyn Driver>,
    label: String,
    /// The first fault. Whether a device works after one is unknown, so it is never asked again.
    lost: OnceLock<String>,
}

impl Card {
    pub(super) fn new(driver: Box<dyn Driver>, label: String) -> Self {
        Self { driver, label, lost: OnceLock::new() }
    }

    /// Fails if the device is lost. Calls that may not reach the driver start with it.
    pub fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(self.lose(cause)))
    }

    /// Gives the device up, and returns the error that every later call gets.
    pub fn lose(&self, cause: impl ToString) -> Error {
        Error::DeviceLost { device: self.label.clone(), cause: self.lost.get_or_init(|| cause.to_string()).clone() }
    }

    fn bound<T>(&self, work: impl FnOnce(&dyn Driver) -> Status<T>) -> Status<T> {
        let previous = self.driver.bind()?;
        let result = work(&*self.driver);
        self.put_back(previous);
        result
    }

    /// Keeps this GPU current through many calls, so that each need not switch to it and back. If it cannot be made
    /// current, those calls say so.
    pub(super) fn while_current<T>(&self, calls: impl FnOnce() -> T) -> T {
        let previous = self.driver.bind().ok().flatten();
        let result = calls();
        self.put_back(previous);
        result
    }

    fn put_back(&self, previous: Option<Handle>) {
        if let Some(previous) = previous {
            // Reporting this as the call's failure would leak what the call made.
            // SAFETY: the handle was current on this thread a moment ago.
            let restore = || unsafe { self.driver.restore(previous) };
            if let Err(failure) = restore().or_else(|_| restore()) {
                tracing::warn!(device = self.label, %failure, "the thread's current device could not be put back");
            }
        }
    }

    pub(super) fn call<T>(&self, work: impl FnOnce(&dyn Driver) -> Status<T>) -> Result<T> {
        self.check()?;
        self.bound(work)
            .map_err(|failure| if failure.is_fault() { self.lose(failure) } else { failure.on(&self.label) })
    }

    /// Runs a step of giving something back, even to a lost device, and says whether it worked.
    ///
    /// Nobody can hear of a failure, so it is logged. Only the binding is tried again: a release that fails may have
    /// released all the same.
    pub(super) fn dispose(&self, work: impl Fn(&dyn Driver) -> Status) -> bool {
        let attempt = || self.bound(|driver| Ok(work(driver)));
        let Err(failure) = attempt().or_else(|_| attempt()).flatten() else { return true };
        if failure.is_fault() {
            self.lose(&failure);
        } else if self.lost.get().is_none() {
            tracing::warn!(device = self.label, %failure, "the driver failed while a resource was given back");
        }
        false
    }
}
