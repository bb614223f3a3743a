//! The VAEs of Wan 2.1 and Qwen-Image, and of Wan 2.2 and Qwen-Image 2.1, which add a shortcut around each level.

mod names;
mod statistics;

use roctane::Activation;

use self::names::Names;
pub(super) use self::statistics::statistics;
use super::Side;
use super::catalog::{Catalog, Claims};
use super::config::Config;
use super::families::{Found, several};
use super::store::Store;
use super::video::Traits;
use crate::graph::{
    Attention, Builder, Conv, Ending, Input, Network, Order, PixelNorm, Shuffle, Time, Unshuffle, Value,
};

const CLASSES: [&str; 3] = ["AutoencoderKLWan", "AutoencoderKLQwenImage", "AutoencoderKLQwenImage21"];
/// The least length by which a pixel is divided.
const LEAST_LENGTH: f32 = 1e-12;
/// The frames for each latent one, unless a config says otherwise.
const TIME_FACTOR: usize = 4;
/// The channels of Wan 2.2's patches of 2x2 pixels.
const PATCH_CHANNELS: usize = 12;

pub(super) fn describe(store: &Store, side: Side, config: &Config) -> Found<Traits> {
    match names::prefixes(&store.catalog, side)[..] {
        [] => None,
        [prefix] => Some(read(&store.catalog, &Names::new(&store.catalog, prefix, side), config)),
        ref all => Some(Err(several(all))),
    }
}

fn read(catalog: &Catalog, names: &Names, config: &Config) -> Result<(Network, Traits), String> {
    config.require("_class_name", &CLASSES)?;
    let decodes = names.side == Side::Decoder;
    let [first, last] = [names.first(), names.head()[1].clone()];
    let (inputs, outputs) = (catalog.inputs(&first).unwrap_or(1), catalog.width([last]).unwrap_or(1));
    let (latent, picture) = if decodes { (inputs, outputs) } else { (outputs / 2, inputs) };
    let has_time = catalog
        .0
        .get(&format!("{first}.weight"))
        .is_none_or(|entry| matches!(entry.shape[..], [_, _, taps, _, _] if taps > 1));
    let usual_patch = if names.has_shortcuts && picture == PATCH_CHANNELS { 2 } else { 1 };
    let patch: usize = config.get::<Option<usize>>("patch_size")?.flatten().unwrap_or(usual_patch);
    let colours = picture.checked_div(patch.saturating_mul(patch)).filter(|colours| colours * patch * patch == picture);
    let colours = colours.ok_or_else(|| format!("{picture} channels are not patches of {patch}x{patch} pixels"))?;

    let net = Builder::new(if decodes { latent } else { colours }, Input::Unchanged);
    let mut layers =
        Layers { catalog, names, claims: Claims::new(catalog), x: net.input(), net, has_time, misfit: None };
    if decodes {
        layers.decoder(colours, patch)
    } else {
        layers.encoder(outputs, patch)
    }
    let Layers { claims, net, x, misfit, .. } = layers;
    let params = claims.finish(&[format!("{}.", names.root), format!("{}.", names.quant())])?;
    misfit.map_or(Ok(()), Err)?;
    names.check(catalog, config)?;
    config.expect("z_dim", latent)?;

    let network = net.finish(x, params);
    // No single tensor would show that a layer is missing from a resampler.
    if has_time && network.time_factor != TIME_FACTOR && config.get::<Vec<bool>>("temperal_downsample")?.is_none() {
        let (side, factor) = (names.side, network.time_factor);
        return Err(format!(
            "the {side}'s `time_conv` layers resample time by {factor}, not {TIME_FACTOR}; the weights are incomplete"
        ));
    }
    let network = if has_time { network } else { network.still().ok_or("its levels do not make one frame of one")? };
    let family = match (names.has_shortcuts, has_time) {
        (false, _) => "Wan 2.1 or Qwen-Image",
        (true, true) => "Wan 2.2",
        (true, false) => "Qwen-Image 2.1",
    };
    let statistics = config.statistics()?.or_else(|| statistics(latent));
    Ok((network, Traits { family, comfy_is_scaled: false, statistics }))
}

struct Layers<'a> {
    catalog: &'a Catalog,
    names: &'a Names,
    claims: Claims<'a>,
    net: Builder,
    /// The latest value.
    x: Value,
    /// Without it, every convolution is 2-D.
    has_time: bool,
    /// A shortcut whose two widths do not go together.
    misfit: Option<String>,
}

impl Layers<'_> {
    fn decoder(&mut self, colours: usize, patch: usize) {
        let quant = self.claims.conv(&self.names.quant(), self.channels(), self.channels(), 1);
        self.x = self.net.conv(self.x, quant);
        self.first();
        self.names.middle().iter().for_each(|module| self.block(module, None));
        self.levels();
        self.head(colours * patch * patch);
        if patch > 1 {
            self.x = self.net.shuffle(self.x, Shuffle::new([1, patch], colours, Order::ChannelColumnRow));
        }
    }

    /// Half of the `outputs` are log-variances, which are never computed.
    fn encoder(&mut self, outputs: usize, patch: usize) {
        if patch > 1 {
            let patches = Unshuffle { factors: [1, patch], order: Order::ChannelColumnRow, group: 1 };
            self.x = self.net.conv(self.x, self.net.unshuffle(self.x, patches));
        }
        self.first();
        self.levels();
        self.names.middle().iter().for_each(|module| self.block(module, None));
        self.head(outputs / 2 * 2);
        let quant = self.claims.conv(&self.names.quant(), self.channels(), self.channels(), 1);
        self.x = self.net.conv(self.x, Conv { outputs: outputs / 2, ..quant });
    }

    fn channels(&self) -> usize {
        self.net.channels(self.x)
    }

    fn width(&self, module: &str) -> usize {
        self.catalog.width([module.to_owned()]).unwrap_or(self.channels())
    }

    /// A causal 3x3x3.
    fn conv(&mut self, module: &str, inputs: usize, outputs: usize) -> Conv {
        if self.has_time {
            self.claims.conv3d(module, inputs, outputs, 3, 3)
        } else {
            self.claims.conv(module, inputs, outputs, 3)
        }
    }

    fn norm(&mut self, module: &str, channels: usize, activation: Activation) -> PixelNorm {
        let weight = Some(self.claims.vector(&format!("{module}.gamma"), channels));
        PixelNorm { weight, eps: LEAST_LENGTH * LEAST_LENGTH / channels as f32, activation }
    }

    fn first(&mut self) {
        let module = self.names.first();
        let conv = self.conv(&module, self.channels(), self.width(&module));
        self.x = self.net.conv(self.x, conv);
    }

    fn head(&mut self, outputs: usize) {
        let [norm, conv] = self.names.head();
        let (norm, conv) =
            (self.norm(&norm, self.channels(), Activation::Silu), self.conv(&conv, self.channels(), outputs));
        let normed = self.net.pixel_norm(self.x, norm);
        self.x = self.net.conv(normed, conv);
    }

    fn levels(&mut self) {
        for level in &self.names.levels {
            let input = self.names.has_shortcuts.then_some(self.x);
            level.iter().for_each(|module| self.block(module, input));
            if let Some(input) = input.filter(|_| self.names.side == Side::Encoder) {
                let resample = level.last().filter(|module| names::resamples(self.catalog, module));
                self.averaged_shortcut(input, resample.map_or([1, 1], |module| self.factors(module)));
            }
        }
    }

    /// `level_input` is where a shortcut around the block's level starts.
    fn block(&mut self, module: &str, level_input: Option<Value>) {
        match self.names.side {
            _ if names::attends(self.catalog, module) => self.attention(module),
            _ if !names::resamples(self.catalog, module) => self.resnet(module),
            Side::Decoder => self.upsample(module, level_input),
            Side::Encoder => self.downsample(module),
        }
    }

    fn resnet(&mut self, module: &str) {
        let (inputs, outputs) = (self.channels(), self.width(module));
        let [norm1, conv1, norm2, conv2, shortcut] = self.names.resnet(module);
        let norms = [self.norm(&norm1, inputs, Activation::Silu), self.norm(&norm2, outputs, Activation::Silu)];
        let convs = [self.conv(&conv1, inputs, outputs), self.conv(&conv2, outputs, outputs)];
        let shortcut = (inputs != outputs).then(|| self.claims.conv(&shortcut, inputs, outputs, 1));
        self.x = self.net.resnet(self.x, norms, convs, shortcut);
    }

    fn attention(&mut self, module: &str) {
        let width = self.channels();
        let norm = Some(self.norm(&format!("{module}.norm"), width, Activation::Identity));
        let all = self.claims.conv(&format!("{module}.to_qkv"), width, 3 * width, 1);
        let [query, key, value] = [0, 1, 2].map(|third| Conv { outputs: width, first_output: third * width, ..all });
        let out = self.claims.conv(&format!("{module}.proj"), width, width, 1);
        self.x = self.net.attention(self.x, None, Attention { norm, query, key, value, out });
    }

    /// Of a block that resamples: in time and in space.
    fn factors(&self, module: &str) -> [usize; 2] {
        [1 + usize::from(names::resamples_time(self.catalog, module)), 2]
    }

    /// Qwen-Image 2.1 has these weights, and never runs them.
    fn time_conv(&mut self, module: &str, outputs: usize) -> Option<Conv> {
        let (runs, module) = (self.has_time && self.factors(module)[0] > 1, format!("{module}.time_conv"));
        if !runs {
            self.claims.ignore(&module);
        }
        runs.then(|| self.claims.conv3d(&module, self.channels(), outputs, 3, 1))
    }

    fn upsample(&mut self, module: &str, level_input: Option<Value>) {
        let (inputs, factors, spatial) = (self.channels(), self.factors(module), format!("{module}.resample.1"));
        let outputs = self.width(&spatial);
        // The first frame stays one, and the convolution never sees it.
        if let Some(conv) = self.time_conv(module, 2 * inputs) {
            let later = self.net.drop_frames(self.x, 1);
            let pairs = self.net.conv(later, conv);
            let doubled = self.net.shuffle(pairs, Shuffle::new([2, 1], inputs, Order::TimeChannel));
            self.x = self.net.lead(self.x, doubled);
        }
        let mut ending = Ending::new();
        if let Some(input) = level_input {
            let width = self.net.channels(input);
            self.check_shortcut(
                width.is_multiple_of(outputs) && (4 * factors[0]).is_multiple_of(width / outputs),
                input,
            );
            let repeated = self.net.shuffle(input, Shuffle::repeated(factors, width, outputs));
            ending = ending.plus(self.net.drop_frames(repeated, factors[0] - 1));
        }
        let conv = self.claims.conv(&spatial, inputs, outputs, 3);
        self.x = self.net.fused(self.x, Conv { upsample: true, ..conv }, ending);
    }

    fn downsample(&mut self, module: &str) {
        let conv = self.claims.conv(&format!("{module}.resample.1"), self.channels(), self.channels(), 3);
        self.x = self.net.conv(self.x, Conv { stride: 2, padding: [0, 1], ..conv });
        // The first frame passes unchanged.
        if let Some(conv) = self.time_conv(module, self.channels()) {
            let halved = self.net.conv(self.x, Conv { time: Time { stride: 2, padding: [0, 0], ..conv.time }, ..conv });
            self.x = self.net.lead(self.x, halved);
        }
    }

    fn averaged_shortcut(&mut self, input: Value, factors @ [time, space]: [usize; 2]) {
        let packed = self.net.channels(input) * time * space * space;
        self.check_shortcut(packed.is_multiple_of(self.channels()), input);
        let unshuffle =
            Unshuffle { factors, order: Order::ChannelTimeRowColumn, group: (packed / self.channels()).max(1) };
        let conv = self.net.unshuffle(input, unshuffle);
        let conv = Conv { outputs: self.channels(), time: Time { padding: [time - 1, 0], ..conv.time }, ..conv };
        self.x = self.net.fused(input, conv, Ending::new().plus(self.x));
    }

    fn check_shortcut(&mut self, fits: bool, input: Value) {
        let (from, to) = (self.net.channels(input), self.channels());
        self.misfit =
            self.misfit.take().or((!fits).then(|| format!("a level's shortcut cannot make {to} channels of {from}")));
    }
}
