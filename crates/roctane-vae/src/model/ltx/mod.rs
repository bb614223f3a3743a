//! The convolutional VAE of LTX-2.0, 2.3 and 2.5, under diffusers' names or the original ones.

mod structure;

use roctane::Activation;

use self::structure::{Stage, Structure};
use super::Side;
use super::catalog::{Catalog, Claims};
use super::config::Config;
use super::families::{Found, sole};
use super::store::Store;
use super::video::Traits;
use crate::graph::{Builder, Conv, Ending, Input, Network, Order, PixelNorm, Shuffle, Time, Unshuffle, Value};

const NORM: PixelNorm = PixelNorm { weight: None, eps: 1e-8, activation: Activation::Silu };

pub(super) fn describe(store: &Store, side: Side, config: &Config) -> Found<Traits> {
    let catalog = &store.catalog;
    // Other families have this convolution too, but their norms have weights. In the audio VAE it has four axes.
    let first = format!("{side}.conv_in.conv.weight");
    let is_ours = |prefix: &&str| {
        let has_norms = catalog.under(&format!("{prefix}{side}.")).any(|(name, _)| name.contains("norm"));
        catalog.0[&format!("{prefix}{first}")].shape.len() == 5 && !has_norms
    };
    let prefix = sole(catalog.prefixes(std::slice::from_ref(&first)).into_iter().filter(is_ours).collect())?;
    Some(prefix.and_then(|prefix| {
        let half = format!("{prefix}{side}");
        let structure = match catalog.under(&half).any(|(name, _)| name.contains(".res_blocks.")) {
            true => Structure::of_metadata(store.files[0].metadata().get("config"), side)?,
            false => Structure::of_config(config, side)?,
        };
        let network = Layers::build(catalog, &half, &structure, side)?;
        let read = |names| store.statistics(prefix, names, structure.latent_channels);
        let original = read(["per_channel_statistics.mean-of-means", "per_channel_statistics.std-of-means"])?;
        let mut statistics = original.or(read(["latents_mean", "latents_std"])?);
        let scale: f32 = config.get("scaling_factor")?.unwrap_or(1.0);
        statistics.iter_mut().flat_map(|(_, deviations)| deviations).for_each(|deviation| *deviation /= scale);
        Ok((network, Traits { family: "LTX-2", comfy_is_scaled: true, statistics }))
    }))
}

struct Layers<'a> {
    catalog: &'a Catalog,
    claims: Claims<'a>,
    net: Builder,
    half: &'a str,
    structure: &'a Structure,
}

impl<'a> Layers<'a> {
    fn build(catalog: &'a Catalog, half: &'a str, structure: &'a Structure, side: Side) -> Result<Network, String> {
        let (patch, latent) = (structure.patch, structure.latent_channels);
        let inputs = catalog.inputs(&format!("{half}.conv_in.conv")).unwrap_or(1);
        let net = Builder::new(
            if side == Side::Decoder { inputs } else { (inputs / (patch * patch)).max(1) },
            Input::Unchanged,
        );
        let mut layers = Self { catalog, claims: Claims::new(catalog), net, half, structure };
        let mut x = layers.net.input();
        if side == Side::Encoder {
            let patches =
                layers.net.unshuffle(x, Unshuffle { factors: [1, patch], order: Order::ChannelColumnRow, group: 1 });
            x = layers.net.conv(x, patches);
        }
        let first = layers.conv("conv_in", x, None);
        x = layers.net.conv(x, first);
        for stage in &structure.stages {
            x = match *stage {
                Stage::Resnets { ref module, count } => {
                    (0..count).fold(x, |x, n| layers.resnet(&format!("{module}.{n}"), x))
                }
                Stage::Resample { ref module, factors, has_shortcut } if side == Side::Decoder => {
                    layers.upsample(module, x, factors, has_shortcut)?
                }
                Stage::Resample { ref module, factors, .. } => layers.downsample(module, x, factors)?,
            };
        }
        let x = layers.net.pixel_norm(x, NORM);
        let last = layers.conv("conv_out", x, None);
        let x = match side {
            Side::Decoder if inputs == latent => {
                let colours = ratio("conv_out", last.outputs, patch * patch)?;
                let patches = layers.net.conv(x, last);
                layers.net.shuffle(patches, Shuffle::new([1, patch], colours, Order::ChannelColumnRow))
            }
            // The log-variance follows the mean.
            Side::Encoder if (1..=last.outputs).contains(&latent) => {
                layers.net.conv(x, Conv { outputs: latent, ..last })
            }
            _ => {
                return Err(format!("its config states {latent} latent channels, which the {side}'s weights have not"));
            }
        };
        Ok(layers.net.finish(x, layers.claims.finish(&[format!("{half}.")])?))
    }

    /// With no `outputs`, it has as many as are stored.
    fn conv(&mut self, module: &str, x: Value, outputs: Option<usize>) -> Conv {
        let (module, inputs) = (format!("{}.{module}.conv", self.half), self.net.channels(x));
        let outputs = outputs.or(self.catalog.width([module.clone()])).unwrap_or(inputs);
        let padding = if self.structure.is_causal { [2, 0] } else { [1, 1] };
        let time = Time { taps: 3, stride: 1, padding, repeats_edge: true };
        Conv { time, border: Some(self.structure.border), ..self.claims.conv3d(&module, inputs, outputs, 3, 3) }
    }

    fn resnet(&mut self, module: &str, x: Value) -> Value {
        let convs =
            ["conv1", "conv2"].map(|name| self.conv(&format!("{module}.{name}"), x, Some(self.net.channels(x))));
        self.net.resnet(x, [NORM; 2], convs, None)
    }

    fn upsample(&mut self, module: &str, x: Value, factors: [usize; 2], has_shortcut: bool) -> Result<Value, String> {
        let (conv, volume) = (self.conv(&format!("{module}.conv"), x, None), factors[0] * factors[1] * factors[1]);
        let shuffle = |channels| {
            Ok::<_, String>(Shuffle::new(factors, ratio(module, channels, volume)?, Order::ChannelTimeRowColumn))
        };
        let deep = self.net.conv(x, conv);
        let mut grown = self.net.shuffle(deep, shuffle(conv.outputs)?);
        if has_shortcut {
            grown = self.net.shuffle_onto(
                x,
                shuffle(conv.inputs)?.tiled(ratio(module, conv.outputs, conv.inputs)?),
                grown,
                1.0,
            );
        }
        Ok(if factors[0] > 1 { self.net.drop_frames(grown, 1) } else { grown })
    }

    /// The reference repeats the first frame before its convolution. That is causal and repeats it too, so the order is free.
    fn downsample(&mut self, module: &str, x: Value, factors: [usize; 2]) -> Result<Value, String> {
        let conv = self.conv(&format!("{module}.conv"), x, None);
        let narrow = self.net.conv(x, conv);
        let [folded, averaged] = [(narrow, 1), (x, ratio(module, conv.inputs, conv.outputs)?)].map(|(value, group)| {
            let fold = self.net.unshuffle(value, Unshuffle { factors, order: Order::ChannelTimeRowColumn, group });
            Conv { time: Time { padding: [factors[0] - 1, 0], repeats_edge: true, ..fold.time }, ..fold }
        });
        let shortcut = self.net.conv(x, averaged);
        Ok(self.net.fused(narrow, folded, Ending::new().plus(shortcut)))
    }
}

fn ratio(module: &str, channels: usize, part: usize) -> Result<usize, String> {
    let unfit =
        || format!("the {channels} channels at {module} do not divide by {part}; the config is another model's");
    channels.is_multiple_of(part).then(|| channels / part).ok_or_else(unfit)
}
