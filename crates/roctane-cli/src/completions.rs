//! `roctane completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, Result, terminal};

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: Args) -> Result {
    // The generator panics when a write fails, so it is given memory and not the pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "roctane", &mut script);
    terminal::print(String::from_utf8_lossy(&script).trim_end())
}
