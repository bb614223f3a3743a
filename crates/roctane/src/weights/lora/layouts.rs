//! The names that other implementations of a model have for its layers, in the spelling of `keys::layer`.
//!
//! Candle's FLUX has Black Forest Labs' layers, while most LoRAs have diffusers'. Candle's UNet has diffusers' layers,
//! while kohya's SDXL LoRAs have Stability's.

use std::ops::Range;

/// The lines of a weight that another implementation's layer is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Lines {
    All,
    /// These of the square matrices that it starts with: the queries', the keys' and the values'.
    Squares(usize, usize),
    /// What follows the three.
    Rest,
    /// All, with the two halves exchanged.
    Swapped,
}

impl Lines {
    pub fn range(self, lines: usize, depth: usize) -> Range<usize> {
        match self {
            Self::All | Self::Swapped => 0..lines,
            Self::Squares(first, count) => first * depth..(first + count) * depth,
            Self::Rest => 3 * depth..lines,
        }
    }
}

use Lines::{All, Rest, Squares, Swapped};

/// A layer, its other name, and the lines that this has.
type Table = &'static [(&'static str, &'static str, Lines)];

const WHOLE_NAMES: Table = &[
    ("img_in", "x_embedder", All),
    ("txt_in", "context_embedder", All),
    ("time_in_in_layer", "time_text_embed_timestep_embedder_linear_1", All),
    ("time_in_out_layer", "time_text_embed_timestep_embedder_linear_2", All),
    ("vector_in_in_layer", "time_text_embed_text_embedder_linear_1", All),
    ("vector_in_out_layer", "time_text_embed_text_embedder_linear_2", All),
    ("guidance_in_in_layer", "time_text_embed_guidance_embedder_linear_1", All),
    ("guidance_in_out_layer", "time_text_embed_guidance_embedder_linear_2", All),
    ("final_layer_linear", "proj_out", All),
    ("final_layer_adaLN_modulation_1", "norm_out_linear", Swapped),
    ("conv_in", "input_blocks_0_0", All),
    ("conv_out", "out_2", All),
    ("time_embedding_linear_1", "time_embed_0", All),
    ("time_embedding_linear_2", "time_embed_2", All),
    ("add_embedding_linear_1", "label_emb_0_0", All),
    ("add_embedding_linear_2", "label_emb_0_2", All),
];

const DIFFUSERS_DOUBLE: Table = &[
    ("img_mod_lin", "norm1_linear", All),
    ("img_attn_qkv", "attn_to_q", Squares(0, 1)),
    ("img_attn_qkv", "attn_to_k", Squares(1, 1)),
    ("img_attn_qkv", "attn_to_v", Squares(2, 1)),
    ("img_attn_proj", "attn_to_out", All),
    ("img_mlp_0", "ff_net_0_proj", All),
    ("img_mlp_2", "ff_net_2", All),
    ("txt_mod_lin", "norm1_context_linear", All),
    ("txt_attn_qkv", "attn_add_q_proj", Squares(0, 1)),
    ("txt_attn_qkv", "attn_add_k_proj", Squares(1, 1)),
    ("txt_attn_qkv", "attn_add_v_proj", Squares(2, 1)),
    ("txt_attn_proj", "attn_to_add_out", All),
    ("txt_mlp_0", "ff_context_net_0_proj", All),
    ("txt_mlp_2", "ff_context_net_2", All),
];

const DIFFUSERS_SINGLE: Table = &[
    ("modulation_lin", "norm_linear", All),
    ("linear1", "attn_to_q", Squares(0, 1)),
    ("linear1", "attn_to_k", Squares(1, 1)),
    ("linear1", "attn_to_v", Squares(2, 1)),
    ("linear1", "proj_mlp", Rest),
    ("linear2", "proj_out", All),
];

const XLABS_DOUBLE: Table = &[
    ("img_attn_qkv", "qkv_lora1", All),
    ("img_attn_proj", "proj_lora1", All),
    ("txt_attn_qkv", "qkv_lora2", All),
    ("txt_attn_proj", "proj_lora2", All),
];

const XLABS_SINGLE: Table = &[("linear1", "qkv", Squares(0, 3)), ("linear2", "proj", All)];

/// A list of FLUX's blocks, its other name, and the layers of a block.
const FLUX_BLOCKS: [(&str, &str, Table); 4] = [
    ("double_blocks", "transformer_blocks", DIFFUSERS_DOUBLE),
    ("single_blocks", "single_transformer_blocks", DIFFUSERS_SINGLE),
    ("double_blocks", "double_blocks", XLABS_DOUBLE),
    ("single_blocks", "single_blocks", XLABS_SINGLE),
];

const RESNET: [(&str, &str); 4] = [
    ("conv1", "in_layers_2"),
    ("conv2", "out_layers_3"),
    ("time_emb_proj", "emb_layers_1"),
    ("conv_shortcut", "skip_connection"),
];

/// Stability numbers a UNet's layers straight through. A level of SD 1, SD 2 and SDXL has this many each way.
const PER_LEVEL: usize = 3;

/// Every name under which a LoRA may hold the layer, its own first.
pub(super) fn aliases(layer: &str) -> Vec<(String, Lines)> {
    let mut aliases = vec![(layer.to_owned(), All)];
    aliases.extend(WHOLE_NAMES.iter().filter(|row| row.0 == layer).map(|row| (row.1.to_owned(), row.2)));
    for (blocks, other, table) in FLUX_BLOCKS {
        if let Some((index, rest)) = indexed(layer, blocks) {
            let rows = table.iter().filter(|row| row.0 == rest);
            aliases.extend(rows.map(|row| (format!("{other}_{index}_{}", row.1), row.2)));
        }
    }
    aliases.extend(stability(layer).into_iter().flatten().map(|name| (name, All)));
    aliases
}

/// The index and the rest of `{list}_{index}_{rest}`.
fn indexed<'a>(name: &'a str, list: &str) -> Option<(usize, &'a str)> {
    let (index, rest) = name.strip_prefix(list)?.strip_prefix('_')?.split_once('_')?;
    Some((index.parse::<u16>().ok()?.into(), rest))
}

/// Stability's names for a layer of diffusers' UNet.
fn stability(layer: &str) -> Option<Vec<String>> {
    let in_resnet = |rest: &str| RESNET.iter().find(|row| row.0 == rest).map(|row| row.1);
    if let Some(rest) = layer.strip_prefix("mid_block_") {
        return Some(vec![match indexed(rest, "resnets") {
            Some((index, rest)) => format!("middle_block_{}_{}", 2 * index, in_resnet(rest)?),
            None => format!("middle_block_1_{}", indexed(rest, "attentions")?.1),
        }]);
    }
    let (blocks, first, (level, rest)) = match indexed(layer, "down_blocks") {
        Some(down) => ("input_blocks", 1, down),
        None => ("output_blocks", 0, indexed(layer, "up_blocks")?),
    };
    let name = |index: usize, rest: &str| format!("{blocks}_{}_{rest}", first + PER_LEVEL * level + index);
    Some(match (rest, indexed(rest, "resnets")) {
        ("downsamplers_0_conv", _) => vec![name(2, "0_op")],
        // It follows the level's attention, if that has any.
        ("upsamplers_0_conv", _) => vec![name(2, "1_conv"), name(2, "2_conv")],
        (_, Some((index, rest))) => vec![name(index, &format!("0_{}", in_resnet(rest)?))],
        _ => indexed(rest, "attentions").map(|(index, rest)| vec![name(index, &format!("1_{rest}"))])?,
    })
}
