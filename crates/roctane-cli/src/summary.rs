//! What a decode or an encode did, for people and for programs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use roctane::{ByteSize, Device};
use roctane_vae::Report;
use serde_json::{Value, json};

use crate::{Result, terminal};

pub struct Summary {
    pub device: Device,
    pub report: Report,
    /// From host memory to host memory, with any kernel compilation.
    pub elapsed: Duration,
    /// Four axes for stills, and five for clips.
    pub shape: Vec<usize>,
    pub outputs: Vec<PathBuf>,
}

impl Summary {
    pub fn show(&self, input: Option<&Path>, as_json: bool) -> Result {
        let Report { dtype, tiles, peak_bytes, matrix, .. } = self.report;
        let seconds = self.elapsed.as_secs_f64();
        let outputs: Vec<_> = self.outputs.iter().map(|path| path.to_string_lossy()).collect();
        if as_json {
            let mut object = report_json(&self.report);
            object["device"] = self.device.selector().to_string().into();
            object["chip"] = self.device.chip().name().into();
            object["seconds"] = seconds.into();
            object["shape"] = json!(self.shape);
            object["outputs"] = json!(outputs);
            if let Some(input) = input {
                object["input"] = input.to_string_lossy().into();
            }
            return terminal::print(object);
        }
        let files = match &outputs[..] {
            [first, .., last] => format!("{first} to {last}"),
            one => one.concat(),
        };
        let tiled = if tiles == 1 { String::new() } else { format!(", {tiles} tiles") };
        let size = match self.shape[..] {
            [_, _, frames @ (2..), height, width] => format!("{width}x{height}, {frames} frames"),
            [.., height, width] => format!("{width}x{height}"),
            _ => String::new(),
        };
        let (device, peak) = (&self.device, ByteSize(peak_bytes));
        terminal::say(format_args!(
            "wrote {files} ({size}) in {seconds:.2} s on {device}: {dtype}, {matrix}, peak {peak}{tiled}"
        ));
        Ok(())
    }
}

pub fn report_json(report: &Report) -> Value {
    let uses = || report.convolutions.iter();
    json!({
        "dtype": report.dtype.name(),
        "tiles": report.tiles,
        "peak_bytes": report.peak_bytes,
        "planned_bytes": report.planned_bytes,
        "available_bytes": report.available.bytes,
        "memory_limit": report.available.limit.to_string(),
        "flop": report.flop,
        "convolutions": uses().map(|(name, used)| (name.to_string(), used.count)).collect::<Value>(),
        "convolution_reasons": uses().map(|(name, used)| (name.to_string(), json!(used.reasons))).collect::<Value>(),
        "matrix": report.matrix.to_string(),
    })
}
