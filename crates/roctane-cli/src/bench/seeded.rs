//! The decoder of Stable Diffusion's VAE at full size, with seeded weights: a benchmark needs no download.

use roctane::{WeightFile, f16};
use roctane_vae::Model;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::Result;

const LATENT_CHANNELS: usize = 4;
const WIDTHS: [usize; 4] = [512, 512, 256, 128];
const RESNETS: usize = 3;

/// Values spread evenly between `-bound` and `bound`, from the top bits of a linear congruential generator.
pub fn uniform(seed: u64, bound: f32) -> impl Iterator<Item = f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * bound
    })
}

pub fn stable_diffusion() -> Result<Model> {
    let tensors = decoder().0;
    let views =
        tensors.iter().map(|(name, shape, bytes)| Ok((name, TensorView::new(Dtype::F16, shape.clone(), bytes)?)));
    let bytes = safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?;
    Ok(Model::from_weights(WeightFile::from_memory("the seeded VAE", bytes)?, None)?)
}

fn decoder() -> Tensors {
    let mut tensors = Tensors(Vec::new());
    let mut channels = WIDTHS[0];
    tensors.conv("post_quant_conv", LATENT_CHANNELS, LATENT_CHANNELS, 1);
    tensors.conv("decoder.conv_in", LATENT_CHANNELS, channels, 3);
    for index in 0..2 {
        tensors.resnet(&format!("decoder.mid_block.resnets.{index}"), channels, channels);
    }
    tensors.norm("decoder.mid_block.attentions.0.group_norm", channels);
    for part in ["to_q", "to_k", "to_v", "to_out.0"] {
        tensors.conv(&format!("decoder.mid_block.attentions.0.{part}"), channels, channels, 1);
    }
    for (level, width) in WIDTHS.into_iter().enumerate() {
        for index in 0..RESNETS {
            tensors.resnet(&format!("decoder.up_blocks.{level}.resnets.{index}"), channels, width);
            channels = width;
        }
        if level + 1 < WIDTHS.len() {
            tensors.conv(&format!("decoder.up_blocks.{level}.upsamplers.0.conv"), width, width, 3);
        }
    }
    tensors.norm("decoder.conv_norm_out", channels);
    tensors.conv("decoder.conv_out", channels, 3, 3);
    tensors
}

/// Names, shapes and f16 bytes, with the distributions that PyTorch gives a new layer.
struct Tensors(Vec<(String, Vec<usize>, Vec<u8>)>);

impl Tensors {
    fn push(&mut self, name: String, shape: &[usize], values: impl Iterator<Item = f32>) {
        let bytes = values.take(shape.iter().product()).flat_map(|value| f16::from_f32(value).to_le_bytes());
        self.0.push((name, shape.to_vec(), bytes.collect()));
    }

    fn conv(&mut self, module: &str, inputs: usize, outputs: usize, kernel: usize) {
        let mut values = uniform(self.0.len() as u64, ((inputs * kernel * kernel) as f32).sqrt().recip());
        self.push(format!("{module}.weight"), &[outputs, inputs, kernel, kernel], &mut values);
        self.push(format!("{module}.bias"), &[outputs], values);
    }

    fn norm(&mut self, module: &str, channels: usize) {
        self.push(format!("{module}.weight"), &[channels], std::iter::repeat(1.0));
        self.push(format!("{module}.bias"), &[channels], std::iter::repeat(0.0));
    }

    fn resnet(&mut self, module: &str, inputs: usize, outputs: usize) {
        self.norm(&format!("{module}.norm1"), inputs);
        self.conv(&format!("{module}.conv1"), inputs, outputs, 3);
        self.norm(&format!("{module}.norm2"), outputs);
        self.conv(&format!("{module}.conv2"), outputs, outputs, 3);
        if inputs != outputs {
            self.conv(&format!("{module}.conv_shortcut"), inputs, outputs, 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_as_many_parameters_as_the_real_decoder_and_its_post_quant_conv() {
        assert_eq!(decoder().0.iter().map(|(_, _, bytes)| bytes.len() / 2).sum::<usize>(), 49_490_179 + 20);
    }
}
