//! SRVGGNetCompact: convolutions and PReLUs at the input's size, whose result is shuffled onto the enlarged input.

use super::catalog::{Catalog, Claims};
use crate::graph::{Builder, Conv, Ending, Input, Network, Order, Rectifier, Shuffle};

/// The published models have 35 or 67.
const MAX_POSITIONS: usize = 256;
const MAX_SCALE: usize = 8;

/// Its first two convolutions. RRDBNet's `body` holds blocks, which have no weight of their own.
pub(super) const MARKS: [&str; 2] = ["body.0.weight", "body.2.weight"];

pub(super) fn describe(catalog: &Catalog, prefix: &str) -> Result<Network, String> {
    let module = |position: usize| format!("{prefix}body.{position}");
    // Convolutions have the even places.
    let last = (catalog.count(MAX_POSITIONS, module) / 2 * 2).max(2);
    if !(1..last).step_by(2).any(|position| catalog.has(&module(position))) {
        return Err(
            "this SRVGG has no PReLU slopes, and its file cannot say whether it takes ReLU or leaky ReLU".into()
        );
    }
    let (channels, width) =
        (catalog.inputs(&module(0)).unwrap_or(3), catalog.width((0..last).map(module)).unwrap_or(64));
    let outputs = catalog.width([module(last)]).unwrap_or(channels);
    let scale = (1..=MAX_SCALE).find(|scale| channels * scale * scale == outputs).ok_or_else(|| {
        format!(
            "{} has {outputs} outputs, which are not {channels} channels enlarged 1 to {MAX_SCALE} times",
            module(last)
        )
    })?;

    let (mut claims, mut net) = (Claims::new(catalog), Builder::new(channels, Input::ToUnitRange));
    let mut x = net.input();
    for position in (0..last).step_by(2) {
        let conv = claims.conv(&module(position), net.channels(x), width, 3);
        let slopes = claims.vector(&format!("{}.weight", module(position + 1)), width);
        x = net.fused(x, conv, Ending::new().rectify(Rectifier::Learnt(slopes)));
    }
    // Both terms are from 0 to 1, so each is doubled.
    let detail = net.conv(x, Conv { gain: 2.0, offset: -1.0, ..claims.conv(&module(last), width, outputs, 3) });
    let enlarged = net.shuffle(net.input(), Shuffle::repeated([1, scale], channels, channels));
    x = net.shuffle_onto(detail, Shuffle::new([1, scale], channels, Order::ChannelTimeRowColumn), enlarged, 2.0);
    Ok(net.finish(x, claims.finish(&[prefix.to_owned()])?))
}
