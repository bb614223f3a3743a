//! What the name of a tensor in a LoRA file says.

use super::LoraTarget::{self, Denoiser, SecondTextEncoder, TextEncoder};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role {
    Down,
    Up,
    Alpha,
}

/// The ends of the two factors' names, the longer ones first.
const FACTORS: [[&str; 2]; 8] = [
    [".lora_A.weight", ".lora_B.weight"],
    [".lora_A.default.weight", ".lora_B.default.weight"],
    [".lora_A", ".lora_B"],
    [".lora_down.weight", ".lora_up.weight"],
    [".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"],
    [".lora.down.weight", ".lora.up.weight"],
    ["_lora.down.weight", "_lora.up.weight"],
    [".down.weight", ".up.weight"],
];

/// A part of a name that only another kind of adapter has, and that kind.
const OTHER_KINDS: [(&str, &str); 16] = [
    (".dora_scale.", "a DoRA"),
    (".lora_magnitude_vector.", "a DoRA"),
    (".hada_w", "a LoHa"),
    (".lokr_", "a LoKr"),
    (".oft_", "an OFT"),
    (".boft_", "a BOFT"),
    (".ia3_l.", "an IA3"),
    (".vera_", "a VeRA"),
    (".lora_E.", "an AdaLoRA"),
    (".a1.weight.", "a GLoRA"),
    (".lora_mid.", "a LoCon with a Tucker core"),
    (".lora_embedding_", "a LoRA of an embedding"),
    (".lora_B.bias.", "a LoRA with biases"),
    (".diff_b.", "a LoRA with full differences"),
    (".diff.", "a LoRA with full differences"),
    (".set_weight.", "a LoRA that replaces weights"),
];

/// What comes before a layer's name in LoRA files and in checkpoints of whole pipelines, the longer ones first.
const PREFIXES: [(&str, LoraTarget); 19] = [
    ("lora_unet_", Denoiser),
    ("lora_transformer_", Denoiser),
    ("lycoris_", Denoiser),
    ("unet_", Denoiser),
    ("transformer.", Denoiser),
    ("diffusion_model_", Denoiser),
    ("model_diffusion_model_", Denoiser),
    ("lora_te_", TextEncoder),
    ("lora_te1_", TextEncoder),
    ("lora_te2_", SecondTextEncoder),
    ("lora_te3_", SecondTextEncoder),
    ("text_encoder_2_", SecondTextEncoder),
    ("text_encoder_3_", SecondTextEncoder),
    ("text_encoder_", TextEncoder),
    ("text_encoders_clip_l_transformer_", TextEncoder),
    ("text_encoders_clip_g_transformer_", SecondTextEncoder),
    ("text_encoders_t5xxl_transformer_", SecondTextEncoder),
    ("cond_stage_model_transformer_", TextEncoder),
    ("conditioner_embedders_0_transformer_", TextEncoder),
];

/// What PEFT puts before every layer's path.
pub(super) const PEFT_PREFIX: &str = "base_model.model.";

/// The path of the layer that a key is of, and what it is to that layer.
pub(super) fn split(key: &str) -> Option<(&str, Role)> {
    let ends = FACTORS.iter().flat_map(|&[down, up]| [(down, Role::Down), (up, Role::Up)]);
    ends.chain([(".alpha", Role::Alpha)]).find_map(|(end, role)| Some((key.strip_suffix(end)?, role)))
}

/// The kind of adapter that a key shows its file to be, unless that is a plain LoRA.
pub(super) fn other_kind(key: &str) -> Option<&'static str> {
    let key = format!("{key}.");
    OTHER_KINDS.iter().find(|(part, _)| key.contains(part)).map(|(_, kind)| *kind)
}

/// The model that a layer's path names, if any, and the layer in the one spelling that every naming can be brought to.
///
/// That is kohya's, whose underscores have lost the difference between `to_out.0` and `to.out_0`.
pub(super) fn layer(path: &str) -> (Option<LoraTarget>, String) {
    let path = path.strip_prefix(PEFT_PREFIX).unwrap_or(path).replace(".processor.", ".");
    let flat = path.replace('.', "_");
    // `transformer_blocks` has no prefix, so that one counts only with its dot.
    let prefix = PREFIXES.iter().find(|(prefix, _)| flat.starts_with(prefix) || path.starts_with(prefix));
    let name = &flat[prefix.map_or(0, |(prefix, _)| prefix.len())..];
    // transformers has dropped the first from CLIP, and old diffusers left the index off the second.
    let name = name.strip_prefix("text_model_").unwrap_or(name);
    let name = match name.rsplit_once("_self_attn_to_") {
        // Old diffusers gave CLIP's layers the names of a UNet's.
        Some((of, part @ ("q" | "k" | "v" | "out"))) if of.starts_with("encoder_layers_") => {
            format!("{of}_self_attn_{part}_proj")
        }
        _ => name.strip_suffix("_to_out_0").map_or(name.into(), |of| format!("{of}_to_out")),
    };
    (prefix.map(|(_, target)| *target), name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_naming_of_a_layer_has_one_spelling() {
        let keys = [
            ("base_model.model.mid_block.attn1.to_out.0.lora_A.weight", None),
            ("mid_block.attn1.to_out.0.lora_A.default.weight", None),
            ("unet.mid_block.attn1.to_out.0.lora.down.weight", Some(Denoiser)),
            ("unet.mid_block.attn1.processor.to_out_lora.down.weight", Some(Denoiser)),
            ("lora_unet_mid_block_attn1_to_out_0.lora_down.weight", Some(Denoiser)),
            ("lora_te2_text_model_mid_block_attn1_to_out_0.lora_down.weight", Some(SecondTextEncoder)),
            ("text_encoder.text_model.mid_block.attn1.to_out.0.lora_A.weight", Some(TextEncoder)),
        ];
        for (key, target) in keys {
            let (path, role) = split(key).unwrap();
            assert_eq!((layer(path), role), ((target, "mid_block_attn1_to_out".into()), Role::Down), "{key}");
        }
        for end in ["out_proj.lora_linear_layer.up.weight", "to_out_lora.up.weight", "out_proj.lora_B.weight"] {
            let key = format!("text_encoder.text_model.encoder.layers.0.self_attn.{end}");
            let (path, role) = split(&key).unwrap();
            assert_eq!(
                (layer(path), role),
                ((Some(TextEncoder), "encoder_layers_0_self_attn_out_proj".into()), Role::Up)
            );
        }
        assert_eq!(layer("transformer_blocks.0.ff"), (None, "transformer_blocks_0_ff".into()));
        assert_eq!(layer("transformer.transformer_blocks.0.ff"), (Some(Denoiser), "transformer_blocks_0_ff".into()));
    }
}
