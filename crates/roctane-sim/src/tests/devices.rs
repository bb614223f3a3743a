use super::*;

fn two_devices(peer_access: bool) -> Rig {
    Rig::on(Machine::builder().device(spec("gfx1100")).device(spec("gfx1100")).peer_access(peer_access).build())
}

#[test]
fn a_machine_with_no_devices_says_so() {
    let (rig, mut count) = (Rig::on(Machine::new([])), 7);
    assert_eq!(status!(rig.hipInit(0)), hipErrorNoDevice);
    assert_eq!((status!(rig.hipGetDeviceCount(&mut count)), count), (hipErrorNoDevice, 0));
    assert_eq!(rig.hip.error_name(hipErrorNoDevice), "hipErrorNoDevice");
}

#[test]
fn properties_follow_the_description() {
    let rig = Rig::on(Machine::new([
        spec("gfx1036"),
        spec("gfx90a:sramecc+:xnack+,memory=1G"),
        spec("gfx77777").wave64(true),
    ]));
    let seen = [0, 1, 2].map(|device| {
        let p: hipDeviceProp_tR0600 = get!(rig.hipGetDevicePropertiesR0600(device));
        let wave: i32 = get!(rig.hipDeviceGetAttribute(hipDeviceAttributeWarpSize, device));
        assert_eq!(wave, p.warpSize);
        format!("{} {} {} {}", p.gcn_arch_name(), p.warpSize, p.integrated, p.totalGlobalMem >> 30)
    });
    assert_eq!(seen, ["gfx1036 32 1 8", "gfx90a:sramecc+:xnack+ 64 0 1", "gfx77777 64 0 8"]);
    assert_eq!(status!(rig.hipSetDevice(3)), hipErrorInvalidDevice);
}

#[test]
fn the_current_device_and_the_last_error_belong_to_one_thread_of_one_machine() {
    let (rig, other) = (two_devices(false), two_devices(false));
    ok!(rig.hipSetDevice(1));
    assert_eq!(status!(rig.hipSetDevice(9)), hipErrorInvalidDevice);
    let seen = |rig: &Rig| -> (i32, _) { (get!(rig.hipGetDevice()), status!(rig.hipGetLastError())) };
    assert_eq!(std::thread::scope(|scope| scope.spawn(|| seen(&rig)).join().unwrap()), (0, hipSuccess));
    assert_eq!(seen(&other), (0, hipSuccess));
    assert_eq!(rig.machine.counts().pending_errors, [hipErrorInvalidDevice]);
    assert_eq!([seen(&rig), seen(&rig)], [(1, hipErrorInvalidDevice), (1, hipSuccess)]);
}

#[test]
fn an_object_is_refused_while_another_device_is_current() {
    let rig = two_devices(false);
    let (memory, stream) = (get!(rig.hipMalloc(8)), get!(rig.hipStreamCreateWithFlags(1)));
    let (event, kernel) = (get!(rig.hipEventCreateWithFlags(0)), rig.kernel(EMPTY, "empty"));
    ok!(rig.hipSetDevice(1));
    rig.assert_caught(status!(rig.hipFree(memory)), "memory belongs to device 0, but the current device is 1");
    rig.assert_caught(status!(rig.hipStreamSynchronize(stream)), "stream belongs to device 0");
    rig.assert_caught(status!(rig.hipEventRecord(event, null_mut())), "event belongs to device 0");
    rig.assert_caught(rig.launch(kernel, [1; 3], 1, 0usize), "module belongs to device 0");
    rig.assert_caught(status!(rig.hipMemsetAsync(memory, 0, 8, null_mut())), "no peer access");
    rig.assert_caught(rig.launch(rig.kernel(EMPTY, "empty"), [1; 3], 1, memory), "argument of kernel empty");
    rig.assert_caught(status!(rig.hipDeviceEnablePeerAccess(0, 0)), "can't have peer access");
}

#[test]
fn peer_access_opens_another_devices_memory_and_a_peer_copy_needs_none() {
    let rig = two_devices(true);
    let first = get!(rig.hipMalloc(8));
    write(first, &[42u64]);
    ok!(rig.hipSetDevice(1));
    let second = get!(rig.hipMalloc(8));
    ok!(rig.hipMemcpyPeerAsync(second, 1, first, 0, 8, null_mut()));
    rig.assert_caught(status!(rig.hipMemcpyPeerAsync(second, 0, first, 1, 8, null_mut())), "no peer access");
    ok!(rig.hipDeviceEnablePeerAccess(0, 0));
    assert_eq!(status!(rig.hipDeviceEnablePeerAccess(0, 0)), hipErrorPeerAccessAlreadyEnabled);
    ok!(rig.hipMemsetAsync(first, 0, 8, null_mut()));
    ok!(rig.hipDeviceSynchronize());
    assert_eq!([read::<u64>(first, 1), read(second, 1)], [[0], [42]]);
    assert_eq!(rig.machine.counts().peer_copies.bytes, 8);
}

#[test]
fn freeing_what_another_device_has_yet_to_read_is_caught() {
    let rig = two_devices(false);
    let first = get!(rig.hipMalloc(8));
    ok!(rig.hipSetDevice(1));
    let second = get!(rig.hipMalloc(8));
    ok!(rig.hipMemcpyPeerAsync(second, 1, first, 0, 8, null_mut()));
    ok!(rig.hipSetDevice(0));
    ok!(rig.hipFree(first));
    ok!(rig.hipSetDevice(1));
    rig.assert_caught(status!(rig.hipDeviceSynchronize()), "freed while another device had work queued");
}

#[test]
fn the_nth_call_fails_once_and_a_failed_release_still_releases() {
    let (rig, mut pointer) = (Rig::new("gfx1100"), null_mut());
    rig.machine.fail_call(2);
    assert_eq!([(); 3].map(|()| status!(rig.hipInit(0))), [hipSuccess, hipErrorUnknown, hipSuccess]);
    rig.machine.fail_call_to("hipMalloc", 1);
    rig.machine.fail_call_to("hipFree", 1);
    rig.machine.fail_call_to("hipFree", 5);
    ok!(rig.hipInit(0));
    assert_eq!([(); 2].map(|()| status!(rig.hipMalloc(&mut pointer, 8))), [hipErrorOutOfMemory, hipSuccess]);
    assert_eq!(rig.machine.counts().leaks(), ["8 bytes of device memory"]);
    assert_eq!(status!(rig.hipFree(pointer)), hipErrorUnknown);
    let counts = rig.machine.counts();
    assert_eq!((counts.leaks(), counts.total_calls(), counts.misuses), (vec![], 7, vec![]));
    assert_eq!(rig.machine.cancel_failures(), 1);
}

#[test]
fn a_faulted_device_stays_lost_but_can_be_cleaned_up_and_spares_the_others() {
    let (rig, mut pointer) = (two_devices(false), null_mut());
    let (memory, stream) = (get!(rig.hipMalloc(8)), get!(rig.hipStreamCreateWithFlags(1)));
    ok!(rig.hipMemsetAsync(memory, 0, 8, stream));
    rig.machine.fault_device(0);
    assert_eq!(status!(rig.hipStreamSynchronize(stream)), hipErrorIllegalAddress);
    assert_eq!(read::<u8>(memory, 1), [0xff]);
    assert_eq!(status!(rig.hipMalloc(&mut pointer, 8)), hipErrorIllegalAddress);
    assert_eq!([status!(rig.hipFree(memory)), status!(rig.hipStreamDestroy(stream))], [hipErrorIllegalAddress; 2]);
    assert!(rig.machine.counts().leaks().is_empty());
    ok!(rig.hipSetDevice(1));
    ok!(rig.hipMalloc(&mut pointer, 8));
}

#[test]
fn stale_handles_and_null_results_are_errors_and_not_crashes() {
    let rig = Rig::new("gfx1100");
    let (stream, event, module) =
        (get!(rig.hipStreamCreateWithFlags(1)), get!(rig.hipEventCreateWithFlags(0)), rig.module(EMPTY));
    let kernel = get!(rig.hipModuleGetFunction(module, c"empty".as_ptr()));
    assert_eq!(rig.machine.counts().leaks(), ["1 streams", "1 events", "1 modules"]);
    assert_eq!(rig.launch(kernel, [1; 3], 1, 0usize), hipSuccess);
    rig.assert_caught(status!(rig.hipModuleUnload(module)), "still queued");
    ok!(rig.hipStreamDestroy(stream));
    ok!(rig.hipEventDestroy(event));
    rig.assert_caught(status!(rig.hipStreamQuery(stream)), "stream was destroyed");
    rig.assert_caught(status!(rig.hipEventQuery(event)), "event was destroyed");
    rig.assert_caught(rig.launch(kernel, [1; 3], 1, 0usize), "module was unloaded");
    rig.assert_caught(status!(rig.hipMalloc(null_mut(), 8)), "result is null");
    assert!(rig.hip.error_string(hipErrorInvalidValue).contains("hipMalloc: the pointer for the result is null"));
}
