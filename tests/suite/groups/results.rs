//! Each collective against a plain reference.

use roctane::{Binary, DType, Device, GroupId, Rank, Reduction};
use rstest::rstest;

use super::{PATIENT, devices, group, host, in_threads, on_all, upload};
use crate::support::{self, Seeded};

/// Each is -1, 0 or 1, so that sums and means of four are exact in every float type.
fn values(rank: usize, len: usize) -> Vec<f64> {
    Seeded::new(rank as u64 + 1).values(len).into_iter().map(|value| f64::from((1.49 * value).round())).collect()
}

fn reduced(size: usize, len: usize, reduction: Reduction) -> Vec<f64> {
    let (all, share) = ((0..size).map(|rank| values(rank, len)).collect::<Vec<_>>(), size as f64);
    let sum = |at: usize| all.iter().map(|own| own[at]).sum::<f64>();
    (0..len).map(|at| if reduction == Reduction::Mean { sum(at) / share } else { sum(at) }).collect()
}

fn check_every_collective(ranks: &[Rank], [rows, columns]: [usize; 2], dtype: DType) {
    let (size, len) = (ranks.len(), rows * columns);
    // It lies with its columns first, and is the result of a kernel that has not run.
    let own = |rank: &Rank| {
        let plain = upload(rank.device(), &values(rank.rank(), len), &[rows, columns], dtype);
        rank.device().contiguous(&plain.permute(&[1, 0]).unwrap()).unwrap().permute(&[1, 0]).unwrap()
    };
    let check = |results: Vec<roctane::Tensor>, expected: &dyn Fn(usize) -> Vec<f64>| {
        for (rank, result) in results.iter().enumerate().rev() {
            assert_eq!((host(result).unwrap(), result.dtype()), (expected(rank), dtype), "rank {rank}, {rows} rows");
            assert_eq!(result.shape()[1..], [columns]);
        }
    };
    for reduction in [Reduction::Sum, Reduction::Mean].into_iter().take(1 + usize::from(dtype.is_float())) {
        let whole = reduced(size, len, reduction);
        check(on_all(ranks, |rank| rank.all_reduce(&own(rank), reduction)), &|_| whole.clone());
        let part = |rank| whole.chunks((rows.div_ceil(size) * columns).max(1)).nth(rank).unwrap_or(&[]).to_vec();
        check(on_all(ranks, |rank| rank.reduce_scatter(&own(rank), reduction)), &part);
    }
    check(on_all(ranks, |rank| rank.all_gather(&own(rank))), &|_| (0..size).flat_map(|at| values(at, len)).collect());
    check(on_all(ranks, |rank| rank.broadcast(&own(rank), size - 1)), &|_| values(size - 1, len));
    if size > 1 {
        let sent: Vec<_> = ranks.iter().map(|rank| rank.send(&own(rank), (rank.rank() + 1) % size).unwrap()).collect();
        let before = |rank| (rank + size - 1) % size;
        let received = on_all(ranks, |rank| rank.receive(&[rows, columns], dtype, before(rank.rank())));
        drop(sent);
        check(received, &|rank| values(before(rank), len));
    }
}

#[rstest]
fn four_ranks_agree_with_the_reference_for_every_type_and_ragged_sizes(
    #[values(DType::F32, DType::F16, DType::BF16, DType::F64, DType::F8E4M3, DType::F8E5M2, DType::I16)] dtype: DType,
) {
    let (machine, ranks) = group(4, PATIENT);
    for shape in [[8, 2], [7, 3], [1, 1], [5, 41], [0, 3]] {
        check_every_collective(&ranks, shape, dtype);
    }
    drop(ranks);
    assert_eq!((machine.counts().calls_to("ncclCommDestroy"), machine.counts().calls_to("ncclCommAbort")), (4, 0));
    support::assert_clean(&machine);
}

#[test]
fn a_group_of_one_runs_on_the_device_under_test_by_both_ways_of_making_it() {
    let device = support::device();
    let id: GroupId = format!("{}\n", GroupId::new(&device).unwrap()).parse().unwrap();
    for ranks in [Rank::of_devices(std::slice::from_ref(&device)), Rank::join(&device, 0, 1, &id).map(|it| vec![it])] {
        for dtype in [DType::F32, DType::BF16, DType::F16, DType::F64, DType::F8E4M3, DType::I16] {
            check_every_collective(ranks.as_ref().unwrap(), [5, 41], dtype);
        }
    }
}

#[rstest]
fn a_thread_for_each_rank_chains_collectives_and_kernels(#[values(true, false)] joins: bool) {
    let machine = support::machine(&["gfx1100"; 3]);
    let devices = devices(&machine, 3, PATIENT);
    let id = GroupId::new(&devices[0]).unwrap();
    let ranks = match joins {
        true => in_threads(&devices, |rank, device| Rank::join(device, rank, 3, &id).unwrap()),
        false => Rank::of_devices(&devices).unwrap(),
    };
    let results = in_threads(&ranks, |at, rank| {
        let (device, mut x) = (rank.device(), upload(rank.device(), &[at as f64; 5], &[5], DType::F32));
        for _ in 0..4 {
            let sum = rank.all_reduce(&x, Reduction::Sum).unwrap().finish().unwrap();
            x = device.binary(Binary::Add, &sum, at as f64).unwrap();
        }
        let passed = match at {
            0 => rank.send(&x, 2),
            2 => rank.receive(&[5], DType::F32, 0),
            _ => return host(&x).unwrap(),
        };
        host(&passed.unwrap().finish().unwrap()).unwrap()
    });
    assert_eq!(results, [[120.0; 5], [121.0; 5], [120.0; 5]]);
    drop((ranks, devices));
    support::assert_clean(&machine);
}

#[test]
fn the_host_does_not_wait_and_an_operand_may_be_overwritten_at_once() {
    let (machine, ranks) = group(2, PATIENT);
    let operands: Vec<_> = ranks.iter().map(|rank| upload(rank.device(), &[1.0, 2.0], &[2], DType::F32)).collect();
    let step = || {
        on_all(&ranks, |rank| {
            let own = &operands[rank.rank()];
            let sum = rank.all_reduce(own, Reduction::Sum);
            rank.device().binary_into(Binary::Mul, own, 10, own).and(sum)
        })
    };
    step().iter().for_each(|sum| assert_eq!(host(sum).unwrap(), [2.0, 4.0]));
    let waits =
        || ["hipStreamSynchronize", "hipEventSynchronize", "hipFree"].map(|call| machine.counts().calls_to(call));
    let (before, sums) = (waits(), step());
    assert_eq!(waits(), before);
    sums.iter().for_each(|sum| assert_eq!(host(sum).unwrap(), [20.0, 40.0]));
}

#[test]
fn nor_does_it_wait_in_a_step_of_many_collectives() {
    let (machine, ranks) = group(2, PATIENT);
    let operands: Vec<_> = ranks.iter().map(|rank| upload(rank.device(), &[1.5], &[1], DType::F32)).collect();
    let before = machine.counts().downloads.bytes;
    let sum = |_| on_all(&ranks, |rank| rank.all_reduce(&operands[rank.rank()], Reduction::Sum));
    let sums: Vec<_> = (0..600).flat_map(sum).collect();
    assert_eq!(machine.counts().downloads.bytes, before);
    sums.iter().step_by(299).for_each(|sum| assert_eq!(host(sum).unwrap(), [3.0]));
}

#[test]
fn the_memory_of_a_collective_that_is_dropped_is_not_reused_before_it_has_run() {
    let (_, ranks) = group(2, PATIENT);
    let [first, second] = [0, 1].map(|at| upload(ranks[at].device(), &[3.0; 64], &[64], DType::F32));
    drop(ranks[0].all_reduce(&first, Reduction::Sum).unwrap());
    let sum = ranks[1].all_reduce(&second, Reduction::Sum).unwrap();
    let others: Vec<_> = (0..4).map(|_| ranks[0].device().binary(Binary::Add, &first, 4).unwrap()).collect();
    others.iter().for_each(|other| assert_eq!(host(other).unwrap(), [7.0; 64]));
    assert_eq!(host(&sum.finish().unwrap()).unwrap(), [6.0; 64]);
}

#[test]
fn a_count_in_the_name_gives_that_many_devices_of_one_machine() {
    let open = |index| Device::open(support::options().device(format!("sim:gfx1100,count=2,index={index}").parse()?));
    check_every_collective(&Rank::of_devices(&[open(1).unwrap(), open(0).unwrap()]).unwrap(), [3, 2], DType::F32);
    assert!(matches!(open(2), Err(roctane::Error::NoSuchDevice { .. })));
}
