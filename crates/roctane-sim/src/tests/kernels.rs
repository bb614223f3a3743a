use rstest::rstest;

use super::*;

const SOURCE: &str = r#"
#define KERNEL extern "C" __global__ void
struct Pair { short low; double high; };
KERNEL mixed(char a, double* out, Pair pair, const float b) { *out = a + pair.low + pair.high + b; }
KERNEL place(unsigned* out) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(out + block * blockDim.x * blockDim.y * blockDim.z + thread, 1 + thread);
}
KERNEL __launch_bounds__(2 * 32, 1) bounded(int* out) { out[threadIdx.x] = 0; }
KERNEL sum(float* out) {
  __shared__ alignas(16) float parts[32];
  float value = threadIdx.x;
  for (int mask = warpSize / 2; mask; mask /= 2) value += __shfl_xor(value, mask);
  if (threadIdx.x % warpSize == 0) parts[threadIdx.x / warpSize] = value;
  __syncthreads();
  if (threadIdx.x < blockDim.x / warpSize) atomicAdd(out, parts[threadIdx.x]);
}
KERNEL stale(float* out) {
  alignas(16) __shared__ float x[4];
  out[blockIdx.x] = x[1];
  __syncthreads();
  x[1] = 1;
}
KERNEL race(int* out, long writer) {
  __shared__ int x;
  if (threadIdx.x == 32 * writer) x = 1;
  if (threadIdx.x == 32 * (1 - writer)) out[blockIdx.x] = x;
}
KERNEL survivors(int* out) {
  __shared__ int x[128];
  const int t = threadIdx.x;
  if (t < 2 || t % 2 || t >= 64) return;
  x[t] = t;
  __syncthreads();
  out[t] = x[64 - t] + 100 * __shfl(t, 1) + 1000 * __shfl(t, 4) + 100000 * __builtin_amdgcn_readfirstlane(t);
}
KERNEL split(long at) {
  if (threadIdx.x < at) __syncthreads();
  else __syncthreads();
}
KERNEL lonely(long) {
  if (threadIdx.x < 3) __shfl(1, 0);
  __syncthreads();
}
KERNEL unaligned(float* out) {
  typedef float Wide __attribute__((vector_size(32)));
  *reinterpret_cast<Wide*>(out + 4) += 1.f;
}
"#;

#[test]
fn parameters_arrive_by_pointer_or_in_one_buffer_of_the_right_size() {
    #[repr(C)]
    struct Pair(i16, f64);
    #[repr(C)]
    struct Packed(i8, Pointer, Pair, f32);
    let rig = Rig::new("gfx1100");
    let (kernel, out) = (rig.kernel(SOURCE, "mixed"), rig.pinned(&[0f64]));
    let mut values = Packed(1, out, Pair(20, 300.0), 0.5);
    let mut each: [Pointer; 4] = [
        (&raw mut values.0).cast(),
        (&raw mut values.1).cast(),
        (&raw mut values.2).cast(),
        (&raw mut values.3).cast(),
    ];
    let (null, each) = (null_mut(), each.as_mut_ptr());
    ok!(rig.hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, null_mut(), each, null));
    write((&raw mut values.3).cast(), &[0.25f32]);
    ok!(rig.hipDeviceSynchronize());
    assert_eq!(read::<f64>(out, 1), [321.5]);

    let exact = unsafe { (&raw const values).cast::<std::mem::MaybeUninit<[u32; 9]>>().read() };
    assert_eq!((rig.run(kernel, 1, 1, exact), read::<f64>(out, 1)), (hipSuccess, vec![321.25]));
    rig.assert_caught(rig.launch(kernel, [1; 3], 1, out), "take 36 bytes, but 8 were passed");
    rig.assert_caught(
        status!(rig.hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, null_mut(), null, null)),
        "exactly one",
    );
}

#[test]
fn every_thread_of_a_three_dimensional_launch_runs_once() {
    let rig = Rig::new("gfx1100");
    let (kernel, mut out) = (rig.kernel(SOURCE, "place"), rig.pinned(&[0u32; 30 * 42]));
    ok!(rig.hipModuleLaunchKernel(kernel, 5, 3, 2, 7, 2, 3, 0, null_mut(), &mut (&raw mut out).cast(), null_mut()));
    ok!(rig.hipDeviceSynchronize());
    assert!(read::<u32>(out, 30 * 42).into_iter().eq((0..30).flat_map(|_| 1..=42)));
    assert_eq!(rig.machine.counts().kernel("place").launches, 1);
}

#[rstest]
fn shuffles_barriers_and_atomics_add_up_on_many_threads_at_once(#[values("gfx1030", "gfx906")] arch: &str) {
    let rig = Rig::new(arch);
    let sum = || {
        let out = rig.pinned(&[0f32]);
        assert_eq!(rig.run(rig.kernel(SOURCE, "sum"), 20, 1024, out), hipSuccess);
        assert_eq!(read::<f32>(out, 1), [20.0 * 1023.0 * 512.0]);
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(sum))));
}

#[test]
fn illegal_launches_are_refused() {
    let rig = Rig::new("gfx1100");
    let (place, bounded, out) = (rig.kernel(SOURCE, "place"), rig.kernel(SOURCE, "bounded"), rig.pinned(&[0u32; 64]));
    rig.assert_caught(rig.launch(place, [1, 0, 1], 1, out), "empty dimension");
    rig.assert_caught(rig.launch(place, [1; 3], 1025, out), "limit of 1024 threads");
    rig.assert_caught(rig.launch(place, [1, 65_536, 1], 1, out), "blocks");
    rig.assert_caught(rig.launch(place, [1 << 24, 1, 1], 256, out), "2^32 threads");
    rig.assert_caught(rig.launch(bounded, [1; 3], 65, out), "__launch_bounds__ of 64");
    assert_eq!(rig.run(bounded, 1, 64, out), hipSuccess);
    ok!(rig.hipHostFree(out));
    rig.assert_caught(rig.launch(bounded, [1; 3], 64, out), "points to freed memory");
}

#[test]
fn a_write_just_past_an_allocation_loses_the_device() {
    let rig = Rig::new("gfx1100");
    let out: Pointer = get!(rig.hipMalloc(63 * 4));
    rig.assert_caught(rig.run(rig.kernel(SOURCE, "bounded"), 1, 64, out), "bounded wrote just outside");
    assert_eq!(status!(rig.hipDeviceSynchronize()), hipErrorIllegalAddress);
}

#[test]
fn lds_is_poisoned_for_each_workgroup() {
    let rig = Rig::new("gfx1100");
    let out = rig.pinned(&[0f32; 50]);
    assert_eq!(rig.run(rig.kernel(SOURCE, "stale"), 50, 1, out), hipSuccess);
    assert!(read::<f32>(out, 50).iter().all(|value| value.is_nan()));
}

#[rstest]
fn a_missing_barrier_shows_whichever_wave_writes(#[values(0, 1)] writer: usize) {
    let rig = Rig::new("gfx1100");
    let out = rig.pinned(&[0; 2]);
    assert_eq!(rig.run(rig.kernel(SOURCE, "race"), 2, 64, [out.addr(), writer]), hipSuccess);
    assert!(read::<i32>(out, 2).contains(&-1));
}

#[test]
fn lanes_and_waves_that_have_exited_hold_up_nobody_and_read_as_zero() {
    let rig = Rig::new("gfx1100");
    let out = rig.pinned(&[0; 64]);
    assert_eq!(rig.run(rig.kernel(SOURCE, "survivors"), 100, 128, out), hipSuccess);
    let survivor = |t| 64 - t + if t < 32 { 204_000 } else { 3_236_000 };
    assert!(read::<i32>(out, 64).into_iter().eq((0..64).map(|t| if t < 2 || t % 2 == 1 { 0 } else { survivor(t) })));
}

#[rstest]
#[case("split", 5, "lanes of wave 0 diverged: some wait at the barrier on line 39, others at the barrier on line 40")]
#[case("split", 32, "waves diverged")]
#[case("lonely", 0, "some wait at the shuffle")]
fn divergence_is_an_error_and_not_a_hang(#[case] kernel: &str, #[case] at: i64, #[case] words: &str) {
    let rig = Rig::new("gfx1100");
    rig.assert_caught(rig.run(rig.kernel(SOURCE, kernel), 40, 64, at), words);
    assert_eq!(status!(rig.hipDeviceSynchronize()), hipErrorLaunchFailure);
}

#[test]
fn a_wide_vector_needs_no_more_alignment_than_on_a_gpu() {
    let rig = Rig::new("gfx1100");
    let out = rig.pinned(&[0f32; 12]);
    assert_eq!(rig.run(rig.kernel(SOURCE, "unaligned"), 1, 1, out), hipSuccess);
    assert_eq!(read::<f32>(out, 12)[3..], [0., 1., 1., 1., 1., 1., 1., 1., 1.]);
}
