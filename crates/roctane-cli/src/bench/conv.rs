//! `roctane bench conv`.

use std::num::NonZeroUsize;
use std::time::Instant;

use roctane::{
    Activation, ByteSize, Conv, ConvAlgorithm, DType, Device, DeviceOptions, Error, Filter, FilterOptions, Norm, Tensor,
};
use serde_json::{Value, json};

use crate::{Result, terminal};

const GROUPS: usize = 32;
/// Launches are queued for about this long, so that neither the first nor the wait for the last shows.
const SECONDS: f64 = 0.1;

#[derive(clap::Args)]
pub struct Args {
    /// The type to compute in: f32, f16 or bf16
    #[arg(long, default_value = "bf16", value_parser = float)]
    dtype: DType,

    /// The side of the decoded image, in pixels
    #[arg(long, default_value = "1024", value_parser = clap::value_parser!(u16).range(8..))]
    size: u16,

    /// The algorithms to time [default: those of builtin, vendor and im2col that can run]
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    conv: Vec<ConvAlgorithm>,

    /// Only the layers whose names contain this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    layer: String,

    /// Launches in each timing [default: as many as take 0.1 s]
    #[arg(long)]
    runs: Option<NonZeroUsize>,
}

fn float(text: &str) -> Result<DType, &'static str> {
    let named = |dtype: &DType| dtype.name().eq_ignore_ascii_case(text);
    [DType::F32, DType::F16, DType::BF16].into_iter().find(named).ok_or("give f32, f16 or bf16")
}

/// A layer's place in the decoder, which decides the steps that are fused into it.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    First,
    /// The first of a block's pair, where it changes the channels: norm, SiLU and moments.
    Narrowing,
    /// Norm, SiLU, residual and moments.
    Residual,
    Shortcut,
    Upsample,
    Last,
}

struct Layer {
    kind: Kind,
    channels: [usize; 2],
    /// The image's side over the input's.
    shrink: usize,
    /// In one decode.
    count: usize,
}

const fn layer(kind: Kind, channels: [usize; 2], shrink: usize, count: usize) -> Layer {
    Layer { kind, channels, shrink, count }
}

/// The decoder of Stable Diffusion's VAE, attention aside.
const LAYERS: [Layer; 13] = [
    layer(Kind::First, [4, 512], 8, 1),
    layer(Kind::Residual, [512, 512], 8, 10),
    layer(Kind::Upsample, [512, 512], 8, 1),
    layer(Kind::Residual, [512, 512], 4, 6),
    layer(Kind::Upsample, [512, 512], 4, 1),
    layer(Kind::Narrowing, [512, 256], 2, 1),
    layer(Kind::Shortcut, [512, 256], 2, 1),
    layer(Kind::Residual, [256, 256], 2, 5),
    layer(Kind::Upsample, [256, 256], 2, 1),
    layer(Kind::Narrowing, [256, 128], 1, 1),
    layer(Kind::Shortcut, [256, 128], 1, 1),
    layer(Kind::Residual, [128, 128], 1, 5),
    layer(Kind::Last, [128, 3], 1, 1),
];

impl Layer {
    fn kernel(&self) -> usize {
        if self.kind == Kind::Shortcut { 1 } else { 3 }
    }

    /// The input's and the output's.
    fn sides(&self, size: usize) -> [usize; 2] {
        let side = size / self.shrink;
        [side, if self.kind == Kind::Upsample { 2 * side } else { side }]
    }

    fn name(&self, size: usize) -> String {
        let ([from, to], kernel) = (self.channels, self.kernel());
        let upsample = if self.kind == Kind::Upsample { "up " } else { "" };
        format!("{upsample}{kernel}x{kernel} {from}-{to} @{}", self.sides(size)[1])
    }

    /// A folded upsample leaves four taps of the nine.
    fn flop(&self, size: usize) -> f64 {
        let taps = if self.kind == Kind::Upsample { 4 } else { self.kernel().pow(2) };
        2.0 * (taps * self.channels[0] * self.channels[1]) as f64 * self.sides(size)[1].pow(2) as f64
    }
}

/// A layer's tensors, with random values: a GPU multiplies zeros faster.
struct Operands {
    kind: Kind,
    padding: usize,
    input: Tensor,
    filter: Filter,
    norm: Option<Norm>,
    residual: Option<Tensor>,
    output: Tensor,
}

impl Operands {
    fn new(device: &Device, layer: &Layer, size: usize, dtype: DType) -> roctane::Result<Self> {
        let (kind, [from, to], kernel, [side, out_side]) =
            (layer.kind, layer.channels, layer.kernel(), layer.sides(size));
        let image = |side, channels, seed| {
            device.normal(&[1, side, side, channels], 0.0, 1.0, seed, dtype)?.permute(&[0, 3, 1, 2])
        };
        let deviation = ((from * kernel * kernel) as f64).sqrt().recip();
        let weight = device.normal(&[to, from, kernel, kernel], 0.0, deviation, 1, dtype)?;
        let bias = |channels| device.normal(&[channels], 0.0, 0.1, 2, DType::F32);
        let options =
            if kind == Kind::Upsample { FilterOptions::default().upsample() } else { FilterOptions::default() };
        let input = image(side, from, 3)?;
        let norm = matches!(kind, Kind::Narrowing | Kind::Residual | Kind::Last).then(|| {
            device.norm(&device.moments(&input, GROUPS)?, &device.ones(&[from], DType::F32)?, &bias(from)?, 1e-6)
        });
        Ok(Self {
            kind,
            padding: kernel / 2,
            filter: device.filter(&weight, Some(&bias(to)?), options)?,
            norm: norm.transpose()?,
            residual: (kind == Kind::Residual).then(|| image(out_side, to, 4)).transpose()?,
            output: image(out_side, to, 5)?,
            input,
        })
    }

    fn convolve(&self, device: &Device, fused: bool) -> roctane::Result<()> {
        let conv = Conv::default().padding(self.padding).output(&self.output);
        if !fused {
            return device.conv2d(&self.input, &self.filter, conv).map(drop);
        }
        let conv = self.norm.iter().fold(conv, |conv, norm| conv.norm(norm, Activation::Silu));
        let conv = self.residual.iter().fold(conv, Conv::residual);
        match self.kind {
            Kind::Shortcut | Kind::Last => device.conv2d(&self.input, &self.filter, conv).map(drop),
            _ => device.conv2d_with_moments(&self.input, &self.filter, conv, GROUPS).map(drop),
        }
    }

    /// The seconds of one convolution, and the bytes that it needs beyond its operands.
    fn measure(&self, device: &Device, fused: bool, runs: Option<NonZeroUsize>) -> roctane::Result<(f64, usize)> {
        let time = |runs: usize| {
            device.synchronize()?;
            let start = Instant::now();
            (0..runs).try_for_each(|_| self.convolve(device, fused))?;
            device.synchronize().map(|()| start.elapsed().as_secs_f64() / runs as f64)
        };
        let workspace = device.plan(|device| self.convolve(device, fused))?.peak_bytes();
        // The first launch compiles.
        time(1)?;
        let runs = match runs {
            Some(runs) => runs.get(),
            None => ((SECONDS / time(1)?) as usize).clamp(1, 1000),
        };
        Ok((time(runs)?, workspace))
    }
}

pub fn run(args: Args, options: DeviceOptions, as_json: bool) -> Result {
    let (size, dtype) = (usize::from(args.size), args.dtype);
    let layers: Vec<_> = LAYERS.iter().filter(|layer| layer.name(size).contains(&args.layer)).collect();
    if layers.is_empty() {
        let names = LAYERS.each_ref().map(|layer| layer.name(size)).join(", ");
        return Err(format!("no layer's name contains {:?}; they are: {names}", args.layer).into());
    }
    let device = Device::open(options)?;
    let matrix = device.matrix_path(dtype)?;
    let show = |line: String| if as_json { Ok(()) } else { terminal::print(line) };
    show(format!("{device}: Stable Diffusion's VAE at {size} px, {dtype}, {matrix}"))?;

    // Each algorithm's seconds for a decode, until a layer turns out not to run.
    let (mut totals, mut engines) = (Vec::new(), json!({}));
    for &algorithm in ConvAlgorithm::ALL.iter().filter(|known| args.conv.is_empty() || args.conv.contains(known)) {
        match device.conv_engine(algorithm) {
            Ok(engine) => {
                show(format!("{algorithm}: {engine}"))?;
                engines[algorithm.name()] = engine.into();
                totals.push((algorithm, Some(0.0)));
            }
            Err(Error::ConvUnavailable { cause, .. }) if args.conv.is_empty() => {
                terminal::say(format_args!("{algorithm} is left out: {cause}"));
            }
            Err(error) => return Err(error.into()),
        }
    }
    let titles = ["plain", "fused"].map(|time| cells([time, "TFLOP/s", "workspace"])).concat();
    show(line("layer", "count", "algorithm", &titles))?;

    let mut rows = Vec::new();
    for layer in layers {
        let (name, operands) = (layer.name(size), Operands::new(&device, layer, size, dtype)?);
        for (algorithm, total) in &mut totals {
            let device = device.with_conv_policy(*algorithm);
            let measure = |fused| operands.measure(&device, fused, args.runs);
            let mut row = json!({ "layer": name, "count": layer.count, "algorithm": algorithm.name() });
            let text = match measure(false).and_then(|plain| Ok([plain, measure(true)?])) {
                Ok(figures) => {
                    *total = total.map(|total| total + figures[1].0 * layer.count as f64);
                    let [plain, fused] = figures.map(|figures| describe(figures, layer.flop(size)));
                    (row["plain"], row["fused"]) = (plain.1, fused.1);
                    plain.0 + &fused.0
                }
                Err(Error::ConvUnavailable { cause, .. }) => {
                    (*total, row["unavailable"]) = (None, cause.as_str().into());
                    format!(" {cause}")
                }
                Err(error) => return Err(error.into()),
            };
            show(line(&name, &layer.count.to_string(), algorithm.name(), &text))?;
            rows.push(row);
        }
    }
    let totals = || totals.iter().filter_map(|&(algorithm, total)| Some((algorithm.name(), total?)));
    totals()
        .try_for_each(|(name, total)| show(format!("{name}: {:.2} ms for these layers of one decode", total * 1e3)))?;
    if as_json {
        terminal::print(json!({
            "device": device.selector().to_string(),
            "chip": device.chip().name(),
            "dtype": dtype.name(),
            "matrix": matrix.to_string(),
            "size": size,
            "engines": engines,
            "layers": rows,
            "decode_seconds": totals().collect::<Value>(),
        }))?;
    }
    Ok(())
}

/// One timing, as text and as JSON.
fn describe((seconds, workspace): (f64, usize), flop: f64) -> (String, Value) {
    let tflops = flop / seconds / 1e12;
    let text = cells([&format!("{:.3} ms", seconds * 1e3), &format!("{tflops:.1}"), &ByteSize(workspace).to_string()]);
    (text, json!({ "seconds": seconds, "tflops": tflops, "workspace_bytes": workspace }))
}

fn cells([time, rate, workspace]: [&str; 3]) -> String {
    format!(" {time:>11} {rate:>8} {workspace:>10}")
}

fn line(layer: &str, count: &str, algorithm: &str, figures: &str) -> String {
    format!("{layer:<21} {count:>5} {algorithm:<9}{figures}")
}
