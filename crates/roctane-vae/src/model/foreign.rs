//! Autoencoders that Roctane does not run. They are named, so that nobody takes a sound file for a damaged one.

use super::catalog::Catalog;
use super::config::Config;

/// A family, diffusers' classes for it, and for each of its namings the parts of names that together mark it.
type Family = (&'static str, &'static [&'static str], &'static [&'static [&'static str]]);

pub(super) const H3_STILLS: &str = "a decoder of MiniMax H3's stills";
pub(super) const LTX_VIDEO: &str = "LTX-Video 0.9's VAE";

const CAUSAL: &str = "decoder.conv_in.conv.weight";

/// Earlier rows win.
const FAMILIES: [Family; 14] = [
    ("LTX-2.5's diffusion decoder", &["LTX2VideoDiffusionDecoderModel"], &[&["decoder.conv_in_x_t."]]),
    (
        LTX_VIDEO,
        &["AutoencoderKLLTXVideo"],
        &[
            &["decoder.timestep_scale_multiplier"],
            &[CAUSAL, "decoder.up_blocks.4.norm3."],
            &[CAUSAL, "decoder.up_blocks.2.conv_in.norm3."],
        ],
    ),
    ("MiniMax H3's distilled Sol decoder", &[], &[&["decoder.blocks.0.scale1"]]),
    (H3_STILLS, &["AutoencoderKLMiniMaxH3Image", "AutoencoderKLPH3Image"], &[]),
    ("MiniMax H3's audio VAE", &["AutoencoderKLMiniMaxH3Audio"], &[&["pre_block.attn.zero_k_bias"]]),
    ("SeedVR2's VAE", &[], &[&["decoder.up_blocks.2.upsamplers.0.upscale_conv."]]),
    ("CogVideoX's VAE", &["AutoencoderKLCogVideoX"], &[&["decoder.mid_block.resnets.0.norm1.norm_layer."]]),
    (
        "HunyuanVideo 1.5's VAE",
        &["AutoencoderKLHunyuanVideo15"],
        &[&[CAUSAL, "decoder.mid.block_1.norm1.gamma"], &[CAUSAL, "decoder.mid_block.resnets.0.norm1.gamma"]],
    ),
    (
        "HunyuanVideo's VAE",
        &["AutoencoderKLHunyuanVideo"],
        &[&[CAUSAL, "decoder.mid.attn_1.norm.weight"], &[CAUSAL, "decoder.mid_block.attentions.0.group_norm."]],
    ),
    ("DC-AE", &["AutoencoderDC"], &[&["decoder.project_in."], &["decoder.up_blocks.", ".attn.to_qkv_multiscale."]]),
    ("Mochi's VAE", &["AutoencoderKLMochi"], &[&["blocks.2.blocks.3.stack.5."], &["decoder.block_in.resnets."]]),
    ("Cosmos' tokenizer", &["AutoencoderKLCosmos"], &[&["decoder.unpatcher3d."], &["decoder.conv_in.conv_s."]]),
    (
        "Stable Video Diffusion's temporal decoder",
        &["AutoencoderKLTemporalDecoder"],
        &[&["decoder.mid.block_1.mix_factor"], &["decoder.time_conv_out."]],
    ),
    ("LTX-2's audio VAE", &["AutoencoderKLLTX2Audio"], &[]),
];

/// What to say of files that could not be opened, if they are of a family that is known and not supported.
pub(super) fn refusal(catalog: &Catalog, config: &Config) -> Option<String> {
    let class = config.get::<String>("_class_name").ok().flatten().unwrap_or_default();
    let holds = |part: &&str| catalog.0.keys().any(|name| name.contains(part));
    let by_class = FAMILIES.iter().find(|(_, classes, _)| classes.contains(&class.as_str()));
    let by_names = || FAMILIES.iter().find(|(_, _, namings)| namings.iter().any(|marks| marks.iter().all(holds)));
    by_class.or_else(by_names).map(|(family, ..)| unsupported(family))
}

pub(super) fn unsupported(family: &str) -> String {
    format!(
        "this is {family}, which is not supported; Roctane runs AutoencoderKL, TAESD, Wan, Qwen-Image, \
         LTX-2's convolutional VAE, MiniMax H3's video decoder and TAEHV"
    )
}
