//! RRDBNet, the network of ESRGAN, BSRGAN and Real-ESRGAN, each of which names its layers in its own way.

use super::catalog::{Catalog, Claims};
use crate::graph::{Builder, Conv, Ending, Input, Network, Order, Rectifier, Unshuffle, Value};

/// The published models have 23 or 6.
const MAX_BLOCKS: usize = 64;
const MAX_UPSAMPLES: usize = 3;
const SLOPE: f32 = 0.2;
/// Of each dense block's result, and of each three together.
const BRANCH_SCALE: f32 = 0.2;

#[derive(Clone, Copy)]
pub(super) enum Naming {
    /// Layers are numbered by their place in a sequence, which counts those without weights.
    Esrgan,
    Bsrgan,
    RealEsrgan,
}

impl Naming {
    pub const ALL: [Self; 3] = [Self::Esrgan, Self::Bsrgan, Self::RealEsrgan];

    /// A tensor that no other network has.
    pub fn mark(self) -> String {
        self.dense(0, 1, 1) + ".weight"
    }

    fn dense(self, block: usize, part: usize, conv: usize) -> String {
        match self {
            Self::Esrgan => format!("model.1.sub.{block}.RDB{part}.conv{conv}.0"),
            Self::Bsrgan => format!("RRDB_trunk.{block}.RDB{part}.conv{conv}"),
            Self::RealEsrgan => format!("body.{block}.rdb{part}.conv{conv}"),
        }
    }

    /// The convolution after upsample `number`, which counts from 1.
    fn upsample(self, number: usize) -> String {
        match self {
            Self::Esrgan => format!("model.{}", 3 * number),
            Self::Bsrgan => format!("upconv{number}"),
            Self::RealEsrgan => format!("conv_up{number}"),
        }
    }

    /// The first convolution, the one after the blocks, and the last two.
    fn others(self, blocks: usize, upsamples: usize) -> [String; 4] {
        match self {
            Self::Esrgan => {
                let [wide, last] = [2, 4].map(|place| format!("model.{}", 3 * upsamples + place));
                ["model.0".into(), format!("model.1.sub.{blocks}"), wide, last]
            }
            Self::Bsrgan => ["conv_first", "trunk_conv", "HRconv", "conv_last"].map(String::from),
            Self::RealEsrgan => ["conv_first", "conv_body", "conv_hr", "conv_last"].map(String::from),
        }
    }
}

/// The network, and the number that it needs its input's sides to be multiples of.
pub(super) fn describe(catalog: &Catalog, prefix: &str, naming: Naming) -> Result<(Network, usize), String> {
    let named = |module: String| format!("{prefix}{module}");
    let blocks = catalog.count(MAX_BLOCKS, |block| named(naming.dense(block, 1, 1)));
    let upsamples = catalog.count(MAX_UPSAMPLES, |index| named(naming.upsample(index + 1)));
    let [first, trunk, wide, last] = naming.others(blocks, upsamples).map(named);
    let width = catalog.width([first.clone(), trunk.clone(), wide.clone()]).unwrap_or(64);
    let growth = catalog.width((1..5).map(|conv| named(naming.dense(0, 1, conv)))).unwrap_or(32);
    let (inputs, outputs) = (catalog.inputs(&first).unwrap_or(3), catalog.width([last.clone()]).unwrap_or(3));
    // Real-ESRGAN's 2x and 1x models are its 4x one, after squares of pixels have been packed into channels.
    let square =
        [2, 4].into_iter().find(|side| inputs == outputs * side * side && *side <= 1 << upsamples).unwrap_or(1);

    let (mut claims, mut net) = (Claims::new(catalog), Builder::new(inputs / (square * square), Input::ToUnitRange));
    let mut x = net.input();
    if square > 1 {
        let packing = Unshuffle { factors: [1, square], order: Order::ChannelTimeRowColumn, group: 1 };
        x = net.conv(x, net.unshuffle(x, packing));
    }
    let features = net.conv(x, claims.conv(&first, inputs, width, 3));
    x = features;
    for block in 0..blocks {
        let start = x;
        for part in 1..=3 {
            let ending = match part {
                3 => Ending::new().scale(BRANCH_SCALE * BRANCH_SCALE).plus_scaled(x, BRANCH_SCALE).plus(start),
                _ => Ending::new().scale(BRANCH_SCALE).plus(x),
            };
            x = dense_block(&mut claims, &mut net, x, growth, ending, |conv| named(naming.dense(block, part, conv)));
        }
    }
    x = net.fused(x, claims.conv(&trunk, width, width, 3), Ending::new().plus(features));
    for number in 1..=upsamples {
        let conv = claims.conv(&named(naming.upsample(number)), width, width, 3);
        x = net.fused(x, Conv { upsample: true, ..conv }, leaky());
    }
    x = net.fused(x, claims.conv(&wide, width, width, 3), leaky());
    // Its pixels are from 0 to 1.
    x = net.conv(x, Conv { gain: 2.0, offset: -1.0, ..claims.conv(&last, width, outputs, 3) });
    Ok((net.finish(x, claims.finish(&[prefix.to_owned()])?), square))
}

fn leaky() -> Ending {
    Ending::new().rectify(Rectifier::Leaky(SLOPE))
}

/// Five convolutions, each of which reads `x` and the results of those before it.
fn dense_block(
    claims: &mut Claims,
    net: &mut Builder,
    x: Value,
    growth: usize,
    ending: Ending,
    module: impl Fn(usize) -> String,
) -> Value {
    let mut joined = x;
    for conv in 1..5 {
        joined = net.append(joined, claims.conv(&module(conv), net.channels(joined), growth, 3), leaky());
    }
    net.fused(joined, claims.conv(&module(5), net.channels(joined), net.channels(x), 3), ending)
}
