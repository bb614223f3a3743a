//! Each failure has its error, nothing hangs, and the devices go on.

use std::fmt::Debug;
use std::time::Duration;

use roctane::{Binary, DType, Device, Error, GroupId, Rank, Reduction, Result, Tensor};
use roctane_sim::Machine;
use rstest::rstest;

use super::{PATIENT, devices, group, host, in_threads, on_all, upload};
use crate::support;

const SHORT: Duration = Duration::from_secs(2);

#[track_caller]
fn assert_says<T: Debug>(outcome: Result<T>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

fn ones(rank: &Rank) -> Tensor {
    upload(rank.device(), &[1.0; 3], &[3], DType::F32)
}

#[track_caller]
fn assert_sums(ranks: &[Rank]) {
    for sum in on_all(ranks, |rank| rank.all_reduce(&ones(rank), Reduction::Sum)) {
        assert_eq!(host(&sum).unwrap(), [ranks.len() as f64; 3]);
    }
}

/// Ranks that join one by one, as those of several processes do, and have connected.
fn joined(devices: &[Device]) -> Vec<Rank> {
    let id = GroupId::new(&devices[0]).unwrap();
    let own: Vec<_> = devices.iter().map(|device| upload(device, &[1.0; 3], &[3], DType::F32)).collect();
    own.iter().for_each(|own| drop(own.device().flip(own, &[0]).and_then(|flipped| host(&flipped))));
    in_threads(devices, |at, device| {
        let rank = Rank::join(device, at, devices.len(), &id).unwrap();
        host(&rank.all_reduce(&own[at], Reduction::Sum).unwrap().finish().unwrap()).map(|_| rank).unwrap()
    })
}

#[test]
fn a_missing_library_is_named() {
    let machine = Machine::builder().device("gfx1100".parse().unwrap()).without_rccl().build();
    let device = support::device_on(&machine);
    assert!(matches!(GroupId::new(&device), Err(Error::Group { .. })));
    assert_says(Rank::of_devices(&[device]), "RCCL was not found");
}

#[test]
fn a_gpu_named_twice_and_other_impossible_groups_are_refused() {
    let machine = support::machine(&["gfx1100"; 2]);
    let [first, again] = [(); 2].map(|()| support::device_on(&machine));
    let (both, id) = ([first.clone(), again], GroupId::new(&first).unwrap());
    assert_says(Rank::of_devices(&both), "named twice, as ranks 0 and 1");
    for outcome in in_threads(&both, |rank, device| Rank::join(device, rank, 2, &id)) {
        assert_says(outcome, "invalid usage");
    }
    assert_says(Rank::of_devices(&[]), "at least one device");
    assert_says(Rank::of_devices(&[first.clone(), support::sim("gfx1100")]), "different drivers");
    assert_says(Rank::join(&first, 2, 2, &id), "no rank 2 among 2");
    for text in ["", "12ab", &"g".repeat(256), &"é".repeat(128)] {
        assert_says(text.parse::<GroupId>(), "256 hexadecimal digits");
    }
    assert_sums(&Rank::of_devices(&devices(&machine, 2, PATIENT)).unwrap());
}

#[test]
fn ranks_that_disagree_are_all_told_and_their_group_goes_on() {
    let (machine, ranks) = group(3, PATIENT);
    let odd_ones = [
        (&[4][..], DType::F32, Reduction::Sum),
        (&[3], DType::F16, Reduction::Sum),
        (&[3], DType::F32, Reduction::Mean),
    ];
    for (shape, dtype, reduction) in odd_ones {
        let early = ranks[0].all_reduce(&ones(&ranks[0]), Reduction::Sum).unwrap();
        let odd = ranks[1].all_reduce(&ranks[1].device().zeros(shape, dtype).unwrap(), reduction);
        let words = format!("[3] in f32, and rank 1 for AllReduce({reduction:?}) of {shape:?} in {dtype}");
        assert_says(odd, &words);
        assert_says(early.finish(), &words);
        assert_says(ranks[2].all_reduce(&ones(&ranks[2]), Reduction::Sum), &words);
        assert_sums(&ranks);
    }
    let sent = ranks[0].send(&ones(&ranks[0]), 1).unwrap();
    assert_says(ranks[1].receive(&[2], DType::F32, 0), "ranks disagree");
    assert_says(sent.finish(), "ranks disagree");
    drop(ranks);
    support::assert_clean(&machine);
}

#[test]
fn a_call_that_is_refused_still_takes_its_turn() {
    let (_, ranks) = group(2, PATIENT);
    assert!(matches!(ranks[0].all_gather(&ones(&ranks[1])), Err(Error::DeviceMismatch { .. })));
    assert_says(ranks[1].all_gather(&ones(&ranks[1])), "the call of rank 0 failed");
    for rank in &ranks {
        assert_says(rank.broadcast(&ones(rank), 2), "no rank 2 among 2");
        assert_says(rank.send(&ones(rank), rank.rank()), "its own peer");
        let whole = rank.device().zeros(&[], DType::I32).unwrap();
        assert_says(rank.all_reduce(&whole, Reduction::Mean), "a mean takes floats");
        assert_says(rank.all_gather(&whole), "no axis");
    }
    assert_sums(&ranks);
}

#[test]
fn a_peer_that_never_joins_or_never_calls_ends_the_wait() {
    let machine = support::machine(&["gfx1100"; 2]);
    let hasty = devices(&machine, 2, SHORT);
    assert_says(
        Rank::join(&hasty[0], 0, 2, &GroupId::new(&hasty[0]).unwrap()),
        "not all of the 2 ranks joined within 2s",
    );
    let ranks = Rank::of_devices(&hasty).unwrap();
    assert_says(ranks[0].all_gather(&ones(&ranks[0])).unwrap().finish(), "did not make its call within 2s");
    assert_says(ranks[1].all_gather(&ones(&ranks[1])), "did not make its call");
    assert_sums(&Rank::of_devices(&hasty).unwrap());
    drop((ranks, hasty));
    support::assert_clean(&machine);
}

#[rstest]
#[case::silently(false, "did not end within 2s")]
#[case::with_a_reset(true, "remote process exited")]
fn a_peer_that_dies_fails_what_depends_on_it_and_nothing_else(#[case] resets: bool, #[case] words: &str) {
    let machine = support::machine(&["gfx1100"; 2]);
    let ranks = joined(&devices(&machine, 2, if resets { PATIENT } else { SHORT }));
    let (device, own) = (ranks[0].device(), ones(&ranks[0]));
    let sum = ranks[0].all_reduce(&own, Reduction::Sum).unwrap().finish().unwrap();
    let [doubled, apart] = [&sum, &own].map(|x| device.binary(Binary::Mul, x, 2).unwrap());
    if resets {
        machine.fault_device(1);
    }
    for _ in 0..2 {
        assert_says(host(&doubled), words);
    }
    assert_says(ranks[0].all_gather(&own), words);
    assert_eq!(host(&apart).unwrap(), [2.0; 3]);
    device.synchronize().unwrap();
    assert_sums(&Rank::of_devices(std::slice::from_ref(device)).unwrap());
    assert_eq!(machine.counts().misuses, [""; 0]);
}

#[test]
fn ranks_that_joined_apart_in_one_process_are_compared_too() {
    let ranks = joined(&devices(&support::machine(&["gfx1100"; 2]), 2, SHORT));
    let early = ranks[0].all_reduce(&ones(&ranks[0]), Reduction::Sum).unwrap().finish().unwrap();
    assert_says(ranks[1].all_gather(&ones(&ranks[1])), "ranks disagree");
    assert_says(host(&early), "its call differs");
}

#[rstest]
fn a_failed_call_of_the_library_ends_the_group_and_leaks_nothing(
    #[values("ncclGetUniqueId", "ncclCommInitRankConfig", "ncclGroupEnd", "ncclAllReduce", "ncclCommGetAsyncError")]
    call: &str,
    #[values(1, 2)] nth: u64,
) {
    let machine = support::machine(&["gfx1100"; 2]);
    let devices = devices(&machine, 2, PATIENT);
    let run = || {
        let ranks = Rank::of_devices(&devices)?;
        let begun: Vec<_> = ranks.iter().map(|rank| rank.all_reduce(&ones(rank), Reduction::Sum)).collect();
        begun.into_iter().map(|sum| host(&sum?.finish()?)).collect::<Result<Vec<_>>>()
    };
    machine.fail_call_to(call, nth);
    assert_says(run().and_then(|_| run()), &format!("RCCL's {call} says"));
    assert_eq!(run().unwrap(), [[2.0; 3]; 2]);
    drop(devices);
    support::assert_clean(&machine);
}
