//! `roctane tune`.

use std::collections::BTreeSet;
use std::iter;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use roctane::{DType, Device, DeviceOptions, Tuned, TunedMatmul};
use serde_json::{Value, json};

use crate::args::{Resources, Size};
use crate::network::{Extent, Source};
use crate::{Result, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A VAE as `decode` takes it, or an upscaler
    #[arg(long, requires = "size", required_unless_present = "matmul")]
    model: Option<PathBuf>,

    /// Image sizes in pixels, each SIDE or WIDTHxHEIGHT
    #[arg(long, value_delimiter = ',', requires = "model")]
    size: Vec<Size>,

    #[command(flatten)]
    extent: Extent,

    /// Linear layers whose products to tune, each ROWSxINPUTSxOUTPUTS
    #[arg(long, value_delimiter = ',', value_name = "LAYER")]
    matmul: Vec<Layer>,

    /// Print the times and the winners as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    resources: Resources,
}

/// Its rows, inputs and outputs.
#[derive(Clone, Copy)]
struct Layer([usize; 3]);

impl FromStr for Layer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let extents: Option<Vec<_>> =
            text.split(['x', 'X']).map(|extent| extent.trim().parse().ok().map(NonZeroUsize::get)).collect();
        let extents = extents.and_then(|extents| extents.try_into().ok());
        extents.map(Self).ok_or("give rows, inputs and outputs, such as 4608x3072x12288")
    }
}

impl Layer {
    /// With Candle's `[out, in]` weights, and with Burn's `[in, out]`.
    fn multiply(self, device: &Device, dtype: DType) -> roctane::Result<()> {
        let Self([rows, inputs, outputs]) = self;
        let (input, weights) = (device.zeros(&[rows, inputs], dtype)?, device.zeros(&[outputs, inputs], dtype)?);
        device.matmul(&input, &weights.permute(&[1, 0])?)?;
        device.matmul(&input, &weights.reshape(&[inputs, outputs])?).map(drop)
    }
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    let model = args.model.as_deref().map(Source::open).transpose()?;
    let shapes = model.iter().flat_map(|model| args.size.iter().map(|&size| model.input_shape(size, args.extent)));
    let shapes = shapes.collect::<Result<Vec<_>>>()?;
    let device = args.resources.open(options)?;

    let (mut rows, mut printed, mut file) = (Vec::<Row>::new(), Ok(()), PathBuf::new());
    let mut report = |row: Row| {
        if !args.json && printed.is_ok() {
            printed = terminal::print(row.lines(rows.last().is_none_or(|last| last.kind != row.kind)));
        }
        rows.push(row);
    };
    // Only the shapes of a job matter: each op is timed apart, on random values.
    if let Some(model) = &model {
        let network = model.load(&device, args.resources.load_options())?;
        let inputs = shapes.iter().map(|shape| network.input(shape, iter::repeat(0.0))).collect::<Result<Vec<_>>>()?;
        let job = || inputs.iter().try_for_each(|input| network.run_on_host(input).map(drop));
        // A transformer has products in the place of convolutions.
        file = match network.plan(&shapes[0], None)?.convolutions.is_empty() {
            true => device.tune_matmul(job, |tuned| report(tuned.into()))?,
            false => device.tune(job, |tuned| report(tuned.into()))?,
        };
    }
    if !args.matmul.is_empty() {
        let dtype = args.resources.dtype(&device)?;
        let job = || args.matmul.iter().try_for_each(|layer| layer.multiply(&device, dtype));
        file = device.tune_matmul(job, |tuned| report(tuned.into()))?;
    }
    printed?;
    if args.json {
        let objects = |kind| rows.iter().filter(|row| row.kind == kind).map(Row::object).collect::<Value>();
        return terminal::print(json!({
            "device": device.selector().to_string(),
            "chip": device.chip().name(),
            "file": file.to_string_lossy(),
            "convolutions": objects("convolution"),
            "products": objects("product"),
        }));
    }
    let refusals: BTreeSet<_> = rows.iter().flat_map(Row::refusals).collect();
    refusals.iter().for_each(|(name, why)| terminal::say(format_args!("{name} could not always run: {why}")));
    terminal::say(format_args!("stored {} winners for {device} in {}", rows.len(), file.display()));
    Ok(())
}

/// What was found for one convolution or product.
struct Row {
    kind: &'static str,
    shape: String,
    seconds: Vec<(&'static str, Result<f64, String>)>,
    winner: &'static str,
}

impl From<&Tuned> for Row {
    fn from(tuned: &Tuned) -> Self {
        let seconds = tuned.seconds.iter().map(|(algorithm, seconds)| (algorithm.name(), seconds.clone())).collect();
        Self { kind: "convolution", shape: tuned.convolution.clone(), seconds, winner: tuned.winner.name() }
    }
}

impl From<&TunedMatmul> for Row {
    fn from(tuned: &TunedMatmul) -> Self {
        let seconds = tuned.seconds.clone().into_iter().collect();
        Self { kind: "product", shape: tuned.product.clone(), seconds, winner: tuned.winner }
    }
}

impl Row {
    fn refusals(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.seconds.iter().filter_map(|(name, seconds)| Some((*name, seconds.as_ref().err()?.as_str())))
    }

    fn lines(&self, with_titles: bool) -> String {
        let (mut titles, mut times) = (String::new(), String::new());
        for (name, seconds) in &self.seconds {
            titles += &format!("{name:>11} ");
            times += &format!("{:>11} ", seconds.as_ref().map_or("-".into(), |time| format!("{:.3} ms", time * 1e3)));
        }
        let titles = if with_titles { format!("{titles} {:<9} {}\n", "winner", self.kind) } else { String::new() };
        format!("{titles}{times} {:<9} {}", self.winner, self.shape)
    }

    fn object(&self) -> Value {
        let seconds = self.seconds.iter().filter_map(|(name, seconds)| Some((*name, *seconds.as_ref().ok()?)));
        json!({
            self.kind: self.shape,
            "seconds": seconds.collect::<Value>(),
            "unavailable": self.refusals().collect::<Value>(),
            "winner": self.winner,
        })
    }
}
