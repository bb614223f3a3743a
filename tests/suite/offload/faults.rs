//! Every allocation, copy and event of an offloaded model fails in turn.

use roctane::Error;
use rstest::rstest;

use super::*;

/// Two of its seven layers stay beside the ring. Two are pinned, and the others are in their file or in plain memory.
#[rstest]
fn whichever_call_fails_the_result_is_right_or_an_error_and_the_device_stays_usable(
    #[values("hipMalloc", "hipHostMalloc", "hipMemcpyAsync", "hipEventRecord", "hipStreamWaitEvent")] call: &str,
) {
    let (file, expected) = (saved(0..3), resident(0..7));
    for nth in 1.. {
        let machine = support::machine(&["gfx1100,memory=448KiB"]);
        let options = offloading(&machine).pinned_weights(2 * LAYER).transfer_threads(1).transfer_chunk(128 * KIB);
        let graph = Graph::new(Device::open(options.fusion(false)).unwrap());
        let survived = |error: Error| {
            assert!(matches!(error, Error::Driver { .. } | Error::OutOfMemory { .. }), "{call} {nth}: {error}");
        };
        machine.fail_call_to(call, nth);
        let load = || Ok([loaded(&graph, &file, 0..3)?, uploaded(&graph, 3..7)?].concat());
        let layers = load().map_err(survived).unwrap_or_else(|()| load().unwrap());
        for _ in 0..2 {
            let result = pass(&graph, &layers).map_err(survived).unwrap_or_else(|()| pass(&graph, &layers).unwrap());
            assert_eq!(result, expected, "{call} {nth}");
        }
        let is_past_the_last = machine.cancel_failures() == 1;
        drop((layers, graph));
        support::assert_clean(&machine);
        if is_past_the_last {
            return assert!(nth > 3, "{call} was called {nth} times");
        }
    }
}

#[test]
fn a_lost_device_says_so_and_gives_everything_back() {
    let (machine, graph) = small_card();
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    pass(&graph, &layers).unwrap();
    machine.fault_device(0);
    assert!(matches!(pass(&graph, &layers), Err(Error::DeviceLost { .. })));
    drop((layers, graph));
    support::assert_clean(&machine);
}
