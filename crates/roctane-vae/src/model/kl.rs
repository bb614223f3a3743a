//! AutoencoderKL, the VAE of Stable Diffusion and FLUX, read from the names and shapes of its weights.

use roctane::Activation;

use super::Side;
use super::catalog::{Catalog, Claims};
use super::config::Config;
use crate::graph::{Attention, Builder, Conv, Ending, Input, Network, Norm, Step, Value};

const MAX_LEVELS: usize = 8;
const MAX_RESNETS: usize = 32;
const EPS: f32 = 1e-6;

/// The weights do not show the groups. Every published model has this many, and so has diffusers by default.
pub(super) const USUAL_GROUPS: usize = 32;

/// The norm, query, key, value and output of attention: in diffusers, in diffusers before 0.17, and in LDM.
const ATTENTION: [[&str; 5]; 3] = [
    ["group_norm", "to_q", "to_k", "to_v", "to_out.0"],
    ["group_norm", "query", "key", "value", "proj_attn"],
    ["norm", "q", "k", "v", "proj_out"],
];

/// What stands before `decoder.` or `encoder.` for each AutoencoderKL in the files.
pub(super) fn prefixes(catalog: &Catalog, side: Side) -> Vec<&str> {
    catalog.prefixes(&["conv_in.weight", "conv_out.weight"].map(|mark| format!("{side}.{mark}")))
}

/// Whether this is an AutoencoderKL of other widths than the published ones, whose groups may be others too.
pub(super) fn has_unusual_widths(network: &Network) -> bool {
    let ends_resnet =
        |step: &&Step| matches!(step.norm, Some((_, Activation::Silu))) && !step.ending.residuals.is_empty();
    network.steps.iter().filter(ends_resnet).any(|step| step.channels % 128 != 0)
}

/// Module names as the file spells them, so that messages do too. Levels count in the order that they run.
struct Names {
    root: String,
    side: Side,
    ldm: bool,
    levels: usize,
}

impl Names {
    fn new(catalog: &Catalog, prefix: &str, side: Side) -> Self {
        let root = format!("{prefix}{side}");
        let ldm = catalog.has(&format!("{root}.mid"));
        let names = Self { root, side, ldm, levels: 0 };
        Self { levels: catalog.count(MAX_LEVELS, |index| names.stored_level(index)).max(1), ..names }
    }

    fn pick(&self, ldm: &str, diffusers: &str) -> String {
        format!("{}.{}", self.root, if self.ldm { ldm } else { diffusers })
    }

    fn direction(&self) -> &'static str {
        if self.side == Side::Decoder { "up" } else { "down" }
    }

    fn stored_level(&self, index: usize) -> String {
        let direction = self.direction();
        self.pick(&format!("{direction}.{index}"), &format!("{direction}_blocks.{index}"))
    }

    fn level(&self, level: usize) -> String {
        // LDM numbers the decoder's levels from the image inwards.
        self.stored_level(if self.ldm && self.side == Side::Decoder { self.levels - 1 - level } else { level })
    }

    fn resnet(&self, level: usize, index: usize) -> String {
        format!("{}.{}.{index}", self.level(level), if self.ldm { "block" } else { "resnets" })
    }

    fn resample(&self, level: usize) -> String {
        format!("{}.{}{}.conv", self.level(level), self.direction(), if self.ldm { "sample" } else { "samplers.0" })
    }

    fn mid_resnet(&self, index: usize) -> String {
        self.pick(&format!("mid.block_{}", index + 1), &format!("mid_block.resnets.{index}"))
    }

    fn attention(&self) -> String {
        self.pick("mid.attn_1", "mid_block.attentions.0")
    }
}

/// The numbers that fix one half's architecture.
struct Structure {
    /// The channels of each level, in the order that they run.
    widths: Vec<usize>,
    resnets: usize,
    attention: bool,
    /// The module of the 1x1 convolution on the latent's side.
    quant: Option<String>,
    inputs: usize,
    /// Of the last layer: the encoder's has a mean and a log-variance for each latent channel.
    outputs: usize,
}

impl Structure {
    fn read(catalog: &Catalog, names: &Names, prefix: &str) -> Self {
        let root = &names.root;
        let resnets = |level| catalog.count(MAX_RESNETS, |index| names.resnet(level, index));
        let width = |level| catalog.width([names.level(level)]).unwrap_or(USUAL_GROUPS);
        // FLUX.2 keeps this convolution inside the half.
        let quant = [prefix, &format!("{root}.")].map(|parent| format!("{parent}{}", quant_name(names.side)));
        let quant = quant.into_iter().find(|module| catalog.has(module));
        let (inputs, outputs) = if names.side == Side::Decoder { (4, 3) } else { (3, 8) };
        Self {
            widths: (0..names.levels).map(width).collect(),
            resnets: (0..names.levels).map(resnets).fold(1, usize::max),
            attention: catalog.has(&names.attention()),
            inputs: (catalog.inputs(&format!("{root}.conv_in")))
                .or_else(|| catalog.inputs(quant.as_ref().filter(|_| names.side == Side::Decoder)?))
                .unwrap_or(inputs),
            outputs: catalog.width([format!("{root}.conv_out")]).unwrap_or(outputs),
            quant,
        }
    }

    fn check(&self, config: &Config, side: Side) -> Result<(), String> {
        config.require("act_fn", &["silu", "swish"])?;
        config.expect("mid_block_add_attention", self.attention)?;
        config.expect(&format!("use_{}", quant_name(side)), self.quant.is_some())?;
        match side {
            Side::Decoder => {
                config.require("up_block_types", &["UpDecoderBlock2D"])?;
                let own = "decoder_block_out_channels";
                let key = if config.states(own) { own } else { "block_out_channels" };
                config.expect(key, self.widths.iter().rev().copied().collect::<Vec<_>>())?;
                config.expect("layers_per_block", self.resnets - 1)?;
                config.expect("latent_channels", self.inputs)?;
                config.expect("out_channels", self.outputs)
            }
            Side::Encoder => {
                config.require("down_block_types", &["DownEncoderBlock2D"])?;
                config.expect("block_out_channels", self.widths.clone())?;
                config.expect("layers_per_block", self.resnets)?;
                config.expect("latent_channels", self.outputs / 2)?;
                config.expect("in_channels", self.inputs)
            }
        }
    }
}

fn quant_name(side: Side) -> &'static str {
    if side == Side::Decoder { "post_quant_conv" } else { "quant_conv" }
}

struct Layers<'a> {
    catalog: &'a Catalog,
    names: &'a Names,
    claims: Claims<'a>,
    groups: usize,
    net: Builder,
    /// The latest value.
    x: Value,
}

impl Layers<'_> {
    fn channels(&self) -> usize {
        self.net.channels(self.x)
    }

    fn conv(&mut self, module: &str, outputs: usize, kernel: usize) -> Conv {
        self.claims.conv(module, self.channels(), outputs, kernel)
    }

    fn norm(&mut self, module: &str) -> Norm {
        self.claims.norm(module, self.channels(), self.groups, EPS)
    }

    fn quant(&mut self, structure: &Structure) {
        if let Some(module) = &structure.quant {
            let conv = self.conv(module, self.channels(), 1);
            self.x = self.net.conv(self.x, self.without_variances(conv));
        }
    }

    /// An encoder's last layer gives means and then log-variances, which are never computed.
    fn without_variances(&self, conv: Conv) -> Conv {
        if self.names.side == Side::Encoder { Conv { outputs: conv.outputs / 2, ..conv } } else { conv }
    }

    fn resnet(&mut self, module: &str, outputs: usize) {
        let (input, inputs) = (self.x, self.channels());
        let (norm, conv) = (self.norm(&format!("{module}.norm1")), self.conv(&format!("{module}.conv1"), outputs, 3));
        self.x = self.net.normed(input, (norm, Activation::Silu), conv, Ending::new());
        let (norm, conv) = (self.norm(&format!("{module}.norm2")), self.conv(&format!("{module}.conv2"), outputs, 3));
        let shortcut = format!("{module}.{}", if self.names.ldm { "nin_shortcut" } else { "conv_shortcut" });
        let shortcut = (inputs != outputs).then(|| self.claims.conv(&shortcut, inputs, outputs, 1));
        self.x = self.net.normed(self.x, (norm, Activation::Silu), conv, Ending::new().plus_through(input, shortcut));
    }

    fn attention(&mut self) {
        let module = self.names.attention();
        let spellings = ATTENTION.map(|parts| parts.map(|part| format!("{module}.{part}")));
        let present = |parts: &&[String; 5]| parts.iter().filter(|part| self.catalog.has(part)).count();
        let [norm, projections @ ..] = spellings.iter().rev().max_by_key(present).unwrap_or(&spellings[0]);
        let norm = self.norm(norm);
        let [query, key, value, out] = projections.each_ref().map(|part| self.conv(part, self.channels(), 1));
        self.x = self.net.attention(self.x, Some(norm), Attention { norm: None, query, key, value, out });
    }

    fn middle(&mut self, structure: &Structure) {
        self.resnet(&self.names.mid_resnet(0), self.channels());
        if structure.attention {
            self.attention();
        }
        self.resnet(&self.names.mid_resnet(1), self.channels());
    }

    fn levels(&mut self, structure: &Structure) {
        for (level, &width) in structure.widths.iter().enumerate() {
            for index in 0..structure.resnets {
                self.resnet(&self.names.resnet(level, index), width);
            }
            if level + 1 < structure.widths.len() {
                let conv = self.conv(&self.names.resample(level), width, 3);
                let conv = match self.names.side {
                    Side::Decoder => Conv { upsample: true, ..conv },
                    Side::Encoder => Conv { stride: 2, padding: [0, 1], ..conv },
                };
                self.x = self.net.conv(self.x, conv);
            }
        }
    }

    fn first(&mut self, structure: &Structure) {
        let conv = self.conv(&format!("{}.conv_in", self.names.root), structure.widths[0], 3);
        self.x = self.net.conv(self.x, conv);
    }

    fn last(&mut self, structure: &Structure) {
        let norm = self.norm(&self.names.pick("norm_out", "conv_norm_out"));
        let conv = self.conv(&format!("{}.conv_out", self.names.root), structure.outputs, 3);
        let conv = if structure.quant.is_some() { conv } else { self.without_variances(conv) };
        self.x = self.net.normed(self.x, (norm, Activation::Silu), conv, Ending::new());
    }
}

/// Describes the half whose names start with `prefix`.
pub(super) fn describe(catalog: &Catalog, prefix: &str, side: Side, config: &Config) -> Result<Network, String> {
    let names = Names::new(catalog, prefix, side);
    let structure = Structure::read(catalog, &names, prefix);
    let groups = config.get("norm_num_groups")?.unwrap_or(USUAL_GROUPS);
    let net = Builder::new(structure.inputs, Input::Unchanged);
    let mut layers = Layers { catalog, names: &names, claims: Claims::new(catalog), groups, x: net.input(), net };
    let parts = match side {
        Side::Decoder => [Layers::quant, Layers::first, Layers::middle, Layers::levels, Layers::last],
        Side::Encoder => [Layers::first, Layers::levels, Layers::middle, Layers::last, Layers::quant],
    };
    for part in parts {
        part(&mut layers, &structure);
    }
    // A VQ autoencoder differs from this one only by its codebook.
    let modules = [names.root.clone(), format!("{prefix}{}", quant_name(side)), format!("{prefix}quantize")];
    let params = layers.claims.finish(&modules.map(|module| module + "."))?;
    structure.check(config, side)?;
    if let Some(width) = structure.widths.iter().find(|width| width.checked_rem(groups) != Some(0)) {
        return Err(format!(
            "layers of {width} channels do not split into {groups} groups; \
             the model needs a config.json with the right norm_num_groups"
        ));
    }
    if side == Side::Encoder && !structure.outputs.is_multiple_of(2) {
        return Err(format!("the encoder's {} outputs are not means and variances", structure.outputs));
    }
    Ok(layers.net.finish(layers.x, params))
}
