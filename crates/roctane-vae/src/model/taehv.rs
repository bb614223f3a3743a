//! TAEHV's decoder, the tiny one for previews of video. Its weights are named by their position in a sequence.

use super::catalog::{Catalog, Claims};
use super::config::Config;
use super::families::{Found, sole};
use super::range::{self, SamplerRange};
use super::store::Store;
use super::video::Traits;
use super::{Model, Side, foreign, wan};
use crate::graph::{Builder, Conv, Ending, Input, Network, Order, Rectifier, Shuffle, Time, Weight};
use crate::{Error, Result, Scaling};

const LTX_CHANNELS: usize = 128;
const HUNYUAN_SCALE: f32 = 0.476_986;

/// The position of each level's first block. Three blocks, an upsample, a 1x1 and a 3x3 make a level.
const LEVELS: [usize; 3] = [3, 9, 15];

/// The families whose files have the same names and shapes: what the caller calls each, its latents' channels, and its
/// title. LightX2V's `lighttae` files take the VAE's range, and the author's the sampler's.
const FAMILIES: [(&str, usize, &str); 6] = [
    ("wan2.1", 16, "TAEHV for Wan 2.1"),
    ("hunyuan-video", 16, "TAEHV for HunyuanVideo"),
    ("lighttae-wan2.1", 16, "LightTAE for Wan 2.1"),
    ("wan2.2", 48, "TAEHV for Wan 2.2"),
    ("lighttae-wan2.2", 48, "LightTAE for Wan 2.2"),
    ("ltx2", LTX_CHANNELS, "TAEHV for LTX-2"),
];

pub(super) fn describe(store: &Store, side: Side, _: &Config) -> Found<Traits> {
    let prefix = sole(store.catalog.prefixes(&["decoder.7.conv.weight".into()]))?;
    Some(prefix.and_then(|prefix| {
        if side == Side::Encoder {
            return Err("TAEHV's encoder is not supported; encode with the full VAE".into());
        }
        let network = decoder(&store.catalog, &format!("{prefix}decoder."))?;
        let comfy_is_scaled = network.in_channels == LTX_CHANNELS;
        Ok((network, Traits { family: "TAEHV", comfy_is_scaled, statistics: None }))
    }))
}

fn decoder(catalog: &Catalog, root: &str) -> std::result::Result<Network, String> {
    let channels = catalog.inputs(&format!("{root}1")).unwrap_or(16);
    let (growths, patch) = match channels {
        _ if catalog.under(root).any(|(_, entry)| entry.shape.ends_with(&[7, 7])) => Err("a `_super` TAEHV".to_owned()),
        16 => Ok(([1, 2, 2], 1)),
        48 => Ok(([1, 2, 2], 2)),
        LTX_CHANNELS => Ok(([2, 2, 2], 4)),
        24 => Err("TAEHV for MiniMax H3 (taeh3)".into()),
        32 => Err("TAEHV for HunyuanVideo 1.5".into()),
        _ => Err(format!("a TAEHV of {channels} channels")),
    }
    .map_err(|variant| foreign::unsupported(&variant))?;

    let (mut claims, mut net) = (Claims::new(catalog), Builder::new(channels, Input::SoftClamp));
    let (module, relu) = (|name: String| format!("{root}{name}"), || Ending::new().rectify(Rectifier::Relu));
    let width_of = |module: &String| catalog.width([module.clone()]).unwrap_or(1);
    let first = module("1".into());
    let mut x = net.fused(net.input(), claims.conv(&first, channels, width_of(&first), 3), relu());
    for (start, growth) in LEVELS.into_iter().zip(growths) {
        let (width, is_last) = (net.channels(x), start == LEVELS[2]);
        for block in start..start + 3 {
            let [paired, middle, last] = [(0, 2 * width), (2, width), (4, width)]
                .map(|(place, inputs)| claims.conv(&module(format!("{block}.conv.{place}")), inputs, width, 3));
            let Weight::Stored(weight) = paired.weight else { unreachable!("a claimed weight is stored") };
            let paired = Conv { weight: Weight::Joined(weight), inputs: width, time: Time::causal(2), ..paired };
            let hidden = [paired, middle].into_iter().fold(x, |x, conv| net.fused(x, conv, relu()));
            x = net.fused(hidden, last, relu().plus(x));
        }
        // The reference has this after the upsample, with which it commutes. A file may hold it for more frames than are made.
        let (grow, outputs) = (module(format!("{}.conv", start + 4)), growth * width);
        let stored = claims.conv_without_bias(&grow, width, width_of(&grow).max(outputs), 1);
        x = net.conv(x, Conv { first_output: stored.outputs - outputs, outputs, ..stored });
        if growth > 1 {
            x = net.shuffle(x, Shuffle::new([growth, 1], width, Order::TimeChannel));
        }
        // The first frames only fill the blocks' memories.
        x = net.drop_frames(x, if is_last { growths.iter().product::<usize>() - 1 } else { 0 });
        let narrow = module((start + 5).to_string());
        let narrow = Conv { upsample: true, ..claims.conv_without_bias(&narrow, width, width_of(&narrow), 3) };
        x = net.fused(x, narrow, if is_last { relu() } else { Ending::new() });
    }
    let last = claims.conv(&module("22".into()), net.channels(x), 3 * patch * patch, 3);
    x = net.conv(x, Conv { gain: 2.0, offset: -1.0, ..last });
    if patch > 1 {
        x = net.shuffle(x, Shuffle::new([1, patch], 3, Order::ChannelTimeRowColumn));
    }
    Ok(net.finish(x, claims.finish(&[root.to_owned()])?))
}

/// The range of a TAEHV whose family nobody has named.
pub(super) fn unnamed_range(channels: usize) -> SamplerRange {
    if channels == LTX_CHANNELS {
        return SamplerRange::Preview(None);
    }
    SamplerRange::Unnamed(format!(
        "TAEHV's files of {channels} channels cannot be told apart, and the wrong family ruins the picture; give \
         --family {}, or use Model::with_family",
        choices(channels)
    ))
}

fn choices(channels: usize) -> String {
    let names: Vec<_> = FAMILIES.iter().filter(|family| family.1 == channels).map(|family| family.0).collect();
    names
        .split_last()
        .filter(|(_, rest)| !rest.is_empty())
        .map_or(names.concat(), |(last, rest)| format!("{} or {last}", rest.join(", ")))
}

impl Model {
    /// Says whose latents a TAEHV decodes, which its file does not: `wan2.1` (and Qwen-Image), `hunyuan-video`, `wan2.2` or
    /// `ltx2` for its author's files, and `lighttae-wan2.1` or `lighttae-wan2.2` for LightX2V's.
    ///
    /// It fails for any other model, and for a family whose channels are not the model's.
    pub fn with_family(self, family: &str) -> Result<Self> {
        let channels = self.latent_channels();
        if !(self.is_video() && self.is_tiny()) {
            return Err(Error::file(&self.path, format!("this is {}, and only TAEHV takes a family", self.family())));
        }
        let Some(&(_, _, title)) = FAMILIES.iter().find(|known| (known.0, known.1) == (family, channels)) else {
            let problem =
                format!("a TAEHV of {channels} channels is for {}, and not for {family:?}", choices(channels));
            return Err(Error::file(&self.path, problem));
        };
        let of_wan = || {
            let (means, deviations) = wan::statistics(channels).unwrap_or_default();
            range::each_channel(1.0, means, deviations).map_err(Error::Input)
        };
        let range = match family {
            "ltx2" => SamplerRange::Preview(None),
            "hunyuan-video" => SamplerRange::Preview(Some(vec![Scaling::new(HUNYUAN_SCALE, 0.0)?.reversed()])),
            "wan2.1" | "wan2.2" => SamplerRange::Preview(Some(of_wan()?.into_iter().map(Scaling::reversed).collect())),
            _ => SamplerRange::Normalised(of_wan()?),
        };
        Ok(Self { range, video: self.video.map(|traits| Traits { family: title, ..traits }), ..self })
    }
}
