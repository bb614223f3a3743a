//! The memory and the arithmetic of a run, from its plan. The weights are loaded, and nothing else runs.

use roctane::{ByteSize, DeviceOptions};
use roctane_vae::Error;

use super::Facts;
use crate::Result;
use crate::args::Compute;
use crate::network::Source;

pub fn describe(
    source: &Source,
    shape: &[usize],
    compute: &Compute,
    options: DeviceOptions,
    facts: &mut Facts,
) -> Result {
    let (device, network) = compute.load(options, |device| source.load(device, compute.load_options()))?;
    facts.add("device", device.selector().to_string(), &device)?;
    facts.plain("dtype", network.dtype().name())?;
    let weights = device.memory().weights;
    facts.add("weights_bytes", weights, ByteSize(weights))?;

    let least = match network.plan(shape, Some(0)).map_err(|error| error.downcast()) {
        Ok(report) => report.peak_bytes,
        Err(Ok(error)) => match *error {
            Error::NoRoom { least, .. } => least,
            other => return Err(other.into()),
        },
        Err(Err(other)) => return Err(other),
    };
    facts.add("least_budget_bytes", least, ByteSize(least).exact())?;
    let plan = network.plan(shape, None)?;
    let (bytes, available) = (ByteSize(plan.planned_bytes), ByteSize(plan.available.bytes));
    facts.add("planned_bytes", bytes.0, format_args!("{bytes} beside the weights, of {available} available"))?;
    facts.plain("tiles", plan.tiles)?;
    facts.add("flop", plan.flop, format_args!("{:.3} TFLOP", plan.flop / 1e12))
}
