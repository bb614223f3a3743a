//! MiniMax H3's decoder, the one network that is no list of steps. Each voxel of the latent is a token.

use std::collections::{BTreeMap, BTreeSet};

use super::{Builder, Input, Network, Param, Stored};

/// A token becomes this many pixels a side, frames and colours.
pub(crate) const PATCH: usize = 16;
pub(crate) const PATCH_FRAMES: usize = 4;
pub(crate) const COLOURS: usize = 3;
/// The latent frames of one of the encoder's clips, and the frames by which that clip is short of as many patches.
pub(crate) const STRIDE: usize = 5;
pub(crate) const UNUSED_FRAMES: usize = 3;

/// The frames that so many latent frames decode to.
pub(crate) fn frames_of(latents: usize) -> usize {
    let firsts = latents.div_ceil(STRIDE);
    (latents - firsts).saturating_mul(PATCH_FRAMES).saturating_add(firsts * (PATCH_FRAMES - UNUSED_FRAMES))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    pub bias: Param,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Projections {
    Apart([Linear; 3]),
    /// Each head's query, key and value lie together.
    Interleaved(Linear),
}

/// Attention, then SwiGLU. Each branch has an RMS norm before it and a scale after it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Block {
    pub norms: [Param; 2],
    pub scales: [Param; 2],
    pub projections: Projections,
    pub merge: Linear,
    pub expand: Linear,
    pub contract: Linear,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Transformer {
    pub width: usize,
    /// Of the feed-forward layers, after their gate.
    pub hidden: usize,
    pub head_width: usize,
    /// The pairs of a head that turn: as many for time, for rows and for columns.
    pub pairs: usize,
    pub rope_base: f64,
    pub epsilon: f32,
    /// Which half of a block's expansion goes through SiLU.
    pub gate_half: usize,
    /// `post_quant_conv`, which is 1x1x1.
    pub mix: Linear,
    pub embed: Linear,
    pub registers: Param,
    pub register_count: usize,
    pub blocks: Vec<Block>,
    /// The last LayerNorm's weight and bias.
    pub norm: [Param; 2],
    pub pixels: Linear,
    /// For each rotated int8 weight, by its index, the inputs that were rotated together.
    pub rotations: BTreeMap<usize, usize>,
}

impl Transformer {
    /// The learnt ones, and one of zeros.
    pub fn extra_tokens(&self) -> usize {
        self.register_count + 1
    }

    /// The indices of the tensors that are held in the type of the products.
    pub fn narrow_params(&self) -> BTreeSet<usize> {
        let mut layers = vec![self.pixels];
        for block in &self.blocks {
            layers.extend([block.merge, block.expand, block.contract]);
            match block.projections {
                Projections::Apart(three) => layers.extend(three),
                Projections::Interleaved(one) => layers.push(one),
            }
        }
        layers.iter().flat_map(|layer| [layer.weight.0, layer.bias.0]).collect()
    }
}

impl Network {
    /// One that has only its ends, and leaves the rest to a transformer.
    pub fn around(transformer: Transformer, channels: usize, params: Vec<Stored>) -> Self {
        let net = Builder::new(channels, Input::Unchanged);
        let (input, transformer) = (net.input(), Some(Box::new(transformer)));
        Self {
            out_channels: COLOURS,
            factor: PATCH,
            time_factor: PATCH_FRAMES,
            transformer,
            ..net.finish(input, params)
        }
    }
}
