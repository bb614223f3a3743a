use super::*;
use crate::MemoryReport;

#[test]
fn fresh_memory_is_aligned_and_full_of_nans() {
    let rig = Rig::new("gfx1100");
    let pointers: [Pointer; 3] =
        [get!(rig.hipMalloc(12)), get!(rig.hipHostMalloc(12, 0)), get!(rig.hipMallocManaged(12, 1))];
    for pointer in pointers {
        assert!(pointer.addr().is_multiple_of(256) && read::<f32>(pointer, 3).iter().all(|value| value.is_nan()));
    }
}

#[test]
fn limits_are_kept_to_the_byte_and_peaks_are_counted() {
    let rig = Rig::on(Machine::builder().device(spec("gfx1100,memory=1000")).pinned_limit(100).build());
    let (mut pointer, mut free, mut total) = (null_mut(), 0, 0);
    let most = get!(rig.hipMalloc(900));
    assert_eq!([101, usize::MAX].map(|bytes| status!(rig.hipMalloc(&mut pointer, bytes))), [hipErrorOutOfMemory; 2]);
    ok!(rig.hipMalloc(&mut pointer, 100));
    ok!(rig.hipFree(most));
    ok!(rig.hipMemGetInfo(&mut free, &mut total));
    assert_eq!([101, 100].map(|bytes| status!(rig.hipHostMalloc(&mut pointer, bytes, 0))), [hipErrorOutOfMemory, 0]);
    let counts = rig.machine.counts();
    assert_eq!((free, total, counts.device_memory.live, counts.device_memory.peak), (900, 1000, 100, 1000));
    assert!(counts.misuses.is_empty());
    rig.machine.reset_peaks();
    assert_eq!(rig.machine.counts().memory_by_device[0].peak, 100);
}

#[test]
fn managed_allocations_may_together_pass_the_devices_memory_but_none_alone() {
    let (rig, mut pointer) = (Rig::new("gfx90a,memory=1000"), null_mut());
    let statuses = [1000, 1000, 1001].map(|bytes| status!(rig.hipMallocManaged(&mut pointer, bytes, 1)));
    assert_eq!(statuses, [hipSuccess, hipSuccess, hipErrorOutOfMemory]);
}

#[test]
fn launches_on_memory_that_is_coherent_with_the_host_are_counted() {
    let rig = Rig::new("gfx1100");
    let kernel = rig.kernel(EMPTY, "empty");
    let is_uncached = |memory: Pointer| {
        let before = rig.machine.counts().kernel("empty").uncached_launches;
        assert_eq!(rig.run(kernel, 1, 1, memory), hipSuccess);
        rig.machine.counts().kernel("empty").uncached_launches > before
    };
    let managed = get!(rig.hipMallocManaged(8, 1));
    assert!(is_uncached(managed) && is_uncached(get!(rig.hipHostMalloc(8, 0))));
    ok!(rig.hipMemAdvise(managed, 8, hipMemAdviseSetCoarseGrain, 0));
    let cached = [managed, get!(rig.hipMalloc(8)), get!(rig.hipHostMalloc(8, hipHostMallocNonCoherent))];
    assert_eq!(cached.map(is_uncached), [false; 3]);
}

#[test]
fn arguments_that_hip_would_refuse_or_misread_are_caught() {
    let (rig, mut pointer) = (Rig::new("gfx1100"), null_mut());
    let (managed, kernel): (Pointer, _) = (get!(rig.hipMallocManaged(8, 1)), rig.kernel(EMPTY, "empty"));
    rig.assert_caught(status!(rig.hipInit(1)), "flags 0x1 are not valid");
    rig.assert_caught(status!(rig.hipStreamCreateWithFlags(&mut null_mut(), 2)), "flags 0x2 are not valid");
    rig.assert_caught(status!(rig.hipStreamDestroy(null_mut())), "null stream");
    rig.assert_caught(status!(rig.hipMallocManaged(&mut pointer, 0, 1)), "a size above 0");
    rig.assert_caught(status!(rig.hipMallocManaged(&mut pointer, 8, 0)), "hipMemAttachGlobal");
    let both = hipHostMallocCoherent | hipHostMallocNonCoherent;
    rig.assert_caught(status!(rig.hipHostMalloc(&mut pointer, 8, both)), "both coherent and non-coherent");
    rig.assert_caught(status!(rig.hipMemAdvise(managed, 8, 7, 0)), "7 is no advice");
    rig.assert_caught(status!(rig.hipMemAdvise(managed, 0, hipMemAdviseSetCoarseGrain, 0)), "range is empty");
    rig.assert_caught(status!(rig.hipDeviceGetAttribute(&mut 0, 9999, 0)), "not simulated");
    rig.assert_caught(status!(rig.hipModuleGetFunction(&mut null_mut(), rig.module(EMPTY), null())), "name is null");
    let launch = |lds, parameters, extra| {
        status!(rig.hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, lds, null_mut(), parameters, extra))
    };
    let mut nulls = [null_mut(); 5];
    rig.assert_caught(launch(4, null_mut(), null_mut()), "dynamic LDS");
    rig.assert_caught(launch(0, nulls.as_mut_ptr(), null_mut()), "a pointer to its arguments is null");
    rig.assert_caught(launch(0, null_mut(), nulls.as_mut_ptr()), "`extra` must be");
}

#[test]
fn a_device_can_mislead_about_its_memory() {
    let small = || spec("gfx1151,memory=1000");
    let reports = [MemoryReport::Total(10), MemoryReport::Fails].map(|report| small().memory_report(report));
    let rig = Rig::on(Machine::new(reports.into_iter().chain([small().overcommit()])));
    let (mut pointer, mut free, mut total) = (null_mut(), 1, 1);
    ok!(rig.hipMalloc(&mut pointer, 1000));
    ok!(rig.hipMemGetInfo(&mut free, &mut total));
    assert_eq!((free, total), (0, 10));
    ok!(rig.hipSetDevice(1));
    assert_ne!(status!(rig.hipMemGetInfo(&mut free, &mut total)), hipSuccess);
    ok!(rig.hipSetDevice(2));
    ok!(rig.hipMalloc(&mut pointer, 5000));
}

#[test]
fn a_copy_must_be_pinned_in_bounds_disjoint_and_in_the_direction_that_it_claims() {
    let rig = Rig::new("gfx1100");
    let (device, pinned, mut pageable): (Pointer, _, _) = (get!(rig.hipMalloc(64)), rig.pinned(&[0u8; 128]), [0u8; 64]);
    let pageable: Pointer = pageable.as_mut_ptr().cast();
    for (to, from, bytes, kind, words) in [
        (device, pageable, 64, hipMemcpyHostToDevice, "unpinned"),
        (pageable, device, 64, hipMemcpyDeviceToHost, "unpinned"),
        (device.wrapping_byte_add(1), pinned, 64, hipMemcpyHostToDevice, "64 bytes at offset 1, runs past the end"),
        (pinned, device, usize::MAX, hipMemcpyDeviceToHost, "runs past the end"),
        (device, device.wrapping_byte_add(8), 16, hipMemcpyDeviceToDevice, "overlap"),
        (device, pinned, 64, hipMemcpyDeviceToHost, "is no copy from Pinned to Device(0)"),
    ] {
        rig.assert_caught(status!(rig.hipMemcpyAsync(to, from, bytes, kind, null_mut())), words);
    }
    rig.assert_caught(status!(rig.hipMemsetAsync(device, 0, 65, null_mut())), "runs past the end");
    ok!(rig.hipMemcpyAsync(device, pinned, 64, hipMemcpyDefault, null_mut()));
    let counts = rig.machine.counts();
    assert_eq!((counts.uploads.count, counts.uploads.bytes, counts.downloads.count), (1, 64, 0));
}

#[test]
fn memory_is_freed_once_by_its_own_function_and_hints_take_managed_memory() {
    let rig = Rig::new("gfx90a,xnack=on");
    let (device, managed, pinned): (Pointer, Pointer, _) =
        (get!(rig.hipMalloc(8)), get!(rig.hipMallocManaged(8, 1)), rig.pinned(&[0u8; 8]));
    ok!(rig.hipMemAdvise(managed, 8, hipMemAdviseSetCoarseGrain, 0));
    ok!(rig.hipMemPrefetchAsync(managed, 8, hipCpuDeviceId, null_mut()));
    rig.assert_caught(status!(rig.hipMemPrefetchAsync(device, 8, 0, null_mut())), "takes Managed memory");
    rig.assert_caught(status!(rig.hipHostGetDevicePointer(&mut null_mut(), device, 0)), "takes Pinned memory");
    rig.assert_caught(status!(rig.hipFree(pinned)), "goes to hipHostFree");
    rig.assert_caught(status!(rig.hipFree(device.wrapping_byte_add(1))), "not the start");
    ok!(rig.hipFree(device));
    rig.assert_caught(status!(rig.hipFree(device)), "not the start of a live allocation");
    write(pinned, &[0u8; 9]);
    rig.assert_caught(status!(rig.hipHostFree(pinned)), "wrote outside these 8 bytes");
}
