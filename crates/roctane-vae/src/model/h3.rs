//! MiniMax H3's decoder, under diffusers' names or the original ones, which ComfyUI keeps.

use std::collections::BTreeMap;

use super::catalog::Claims;
use super::config::Config;
use super::families::{Found, sole};
use super::int8::Descriptions;
use super::store::Store;
use super::video::Traits;
use super::{Side, foreign};
use crate::graph::Network;
use crate::graph::transformer::{
    Block, COLOURS, Linear, PATCH, PATCH_FRAMES, Projections, STRIDE, Transformer, frames_of,
};

const MAX_BLOCKS: usize = 128;
const MAX_REGISTERS: usize = 64;
const MAX_HEAD_WIDTH: usize = 256;

/// The published statistics, which the original file does not hold.
const MEANS: [f32; 24] = [
    0.858_090_34,
    -0.960_659_15,
    1.066_164,
    -0.509_032_55,
    -0.272_758_2,
    -1.367_541_4,
    -0.255_325_5,
    -0.269_075_54,
    -0.537_684_1,
    -0.046_409_73,
    0.665_737_03,
    0.196_901_28,
    -0.546_060_8,
    -0.403_534_2,
    -0.236_830_25,
    0.259_284_53,
    -0.301_339_45,
    0.211_341_99,
    -1.120_684_9,
    0.358_193_34,
    -0.042_251_44,
    0.260_483,
    0.228_640_93,
    0.705_603_2,
];
const DEVIATIONS: [f32; 24] = [
    1.222_377_4,
    1.276_726_4,
    1.683_177_5,
    1.754_945_5,
    1.563_621_6,
    2.194_143_5,
    0.965_313_8,
    1.056_988_6,
    0.841_948_9,
    0.772_995_3,
    1.895_593_8,
    0.946_841_84,
    0.799_680_95,
    0.449_889,
    0.719_74,
    0.693_629_3,
    2.961_095,
    2.769_42,
    3.049_618_5,
    2.108_805_4,
    3.276_226_3,
    3.162_735_7,
    2.281_681_3,
    2.612_784_4,
];

/// Claims linear layers, each of which may be int8.
struct Layers<'a> {
    claims: Claims<'a>,
    descriptions: Descriptions<'a>,
    rotations: BTreeMap<usize, usize>,
}

impl Layers<'_> {
    fn linear(&mut self, module: &str, inputs: usize, outputs: usize) -> Result<Linear, String> {
        let group = self.descriptions.group(module, inputs)?;
        if group.is_some() {
            self.claims.allow_codes(module);
        }
        let weight = self.claims.tensor(module, "weight", &[outputs, inputs]);
        self.rotations.extend(group.filter(|&group| group > 1).map(|group| (weight.0, group)));
        Ok(Linear { weight, bias: self.claims.vector(&format!("{module}.bias"), outputs) })
    }

    fn block(&mut self, module: &str, is_original: bool, [width, hidden]: [usize; 2]) -> Result<Block, String> {
        let mut linear = |name: &str, inputs, outputs| self.linear(&format!("{module}.{name}"), inputs, outputs);
        let (projections, [merge, expand, contract]) = if is_original {
            (Projections::Interleaved(linear("attn.to_qkv", width, 3 * width)?), ["attn.to_out", "ff.w1", "ff.w2"])
        } else {
            let [queries, keys, values] =
                ["attn.to_q", "attn.to_k", "attn.to_v"].map(|name| linear(name, width, width));
            (Projections::Apart([queries?, keys?, values?]), ["attn.to_out.0", "ff.net.0.proj", "ff.net.2"])
        };
        let (merge, expand) = (linear(merge, width, width)?, linear(expand, width, 2 * hidden)?);
        let contract = linear(contract, hidden, width)?;
        let [norms, scales] = [["norm1.weight", "norm2.weight"], ["scale1", "scale2"]]
            .map(|names| names.map(|name| self.claims.vector(&format!("{module}.{name}"), width)));
        Ok(Block { norms, scales, projections, merge, expand, contract })
    }
}

pub(super) fn describe(store: &Store, side: Side, config: &Config) -> Found<Traits> {
    let prefix = sole(store.catalog.prefixes(&["decoder.transformer_blocks.0.scale1".into()]))?;
    Some(prefix.and_then(|prefix| {
        if side == Side::Encoder {
            return Err("MiniMax H3's encoder is not supported".into());
        }
        let network = decoder(store, prefix, config)?;
        let held = store.statistics(prefix, ["latents_mean", "latents_std"], network.in_channels)?;
        let statistics = held
            .or(config.statistics()?)
            .or((network.in_channels == MEANS.len()).then(|| (MEANS.into(), DEVIATIONS.into())));
        Ok((network, Traits { family: "MiniMax H3", comfy_is_scaled: true, statistics }))
    }))
}

fn decoder(store: &Store, prefix: &str, config: &Config) -> Result<Network, String> {
    let (catalog, own) = (&store.catalog, |name: &str| format!("{prefix}decoder.{name}"));
    let block = |index: usize| own(&format!("transformer_blocks.{index}"));
    let is_original = catalog.has(&own("x_embedder"));
    let (embed, contract) = if is_original { ("x_embedder", "ff.w2") } else { ("proj_in", "ff.net.2") };
    if catalog.width([own("proj_out")]) == Some(COLOURS * PATCH * PATCH) {
        return Err(foreign::unsupported(foreign::H3_STILLS));
    }
    let width = catalog.width([own(embed), own("norm_out")]).unwrap_or(1);
    let channels = catalog.inputs(&own(embed)).unwrap_or(MEANS.len());
    let hidden = catalog.inputs(&format!("{}.{contract}", block(0))).unwrap_or(width);
    let stored_registers = catalog.0.get(&own("register_tokens")).and_then(|entry| entry.shape.get(1));
    let register_count = stored_registers.map_or(1, |&count| count.clamp(1, MAX_REGISTERS));

    let mut layers =
        Layers { claims: Claims::new(catalog), descriptions: Descriptions::of(store), rotations: BTreeMap::new() };
    let mix = layers.linear(&format!("{prefix}post_quant_conv"), channels, channels)?;
    let embed = layers.linear(&own(embed), channels, width)?;
    let blocks =
        (0..catalog.count(MAX_BLOCKS, block)).map(|index| layers.block(&block(index), is_original, [width, hidden]));
    let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
    let pixels = layers.linear(&own("proj_out"), width, COLOURS * PATCH_FRAMES * PATCH * PATCH)?;
    let Layers { mut claims, rotations, .. } = layers;
    let registers = claims.tensor(&format!("{prefix}decoder"), "register_tokens", &[1, register_count, width]);
    let norm = ["norm_out.weight", "norm_out.bias"].map(|name| claims.vector(&own(name), width));
    // Only training uses it.
    claims.claim(&own("mask_token"));
    let params = claims.finish(&[own("")])?;

    let head_width: usize = config.get("decoder_attention_head_dim")?.unwrap_or(64);
    let turned = (head_width as f64 * config.get::<f64>("decoder_rope_dim_ratio")?.unwrap_or(0.75)) as usize;
    let has_heads = head_width <= MAX_HEAD_WIDTH && width.is_multiple_of(head_width) && head_width.is_multiple_of(8);
    if !(has_heads && (1..=head_width).contains(&turned) && turned.is_multiple_of(6)) {
        return Err(format!(
            "{width} channels cannot be heads of {head_width} of which {turned} turn: a head must be a multiple of 8 up \
             to {MAX_HEAD_WIDTH}, and its turning part one of 6; name the folder that has the model's own config.json"
        ));
    }
    config.require("_class_name", &["AutoencoderKLMiniMaxH3"])?;
    config.expect("decoder_num_attention_heads", width / head_width)?;
    config.expect("decoder_num_layers", blocks.len())?;
    config.expect("latent_channels", channels)?;
    let product = |key| Ok::<_, String>(config.get::<Vec<f64>>(key)?.map(|factors| factors.iter().product()));
    for (key, stated, published) in [
        ("clip_length", config.get("clip_length")?, frames_of(STRIDE)),
        ("token_drop", config.get("token_drop")?, 3),
        ("spatial compression", product("spatial_downsample_factors")?, PATCH),
        ("temporal compression", product("temporal_downsample_factors")?, PATCH_FRAMES),
    ] {
        if let Some(stated) = stated.filter(|&stated: &f64| stated != published as f64) {
            return Err(format!("config.json has a {key} of {stated}, but only {published} is supported"));
        }
    }
    let positive = |key: &str, usual: f32| match config.get(key)?.unwrap_or(usual) {
        value if value.is_normal() && value > 0.0 => Ok(value),
        value => Err(format!("config.json has a {key} of {value}, which must be positive and finite")),
    };
    let transformer = Transformer {
        width,
        hidden,
        head_width,
        pairs: turned / 2,
        rope_base: positive("decoder_rope_theta", 100.0)?.into(),
        epsilon: positive("decoder_norm_eps", 1e-5)?,
        gate_half: usize::from(!is_original),
        mix,
        embed,
        registers,
        register_count,
        blocks,
        norm,
        pixels,
        rotations,
    };
    Ok(Network::around(transformer, channels, params))
}
