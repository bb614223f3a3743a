//! Latent files, their ranges, and what is refused.

use std::fs;

use roctane_vae::{Latent, LatentRange};
use rstest::rstest;
use safetensors::Dtype;
use tempfile::tempdir;

use super::{Tensors, assert_refused, save, small_latent};
use crate::support::data;

fn read(name: &str) -> Latent {
    Latent::read(data(name), LatentRange::Vae).unwrap()
}

fn read_back(tensors: Tensors) -> roctane_vae::Result<Latent> {
    Latent::read(tensors.save(tempdir().unwrap().path().join("in.safetensors")), LatentRange::Vae)
}

#[test]
fn a_comfy_latent_is_unscaled_only_without_its_marker() {
    let plain = read("odd-batch.latent.safetensors");
    assert_eq!(read("comfy.latent").values(), plain.values());
    let old = read("comfy-old.latent");
    assert_eq!(old.shape(), [2, 4, 7, 13]);
    assert!(old.values().iter().zip(plain.values()).all(|(old, plain)| (old - plain).abs() <= 1e-6 * plain.abs()));
}

#[rstest]
fn a_comfy_latent_is_never_unscaled_twice(#[values("comfy.latent", "comfy-old.latent")] name: &str) {
    assert_refused(Latent::read(data(name), LatentRange::Sampler), &[name, "its own range"]);
}

#[rstest]
fn what_is_written_is_read_back(#[values("a.safetensors", "a.LATENT", "à b.Npy")] name: &str) {
    let (folder, latent) = (tempdir().unwrap(), small_latent(4, LatentRange::Vae));
    latent.write(folder.path().join(name)).unwrap();
    let again = Latent::read(folder.path().join(name), LatentRange::Vae).unwrap();
    assert_eq!((again.shape(), again.values()), (latent.shape(), latent.values()));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_written_comfy_latent_has_the_tensors_of_comfys_own() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("out.latent");
    read("odd-batch.latent.safetensors").write(&path).unwrap();
    assert_eq!(Tensors::read(&path).0, Tensors::read(&data("comfy.latent")).0);
    assert_refused(small_latent(4, LatentRange::Sampler).write(&path), &["sampler's range"]);
}

#[test]
fn the_batch_axis_is_optional_and_narrow_floats_are_widened() {
    let bytes = [0x3f80_u16, 0xc000].iter().flat_map(|bits| bits.to_le_bytes()).collect();
    let latent = read_back(Tensors([("z".into(), (Dtype::BF16, vec![2, 1, 1], bytes))].into())).unwrap();
    assert_eq!((latent.shape(), latent.values()), ([1, 2, 1, 1], &[1.0, -2.0][..]));
}

#[test]
fn an_axis_of_one_frame_is_dropped() {
    let latent = read_back(Tensors::default().with("z", &[2, 1, 1, 1, 2], &[1.0, 2.0, 3.0, 4.0])).unwrap();
    assert_eq!(latent, Latent::new(vec![1.0, 2.0, 3.0, 4.0], [2, 1, 1, 2], LatentRange::Vae).unwrap());
}

#[rstest]
#[case(&[1, 1, 16, 2, 2], "16 frames, which needs a video VAE")]
#[case(&[1, 16, 5, 2, 2], "5 frames, which needs a video VAE")]
#[case(&[4, 4], "[4, 4]")]
#[case(&[1, 4, 0, 4], "empty")]
fn a_shape_that_is_no_batch_of_images_is_refused(#[case] shape: &[usize], #[case] cause: &str) {
    assert_refused(read_back(Tensors::default().with_zeros("z", shape)), &["in.safetensors", cause]);
}

#[test]
fn a_value_that_is_not_finite_is_located() {
    let mut values = vec![0.0; 48];
    values[24 + 6 + 5] = f32::NAN;
    values[47] = f32::INFINITY;
    let words = ["NaN at [1, 1, 1, 2]", "2 of 48"];
    assert_refused(read_back(Tensors::default().with("z", &[2, 4, 2, 3], &values)), &words);
    assert_refused(Latent::new(values, [2, 4, 2, 3], LatentRange::Vae), &words);
}

#[test]
fn values_must_fill_the_shape() {
    assert_refused(Latent::new(vec![0.0; 5], [1, 4, 1, 1], LatentRange::Vae), &["5 values", "needs 4"]);
    assert_refused(Latent::new(vec![], [usize::MAX; 4], LatentRange::Vae), &["limit"]);
}

#[test]
fn a_file_that_is_no_latent_says_what_it_is() {
    assert_refused(read_back(Tensors::default().with_zeros("a", &[1]).with_zeros("b", &[1])), &["a, b", "one tensor"]);
    assert_refused(read_back(Tensors::of("sd")), &["is this a model?"]);
    assert_refused(read_back(Tensors([("z".into(), (Dtype::I32, vec![1, 1, 1], vec![0; 4]))].into())), &["I32"]);
    assert_refused(Latent::read(data("sd"), LatentRange::Vae), &["a folder"]);
    let folder = tempdir().unwrap();
    for (bytes, cause) in [
        (&b"PK\x03\x04\0\0\0\0\0"[..], "truncated"),
        (b"\x89PNG\r\n\x1a\n\0\0", "no latent"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ] {
        assert_refused(Latent::read(save(folder.path().join("z.npy"), bytes), LatentRange::Vae), &["z.npy", cause]);
    }
}
