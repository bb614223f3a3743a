//! Seeded sequences of allocations under each strategy, checked against the simulator's own account.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use roctane_sim::Machine;

use super::*;
use crate::context::Buffer;
use crate::size::{KIB, MIB};
use crate::{Device, DeviceOptions};

/// Less than the largest budget, so that both the driver and the budget get to refuse.
const DEVICE: &str = "gfx90a,xnack=on,memory=3MiB";

#[derive(Debug, Clone)]
enum Step {
    Allocate(usize),
    AllocateAllThatIsAvailable,
    Free(prop::sample::Index),
    ReleaseCache,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let size = prop_oneof![3 => 1..600usize, 3 => 1..70 * KIB, 2 => 1..MIB];
    let step = prop_oneof![
        24 => size.prop_map(Step::Allocate),
        16 => any::<prop::sample::Index>().prop_map(Step::Free),
        1 => Just(Step::AllocateAllThatIsAvailable),
        1 => Just(Step::ReleaseCache),
    ];
    prop::collection::vec(step, 1..120)
}

fn play(kind: AllocatorKind, budget: Option<usize>, steps: Vec<Step>) {
    let machine = Machine::new([DEVICE.parse().unwrap()]);
    let options = DeviceOptions::new().machine(&machine).allocator(kind).transfer_chunk(64 * KIB);
    let device = match Device::open(budget.into_iter().fold(options, DeviceOptions::memory_budget)) {
        Err(error) if kind == AllocatorKind::Arena && budget > Some(3 * MIB) => {
            return assert!(error.is_out_of_memory());
        }
        opened => opened.unwrap(),
    };
    let fits_device = budget.is_some_and(|budget| budget <= 3 * MIB);
    let mut live: Vec<Arc<Buffer>> = Vec::new();
    for step in steps {
        match step {
            Step::Allocate(bytes) => match device.alloc(bytes) {
                Ok(buffer) => live.push(buffer),
                Err(Error::OutOfMemory { needed, available, .. }) => assert!(needed >= bytes && available < needed),
                Err(other) => panic!("{other}"),
            },
            Step::AllocateAllThatIsAvailable if fits_device || budget.is_none() => {
                let bytes = device.available().unwrap().bytes;
                live.extend((bytes > 0).then(|| device.alloc(bytes).unwrap()));
            }
            Step::Free(index) if !live.is_empty() => drop(live.swap_remove(index.index(live.len()))),
            Step::ReleaseCache => device.release_cache(),
            Step::AllocateAllThatIsAvailable | Step::Free(_) => {}
        }
        live.sort_by_key(|buffer| buffer.address());
        assert!(live.iter().all(|buffer| buffer.address() > 0 && buffer.address().is_multiple_of(ALIGNMENT as u64)));
        assert!(live.windows(2).all(|pair| pair[0].address() + pair[0].len() as u64 <= pair[1].address()));

        let (stats, counts) = (device.memory(), machine.counts());
        assert_eq!(stats.in_use, live.iter().map(|buffer| buffer.len().next_multiple_of(ALIGNMENT)).sum::<usize>());
        assert_eq!(stats.spilled, counts.pinned_memory.live - stats.pinned);
        assert_eq!(stats.reserved, counts.device_memory.live + counts.managed_memory.live + stats.spilled);
        assert!(stats.in_use <= stats.reserved && stats.reserved <= stats.peak, "{stats:?}");
        assert!(stats.peak <= budget.unwrap_or(usize::MAX), "{stats:?}");
        assert!(stats.spilled == 0 || kind == AllocatorKind::Spill);
    }
    drop((live, device));
    let counts = machine.counts();
    assert_eq!((counts.leaks(), counts.misuses, counts.pending_errors), (vec![], vec![], vec![]));
}

#[test]
fn no_strategy_overlaps_misaligns_miscounts_or_passes_its_budget() {
    use AllocatorKind::*;

    for kind in [Caching, Direct, Arena, Managed, Spill, Offload] {
        let config = Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let budgets = prop::option::weighted(0.7, prop_oneof![0..100 * KIB, 0..5 * MIB]);
        let outcome = TestRunner::new(config).run(&(budgets, steps()), |(budget, steps)| {
            play(kind, budget, steps);
            Ok(())
        });
        outcome.unwrap_or_else(|error| panic!("{kind}: {error}"));
    }
}
