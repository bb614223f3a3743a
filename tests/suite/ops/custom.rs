//! A user's own kernels.

use roctane::{DType, Device, Error, KernelArgs, KernelSource, Tensor};

use crate::support::device;

static MIXED: KernelSource = KernelSource::new(
    "mine.hip",
    r#"extern "C" __global__ void mine(unsigned char a, float* out, short b, double c, float d) {
         out[blockIdx.y] = a + b + c + d + blockIdx.y;
       }"#,
);
static NAMESAKE: KernelSource = KernelSource::new(
    "mine.hip",
    r#"extern "C" __global__ void mine(unsigned char, float* out, short, double, float) { out[blockIdx.y] = WAVE; }"#,
);
static BROKEN: KernelSource = KernelSource::new("broken.hip", "extern \"C\" __global__ void mine() { undeclared(); }");

fn run(device: &Device, source: &'static KernelSource, kernel: &'static str, out: &Tensor) -> Result<Vec<f32>, Error> {
    let args = KernelArgs::new().value(1u8).tensor(out).value(20i16).value(300f64).value(4000f32);
    // SAFETY: these are the parameters of each kernel that compiles, and `out` has an element for each workgroup.
    unsafe { device.launch_kernel(source, kernel, [1, 2, 1], 1, args) }?;
    out.to_vec()
}

#[test]
fn arguments_of_mixed_sizes_arrive_and_sources_may_share_a_name() {
    let device = device();
    let out = device.empty(&[2], DType::F32).unwrap();
    assert_eq!(run(&device, &MIXED, "mine", &out).unwrap(), [4321.0, 4322.0]);
    assert_eq!(run(&device, &NAMESAKE, "mine", &out).unwrap(), [device.chip().wave_size() as f32; 2]);
}

#[test]
fn a_broken_source_a_missing_kernel_and_a_foreign_tensor_are_errors_that_leave_the_device_usable() {
    let (device, other) = (device(), device());
    let out = device.empty(&[2], DType::F32).unwrap();
    let error = run(&device, &BROKEN, "mine", &out).unwrap_err().to_string();
    assert!(error.contains("broken.hip") && error.contains("undeclared"), "{error}");
    let error = run(&device, &MIXED, "absent", &out).unwrap_err().to_string();
    assert!(error.contains("mine.hip") && error.contains("absent"), "{error}");
    assert!(matches!(run(&other, &MIXED, "mine", &out), Err(Error::DeviceMismatch { .. })));
    run(&device, &MIXED, "mine", &out).unwrap();
}

#[test]
fn a_workgroup_past_the_kernels_bounds_is_refused_and_the_device_goes_on() {
    static BOUNDED: KernelSource =
        KernelSource::new("bounded.hip", r#"extern "C" __global__ void __launch_bounds__(64) idle(int) {}"#);
    let device = device();
    // SAFETY: the kernel takes one int, and touches no memory.
    let launch =
        |threads| unsafe { device.launch_kernel(&BOUNDED, "idle", [1; 3], threads, KernelArgs::new().value(0)) };
    assert!(matches!(launch(128), Err(Error::Driver { .. })));
    launch(64).and_then(|()| device.synchronize()).unwrap();
}
