//! The modules of Wan's VAE, under diffusers' names or under the original ones, which are ComfyUI's too.

use crate::model::Side;
use crate::model::catalog::Catalog;
use crate::model::config::Config;

const MAX_BLOCKS: usize = 64;
const MAX_LEVELS: usize = 8;
const MAX_LEVEL_BLOCKS: usize = 16;

/// What stands before `decoder.` or `encoder.` for each such VAE in the files.
pub(super) fn prefixes(catalog: &Catalog, side: Side) -> Vec<&str> {
    let attention = ["mid_block.attentions.0.to_qkv.weight", "mid_block.attentions.0.to_qkv.bias"];
    let marks = attention.into_iter().chain(["middle.0.residual.0.gamma", "middle.1.to_qkv.weight"]);
    catalog.prefixes(&marks.map(|mark| format!("{side}.{mark}")).collect::<Vec<_>>())
}

pub(super) fn attends(catalog: &Catalog, module: &str) -> bool {
    catalog.has(&format!("{module}.to_qkv"))
}

pub(super) fn resamples(catalog: &Catalog, module: &str) -> bool {
    catalog.has(&format!("{module}.resample")) || resamples_time(catalog, module)
}

pub(super) fn resamples_time(catalog: &Catalog, module: &str) -> bool {
    catalog.has(&format!("{module}.time_conv"))
}

pub(super) struct Names {
    prefix: String,
    pub root: String,
    pub side: Side,
    is_original: bool,
    /// The blocks of each level. A file that numbers all its blocks in one list has them as one level.
    pub levels: Vec<Vec<String>>,
    pub has_shortcuts: bool,
}

impl Names {
    pub fn new(catalog: &Catalog, prefix: &str, side: Side) -> Self {
        let (root, way) = (format!("{prefix}{side}"), if side == Side::Decoder { "up" } else { "down" });
        let is_original = catalog.has(&format!("{root}.middle"));
        let (outer, inner) = match is_original {
            true => (format!("{root}.{way}samples"), format!("{way}samples")),
            false => (format!("{root}.{way}_blocks"), "resnets".to_owned()),
        };
        let list = |parent: &str, limit| {
            let module = |index: usize| format!("{parent}.{index}");
            (0..catalog.count(limit, module).max(1)).map(module).collect::<Vec<_>>()
        };
        let blocks = |level: &String| {
            let resamplers = ["sampler", "samplers.0"].map(|name| format!("{level}.{way}{name}"));
            let mut blocks = list(&format!("{level}.{inner}"), MAX_LEVEL_BLOCKS);
            blocks.extend(resamplers.into_iter().filter(|module| catalog.has(module)));
            blocks
        };
        let is_nested = catalog.has(&format!("{outer}.0.{inner}"));
        let levels = if is_nested {
            list(&outer, MAX_LEVELS).iter().map(blocks).collect()
        } else {
            vec![list(&outer, MAX_BLOCKS)]
        };
        let has_shortcuts = is_nested && !catalog.has(&format!("{outer}.0.upsamplers"));
        Self { prefix: prefix.to_owned(), root, side, is_original, levels, has_shortcuts }
    }

    fn pick<const N: usize>(&self, parent: &str, original: [&str; N], diffusers: [&str; N]) -> [String; N] {
        if self.is_original { original } else { diffusers }.map(|name| format!("{parent}.{name}"))
    }

    /// The 1x1 convolution on the latent's side.
    pub fn quant(&self) -> String {
        let names = if self.is_original { ["conv1", "conv2"] } else { ["quant_conv", "post_quant_conv"] };
        format!("{}{}", self.prefix, names[usize::from(self.side == Side::Decoder)])
    }

    pub fn first(&self) -> String {
        self.pick(&self.root, ["conv1"], ["conv_in"]).concat()
    }

    pub fn middle(&self) -> [String; 3] {
        let diffusers = ["mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"];
        self.pick(&self.root, ["middle.0", "middle.1", "middle.2"], diffusers)
    }

    /// The last norm and convolution.
    pub fn head(&self) -> [String; 2] {
        self.pick(&self.root, ["head.0", "head.2"], ["norm_out", "conv_out"])
    }

    /// Twice a norm and a convolution, and the shortcut.
    pub fn resnet(&self, module: &str) -> [String; 5] {
        let original = ["residual.0", "residual.2", "residual.3", "residual.6", "shortcut"];
        self.pick(module, original, ["norm1", "conv1", "norm2", "conv2", "conv_shortcut"])
    }

    /// Fails if a whole block seems to be missing, which no single tensor would show.
    pub fn check(&self, catalog: &Catalog, config: &Config) -> Result<(), String> {
        let blocks: Vec<_> = self.levels.iter().flatten().filter(|module| !attends(catalog, module)).collect();
        let resnets: Vec<_> = blocks.split(|module| resamples(catalog, module)).map(<[_]>::len).collect();
        if resnets.len() > MAX_LEVELS || resnets.iter().any(|&count| count != resnets[0]) {
            return Err(format!("the {}'s levels have {resnets:?} resnets; the weights are incomplete", self.side));
        }
        let resamplers = blocks.iter().filter(|module| resamples(catalog, module));
        let mut in_time: Vec<_> = resamplers.map(|module| resamples_time(catalog, module)).collect();
        if self.side == Side::Decoder {
            in_time.reverse();
        }
        config.expect("temperal_downsample", in_time)?;
        config.expect("is_residual", self.has_shortcuts)?;
        config.expect("num_res_blocks", resnets[0].saturating_sub(usize::from(self.side == Side::Decoder)))
    }
}
