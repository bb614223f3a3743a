//! The decoder of diffusers' `AutoencoderKL`, from Burn's own layers. Nothing in it is Roctane's.

use std::path::Path;

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{GroupNorm, GroupNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::store::{FloatCastAdapter, ModuleAdapter, ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use burn::tensor::DType;
use burn::tensor::activation::silu;
use burn::tensor::module::{attention, interpolate};
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};

/// The sizes of a decoder. Stable Diffusion's has the widths 512, 512, 256 and 128, with 3 layers and 32 groups.
pub struct Sizes {
    /// The channels at each scale, from the latent's to the image's.
    pub widths: [usize; 4],
    /// The residual layers at each scale.
    pub layers: usize,
    pub groups: usize,
}

fn conv(channels: [usize; 2], side: usize, device: &Device) -> Conv2d {
    Conv2dConfig::new(channels, [side; 2]).with_padding(PaddingConfig2d::Same).init(device)
}

impl Sizes {
    fn norm(&self, channels: usize, device: &Device) -> GroupNorm {
        GroupNormConfig::new(self.groups, channels).with_epsilon(1e-6).init(device)
    }

    fn resnet(&self, [from, to]: [usize; 2], device: &Device) -> Resnet {
        Resnet {
            norm1: self.norm(from, device),
            conv1: conv([from, to], 3, device),
            norm2: self.norm(to, device),
            conv2: conv([to, to], 3, device),
            conv_shortcut: (from != to).then(|| conv([from, to], 1, device)),
        }
    }

    /// A decoder with random weights.
    pub fn init(&self, device: &Device) -> Decoder {
        let [first, .., last] = self.widths;
        let linear = || LinearConfig::new(first, first).init(device);
        let scale = |i: usize| {
            let (from, to) = (self.widths[i.saturating_sub(1)], self.widths[i]);
            let layer = |layer| self.resnet([if layer == 0 { from } else { to }, to], device);
            Scale {
                resnets: (0..self.layers).map(layer).collect(),
                upsampler: (i < 3).then(|| conv([to, to], 3, device)),
            }
        };
        Decoder {
            post_quant_conv: conv([4, 4], 1, device),
            conv_in: conv([4, first], 3, device),
            resnets: (0..2).map(|_| self.resnet([first, first], device)).collect(),
            attention: Attention {
                group_norm: self.norm(first, device),
                to_q: linear(),
                to_k: linear(),
                to_v: linear(),
                to_out: linear(),
            },
            up_blocks: (0..4).map(scale).collect(),
            conv_norm_out: self.norm(last, device),
            conv_out: conv([last, 3], 3, device),
        }
    }
}

#[derive(Module, Debug)]
struct Resnet {
    norm1: GroupNorm,
    conv1: Conv2d,
    norm2: GroupNorm,
    conv2: Conv2d,
    conv_shortcut: Option<Conv2d>,
}

impl Resnet {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let y = self.conv1.forward(silu(self.norm1.forward(x.clone())));
        let y = self.conv2.forward(silu(self.norm2.forward(y)));
        match &self.conv_shortcut {
            Some(shortcut) => y + shortcut.forward(x),
            None => y + x,
        }
    }
}

#[derive(Module, Debug)]
struct Attention {
    group_norm: GroupNorm,
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    to_out: Linear,
}

impl Attention {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let shape @ [batch, channels, height, width] = x.dims();
        let tokens = self.group_norm.forward(x.clone()).reshape([batch, 1, channels, height * width]).transpose();
        let [queries, keys, values] = [&self.to_q, &self.to_k, &self.to_v].map(|layer| layer.forward(tokens.clone()));
        let attended = attention(queries, keys, values, None, None, Default::default());
        x + self.to_out.forward(attended).transpose().reshape(shape)
    }
}

#[derive(Module, Debug)]
struct Scale {
    resnets: Vec<Resnet>,
    upsampler: Option<Conv2d>,
}

impl Scale {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let x = self.resnets.iter().fold(x, |x, resnet| resnet.forward(x));
        let Some(upsampler) = &self.upsampler else { return x };
        upsampler.forward(interpolate(x, InterpolateOptions::new(InterpolateMode::Nearest).with_scale_factor([2.0; 2])))
    }
}

/// From latents to images that nominally run from -1 to 1.
#[derive(Module, Debug)]
pub struct Decoder {
    post_quant_conv: Conv2d,
    conv_in: Conv2d,
    resnets: Vec<Resnet>,
    attention: Attention,
    up_blocks: Vec<Scale>,
    conv_norm_out: GroupNorm,
    conv_out: Conv2d,
}

impl Decoder {
    /// Takes the weights of a diffusers file, in `dtype`.
    pub fn load(mut self, file: &Path, dtype: DType) -> Result<Self, Box<dyn std::error::Error>> {
        let mut store = SafetensorsStore::from_file(file)
            .with_from_adapter(PyTorchToBurnAdapter.chain(FloatCastAdapter::to(dtype)))
            .with_key_remapping(r"^decoder\.(mid_block\.)?", "")
            .with_key_remapping(r"^attentions\.0", "attention")
            .with_key_remapping(r"to_out\.0", "to_out")
            .with_key_remapping(r"upsamplers\.0\.conv", "upsampler");
        self.load_from(&mut store)?;
        Ok(self)
    }

    pub fn forward(&self, latents: Tensor<4>) -> Tensor<4> {
        let x = self.conv_in.forward(self.post_quant_conv.forward(latents));
        let x = self.resnets[1].forward(self.attention.forward(self.resnets[0].forward(x)));
        let x = self.up_blocks.iter().fold(x, |x, scale| scale.forward(x));
        self.conv_out.forward(silu(self.conv_norm_out.forward(x)))
    }
}
