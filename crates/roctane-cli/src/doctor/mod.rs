//! `roctane doctor`.

mod kernel_driver;
mod machine;
mod self_test;
mod strix_halo;
mod variables;

use std::fmt::Display;
use std::path::Path;

use roctane::{Chip, Device, DeviceOptions, Vendor};
use roctane_hip_sys::Hip;
use serde_json::{Value, json};

use crate::{Result, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Status {
    Ok,
    /// Worth knowing, and no obstacle to the chosen device.
    Note,
    /// The chosen device does not work, or not as it should.
    Problem,
}

/// One line of the report.
#[derive(Debug)]
struct Finding {
    status: Status,
    name: String,
    detail: String,
    /// What only the JSON has, for programs: an object, or null.
    figures: Value,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Problem => "problem",
        }
    }

    fn of(self, name: impl Display, detail: impl Display) -> Finding {
        Finding { status: self, name: name.to_string(), detail: detail.to_string(), figures: Value::Null }
    }
}

struct Report {
    /// `None` prints each line as it comes, because HIP 6 ends the process when a kernel faults.
    json: Option<Value>,
    problems: Vec<String>,
}

impl Report {
    fn section(&mut self, title: &str, findings: impl IntoIterator<Item = Finding>) -> Result {
        let mut objects = Vec::new();
        self.print(format_args!("\n{}", title.replace('_', " ")))?;
        for Finding { status, name, detail, figures: mut object } in findings {
            self.print(format_args!("  {:<8} {name:<24} {detail}", status.name()))?;
            self.problems.extend((status == Status::Problem).then(|| name.clone()));
            object["status"] = status.name().into();
            object["name"] = name.into();
            object["detail"] = detail.into();
            objects.push(object);
        }
        if objects.is_empty() {
            self.print("  none")?;
        }
        self.json.iter_mut().for_each(|json| json[title] = objects.clone().into());
        Ok(())
    }

    fn print(&self, line: impl Display) -> Result {
        if self.json.is_none() { terminal::print(line) } else { Ok(()) }
    }
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    let version = env!("CARGO_PKG_VERSION");
    let mut report = Report { json: args.json.then(|| json!({ "version": version })), problems: Vec::new() };
    report.print(format_args!("roctane {version} on {} {}", std::env::consts::OS, std::env::consts::ARCH))?;
    report.section("variables", variables::findings(std::env::vars_os()))?;

    let lists = [Vendor::Amd, Vendor::Nvidia].map(|vendor| (vendor, Device::list(vendor, &options)));
    let (chips, hip) = (lists[0].1.as_deref().unwrap_or_default(), Hip::load(None));
    report.section("libraries", machine::libraries(&hip, chips))?;
    let (root, visible) = (Path::new("/"), chips.iter().map(Chip::arch).collect::<Vec<_>>());
    let stack = strix_halo::findings(root, || machine::rocm_release(hip.as_ref().ok()?));
    report.section("kernel_driver", kernel_driver::findings(root, &visible).into_iter().chain(stack))?;
    let peers = hip.iter().flat_map(|hip| machine::peer_access(hip, chips.len()));
    report.section("devices", lists.iter().flat_map(|(vendor, list)| machine::devices(*vendor, list)).chain(peers))?;

    match Device::open(options) {
        Ok(device) => {
            report.section("defaults", machine::defaults(&device))?;
            let failed = |error| vec![Status::Problem.of("transfer", error)];
            report.section("transfer", self_test::transfer(&device).unwrap_or_else(failed))?;
            report.section("self_test", self_test::kernels(&device))?;
        }
        Err(error) => report.section("defaults", [Status::Problem.of("device", error)])?,
    }

    report.print("")?;
    if let Some(mut json) = report.json {
        json["ok"] = report.problems.is_empty().into();
        terminal::print(json)?;
    }
    if !report.problems.is_empty() {
        return Err(format!("the report explains what failed: {}", report.problems.join(", ")).into());
    }
    terminal::say("no problem was found");
    Ok(())
}
