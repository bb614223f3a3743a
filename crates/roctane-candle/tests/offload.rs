//! A model that is larger than the card.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor, safetensors};
use candle_nn::{VarBuilder, linear_no_bias, seq};
use roctane::{AllocatorKind, Selector};
use roctane_sim::Machine;

use crate::support::{assert_close, host, open, options, runtime, seeded};

const WIDTH: usize = 1024;
const LAYERS: usize = 24;

#[test]
fn linear_layers_of_96_mib_run_on_a_card_of_64_and_a_warm_pass_uploads_at_most_64() -> Result<()> {
    let (file, values) = (tempfile::NamedTempFile::new()?, (seeded(1, WIDTH * WIDTH + LAYERS, &Device::Cpu)? / 16.0)?);
    let layer =
        |index| Ok((format!("{index}.weight"), values.narrow(0, index, WIDTH * WIDTH)?.reshape((WIDTH, WIDTH))?));
    safetensors::save(&(0..LAYERS).map(layer).collect::<Result<HashMap<_, _>>>()?, &file)?;
    let model = |device: &Device| {
        // SAFETY: the file is this test's own, and stays as it is.
        let weights = unsafe { VarBuilder::from_mmaped_safetensors(&[&file], DType::F32, device) }?;
        let add = |model, index: usize| {
            Ok(candle_nn::Sequential::add(model, linear_no_bias(WIDTH, WIDTH, weights.pp(index))?))
        };
        let (model, input): (Result<_>, _) = ((0..LAYERS).try_fold(seq(), add), seeded(2, (1, WIDTH), device)?);
        model.map(|model| move || -> Result<Tensor> { model.forward(&input)?.to_device(&Device::Cpu) })
    };
    let on = |machine, allocator| open(options().machine(machine).device(Selector::Rocm(0)).allocator(allocator));
    let [small, large] = ["gfx1100,memory=64MiB", "gfx1100"].map(|spec| Machine::new([spec.parse().unwrap()]));

    let refusal = model(&on(&small, AllocatorKind::Caching)).err().expect("it does not fit").to_string();
    assert!(refusal.contains("weights hold 64") && refusal.contains("ROCTANE_ALLOCATOR=offload"), "{refusal}");
    let resident = model(&on(&large, AllocatorKind::Caching))?()?;
    assert_close(&resident, &model(&Device::Cpu)?()?, 1e-4);

    let device = on(&small, AllocatorKind::Offload);
    let pass = model(&device)?;
    for _ in 0..3 {
        let before = small.counts().uploads.bytes;
        assert_eq!(host(&pass()?), host(&resident));
        assert!((32 << 20..=64 << 20).contains(&(small.counts().uploads.bytes - before)));
    }
    assert_eq!((runtime(&device).memory().spilled, small.counts().misuses), (0, vec![]));
    Ok(())
}
