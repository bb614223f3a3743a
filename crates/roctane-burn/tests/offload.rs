//! A model that is larger than the card.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use roctane::{AllocatorKind, Selector};
use roctane_sim::Machine;

use crate::support::{error, open, options, values};

const WIDTH: usize = 1024;
const LAYERS: usize = 24;

#[test]
fn linear_layers_of_96_mib_run_on_a_card_of_64_and_a_warm_pass_uploads_at_most_64() {
    let noise =
        |index: usize| (index.wrapping_mul(index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as f32 / 65536.0 - 0.5;
    let numbers: Vec<_> = (0..WIDTH * WIDTH + LAYERS).map(|index| noise(index) / 9.0).collect();
    let data = |start: usize, rows: usize| TensorData::new(numbers[start..][..rows * WIDTH].to_vec(), [rows, WIDTH]);
    // Half are plain uploads, as burn-store's are.
    let model = |device: Device| {
        let weight = |index| match index % 2 {
            0 => Param::from_data(data(index, WIDTH), &device),
            _ => Param::from_tensor(Tensor::from_data(data(index, WIDTH), &device)),
        };
        let layers: Vec<_> = (0..LAYERS).map(|index| Linear { weight: weight(index), bias: None }).collect();
        move || values(layers.iter().fold(Tensor::<2>::from_data(data(7, 1), &device), |x, layer| layer.forward(x)))
    };
    let on = |machine, allocator| open(options().machine(machine).device(Selector::Rocm(0)).allocator(allocator));
    let [small, large] = ["gfx1100,memory=64MiB", "gfx1100"].map(|spec| Machine::new([spec.parse().unwrap()]));
    let resident = model(on(&large, AllocatorKind::Caching))();
    assert!(error(&resident, &model(Device::flex())()) < 1e-4);

    let pass = model(on(&small, AllocatorKind::Offload));
    assert_eq!(pass(), resident);
    for _ in 0..2 {
        let before = small.counts().uploads.bytes;
        assert_eq!(pass(), resident);
        assert!((32 << 20..=64 << 20).contains(&(small.counts().uploads.bytes - before)));
    }
    assert_eq!(small.counts().misuses, [""; 0]);
}
