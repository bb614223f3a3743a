//! The `roctane` command: one module a subcommand.

mod args;
mod batch;
mod bench;
mod completions;
mod decode;
mod demo;
mod doctor;
mod encode;
mod inspect;
mod interrupt;
mod kernels;
mod network;
mod output;
#[cfg(test)]
mod promises;
mod summary;
mod terminal;
mod tune;
mod upscale;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use roctane::{DeviceOptions, Selector};

/// Every error's message is complete in itself, so nothing here needs its type.
type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Decode and encode with a VAE, and upscale, on an AMD GPU.
#[derive(Parser)]
#[command(name = "roctane", version)]
struct Cli {
    /// auto, rocm:N, cuda:N or sim:ARCH[,memory=SIZE][,xnack=on] [default: ROCTANE_DEVICE, or auto]
    #[arg(long, global = true, help_heading = "Device")]
    device: Option<Selector>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Decode the embedded latent with the embedded model; needs no GPU
    Demo(demo::Args),
    /// Decode latents to images or clips
    Decode(decode::Args),
    /// Encode images or clips to latents
    Encode(encode::Args),
    /// Enlarge pictures or clips with an ESRGAN or SRVGG model
    Upscale(upscale::Args),
    /// Say what a model or a latent is, and what a decode would need
    Inspect(inspect::Args),
    /// Report what was found and chosen, and test the device
    Doctor(doctor::Args),
    /// Measure this machine
    Bench(bench::Args),
    /// Time the convolution algorithms for a model and size, and store the winners
    Tune(tune::Args),
    /// Compile every kernel for an AMD architecture; needs no GPU
    Kernels(kernels::Args),
    /// Print the completion script for a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    match interrupt::guard(|| run(Cli::parse())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn run(Cli { device, command }: Cli) -> Result {
    terminal::show_logs()?;
    let options = device.clone().into_iter().fold(DeviceOptions::new(), DeviceOptions::device);
    match command {
        Command::Demo(args) => demo::run(args, device),
        Command::Decode(args) => decode::run(args, options),
        Command::Encode(args) => encode::run(args, options),
        Command::Upscale(args) => upscale::run(args, options),
        Command::Inspect(args) => inspect::run(args, options),
        Command::Doctor(args) => doctor::run(args, options),
        Command::Bench(args) => bench::run(args, options),
        Command::Tune(args) => tune::run(args, options),
        Command::Kernels(args) => kernels::run(args, options),
        Command::Completions(args) => completions::run(args),
    }
}
