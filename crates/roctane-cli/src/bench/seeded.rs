//! Stable Diffusion's VAE at full size, with seeded weights: a benchmark needs no download.

use std::error::Error;

use roctane::{WeightFile, f16};
use roctane_vae::Model;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};

const LATENT_CHANNELS: usize = 4;
const WIDTHS: [usize; 4] = [512, 512, 256, 128];

/// Which half of the VAE is wanted.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Decode,
    Encode,
}

/// Values spread evenly between `-bound` and `bound`, from the top bits of a linear congruential generator.
pub fn uniform(seed: u64, bound: f32) -> impl Iterator<Item = f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * bound
    })
}

pub fn stable_diffusion(direction: Direction) -> Result<Model, Box<dyn Error>> {
    let Tensors(tensors) = if direction == Direction::Decode { decoder() } else { encoder() };
    let data: Vec<_> =
        (0..).zip(&tensors).map(|(seed, (_, shape, fill))| fill.bytes(seed, shape.iter().product())).collect();
    let views = tensors
        .iter()
        .zip(&data)
        .map(|((name, shape, _), bytes)| Ok((name, TensorView::new(Dtype::F16, shape.clone(), bytes)?)));
    let bytes = safetensors::serialize(views.collect::<Result<Vec<_>, SafeTensorError>>()?, None)?;
    Ok(Model::from_weights(WeightFile::from_memory("the seeded VAE", bytes)?, None)?)
}

fn decoder() -> Tensors {
    let mut tensors = Tensors(Vec::new());
    tensors.conv("post_quant_conv", LATENT_CHANNELS, LATENT_CHANNELS, 1);
    tensors.ends("decoder", [LATENT_CHANNELS, WIDTHS[0]], [WIDTHS[3], 3]);
    tensors.levels("decoder", "up", WIDTHS, 3);
    tensors
}

fn encoder() -> Tensors {
    let (mut tensors, mut widths) = (Tensors(Vec::new()), WIDTHS);
    widths.reverse();
    tensors.ends("encoder", [3, widths[0]], [widths[3], 2 * LATENT_CHANNELS]);
    tensors.levels("encoder", "down", widths, 2);
    tensors.conv("quant_conv", 2 * LATENT_CHANNELS, 2 * LATENT_CHANNELS, 1);
    tensors
}

#[derive(Clone, Copy)]
enum Fill {
    Uniform { bound: f32 },
    Constant(f32),
}

impl Fill {
    /// In f16. Values repeat with a prime period, since making 50 million would take longer than the benchmark.
    fn bytes(self, seed: u64, count: usize) -> Vec<u8> {
        const PERIOD: usize = 65_521;
        let values: Vec<f32> = match self {
            Self::Uniform { bound } => uniform(seed, bound).take(count.min(PERIOD)).collect(),
            Self::Constant(value) => vec![value],
        };
        let period: Vec<u8> = values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
        let mut bytes = period.repeat(count.div_ceil(values.len()));
        bytes.truncate(2 * count);
        bytes
    }
}

/// Names and shapes, with the distributions that PyTorch gives a new layer.
struct Tensors(Vec<(String, Vec<usize>, Fill)>);

impl Tensors {
    fn conv(&mut self, module: &str, inputs: usize, outputs: usize, kernel: usize) {
        let fill = Fill::Uniform { bound: ((inputs * kernel * kernel) as f32).sqrt().recip() };
        self.0.push((format!("{module}.weight"), vec![outputs, inputs, kernel, kernel], fill));
        self.0.push((format!("{module}.bias"), vec![outputs], fill));
    }

    fn norm(&mut self, module: &str, channels: usize) {
        self.0.push((format!("{module}.weight"), vec![channels], Fill::Constant(1.0)));
        self.0.push((format!("{module}.bias"), vec![channels], Fill::Constant(0.0)));
    }

    /// The first and last layers, each by its inputs and outputs, and the middle block.
    fn ends(&mut self, half: &str, first: [usize; 2], last: [usize; 2]) {
        let channels = WIDTHS[0];
        self.conv(&format!("{half}.conv_in"), first[0], first[1], 3);
        for index in 0..2 {
            self.resnet(&format!("{half}.mid_block.resnets.{index}"), channels, channels);
        }
        self.norm(&format!("{half}.mid_block.attentions.0.group_norm"), channels);
        for part in ["to_q", "to_k", "to_v", "to_out.0"] {
            self.conv(&format!("{half}.mid_block.attentions.0.{part}"), channels, channels, 1);
        }
        self.norm(&format!("{half}.conv_norm_out"), last[0]);
        self.conv(&format!("{half}.conv_out"), last[0], last[1], 3);
    }

    fn levels(&mut self, half: &str, way: &str, widths: [usize; 4], resnets: usize) {
        let mut channels = widths[0];
        for (level, width) in widths.into_iter().enumerate() {
            for index in 0..resnets {
                self.resnet(&format!("{half}.{way}_blocks.{level}.resnets.{index}"), channels, width);
                channels = width;
            }
            if level + 1 < widths.len() {
                self.conv(&format!("{half}.{way}_blocks.{level}.{way}samplers.0.conv"), width, width, 3);
            }
        }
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
    fn each_half_has_as_many_parameters_as_the_real_one_and_its_quant_conv() {
        let count =
            |tensors: Tensors| tensors.0.iter().map(|(_, shape, _)| shape.iter().product::<usize>()).sum::<usize>();
        assert_eq!([count(decoder()), count(encoder())], [49_490_179 + 20, 34_163_592 + 72]);
    }
}
