//! A driver that fails, and a device that is lost.

use roctane::{Binary, DType, Device, Error, LoadOptions, Result, WeightFile, f16};
use rstest::rstest;

use crate::support::{self, KIB, Seeded, f32_bytes, unpadded_file};

/// Several chunks of 64 KiB as f32, and more than one as f16.
const COUNT: usize = 70_000;

/// A load with a conversion, small and large uploads, ops, and a large download.
struct Job {
    file: WeightFile,
    values: Vec<f32>,
    expected: Vec<f32>,
}

impl Job {
    fn new() -> Self {
        let values = Seeded::new(1).values(COUNT);
        let bias = f16::from_f32(0.5).to_le_bytes();
        let bytes = unpadded_file(&[("weight", "F32", &[COUNT], &f32_bytes(&values)), ("bias", "F16", &[1], &bias)]);
        let expected = values.iter().map(|value| (value + value + 0.5) * 4.0).collect();
        Self { file: WeightFile::from_memory("job", bytes).unwrap(), values, expected }
    }

    fn run(&self, device: &Device) -> Result<()> {
        let weights = device.load_weights(&self.file, self.file.names(), LoadOptions::new().dtype(DType::F32))?;
        let sum = device.binary(Binary::Add, &weights["weight"], &device.tensor_from_slice(&self.values, &[COUNT])?)?;
        let output = device.binary(
            Binary::Mul,
            &device.binary(Binary::Add, &sum, &weights["bias"])?,
            &device.tensor_from_slice(&[4f32], &[1])?,
        )?;
        assert!(output.to_vec::<f32>()? == self.expected, "the result is wrong, and no error says so");
        Ok(())
    }
}

/// On the second of two devices, so that binding it and putting the first back can fail too.
#[rstest]
#[case("gfx1100", "caching", 1, 1)]
#[case("gfx1100", "managed:force", 0, 2)]
#[case("gfx1100,memory=700KiB", "spill", 0, 1)]
fn whichever_driver_call_fails_the_result_is_right_or_an_error_and_nothing_leaks(
    #[case] spec: &str,
    #[case] allocator: &str,
    #[case] index: usize,
    #[case] threads: usize,
) {
    let job = Job::new();
    job.run(&support::sim("gfx1100")).unwrap();
    let mut errors = 0;
    for nth in 1.. {
        let machine = support::machine(&[spec, spec]);
        let options = support::options_on(&machine, index).allocator(allocator.parse().unwrap());
        machine.fail_call(nth);
        let outcome = Device::open(options.transfer_chunk(64 * KIB).transfer_threads(threads))
            .and_then(|device| job.run(&device).inspect_err(|_| job.run(&device).expect("one failure is survived")));
        if let Err(error) = &outcome {
            let expected = matches!(
                error,
                Error::Driver { .. }
                    | Error::NoGpu { .. }
                    | Error::OutOfMemory { .. }
                    | Error::OutOfPinnedMemory { .. }
            );
            assert!(expected, "call {nth}: {error}");
            errors += 1;
        }
        support::assert_clean(&machine);
        if machine.cancel_failures() == 1 {
            outcome.unwrap();
            return assert!(errors > 100 && errors < nth, "{errors} errors in {nth} calls");
        }
    }
}

#[test]
fn whichever_compiler_call_fails_the_next_attempt_compiles() {
    for call in ["hiprtcCreateProgram", "hiprtcCompileProgram", "hiprtcGetCodeSize", "hiprtcGetCode"] {
        let (machine, cache) = (support::machine(&["gfx1100"]), tempfile::tempdir().unwrap());
        let device = Device::open(support::options_on(&machine, 0).cache_dir(cache.path())).unwrap();
        machine.fail_call_to(call, 1);
        assert!(matches!(device.ones(&[2], DType::F32), Err(Error::Compile { .. })), "{call}");
        assert_eq!(device.ones(&[2], DType::F32).unwrap().to_vec::<f32>().unwrap(), [1.0; 2]);
        drop(device);
        support::assert_clean(&machine);
    }
}

#[test]
fn after_a_fault_every_call_says_that_the_device_is_lost_and_its_neighbour_goes_on() {
    let (job, machine) = (Job::new(), support::machine(&["gfx1100", "gfx1100"]));
    let [lost, sound] = [0, 1].map(|index| Device::open(support::options_on(&machine, index)).unwrap());
    job.run(&lost).unwrap();
    let [here, there] = [&lost, &sound].map(|device| device.tensor_from_slice(&[1f32], &[1]).unwrap());
    let strike = LoadOptions::new().progress(|_| machine.fault_device(0));
    let outcomes = [
        lost.load_weights(&job.file, job.file.names(), strike).map(drop),
        lost.synchronize(),
        lost.available().map(drop),
        lost.empty(&[1], DType::F32).map(drop),
        lost.zeros(&[0], DType::F32).map(drop),
        lost.tensor_from_slice(&[1f32], &[1]).map(drop),
        lost.binary(Binary::Add, &here, &here).map(drop),
        lost.copy(&here, &here),
        lost.measure_link(KIB).map(drop),
        here.to_vec::<f32>().map(drop),
        here.to_device(&sound).map(drop),
        there.to_device(&lost).map(drop),
        job.run(&lost),
    ];
    for (index, outcome) in outcomes.iter().enumerate() {
        let is_lost = matches!(outcome, Err(Error::DeviceLost { device, .. }) if device.starts_with("rocm:0"));
        assert!(is_lost, "call {index}: {outcome:?}");
    }
    job.run(&sound).unwrap();
    drop((here, there, lost, sound));
    support::assert_clean(&machine);
}
