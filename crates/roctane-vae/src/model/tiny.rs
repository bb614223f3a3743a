//! The tiny autoencoder (TAESD and its kin), whose weights are named by their position in a sequence.

use std::collections::BTreeSet;

use roctane::Activation;

use super::Side;
use super::catalog::{Catalog, Claims};
use super::config::Config;
use super::store::Store;
use crate::Scaling;
use crate::graph::{Builder, Conv, Ending, Input, Network, Rectifier, Value};

const MAX_POSITIONS: usize = 128;
const MAX_LEVELS: usize = 8;
const POOL_GROUPS: usize = 4;
const POOL_EPS: f32 = 1e-5;

/// Where one half's sequence is in the files.
pub(super) struct Sequence {
    pub prefix: String,
    /// The position of the first convolution. The author's decoder has its clamp at 0; diffusers' has not.
    first: usize,
}

impl Sequence {
    /// Tries the names of diffusers and of the author's whole model under any prefix (ComfyUI's is `taesd_`), and then
    /// those of his file for each half, which a checkpoint may have under a key of its own.
    pub fn find(catalog: &Catalog, side: Side) -> Vec<Self> {
        let (own, root) = (usize::from(side == Side::Decoder), format!("{side}."));
        let parents: BTreeSet<_> = catalog.0.keys().filter_map(|name| Some(name.split_once(&root)?.0)).collect();
        let wholes = |parent| [(format!("{parent}{root}layers."), 0), (format!("{parent}{root}"), own)];
        let first_block = format!("{}.conv.0.weight", 1 + 2 * own);
        let keys = catalog.0.keys().filter_map(|name| name.strip_suffix(&first_block));
        let keys = keys.filter(|key| key.ends_with('.') && !key.contains("coder.")).chain([""]);
        let namings = parents.into_iter().flat_map(wholes).chain(keys.map(|key| (key.to_owned(), own)));
        // The decoder has a ReLU before its first block, which tells the two halves' bare files apart.
        let is_here = |Self { prefix, first }: &Self| {
            let is_block = |position: usize| catalog.has(&format!("{prefix}{position}.conv.0"));
            is_block(first + 1 + own) && (side == Side::Encoder || !is_block(*first))
        };
        namings.map(|(prefix, first)| Self { prefix, first }).filter(is_here).collect()
    }

    fn module(&self, position: usize) -> String {
        format!("{}{position}", self.prefix)
    }
}

/// ComfyUI's form of the model holds the scale and shift between a full VAE's range and its own. Its defaults say nothing.
pub(super) fn own_scaling(store: &Store) -> Result<Option<Scaling>, String> {
    let number = |name, default: f32| Ok::<_, String>(store.constant(name, 1)?.map_or(default, |values| values[0]));
    match (number("vae_scale", 1.0)?, number("vae_shift", 0.0)?) {
        (1.0, 0.0) => Ok(None),
        (scale, shift) => {
            Scaling::new(scale, shift).map(Some).map_err(|error| format!("in vae_scale and vae_shift, {error}"))
        }
    }
}

pub(super) fn describe(catalog: &Catalog, sequence: &Sequence, side: Side, config: &Config) -> Result<Network, String> {
    let decodes = side == Side::Decoder;
    let is_block = |position: usize| catalog.has(&format!("{}.conv", sequence.module(position)));
    let end = catalog.count(MAX_POSITIONS, |position| sequence.module(position));
    let last = if is_block(end - 1) { end } else { end - 1 };
    let convs = (0..last).flat_map(|position| [0, 2, 4].map(|n| format!("{}.conv.{n}", sequence.module(position))));
    let width = catalog.width(convs).unwrap_or(1);
    let (first_module, last_module) = (sequence.module(sequence.first), sequence.module(last));
    let in_channels = catalog.inputs(&first_module).unwrap_or(if decodes { 4 } else { 3 });
    let out_channels = catalog.width([last_module.clone()]).unwrap_or(if decodes { 3 } else { 4 });

    let mut claims = Claims::new(catalog);
    let conv = claims.conv(&first_module, in_channels, width, 3);
    let mut net = Builder::new(in_channels, if decodes { Input::SoftClamp } else { Input::ToUnitRange });
    let mut x = net.fused(net.input(), conv, if decodes { relu() } else { Ending::new() });
    let mut blocks = vec![0_usize];
    let mut position = sequence.first + 1 + usize::from(decodes);
    while position < last {
        // In the decoder an upsample, which has no weights, takes the position before its convolution.
        let resample = position + usize::from(decodes);
        if is_block(position) || is_block(resample) || resample == last {
            x = block(catalog, &mut claims, &mut net, x, &sequence.module(position));
            let level = blocks.len() - 1;
            blocks[level] += 1;
            position += 1;
        } else {
            let conv = claims.conv_without_bias(&sequence.module(resample), width, width, 3);
            x = net.conv(x, if decodes { Conv { upsample: true, ..conv } } else { Conv { stride: 2, ..conv } });
            blocks.push(0);
            position = resample + 1;
        }
    }
    let conv = claims.conv(&last_module, width, out_channels, 3);
    // The decoder's pixels are from 0 to 1.
    x = net.conv(x, if decodes { Conv { gain: 2.0, offset: -1.0, ..conv } } else { conv });
    let params = claims.finish(std::slice::from_ref(&sequence.prefix))?;
    if blocks.len() > MAX_LEVELS {
        return Err(format!("the {side} has {} levels, past the limit of {MAX_LEVELS}", blocks.len()));
    }

    let (latent, image) = if decodes { (in_channels, out_channels) } else { (out_channels, in_channels) };
    config.require("act_fn", &["relu"])?;
    config.require("upsample_fn", &["nearest"])?;
    config.expect("upsampling_scaling_factor", 2_usize)?;
    config.expect("latent_channels", latent)?;
    config.expect(if decodes { "out_channels" } else { "in_channels" }, image)?;
    config.expect(&format!("{side}_block_out_channels"), vec![width; blocks.len()])?;
    config.expect(&format!("num_{side}_blocks"), blocks)?;
    Ok(net.finish(x, params))
}

fn relu() -> Ending {
    Ending::new().rectify(Rectifier::Relu)
}

fn block(catalog: &Catalog, claims: &mut Claims, net: &mut Builder, mut x: Value, module: &str) -> Value {
    let width = net.channels(x);
    if catalog.has(&format!("{module}.pool")) {
        let wide = POOL_GROUPS * width;
        let expanded = net.conv(x, claims.conv_without_bias(&format!("{module}.pool.0"), width, wide, 1));
        let norm = claims.norm(&format!("{module}.pool.1"), wide, POOL_GROUPS, POOL_EPS);
        let project = claims.conv_without_bias(&format!("{module}.pool.3"), wide, width, 1);
        x = net.normed(expanded, (norm, Activation::Relu), project, Ending::new().plus(x));
    }
    let [first, second, third] = [0, 2, 4].map(|n| claims.conv(&format!("{module}.conv.{n}"), width, width, 3));
    let hidden = net.fused(x, first, relu());
    let hidden = net.fused(hidden, second, relu());
    net.fused(hidden, third, relu().plus(x))
}
