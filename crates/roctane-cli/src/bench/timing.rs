//! Timing work on a device, in seconds.

use std::error::Error;
use std::num::NonZeroUsize;
use std::time::Instant;

use roctane::Device;

use crate::Result;

/// From an idle device to an idle device. What the work gives is dropped after the clock has stopped.
pub fn timed<T, E: Error + 'static>(device: &Device, work: impl FnOnce() -> Result<T, E>) -> Result<(f64, T)> {
    device.synchronize()?;
    let start = Instant::now();
    let output = work()?;
    device.synchronize()?;
    Ok((start.elapsed().as_secs_f64(), output))
}

pub fn median<T, E: Error + 'static>(
    device: &Device,
    runs: NonZeroUsize,
    mut work: impl FnMut() -> Result<T, E>,
) -> Result<f64> {
    let mut times = (0..runs.get()).map(|_| Ok(timed(device, &mut work)?.0)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]))
}
