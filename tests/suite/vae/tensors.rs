//! From a tensor on the device to another.

use roctane::{DType, Device, Tensor};
use roctane_vae::{Error, LatentRange, Precision};
use rstest::rstest;

use super::{Case, EncodeCase, assert_within, budgeted, decoder, model};
use crate::support;

/// The values in `dtype`, with their axes reversed in memory.
fn strided(device: &Device, values: &[f32], shape: [usize; 4], dtype: DType) -> Tensor {
    let [n, c, h, w] = shape;
    let tensor = device.empty(&[w, h, c, n], dtype).unwrap().permute(&[3, 2, 1, 0]).unwrap();
    device.copy(&device.tensor_from_slice(values, &shape).unwrap(), &tensor).unwrap();
    tensor
}

#[track_caller]
fn check(result: &Tensor, shape: [usize; 4], dtype: DType, expected: &[f32]) {
    assert_eq!((result.shape(), result.dtype(), result.is_contiguous()), (&shape[..], dtype, true));
    assert_within(&result.device().cast(result, DType::F32).unwrap().to_vec().unwrap(), expected, dtype);
}

#[rstest]
#[case("odd-batch", DType::F16, 1 << 30)]
#[case("flux-scaled", DType::F32, 1 << 30)]
#[case("flux-scaled", DType::F64, 280 << 10)]
#[case("tiny", DType::BF16, 300 << 10)]
fn a_latent_of_any_type_strides_and_range_decodes(#[case] name: &str, #[case] dtype: DType, #[case] budget: usize) {
    let (case, device) = (Case::named(name), budgeted(budget));
    let latent = strided(&device, case.latent.values(), case.latent.shape(), dtype);
    let (image, report) = case.decoder(&device, Precision::F32).decode_tensor(&latent, case.latent.range()).unwrap();
    assert_eq!(report.tiles > 1, budget < 1 << 30);
    check(&image, case.expected.shape(), dtype, case.expected.values());
}

#[rstest]
fn an_image_tensor_is_cropped_and_encoded(#[values("flux", "tiny")] name: &str) {
    let (case, device) = (EncodeCase::named(name), support::device());
    let image = strided(&device, case.image.values(), case.image.shape(), DType::F32);
    let (latent, _) = case.encoder(&device, Precision::F32).encode_tensor(&image).unwrap();
    check(&latent, case.expected.shape(), DType::F32, case.expected.values());
}

#[test]
fn a_warm_decode_allocates_nothing_and_sends_no_pixel_through_the_host() {
    let (case, machine) = (Case::named("flux"), support::machine(&["gfx1100"]));
    let device = support::device_on(&machine);
    let decoder = case.decoder(&device, Precision::BF16);
    let latent = device.tensor_from_slice(case.latent.values(), &case.latent.shape()).unwrap();
    decoder.decode_tensor(&latent, LatentRange::Vae).unwrap();
    let before = machine.counts();
    decoder.decode_tensor(&latent, LatentRange::Vae).unwrap();
    let after = machine.counts();
    for call in ["hipMalloc", "hipFree", "hipHostMalloc"] {
        assert_eq!(after.calls_to(call), before.calls_to(call), "{call}");
    }
    assert_eq!(after.uploads, before.uploads);
    assert!(after.downloads.bytes - before.downloads.bytes <= 64, "only the overflow check's sums are read");
}

#[test]
fn a_tensor_that_is_no_latent_of_this_model_and_device_is_refused() {
    let device = support::device();
    let decoder = decoder(&device, &model("tiny"), Precision::F32);
    let refusal = |device: &Device, shape: &[usize], dtype| {
        decoder.decode_tensor(&device.zeros(shape, dtype).unwrap(), LatentRange::Vae).unwrap_err()
    };
    assert!(matches!(refusal(&device, &[1, 16, 2, 2], DType::F32), Error::Channels { latent: 16, model: 4, .. }));
    let elsewhere = refusal(&support::device(), &[1, 4, 2, 2], DType::F32);
    assert!(matches!(elsewhere, Error::Runtime(roctane::Error::DeviceMismatch { .. })), "{elsewhere}");
    let others: [(&[usize], _, _); 4] = [
        (&[4, 2], DType::F32, "needs batch"),
        (&[1, 4, 1, 2, 2], DType::F32, "video"),
        (&[0, 4, 2, 2], DType::F32, "empty"),
        (&[1, 4, 2, 2], DType::U8, "must be of"),
    ];
    for (shape, dtype, words) in others {
        assert!(refusal(&device, shape, dtype).to_string().contains(words), "{shape:?}");
    }
}
