use rstest::rstest;

use super::*;

#[test]
fn a_staging_buffer_that_is_reused_too_early_corrupts_the_copy() {
    let rig = Rig::new("gfx1100");
    let (device, staging) = (get!(rig.hipMalloc(4)), rig.pinned(&[1u32]));
    ok!(rig.hipMemcpyAsync(device, staging, 4, hipMemcpyHostToDevice, null_mut()));
    write(staging, &[2u32]);
    ok!(rig.hipDeviceSynchronize());
    assert_eq!(read::<u32>(device, 1), [2]);
}

/// One stream fills a buffer and another reads it, in either order of submission, with or without an event between.
#[rstest]
fn two_streams_keep_their_order_only_through_an_event(
    #[values(false, true)] write_first: bool,
    #[values(false, true)] ordered: bool,
    #[values(false, true)] joined: bool,
) {
    let rig = Rig::new("gfx1100");
    let (shared, seen) = (rig.pinned(&[0u8]), rig.pinned(&[9u8]));
    let [first, second] = [(); 2].map(|()| get!(rig.hipStreamCreateWithFlags(hipStreamNonBlocking)));
    let event = get!(rig.hipEventCreateWithFlags(hipEventDisableTiming));
    let queue = |stream, writes| match writes {
        true => ok!(rig.hipMemsetAsync(shared, 1, 1, stream)),
        false => ok!(rig.hipMemcpyAsync(seen, shared, 1, hipMemcpyDefault, stream)),
    };
    queue(first, write_first);
    ok!(rig.hipEventRecord(event, first));
    if ordered {
        ok!(rig.hipStreamWaitEvent(second, event, 0));
    }
    queue(second, !write_first);
    if joined {
        ok!(rig.hipEventRecord(event, second));
        ok!(rig.hipStreamWaitEvent(first, event, 0));
        ok!(rig.hipStreamSynchronize(first));
    } else {
        ok!(rig.hipDeviceSynchronize());
    }
    assert_eq!(read::<u8>(seen, 1) == [u8::from(write_first)], ordered);
}

#[test]
fn waiting_for_an_event_runs_nothing_after_it_and_nothing_beside_it() {
    let rig = Rig::new("gfx1100");
    let bytes = rig.pinned(&[0u8; 3]);
    let (other, event) = (get!(rig.hipStreamCreateWithFlags(0)), get!(rig.hipEventCreateWithFlags(0)));
    ok!(rig.hipMemsetAsync(bytes.wrapping_byte_add(2), 1, 1, other));
    ok!(rig.hipMemsetAsync(bytes, 1, 1, null_mut()));
    ok!(rig.hipEventRecord(event, null_mut()));
    ok!(rig.hipMemsetAsync(bytes.wrapping_byte_add(1), 1, 1, null_mut()));
    ok!(rig.hipEventSynchronize(event));
    assert_eq!(read::<u8>(bytes, 3), [1, 0, 0]);
}

#[test]
fn polling_is_first_told_to_wait_and_then_makes_progress() {
    let rig = Rig::new("gfx1100");
    let (byte, mut elapsed) = (rig.pinned(&[0u8]), -1.0);
    let [start, stop, untimed] = [0, 0, hipEventDisableTiming].map(|flags| get!(rig.hipEventCreateWithFlags(flags)));
    ok!(rig.hipEventRecord(start, null_mut()));
    ok!(rig.hipMemsetAsync(byte, 1, 1, null_mut()));
    ok!(rig.hipEventRecord(stop, null_mut()));
    assert_eq!([status!(rig.hipEventQuery(stop)), status!(rig.hipStreamQuery(null_mut()))], [hipErrorNotReady; 2]);
    assert_eq!(status!(rig.hipEventElapsedTime(&mut elapsed, start, stop)), hipErrorNotReady);
    assert_eq!((read::<u8>(byte, 1), status!(rig.hipGetLastError())), (vec![0], hipSuccess));
    ok!(rig.hipEventQuery(stop));
    ok!(rig.hipEventElapsedTime(&mut elapsed, start, stop));
    assert!(read::<u8>(byte, 1) == [1] && elapsed >= 0.0);
    rig.assert_caught(status!(rig.hipEventElapsedTime(&mut elapsed, start, untimed)), "must have timing");
}
