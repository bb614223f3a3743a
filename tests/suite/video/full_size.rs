//! Plans for Wan 2.1's VAE at the sizes that people use. Nothing is decoded.

use std::sync::LazyLock;

use roctane::WeightFile;
use roctane_vae::{Model, Options, Precision, Report, VideoDecoder};

use super::Case;
use crate::support::{self, unpadded_file};

const GIB: usize = 1 << 30;

/// The small model's decoder, twelve times as wide.
static DECODER: LazyLock<VideoDecoder> = LazyLock::new(|| {
    let mut tensors = Case::named("wan21").tensors(false);
    tensors.retain(|(name, ..)| name.starts_with("decoder") || name.starts_with("post"));
    for (name, shape, _) in tensors.iter_mut().filter(|(name, ..)| name.starts_with("decoder")) {
        shape[0] *= if name.contains("conv_out") { 1 } else { 12 };
        if name.ends_with("weight") && !name.contains("conv_in") {
            shape[1] *= 12;
        }
    }
    let zeros = vec![0; 2 * 384 * 384 * 27];
    let stored = tensors
        .iter()
        .map(|(name, shape, _)| (name.as_str(), "BF16", &shape[..], &zeros[..2 * shape.iter().product::<usize>()]));
    let file = WeightFile::from_memory("wan.safetensors", unpadded_file(&stored.collect::<Vec<_>>())).unwrap();
    let model = Model::from_weights(file, None).unwrap();
    VideoDecoder::load(&support::device(), &model, Options::new().precision(Precision::BF16)).unwrap()
});

fn plan([frames, height, width]: [usize; 3], budget: usize) -> Report {
    let report = DECODER.plan([1, 16, frames / 4 + 1, height / 8, width / 8], Some(budget)).unwrap();
    assert!(report.planned_bytes <= budget);
    report
}

#[test]
fn a_still_of_1328_px_takes_1_gib_and_only_2d_arithmetic() {
    let whole = plan([1, 1328, 1328], 64 * GIB);
    assert!(whole.tiles == 1 && whole.planned_bytes < GIB + GIB / 20 && whole.flop < 9e12, "{whole:?}");
}

#[test]
fn a_clip_of_480p_takes_the_same_memory_at_any_length_and_little_more_arithmetic_in_1_gib() {
    let [short, long] = [81, 801].map(|frames| plan([frames, 480, 832], 64 * GIB));
    assert!(short.tiles == 1 && short.planned_bytes < 3 * GIB, "{short:?}");
    assert_eq!(short.planned_bytes, long.planned_bytes);
    for (frames, whole) in [(81, short), (801, long)] {
        let tiled = plan([frames, 480, 832], GIB);
        assert!(tiled.flop < 1.3 * whole.flop, "{tiled:?}");
    }
}
