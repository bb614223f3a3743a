//! `roctane bench`: one module a benchmark.

mod conv;
mod network;
mod sample_file;
mod seeded;
pub mod timing;
mod transfer;

use clap::{Parser, Subcommand};
use roctane::DeviceOptions;

use self::network::Job;
use crate::Result;

#[derive(clap::Args)]
pub struct Args {
    /// [default: decode]
    #[command(subcommand)]
    benchmark: Option<Benchmark>,

    /// Print the figures as one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Time VAE decodes
    Decode(network::Args),
    /// Time VAE encodes
    Encode(network::Args),
    /// Time an upscaler; the sizes are its input's
    Upscale(network::Args),
    /// Time uploads, downloads and the loading of weights
    Transfer(transfer::Args),
    /// Time each convolution of Stable Diffusion's VAE
    Conv(conv::Args),
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    match args.benchmark.unwrap_or_else(|| Benchmark::Decode(network::Args::parse_from(["decode"]))) {
        Benchmark::Decode(decode) => network::run(Job::Decode, decode, options, args.json),
        Benchmark::Encode(encode) => network::run(Job::Encode, encode, options, args.json),
        Benchmark::Upscale(upscale) => network::run(Job::Upscale, upscale, options, args.json),
        Benchmark::Transfer(transfer) => transfer::run(transfer, options, args.json),
        Benchmark::Conv(conv) => conv::run(conv, options, args.json),
    }
}

/// An empty vector with room for `len` items, or an error where the usual ways would end the process.
pub fn host_vector<T>(len: usize) -> Result<Vec<T>> {
    let (mut items, size) = (Vec::new(), roctane::ByteSize(len.saturating_mul(size_of::<T>())));
    items
        .try_reserve_exact(len)
        .map_err(|_| format!("the host is out of memory: {size} is needed; use a smaller size"))?;
    Ok(items)
}
