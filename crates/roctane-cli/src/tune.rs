//! `roctane tune`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use roctane::{ConvAlgorithm, DeviceOptions, Tuned};
use roctane_vae::{Decoder, Latent, LatentRange};
use serde_json::{Value, json};

use crate::args::{self, Resources, Size};
use crate::{Result, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors file, a diffusers or pipeline folder, or a Hugging Face repository name
    #[arg(long)]
    model: PathBuf,

    /// Image sizes in pixels, each SIDE or WIDTHxHEIGHT
    #[arg(long, value_delimiter = ',', required = true)]
    size: Vec<Size>,

    /// Images in each decode
    #[arg(long, default_value = "1")]
    batch: NonZeroUsize,

    /// Print the times and the winners as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    resources: Resources,
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    let model = args::open_model(&args.model)?;
    let shapes =
        args.size.iter().map(|size| size.latent_shape(&model, args.batch.get())).collect::<Result<Vec<_>>>()?;
    let device = args.resources.open(options)?;
    let decoder = Decoder::load(&device, &model, args.resources.load_options())?;
    // Only the shapes of the job matter: each convolution is timed apart, on random values.
    let decode = |&shape: &[usize; 4]| {
        decoder.decode(&Latent::new(vec![0.0; shape.iter().product()], shape, LatentRange::Vae)?).map(drop)
    };

    let (mut rows, mut printed) = (Vec::new(), Ok(()));
    let file = device.tune(
        || shapes.iter().try_for_each(decode),
        |tuned| {
            if !args.json && printed.is_ok() {
                printed = terminal::print(lines(tuned, rows.is_empty()));
            }
            rows.push(tuned.clone());
        },
    )?;
    printed?;
    if args.json {
        return terminal::print(json!({
            "device": device.selector().to_string(),
            "chip": device.chip().name(),
            "file": file.to_string_lossy(),
            "convolutions": rows.iter().map(object).collect::<Value>(),
        }));
    }
    let refusals: std::collections::BTreeSet<_> = rows.iter().flat_map(refusals).collect();
    refusals.iter().for_each(|(algorithm, why)| terminal::say(format_args!("{algorithm} could not always run: {why}")));
    terminal::say(format_args!("stored {} winners for {device} in {}", rows.len(), file.display()));
    Ok(())
}

fn refusals(tuned: &Tuned) -> impl Iterator<Item = (&'static str, &str)> {
    tuned.seconds.iter().filter_map(|(algorithm, seconds)| Some((algorithm.name(), seconds.as_ref().err()?.as_str())))
}

fn lines(tuned: &Tuned, with_titles: bool) -> String {
    let line = |cell: &dyn Fn(&ConvAlgorithm) -> String, winner: &str, convolution: &str| {
        let cells: String = tuned.seconds.keys().map(|algorithm| format!("{:>11} ", cell(algorithm))).collect();
        format!("{cells} {winner:<8} {convolution}")
    };
    let time = |algorithm: &_| {
        tuned.seconds[algorithm].as_ref().map_or("-".into(), |seconds| format!("{:.3} ms", seconds * 1e3))
    };
    let titles = if with_titles { line(&ToString::to_string, "winner", "convolution") + "\n" } else { String::new() };
    titles + &line(&time, tuned.winner.name(), &tuned.convolution)
}

fn object(tuned: &Tuned) -> Value {
    let seconds =
        tuned.seconds.iter().filter_map(|(algorithm, seconds)| Some((algorithm.name(), *seconds.as_ref().ok()?)));
    json!({
        "convolution": tuned.convolution,
        "seconds": seconds.collect::<Value>(),
        "unavailable": refusals(tuned).collect::<Value>(),
        "winner": tuned.winner.name(),
    })
}
