//! The choice of type, and overflow: never a black picture with success (field report 6).

use roctane::{DType, Device, WeightFile};
use roctane_vae::{Decoder, Error, Latent, LatentRange, Model, Precision};
use rstest::rstest;

use super::{Case, budgeted, decoder, model, seeded_latent};
use crate::support;

#[rstest]
#[case("gfx1100", DType::BF16)]
#[case("gfx942", DType::BF16)]
#[case("gfx1030", DType::F16)]
#[case("gfx900", DType::F32)]
fn auto_is_the_fastest_type_of_the_chip(#[case] arch: &str, #[case] dtype: DType) {
    assert_eq!(decoder(&support::sim(arch), &model("tiny"), Precision::Auto).dtype(), dtype);
}

#[test]
fn an_overflow_under_auto_is_decoded_again_in_f32_and_only_once() {
    let (case, machine) = (Case::named("f16-overflow"), support::machine(&["gfx1030"]));
    let device = support::device_on(&machine);
    let decoder = case.decoder(&device, Precision::Auto);
    let mut attentions = Vec::new();
    for _ in 0..2 {
        assert_eq!(case.check(&decoder).dtype, DType::F32);
        attentions.push(machine.counts().kernel("attention").launches);
    }
    assert_eq!(attentions, [2, 3]);

    let weights = device.memory().weights;
    drop(decoder);
    let _wide = case.decoder(&device, Precision::F32);
    assert_eq!(device.memory().weights, weights, "the f16 weights were kept");
}

/// Checks that an overflow is refused with `words`, and that the decoder then works in f16 as before.
#[track_caller]
fn assert_only_the_overflow_fails(decoder: &Decoder, meanwhile: impl FnOnce(), words: &[&str]) -> Error {
    let small = seeded_latent([1, 4, 2, 2]);
    let large = Latent::new(small.values().iter().map(|x| x * 1e5).collect(), small.shape(), LatentRange::Vae);
    let before = decoder.decode(&small).unwrap().0;
    meanwhile();
    let error = decoder.decode(&large.unwrap()).unwrap_err();
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    assert_eq!((decoder.dtype(), decoder.decode(&small).unwrap().0 == before), (DType::F16, true));
    error
}

/// With the first room to spare the f16 weights could not be loaded again. With the second they are dropped, and the
/// driver then refuses one of the last f32 ones.
#[rstest]
fn an_overflow_with_no_room_for_f32_weights_fails_that_latent_alone(#[values(600, 1900)] spare_kib: usize) {
    let crowded = || {
        let machine = support::machine(&["gfx1030,memory=16MiB"]);
        let device = support::device_on(&machine);
        let decoder = decoder(&device, &model("sd"), Precision::Auto);
        let taken = (16 << 20) - device.memory().weights - (spare_kib << 10);
        (machine, decoder, device.for_weights().empty(&[taken], DType::U8).unwrap())
    };
    let (machine, decoder, _other_model) = crowded();
    let refuse = || {
        let (twin, decoder, _other_model) = crowded();
        let before = twin.counts().calls_to("hipMalloc");
        if decoder.decode(&Latent::new(vec![1e6; 4], [1, 4, 1, 1], LatentRange::Vae).unwrap()).is_ok() {
            let late = twin.counts().calls_to("hipMalloc") - before - 20;
            (late..late + 2).for_each(|nth| machine.fail_call_to("hipMalloc", nth));
        }
    };
    let error = assert_only_the_overflow_fails(&decoder, refuse, &["overflowed f16", "out of memory", "the weights"]);
    assert!(matches!(error, Error::Overflow { dtype: DType::F16, .. }));
}

#[test]
fn an_overflow_with_no_budget_for_f32_fails_that_latent_alone() {
    let roomy = decoder(&support::sim("gfx1030"), &model("sd"), Precision::F16);
    let least = super::least_budget(roomy.plan([1, 4, 2, 2], Some(0)));
    let device = Device::open(support::options().device("sim:gfx1030".parse().unwrap()).memory_budget(least));
    let decoder = decoder(&device.unwrap(), &model("sd"), Precision::Auto);
    assert_only_the_overflow_fails(&decoder, || (), &["overflowed f16", "memory budget"]);
}

#[test]
fn weights_that_were_overwritten_are_not_loaded_after_an_overflow() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("vae.safetensors");
    let copy = |name| std::fs::copy(support::data(name).join("diffusion_pytorch_model.safetensors"), &file).unwrap();
    copy("sd");
    let decoder = decoder(&support::sim("gfx1030"), &Model::open(&file).unwrap(), Precision::Auto);
    assert_only_the_overflow_fails(&decoder, || _ = copy("overflow"), &["vae.safetensors has changed"]);
}

#[test]
fn auto_gives_the_right_picture_from_a_vae_that_overflows_f16() {
    let case = Case::named("f16-overflow");
    case.check(&case.decoder(&support::device(), Precision::Auto));
}

#[rstest]
fn forced_f16_reports_the_overflow_whole_or_in_tiles(#[values(1 << 30, 140 << 10)] budget: usize) {
    let (case, device) = (Case::named("f16-overflow"), budgeted(budget));
    let decoder = case.decoder(&device, Precision::F16);
    assert_eq!(decoder.plan(case.latent.shape(), None).unwrap().tiles > 1, budget < 1 << 30);
    let tensor = device.tensor_from_slice(case.latent.values(), &case.latent.shape()).unwrap();
    let errors =
        [decoder.decode(&case.latent).unwrap_err(), decoder.decode_tensor(&tensor, LatentRange::Vae).unwrap_err()];
    for error in errors {
        assert!(matches!(error, Error::Overflow { dtype: DType::F16, .. }), "{error}");
        assert!(error.to_string().contains("bf16"), "{error}");
    }
}

#[rstest]
fn a_latent_that_is_not_finite_is_named_as_the_cause_and_widens_nothing(
    #[values("sd", "tiny")] name: &str,
    #[values(f32::NAN, f32::INFINITY)] bad: f32,
) {
    let (device, shape) = (support::sim("gfx1030"), [1, 4, 2, 3]);
    let decoder = decoder(&device, &model(name), Precision::Auto);
    let mut values = seeded_latent(shape).values().to_vec();
    values[17] = bad;
    let error =
        decoder.decode_tensor(&device.tensor_from_slice(&values, &shape).unwrap(), LatentRange::Vae).unwrap_err();
    assert!(error.to_string().starts_with("the latent holds NaN or infinity"), "{error}");
    assert!(Latent::new(values, shape, LatentRange::Vae).is_err());
    assert_eq!(decoder.dtype(), DType::F16);
}

#[test]
fn a_weight_that_is_nan_is_an_error_in_every_type() {
    let mut bytes = std::fs::read(support::data("tiny/diffusion_pytorch_model.safetensors")).unwrap();
    let (header, metadata) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let start = 8 + header + metadata.info("decoder.layers.0.weight").unwrap().data_offsets.0;
    bytes[start..start + 4].fill(0xff);
    let model = Model::from_weights(WeightFile::from_memory("damaged", bytes).unwrap(), None).unwrap();
    let error = decoder(&support::sim("gfx1030"), &model, Precision::Auto).decode(&seeded_latent([1, 4, 2, 2]));
    assert!(matches!(error, Err(Error::Overflow { dtype: DType::F32, .. })), "{error:?}");
}
