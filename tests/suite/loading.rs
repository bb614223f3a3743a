//! Loading safetensors files onto a device.

use std::collections::HashMap;
use std::fs::{self, File};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use roctane::{Binary, DType, Device, Error, LoadOptions, Result, Tensor, WeightFile, bf16, f16};
use tempfile::NamedTempFile;

use crate::support::{self, KIB, MIB, Seeded, f32_bytes, unpadded_file};

/// A file of byte tensors named by their positions.
struct Sample {
    file: NamedTempFile,
    tensors: Vec<Vec<u8>>,
}

impl Sample {
    fn new(sizes: &[usize]) -> Self {
        let mut seeded = Seeded::new(1);
        let tensors: Vec<_> = sizes.iter().map(|&size| seeded.bytes(size)).collect();
        let names: Vec<_> = (0..sizes.len()).map(|index| index.to_string()).collect();
        let stored: Vec<_> = (0..sizes.len()).map(|i| (&*names[i], "U8", &sizes[i..=i], &*tensors[i])).collect();
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, unpadded_file(&stored)).unwrap();
        Self { file, tensors }
    }

    fn open(&self) -> WeightFile {
        WeightFile::open(&self.file).unwrap()
    }

    #[track_caller]
    fn assert_is(&self, loaded: &HashMap<String, Tensor>) {
        assert_eq!(loaded.len(), self.tensors.len());
        for (index, bytes) in self.tensors.iter().enumerate() {
            assert!(loaded[&index.to_string()].to_vec::<u8>().unwrap() == *bytes, "tensor {index}");
        }
    }
}

fn load_all(device: &Device, file: &WeightFile) -> Result<HashMap<String, Tensor>> {
    device.load_weights(file, file.names(), LoadOptions::new())
}

/// A driver that is given a writable private mapping has been seen to copy from it at 2 MB/s.
#[test]
fn a_path_and_a_callers_mappings_load_exactly_through_bounded_pinned_memory() {
    let sample = Sample::new(&[0, 4 * KIB, MIB + 4, 32 * MIB]);
    // SAFETY: nothing else has the file.
    let (private, shared) = unsafe {
        (MmapOptions::new().map_copy(sample.file.as_file()).unwrap(), Mmap::map(sample.file.as_file()).unwrap())
    };
    let shared = Arc::new(shared);
    let sources = [
        sample.open(),
        WeightFile::from_memory("rw-p", private).unwrap(),
        WeightFile::from_shared("r--s", shared.clone()).unwrap(),
    ];
    // The simulator refuses any copy from memory that is not pinned.
    let machine = support::machine(&["gfx1100"]);
    for options in [support::options(), support::options_on(&machine, 0)] {
        let device = Device::open(options.pinned_budget(6 * MIB).transfer_threads(8)).unwrap();
        sources.iter().for_each(|file| sample.assert_is(&load_all(&device, file).unwrap()));
        assert!(device.memory().pinned <= 6 * MIB);
    }
    assert!(machine.counts().pinned_memory.peak <= 6 * MIB);
    support::assert_clean(&machine);
    drop(sources);
    assert_eq!(Arc::strong_count(&shared), 1);
}

#[test]
fn small_tensors_share_copies_and_allocations_converted_or_not() {
    let (values, names): (Vec<_>, Vec<_>) = (0..500u16).map(|i| (f32_bytes(&[i.into(); 250]), i.to_string())).unzip();
    let stored: Vec<_> =
        names.iter().zip(&values).map(|(name, bytes)| (&**name, "F32", &[250][..], &**bytes)).collect();
    let (file, machine) =
        (WeightFile::from_memory("many", unpadded_file(&stored)).unwrap(), support::machine(&["gfx1100"]));
    let device = support::device_on(&machine);
    let cost = |options| {
        let before = machine.counts();
        let loaded = device.load_weights(&file, file.names(), options).unwrap();
        let after = machine.counts();
        (after.uploads.count - before.uploads.count, after.calls_to("hipMalloc") - before.calls_to("hipMalloc"), loaded)
    };
    let (copies, allocations, loaded) = cost(LoadOptions::new());
    assert_eq!((copies, allocations), (2, 2));
    let (copies, allocations, converted) = cost(LoadOptions::new().dtype(DType::F16));
    assert_eq!((copies, allocations), (2, 2 + 1));
    for (index, name) in names.iter().enumerate() {
        assert_eq!(loaded[name].to_vec::<f32>().unwrap(), [index as f32; 250]);
        assert_eq!(converted[name].to_vec::<f16>().unwrap(), [f16::from_f32(index as f32); 250]);
    }
}

/// Files whose f32 data starts at an odd offset are common, and some loaders refuse them.
#[test]
fn a_misaligned_file_gives_exact_values_that_kernels_can_read() {
    let (halves, floats) = ([1.5, -2.25, 65504.0].map(f16::from_f32), Seeded::new(2).values(64));
    let half_bytes: Vec<_> = halves.iter().flat_map(|half| half.to_le_bytes()).collect();
    let bytes = unpadded_file(&[
        ("bytes", "U8", &[3], &[7, 8, 9]),
        ("halves", "F16", &[3], &half_bytes),
        ("floats", "F32", &[4, 16], &f32_bytes(&floats)),
        ("index", "I64", &[1], &(-100_001i64).to_le_bytes()),
        ("scalar", "F32", &[], &f32_bytes(&[0.5])),
    ]);
    let (device, file) = (support::device(), WeightFile::from_memory("odd", bytes).unwrap());
    let loaded = load_all(&device, &file).unwrap();
    assert_eq!(loaded["bytes"].to_vec::<u8>().unwrap(), [7, 8, 9]);
    assert_eq!(loaded["halves"].to_vec::<f16>().unwrap(), halves);
    let product = device.binary(Binary::Mul, &loaded["floats"], &loaded["scalar"]).unwrap();
    assert_eq!(product.shape(), [4, 16]);
    assert!(product.to_vec::<f32>().unwrap().into_iter().eq(floats.iter().map(|value| value * 0.5)));

    let converted = device.load_weights(&file, file.names(), LoadOptions::new().dtype(DType::BF16)).unwrap();
    assert_eq!(converted["index"].to_vec::<i64>().unwrap(), [-100_001]);
    assert!(converted["floats"].to_vec::<bf16>().unwrap().into_iter().eq(floats.into_iter().map(bf16::from_f32)));
    assert_eq!(converted["halves"].to_vec::<bf16>().unwrap(), halves.map(|half| bf16::from_f32(half.into())));
}

#[test]
fn only_the_tensors_asked_for_are_read_and_a_bad_name_stops_the_load_before_it_starts() {
    let large = vec![0; MIB];
    let bytes = unpadded_file(&[("large", "U8", &[MIB], &large), ("odd", "F4", &[2], &[0]), ("one", "U8", &[1], &[5])]);
    let (file, machine) = (WeightFile::from_memory("mixed", bytes).unwrap(), support::machine(&["gfx1100"]));
    let device = support::device_on(&machine);
    let before = machine.counts();
    let load = |names: [&str; 2]| device.load_weights(&file, names, LoadOptions::new());
    assert!(matches!(load(["large", "absent"]), Err(Error::MissingTensor { name, .. }) if name == "absent"));
    assert!(load(["large", "odd"]).unwrap_err().to_string().contains("`odd` as F4"));
    assert_eq!(machine.counts(), before);
    let loaded = load(["one", "one"]).unwrap();
    assert_eq!((loaded.len(), machine.counts().uploads.bytes - before.uploads.bytes), (1, 256));
    assert_eq!(loaded["one"].to_vec::<u8>().unwrap(), [5]);
}

#[test]
fn progress_rises_to_the_total_on_the_calling_thread() {
    let sample = Sample::new(&[3 * MIB + 1, 5, 2 * MIB]);
    let (file, caller, mut seen) = (sample.open(), std::thread::current().id(), Vec::new());
    let device = Device::open(support::options().transfer_threads(1)).unwrap();
    let options = LoadOptions::new().progress(|progress| {
        assert_eq!((std::thread::current().id(), progress.total), (caller, 5 * MIB + 6));
        seen.push(progress.done);
    });
    sample.assert_is(&device.load_weights(&file, file.names(), options).unwrap());
    assert!(seen.len() > 5 && seen.is_sorted() && seen.last() == Some(&(5 * MIB + 6)), "{seen:?}");
}

#[test]
fn a_file_that_shrinks_before_or_during_a_load_is_an_error_and_nothing_is_kept() {
    let device = Device::open(support::options().transfer_threads(1)).unwrap();
    let threaded = Device::open(support::options().transfer_threads(4)).unwrap();
    let sample = Sample::new(&[8 * MIB, 8 * MIB]);
    let file = sample.open();
    let shrink = |_| File::options().write(true).open(&sample.file).unwrap().set_len(9 << 20).unwrap();
    let during = device.load_weights(&file, file.names(), LoadOptions::new().progress(shrink));
    for (device, result) in [(&device, during), (&threaded, load_all(&threaded, &file))] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains("shrank") && message.contains(sample.file.path().to_str().unwrap()), "{message}");
        assert_eq!(device.memory().weights, 0);
        let other = Sample::new(&[8 * MIB]);
        other.assert_is(&load_all(device, &other.open()).unwrap());
    }
}

#[test]
fn a_file_that_is_overwritten_before_or_during_a_load_is_an_error_but_one_that_is_moved_is_not() {
    let device = Device::open(support::options().transfer_threads(1).transfer_chunk(MIB)).unwrap();
    let sample = Sample::new(&[2 * MIB, 2 * MIB]);
    sample.file.as_file().set_modified(std::time::UNIX_EPOCH).unwrap();
    let file = sample.open();
    let overwrite = |_| std::io::Write::write_all(&mut sample.file.as_file(), &[0; 4 * KIB]).unwrap();
    let during = device.load_weights(&file, file.names(), LoadOptions::new().progress(overwrite));
    for error in [during.unwrap_err(), load_all(&device, &file).unwrap_err(), file.read("1").unwrap_err()] {
        assert!(matches!(error, Error::InvalidFile { .. }) && error.to_string().contains("has changed"), "{error}");
    }

    let (sample, folder) = (Sample::new(&[KIB]), tempfile::tempdir().unwrap());
    let file = sample.open();
    fs::rename(&sample.file, folder.path().join("moved")).unwrap();
    sample.assert_is(&load_all(&device, &file).unwrap());
    drop(folder);
    sample.assert_is(&load_all(&device, &file).unwrap());
}

#[test]
fn weights_count_apart_from_the_budget_and_go_back_to_the_driver_when_dropped() {
    let sample = Sample::new(&[2 * MIB, MIB]);
    let device = Device::open(support::options().memory_budget(KIB)).unwrap();
    let mut loaded = load_all(&device, &sample.open()).unwrap();
    assert_eq!((device.memory().weights, device.memory().peak), (3 * MIB, 0));
    loaded.remove("0");
    assert_eq!(device.memory().weights, MIB);
}

#[test]
fn weights_too_large_for_the_device_are_refused_unless_they_may_spill() {
    let (sample, machine) = (Sample::new(&[3 * MIB, 3 * MIB]), support::machine(&["gfx1100,memory=5MiB"]));
    let open = |name: &str| Device::open(support::options_on(&machine, 0).allocator(name.parse().unwrap())).unwrap();
    let error = load_all(&open("caching"), &sample.open()).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { needed, available, .. } if needed == 3 * MIB && available <= 2 * MIB));
    support::assert_clean(&machine);
    let device = open("spill");
    let loaded = load_all(&device, &sample.open()).unwrap();
    sample.assert_is(&loaded);
    assert_eq!(device.memory().spilled, 3 * MIB);
}
