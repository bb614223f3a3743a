//! Whole networks: the examples' two, and Roctane's own decoder.

use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::DType;
use roctane_burn::{Decoder, LatentRange, Model, Options, Precision};
use roctane_vae::Latent;

use crate::support::{device, error, open, options, path, simulated, values};
use crate::{bars, vae};

fn latents(name: &str, device: &Device, dtype: DType) -> Tensor<4> {
    let latent = Latent::read(path(name), LatentRange::Vae).unwrap();
    Tensor::from_data(TensorData::new(latent.values().to_vec(), latent.shape()), (device, dtype))
}

fn expected(case: &str) -> Vec<f64> {
    let file = roctane::WeightFile::open(path(&format!("tests/data/{case}.expected.safetensors"))).unwrap();
    file.read("image").unwrap().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes).into()).collect()
}

const MINI: &str = "crates/roctane-cli/demo/mini-kl";
const PHOTO: &str = "crates/roctane-cli/demo/photo.latent.safetensors";

#[test]
fn the_burn_vae_matches_the_photo() {
    let sizes = vae::Sizes { widths: [64, 64, 64, 32], layers: 2, groups: 8 };
    for (dtype, most) in [(DType::F32, 1e-4), (DType::BF16, 5e-2)] {
        let decoder =
            sizes.init(&device()).load(&path(MINI).join("diffusion_pytorch_model.safetensors"), dtype).unwrap();
        let images = decoder.forward(latents(PHOTO, &device(), dtype));
        assert_eq!(images.dtype(), dtype);
        let error = error(&values(images), &expected("photo"));
        assert!(error <= most, "{dtype:?}: {error}");
    }
}

#[test]
fn the_networks_loss_falls_as_on_the_cpu() {
    let cpu = Device::flex().autodiff();
    cpu.seed(7);
    let mut weights = SafetensorsStore::from_bytes(None);
    bars::Network::new(&cpu).save_into(&mut weights).unwrap();
    let (images, labels) = bars::batch(&cpu);
    let [expected, actual] = [cpu, device().autodiff()].map(|device| {
        let mut network = bars::Network::new(&device);
        network.load_from(&mut SafetensorsStore::from_bytes(Some(weights.get_bytes().unwrap()))).unwrap();
        network
            .train_on((Tensor::from_data(images.to_data(), &device), Tensor::from_data(labels.to_data(), &device)), 16)
    });
    assert!(actual[15] < 0.5 * actual[0], "{actual:?}");
    assert!(actual.iter().zip(&expected).all(|(a, e)| (a - e).abs() < 5e-3), "{actual:?}\n{expected:?}");
}

#[test]
fn roctanes_decoder_takes_burn_tensors_in_tiles_within_a_budget() {
    let (device, model) = (open(options().memory_budget(12 << 20)), Model::open(path(MINI)).unwrap());
    let decoder = Decoder::load(&device, &model, Options::new().precision(Precision::F32)).unwrap();
    let (images, report) = decoder.decode(latents(PHOTO, &device.autodiff(), DType::F32), LatentRange::Vae).unwrap();
    assert!(report.tiles > 1 && report.peak_bytes <= 12 << 20, "{report:?}");
    assert!(error(&values(images), &expected("photo")) <= 1e-4);
    assert!(decoder.decode(latents(PHOTO, &Device::flex(), DType::F32), LatentRange::Vae).is_err());
}

#[test]
fn roctanes_decoder_copies_no_image_through_the_host() {
    let (device, machine) = simulated();
    let decoder = Decoder::load(&device, &Model::open(path(MINI)).unwrap(), Options::new()).unwrap();
    let latents = Tensor::<4>::ones([1, 4, 4, 4], &device);
    device.sync().unwrap();
    let before = machine.counts();
    let (images, _) = decoder.decode(latents, LatentRange::Vae).unwrap();
    let after = machine.counts();
    assert_eq!(images.dims(), [1, 3, 32, 32]);
    assert!(after.uploads.bytes + after.downloads.bytes - before.uploads.bytes - before.downloads.bytes < 256);
}

#[test]
fn what_a_store_loads_counts_as_weights() {
    let (config, mut store) = (burn::nn::LinearConfig::new(512, 512), SafetensorsStore::from_bytes(None));
    let original = config.init(&Device::flex());
    original.save_into(&mut store).unwrap();
    let device = crate::support::open(crate::support::options().memory_budget(256 << 10));
    let mut layer = config.init(&device);
    layer.load_from(&mut SafetensorsStore::from_bytes(Some(store.get_bytes().unwrap()))).unwrap();
    let memory = roctane_burn::runtime(&device).unwrap().memory();
    assert_eq!((memory.weights, memory.in_use), (513 * 512 * 4, 0));
    assert_eq!(layer.weight.val().into_data(), original.weight.val().into_data());
}
