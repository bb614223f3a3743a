//! Plans for Stable Diffusion's VAE at the sizes that people use. Nothing is decoded.

use std::sync::LazyLock;

use roctane_vae::{Decoder, Precision, Report};

use super::{decoder, least_budget};
use crate::support;

#[allow(dead_code)]
#[path = "../../../crates/roctane-cli/src/bench/seeded.rs"]
mod seeded;

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

static DECODER: LazyLock<Decoder> = LazyLock::new(|| {
    decoder(&support::device(), &seeded::stable_diffusion(seeded::Direction::Decode).unwrap(), Precision::BF16)
});

fn plan(side: usize, budget: usize) -> Report {
    let report = DECODER.plan([1, 4, side / 8, side / 8], Some(budget)).unwrap();
    assert!(report.planned_bytes <= budget);
    report
}

#[test]
fn table() {
    let t = std::time::Instant::now();
    plan(64, GIB);
    eprintln!("load {:?}", t.elapsed());
    for side in [1024, 2048, 4096] {
        let whole = plan(side, 64 * GIB);
        eprintln!("{side}: whole {} MiB {:.1} TF", whole.planned_bytes / MIB, whole.flop / 1e12);
        for budget in [64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192, 12000] {
            let t = std::time::Instant::now();
            match DECODER.plan([1, 4, side / 8, side / 8], Some(budget * MIB)) {
                Ok(r) => eprintln!(
                    "  {budget}: {} MiB, {} tiles, x{:.2}, {} convs, {:?}",
                    r.planned_bytes / MIB,
                    r.tiles,
                    r.flop / whole.flop,
                    r.convolutions.values().map(|u| u.count).sum::<usize>(),
                    t.elapsed()
                ),
                Err(e) => eprintln!("  {budget}: {e} {:?}", t.elapsed()),
            }
        }
    }
    least_budget(DECODER.plan([1, 4, 8, 8], Some(0)));
}
