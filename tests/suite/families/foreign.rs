//! Families that are recognised, and not run.

use serde_json::json;

use super::{Case, Stored};

fn holding(names: &[&str]) -> Case {
    let tensors = names.iter().map(|name| Stored::zeros(name, &[1; 5][..if name.contains("norm") { 1 } else { 5 }]));
    Case { tensors: tensors.collect(), facts: json!({}), input: Vec::new(), expected: Vec::new() }
}

#[test]
fn another_family_is_named_from_its_tensors() {
    const FIRST: &str = "decoder.conv_in.conv.weight";
    let families: [(&str, &[&str]); 11] = [
        ("HunyuanVideo's", &[FIRST, "decoder.mid_block.attentions.0.group_norm.weight"]),
        ("HunyuanVideo's", &["vae.decoder.conv_in.conv.weight", "vae.decoder.mid.attn_1.norm.weight"]),
        ("HunyuanVideo 1.5", &[FIRST, "decoder.mid_block.resnets.0.norm1.gamma"]),
        ("HunyuanVideo 1.5", &[FIRST, "decoder.mid.block_1.norm1.gamma"]),
        ("CogVideoX", &[FIRST, "decoder.mid_block.resnets.0.norm1.norm_layer.weight"]),
        ("DC-AE", &["decoder.conv_in.weight", "decoder.up_blocks.3.1.attn.to_qkv_multiscale.0.proj_in.weight"]),
        ("DC-AE", &["decoder.project_in.main.conv.weight"]),
        ("SeedVR2", &["decoder.conv_in.weight", "decoder.up_blocks.2.upsamplers.0.upscale_conv.weight"]),
        ("diffusion decoder", &["decoder.conv_in.weight", "decoder.conv_in_x_t.weight"]),
        ("LTX-Video 0.9", &[FIRST, "decoder.timestep_scale_multiplier"]),
        ("Sol decoder", &["decoder.blocks.0.scale1"]),
    ];
    for (family, names) in families {
        holding(names).assert_refused(family);
    }
}

#[test]
fn another_family_is_named_from_its_class() {
    let mut case = holding(&["decoder.conv_in.weight"]);
    case.facts["config"] = json!({ "_class_name": "AutoencoderDC" });
    case.assert_refused("this is DC-AE, which is not supported");
}

#[test]
fn a_diffusion_decoder_is_named_beside_its_sound_encoder() {
    let mut case = Case::named("ltx23-encoder");
    case.tensors.push(Stored::zeros("vae.decoder.conv_in_x_t.weight", &[1, 1]));
    case.assert_refused("LTX-2.5's diffusion decoder");
}
