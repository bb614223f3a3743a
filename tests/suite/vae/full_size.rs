//! Plans for Stable Diffusion's VAE at the sizes that people use. Nothing is decoded.

use std::sync::LazyLock;

use roctane::{ConvAlgorithm, ConvPolicy};
use roctane_vae::{Decoder, Precision, Report};

use super::{decoder, encoder, least_budget};
use crate::support::{self, MIB};

#[path = "../../../crates/roctane-cli/src/bench/seeded.rs"]
mod seeded;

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
fn a_whole_decode_of_1024_px_takes_under_1_1_gib() {
    let whole = plan(1024, 64 * GIB);
    assert!(whole.tiles == 1 && whole.planned_bytes <= GIB + GIB / 10 - 8 * MIB, "{whole:?}");
    assert!(whole.flop < 9.2e12, "the upsamples are not folded: {whole:?}");
}

#[test]
fn less_memory_costs_only_a_few_times_the_arithmetic() {
    let whole = plan(2048, 64 * GIB).flop;
    for (budget, most) in [(4 * GIB, 1.2), (2 * GIB, 1.8), (GIB, 3.6), (512 * MIB, 6.6), (256 * MIB, 11.5)] {
        let ratio = plan(2048, budget).flop / whole;
        assert!(ratio < most, "{ratio:.2} times the arithmetic in {budget} bytes");
    }
}

/// Field report 9. A rehearsal refuses any launch that passes the limits of the grid, and the largest tensor here has
/// 2^32 elements.
#[test]
fn every_launch_of_a_4096_px_decode_is_legal_whole_and_in_2_gib() {
    let (whole, tiled) = (plan(4096, 64 * GIB), plan(4096, 2 * GIB));
    assert!(whole.tiles == 1 && whole.planned_bytes > 16 * GIB, "{whole:?}");
    assert!(tiled.tiles > 1 && tiled.flop < 4.5 * whole.flop, "{tiled:?}");
}

#[test]
fn a_forced_algorithm_plans_within_the_same_budgets() {
    for algorithm in [ConvAlgorithm::Vendor, ConvAlgorithm::Im2col] {
        if !crate::policy::has(&support::device(), algorithm) {
            continue;
        }
        let plan = |side, budget| ConvPolicy::from(algorithm).scope(|| plan(side, budget));
        let (whole, tiled) = (plan(1024, 64 * GIB), plan(2048, GIB));
        assert!(tiled.tiles > 1 && tiled.convolutions.keys().eq([&algorithm]), "{tiled:?}");
        assert!(whole.tiles == 1 && whole.planned_bytes < GIB + GIB / 2, "{whole:?}");
    }
}

#[test]
fn an_encode_of_4096_px_fits_in_2_gib() {
    let model = seeded::stable_diffusion(seeded::Direction::Encode).unwrap();
    let encoder = encoder(&support::device(), &model, Precision::BF16);
    let [whole, tiled] = [64 * GIB, 2 * GIB].map(|budget| encoder.plan([1, 3, 4096, 4096], Some(budget)).unwrap());
    assert!(whole.tiles == 1 && whole.planned_bytes < 8 * GIB + GIB / 4, "{whole:?}");
    assert!(tiled.planned_bytes <= 2 * GIB && tiled.flop < 3.0 * whole.flop, "{tiled:?}");
}

#[test]
fn the_least_budget_is_what_attention_needs() {
    let (least, value) = (least_budget(DECODER.plan([1, 4, 256, 256], Some(MIB))), 256 * 256 * 512 * 2);
    assert!((3 * value..3 * value + 4 * MIB).contains(&least), "{least}");
    plan(2048, least);
}
