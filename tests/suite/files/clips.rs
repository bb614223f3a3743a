//! Clips in files, and latents of five axes.

use std::fs;
use std::path::{Path, PathBuf};

use roctane_vae::{ClipReader, ClipWriter, Image, Latent, LatentRange, VideoLatent, WriteOptions};
use rstest::rstest;
use safetensors::Dtype;
use tempfile::tempdir;

use super::allocations::peak_of;
use super::{Tensors, assert_refused, save};
use crate::support::f32_bytes;

/// A value that 8 bits hold exactly, and that differs along every axis.
fn pixel([clip, channel, frame, row, column]: [usize; 5]) -> f32 {
    ((clip * 101 + channel * 67 + frame * 29 + row * 11 + column * 3) % 256) as f32 / 255.0 * 2.0 - 1.0
}

/// Every place in `shape`, in row-major order.
fn places<const N: usize>(shape: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    let place =
        move |at: usize| std::array::from_fn(|axis| at / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
    (0..shape.iter().product()).map(place)
}

pub(super) fn frames([_, channels, _, height, width]: [usize; 5], clip: usize, range: std::ops::Range<usize>) -> Image {
    let shape = [range.len(), channels, height, width];
    let values =
        places(shape).map(|[frame, channel, row, column]| pixel([clip, channel, range.start + frame, row, column]));
    Image::new(values.collect(), shape).unwrap()
}

/// Two frames at a time.
pub(super) fn write(path: &Path, shape: [usize; 5]) -> Vec<PathBuf> {
    let mut writer = ClipWriter::create(path, &shape, &WriteOptions::new()).unwrap();
    for clip in 0..shape[0] {
        for start in (0..shape[2]).step_by(2) {
            writer.write(&frames(shape, clip, start..shape[2].min(start + 2))).unwrap();
        }
    }
    writer.finish().unwrap()
}

/// In levels of 8 bits.
pub(super) fn furthest(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(a, b)| (a - b).abs() * 127.5).fold(0.0, f32::max)
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_tensor_has_its_frames_after_its_channels_and_is_read_in_any_order() {
    let (folder, shape) = (tempdir().unwrap(), [2, 3, 5, 2, 4]);
    let path = write(&folder.path().join("a.safetensors"), shape).remove(0);
    let values: Vec<_> = places(shape).map(pixel).collect();
    assert_eq!(Tensors::read(&path).0, [("image".into(), (Dtype::F32, shape.into(), f32_bytes(&values)))].into());
    let mut reader = ClipReader::open(&path, None).unwrap();
    assert_eq!(reader.shape(), shape);
    for (clip, range) in [(1, 2..5), (0, 0..1), (1, 0..3)] {
        assert_eq!(reader.read(clip, range.clone()).unwrap(), frames(shape, clip, range));
    }
    assert_refused(reader.read(0, 4..6), &["5 frames", "4..6"]);
}

#[rstest]
#[case("a.png", [1, 3], &["a-00000.png", "a-00001.png", "a-00002.png"])]
#[case("f%02d.webp", [1, 2], &["f00.webp", "f01.webp"])]
#[case("a.png", [1, 1], &["a.png"])]
#[case("a.png", [2, 1], &["a-0.png", "a-1.png"])]
#[case("a.jpg", [2, 2], &["a-0-00000.jpg", "a-0-00001.jpg", "a-1-00000.jpg", "a-1-00001.jpg"])]
#[case("a.y4m", [2, 3], &["a-0.y4m", "a-1.y4m"])]
fn files_are_numbered(#[case] name: &str, #[case] counts: [usize; 2], #[case] expected: &[&str]) {
    let (folder, shape) = (tempdir().unwrap(), [counts[0], 3, counts[1], 2, 2]);
    let foreseen = ClipWriter::check_writable(folder.path().join(name), &shape).unwrap();
    assert_eq!(write(&folder.path().join(name), shape), foreseen);
    assert_eq!(names(folder.path()), expected);
}

#[rstest]
fn pictures_are_read_by_their_numbers_from_a_folder_or_a_pattern(#[values("", "f%d.png")] name: &str) {
    let (folder, shape) = (tempdir().unwrap(), [1, 4, 12, 2, 3]);
    write(&folder.path().join("f%d.png"), shape);
    fs::remove_file(folder.path().join("f0.png")).unwrap();
    for stray in ["._f1.png", "Thumbs.db"] {
        save(folder.path().join(stray), "");
    }
    let mut reader = ClipReader::open(folder.path().join(name), None).unwrap();
    assert_eq!(reader.shape(), [1, 4, 11, 2, 3]);
    assert!(furthest(reader.read(0, 0..11).unwrap().values(), frames(shape, 0, 1..12).values()) < 1e-3);
}

#[test]
fn pictures_that_are_not_one_clip_are_refused() {
    let folder = tempdir().unwrap();
    let (path, open) = (|name| folder.path().join(name), || ClipReader::open(&folder, None));
    assert_refused(open(), &["no such frames"]);
    write(&path("f%d.png"), [1, 3, 3, 2, 2]);
    write(&path("f3.png"), [1, 3, 1, 2, 5]);
    assert_refused(open(), &["f3.png", "5x2", "2x2"]);
    fs::remove_file(path("f2.png")).unwrap();
    assert_refused(open(), &["f3.png comes after f1.png", "missing"]);
    fs::rename(path("f3.png"), path("poster.png")).unwrap();
    assert_refused(open(), &["f0.png and poster.png", "pattern"]);
    assert_eq!(ClipReader::open(path("f%d.png"), None).unwrap().shape()[2], 2);
    assert_refused(ClipReader::open(save(path("a.MP4"), "x"), None), &["ffmpeg -i"]);
}

#[rstest]
fn an_unfinished_clip_leaves_the_old_files(#[values("a.safetensors", "a.y4m", "a.png")] name: &str) {
    let (folder, shape) = (tempdir().unwrap(), [1, 3, 3, 2, 2]);
    let old = write(&folder.path().join(name), [1, 1, 2, 1, 1]);
    let contents = || old.iter().map(|path| fs::read(path).unwrap()).collect::<Vec<_>>();
    let before = (names(folder.path()), contents());
    let begun = || {
        let mut writer = ClipWriter::create(folder.path().join(name), &shape, &WriteOptions::new()).unwrap();
        writer.write(&frames(shape, 0, 0..2)).map(|()| writer).unwrap()
    };
    drop(begun());
    assert_refused(begun().finish(), &["not all of its 3 frames"]);
    assert_refused(begun().write(&frames(shape, 0, 0..2)), &["do not follow the first 2"]);
    assert_refused(begun().write(&frames([1, 3, 1, 2, 3], 0, 0..1)), &["[1, 3, 2, 3]"]);
    assert_eq!((names(folder.path()), contents()), before);
}

#[rstest]
#[case("a.jpg", [1, 4, 2, 2, 2], "keep alpha")]
#[case("a.webp", [1, 3, 1, 2, 16_384], "at most 16383")]
#[case("a.y4m", [1, 2, 2, 2, 2], "2 channels")]
#[case("a.mp4", [1, 3, 2, 2, 2], "ffmpeg -i -")]
#[case("a.y4m", [1, 3, 100_001, 2, 2], "100000 frames")]
#[case("a.safetensors", [1, 3, 2, 1 << 20, 1 << 20], "past the limit")]
#[case("a.y4m", [1, 3, 0, 2, 2], "empty")]
fn what_a_format_cannot_hold_is_refused_first(#[case] name: &str, #[case] shape: [usize; 5], #[case] cause: &str) {
    assert_refused(ClipWriter::check_writable(tempdir().unwrap().path().join(name), &shape), &[cause]);
}

#[test]
fn a_frame_that_is_not_finite_is_named() {
    let folder = tempdir().unwrap();
    let path =
        Tensors::default().with("x", &[1, 1, 2, 1, 1], &[0.0, f32::NAN]).save(folder.path().join("a.safetensors"));
    assert_refused(ClipReader::open(path, None).unwrap().read(0, 0..2), &["a.safetensors", "frame 1", "NaN"]);
}

#[rstest]
fn host_memory_holds_frames_and_not_the_clip(#[values("a.safetensors", "a.y4m", "f%d.png")] name: &str) {
    let [short, long] = [4, 40].map(|length| {
        let folder = tempdir().unwrap();
        let both_ways = || {
            write(&folder.path().join(name), [1, 3, length, 32, 48]);
            let mut reader = ClipReader::open(folder.path().join(name), None).unwrap();
            (0..length).for_each(|frame| drop(reader.read(0, frame..frame + 1).unwrap()));
        };
        peak_of(both_ways).1
    });
    // A frame takes 18 KiB. Only its name or its place in the file is kept.
    assert!(long < short + 36 * 512, "{short} and {long} bytes");
}

#[rstest]
fn a_latent_of_five_axes_is_read_back(#[values("z.safetensors", "z.latent", "z.npy")] name: &str) {
    let (folder, shape) = (tempdir().unwrap(), [2, 4, 3, 1, 2]);
    let (path, values) = (folder.path().join(name), places(shape).map(pixel).collect::<Vec<_>>());
    VideoLatent::new(values.clone(), shape, LatentRange::Vae).unwrap().write(&path).unwrap();
    let again = VideoLatent::read(&path, LatentRange::Vae).unwrap();
    assert_eq!((again.shape(), again.values()), (shape, &values[..]));
    assert_refused(Latent::read(&path, LatentRange::Vae), &["3 frames", "video VAE"]);
    let scaled = VideoLatent::read(&path, LatentRange::Sampler);
    match name {
        "z.latent" => assert_refused(scaled, &["its own range"]),
        _ => assert_refused(scaled.unwrap().write(folder.path().join("b.latent")), &["sampler's range"]),
    }
}

#[test]
fn a_latent_of_stills_has_one_frame_and_a_bad_value_is_located() {
    let folder = tempdir().unwrap();
    let read =
        |tensors: Tensors| VideoLatent::read(tensors.save(folder.path().join("z.safetensors")), LatentRange::Vae);
    assert_eq!(read(Tensors::default().with_zeros("z", &[2, 4, 3, 5])).unwrap().shape(), [2, 4, 1, 3, 5]);
    let bad = Tensors::default().with("z", &[1, 2, 2, 1, 1], &[0.0, 0.0, f32::NAN, 0.0]);
    assert_refused(read(bad), &["NaN at [0, 1, 0, 0, 0]"]);
    assert_refused(read(Tensors::default().with_zeros("z", &[1; 6])), &["batch, channels, frames"]);
}
