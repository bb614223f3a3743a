//! The UNet of SD 1.5 and SDXL, from Candle's blocks. Candle's own leaves out SDXL's pooled prompt and picture size.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, GroupNorm, VarBuilder};
use candle_transformers::models::stable_diffusion::attention::{SpatialTransformer, SpatialTransformerConfig};
use candle_transformers::models::stable_diffusion::embeddings::{TimestepEmbedding, Timesteps};
use candle_transformers::models::stable_diffusion::resnet::{ResnetBlock2D, ResnetBlock2DConfig};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::source::Source;

/// Settings that add layers which this UNet lacks.
const UNSUPPORTED: [&str; 4] = ["class_embed_type", "num_class_embeds", "time_cond_proj_dim", "encoder_hid_dim"];

#[derive(Deserialize)]
pub struct Config {
    sample_size: usize,
    in_channels: usize,
    out_channels: usize,
    block_out_channels: Vec<usize>,
    down_block_types: Vec<String>,
    up_block_types: Vec<String>,
    layers_per_block: usize,
    /// Despite its name, the number of heads.
    attention_head_dim: ByLevel,
    transformer_layers_per_block: Option<ByLevel>,
    cross_attention_dim: usize,
    norm_num_groups: usize,
    norm_eps: f64,
    flip_sin_to_cos: bool,
    freq_shift: f64,
    #[serde(default)]
    use_linear_projection: bool,
    addition_time_embed_dim: Option<usize>,
    projection_class_embeddings_input_dim: Option<usize>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ByLevel {
    Same(usize),
    Each(Vec<usize>),
}

impl ByLevel {
    fn at(&self, level: usize) -> Result<usize> {
        let count = match self {
            Self::Same(count) => Some(count),
            Self::Each(counts) => counts.get(level),
        };
        count.copied().filter(|&count| count > 0).with_context(|| format!("its config has no count for level {level}"))
    }
}

impl Config {
    pub fn read(source: &Source) -> Result<Self> {
        let config: Self = source.json("unet/config.json")?;
        if let Some(name) =
            UNSUPPORTED.iter().find(|name| config.others.get(**name).is_some_and(|value| !value.is_null()))
        {
            bail!("the UNet has a `{name}`, which SD 1.5's and SDXL's do not");
        }
        ensure!(
            config.in_channels == config.out_channels,
            "the UNet is for inpainting or editing, and not for a prompt alone"
        );
        let levels = [config.block_out_channels.len(), config.down_block_types.len(), config.up_block_types.len()];
        ensure!(
            levels[0] > 0 && levels == [levels[0]; 3],
            "the UNet's config lists {levels:?} widths, down and up blocks"
        );
        ensure!(config.norm_num_groups > 0 && config.sample_size > 0, "the UNet's config has a count of zero");
        Ok(config)
    }

    /// As [`crate::flux::LATENTS`].
    pub fn latents(&self) -> (usize, usize, usize) {
        (self.in_channels, self.sample_size, 1)
    }

    /// The layer `index` of a block at `level`, from so many `channels`.
    fn layer(&self, block: &VarBuilder, index: usize, level: usize, channels: usize, attends: bool) -> Result<Layer> {
        let (width, heads) = (self.block_out_channels[level], self.attention_head_dim.at(level)?);
        let resnet = ResnetBlock2DConfig {
            out_channels: Some(width),
            temb_channels: Some(4 * self.block_out_channels[0]),
            groups: self.norm_num_groups,
            eps: self.norm_eps,
            ..Default::default()
        };
        let attention = SpatialTransformerConfig {
            depth: self.transformer_layers_per_block.as_ref().map_or(Ok(1), |depths| depths.at(level))?,
            num_groups: self.norm_num_groups,
            context_dim: Some(self.cross_attention_dim),
            sliced_attention_size: None,
            use_linear_projection: self.use_linear_projection,
        };
        let attention =
            || SpatialTransformer::new(block.pp("attentions").pp(index), width, heads, width / heads, false, attention);
        Ok(Layer {
            resnet: ResnetBlock2D::new(block.pp("resnets").pp(index), channels, resnet)?,
            attention: attends.then(attention).transpose()?,
        })
    }
}

struct Layer {
    resnet: ResnetBlock2D,
    attention: Option<SpatialTransformer>,
}

impl Layer {
    fn forward(&self, x: &Tensor, time: &Tensor, text: &Tensor) -> Result<Tensor> {
        let x = self.resnet.forward(x, Some(time))?;
        Ok(self.attention.iter().try_fold(x, |x, attention| attention.forward(&x, Some(text)))?)
    }
}

struct Block {
    layers: Vec<Layer>,
    /// It leads to the next level.
    resample: Option<Conv2d>,
}

pub struct UNet {
    time: (Timesteps, TimestepEmbedding),
    /// SDXL's embedding of the pooled prompt and the sizes.
    extra: Option<(Timesteps, TimestepEmbedding)>,
    first: Conv2d,
    down: Vec<Block>,
    middle: [Layer; 2],
    up: Vec<Block>,
    norm: GroupNorm,
    last: Conv2d,
}

impl UNet {
    pub fn new(config: &Config, weights: VarBuilder) -> Result<Self> {
        let (widths, count) = (&config.block_out_channels, config.layers_per_block);
        let (top, bottom) = (widths[0], widths.len() - 1);
        let conv = |from, to, stride, weights| {
            candle_nn::conv2d(from, to, 3, Conv2dConfig { padding: 1, stride, ..Default::default() }, weights)
        };
        let embedding = |waves, inputs, name| {
            let waves = Timesteps::new(waves, config.flip_sin_to_cos, config.freq_shift);
            anyhow::Ok((waves, TimestepEmbedding::new(weights.pp(name), inputs, 4 * top)?))
        };
        let extra = config.addition_time_embed_dim.zip(config.projection_class_embeddings_input_dim);

        // The channels of what the way down leaves for the way up.
        let (mut channels, mut skips, mut down, mut up) = (top, vec![top], Vec::new(), Vec::new());
        for (level, kind) in config.down_block_types.iter().enumerate() {
            let (block, mut layers) = (weights.pp("down_blocks").pp(level), Vec::new());
            for index in 0..count {
                layers.push(config.layer(&block, index, level, channels, kind.contains("Attn"))?);
                channels = widths[level];
                skips.push(channels);
            }
            let resample =
                (level < bottom).then(|| conv(channels, channels, 2, block.pp("downsamplers.0.conv"))).transpose()?;
            skips.extend(resample.as_ref().map(|_| channels));
            down.push(Block { layers, resample });
        }
        let [entry, exit] =
            [0, 1].map(|index| config.layer(&weights.pp("mid_block"), index, bottom, channels, index == 0));
        for (place, kind) in config.up_block_types.iter().enumerate() {
            let (block, level, mut layers) = (weights.pp("up_blocks").pp(place), bottom - place, Vec::new());
            for (index, skip) in skips.split_off(skips.len() - count - 1).into_iter().rev().enumerate() {
                layers.push(config.layer(&block, index, level, channels + skip, kind.contains("Attn"))?);
                channels = widths[level];
            }
            let resample =
                (level > 0).then(|| conv(channels, channels, 1, block.pp("upsamplers.0.conv"))).transpose()?;
            up.push(Block { layers, resample });
        }
        Ok(Self {
            time: embedding(top, top, "time_embedding")?,
            extra: extra.map(|(waves, inputs)| embedding(waves, inputs, "add_embedding")).transpose()?,
            first: conv(config.in_channels, top, 1, weights.pp("conv_in"))?,
            down,
            middle: [entry?, exit?],
            up,
            norm: candle_nn::group_norm(config.norm_num_groups, top, config.norm_eps, weights.pp("conv_norm_out"))?,
            last: conv(top, config.out_channels, 1, weights.pp("conv_out"))?,
        })
    }

    /// The noise in a batch `x`. `size` is the picture's height and width.
    pub fn forward(&self, x: &Tensor, time: f64, text: &Tensor, pooled: &Tensor, size: [usize; 2]) -> Result<Tensor> {
        let (batch, dtype, device) = (x.dim(0)?, x.dtype(), x.device());
        // The angles are taken in f32: near 1,000, f16 is off by up to a quarter of a radian.
        let waves = |values: &[f32], waves: &Timesteps| {
            Tensor::new(values, device)?.apply(waves)?.reshape((batch, ()))?.to_dtype(dtype)
        };
        let mut time = waves(&vec![time as f32; batch], &self.time.0)?.apply(&self.time.1)?;
        if let Some((size_waves, embedding)) = &self.extra {
            // The size that it is to have had in training, the corner of its crop, and the size that is wanted.
            let sizes = [size, [0; 2], size].concat().repeat(batch).into_iter().map(|side| side as f32);
            time =
                (time + Tensor::cat(&[pooled, &waves(&Vec::from_iter(sizes), size_waves)?], 1)?.apply(embedding)?)?;
        }

        let mut x = x.apply(&self.first)?;
        let mut skips = vec![x.clone()];
        for block in &self.down {
            for layer in &block.layers {
                x = layer.forward(&x, &time, text)?;
                skips.push(x.clone());
            }
            if let Some(halve) = &block.resample {
                x = x.apply(halve)?;
                skips.push(x.clone());
            }
        }
        x = self.middle.iter().try_fold(x, |x, layer| layer.forward(&x, &time, text))?;
        for block in &self.up {
            for (layer, skip) in
                block.layers.iter().zip(skips.split_off(skips.len() - block.layers.len()).into_iter().rev())
            {
                x = layer.forward(&Tensor::cat(&[x, skip], 1)?, &time, text)?;
            }
            if let Some((double, next)) = block.resample.as_ref().zip(skips.last()) {
                x = x.upsample_nearest2d(next.dim(2)?, next.dim(3)?)?.apply(double)?;
            }
        }
        Ok(x.apply(&self.norm)?.silu()?.apply(&self.last)?.to_dtype(DType::F32)?)
    }
}
