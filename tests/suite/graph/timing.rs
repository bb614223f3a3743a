//! When work starts, what it holds meanwhile, and when its errors come.

use roctane::lazy::{Graph, Pointwise, Value, WeightScope};
use roctane::{
    Binary, ConvAlgorithm, ConvPolicy, DType, Device, Error, FilterOptions, Fold, MatmulPolicy, Result, Unary,
};

use super::{affine, binary, counted, host, launches, open, seeded, unary};
use crate::support::{self, KIB, MIB};

#[test]
fn a_loop_that_never_reads_runs_a_window_behind_and_synchronising_runs_the_rest() -> Result<()> {
    let (machine, graph) = counted();
    let mut x = graph.hold(graph.device().tensor_from_slice(&[0i32, 1], &[2])?)?;
    for recorded in 1..=1000 {
        x = graph.pointwise(Pointwise::Binary(Binary::Add), &[(&x).into(), 1.into()])?;
        if recorded % 50 == 0 {
            graph.device().synchronize()?;
            assert!((recorded.min(64)..256).contains(&(recorded - launches(&machine))), "after {recorded}");
        }
    }
    graph.synchronize()?;
    assert_eq!(launches(&machine), 1000);
    assert_eq!(graph.read(&x)?.to_vec::<i32>()?, [1000, 1001]);
    Ok(())
}

#[test]
fn work_starts_sooner_after_a_read_has_left_the_gpu_idle() -> Result<()> {
    let (machine, graph) = counted();
    let add = |x: Value, _| graph.pointwise(Pointwise::Binary(Binary::Add), &[(&x).into(), 1.into()]);
    let x = (0..1000).try_fold(graph.hold(graph.device().tensor_from_slice(&[0i32], &[1])?)?, add)?;
    assert_eq!(graph.read(&x)?.to_vec::<i32>()?, [1000]);
    let _x = (0..112).try_fold(x, add)?;
    graph.device().synchronize()?;
    assert_eq!(launches(&machine), 1048);
    Ok(())
}

#[test]
fn synchronising_runs_what_another_thread_left_and_not_what_was_dropped() -> Result<()> {
    let (machine, graph) = counted();
    let x = seeded(&graph, 1, &[4], DType::F32);
    let record = || unary(&graph, Unary::Exp, &x).and_then(|_| unary(&graph, Unary::Neg, &x));
    let _kept = std::thread::scope(|scope| scope.spawn(record).join().unwrap())?;
    graph.synchronize()?;
    assert_eq!(launches(&machine), 1);
    Ok(())
}

#[test]
fn with_fusion_off_each_op_runs_at_once() -> Result<()> {
    let machine = support::machine(&["gfx1100"]);
    let graph = Graph::new(Device::open(support::options_on(&machine, 0).fusion(false))?);
    unary(&graph, Unary::Neg, &unary(&graph, Unary::Neg, &seeded(&graph, 1, &[4], DType::F32))?)?;
    graph.device().synchronize()?;
    assert_eq!(launches(&machine), 2);
    Ok(())
}

#[test]
fn a_chain_that_never_ran_is_dropped_with_no_recursion() -> Result<()> {
    let graph = open(support::options());
    let mut x = seeded(&graph, 1, &[1], DType::F32);
    // No thread's window ever fills.
    for _ in 0..300 {
        let record = || (0..100).try_fold(x, |x, _| unary(&graph, Unary::Neg, &x));
        x = std::thread::scope(|scope| scope.spawn(record).join().unwrap())?;
    }
    std::thread::Builder::new().stack_size(128 * KIB).spawn(|| drop(x)).unwrap().join().unwrap();
    assert_eq!(graph.device().memory().in_use, 0);
    Ok(())
}

#[test]
fn bad_operands_are_refused_as_they_are_recorded_with_the_eager_ops_words() {
    let (graph, other) = (open(support::options()), open(support::options()));
    let (device, a) = (graph.device(), seeded(&graph, 1, &[2, 3], DType::F32));
    let operands = [(&graph, [2, 4], DType::F32), (&graph, [2, 3], DType::F16), (&other, [2, 3], DType::F32)];
    for (owner, shape, dtype) in operands {
        let b = seeded(owner, 2, &shape, dtype);
        let (x, y) = (graph.read(&a).unwrap(), owner.read(&b).unwrap());
        let words = |error: Option<Error>| error.unwrap().to_string();
        assert_eq!(words(binary(&graph, Binary::Add, &a, &b).err()), words(device.binary(Binary::Add, &x, &y).err()));
        assert_eq!(words(graph.matmul(&a, &b).err()), words(device.matmul(&x, &y).err()));
    }
    let nothing = a.narrow(1, 0, 0).unwrap();
    assert!(graph.reduce(Fold::Max, &nothing, &[1]).unwrap_err().to_string().contains("have no extreme"));
}

#[test]
fn a_result_that_cannot_fit_is_refused_as_it_is_recorded() -> Result<()> {
    let graph = open(support::options().memory_budget(MIB));
    let x = seeded(&graph, 1, &[4], DType::F32);
    let error = unary(&graph, Unary::Neg, &x.broadcast_to(&[MIB, 4])?).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { op: Some("unary"), .. }), "{error}");
    assert!(error.to_string().contains("needed for `unary`"), "{error}");
    assert_eq!(host(&graph, &affine(&graph, &x, 0.0, 2.0)?)?, [2.0; 4]);
    Ok(())
}

#[test]
fn a_read_that_runs_out_of_memory_names_the_op_spares_other_work_and_can_be_tried_again() -> Result<()> {
    let graph = open(support::options().memory_budget(MIB).allocator(roctane::AllocatorKind::Direct));
    let column = graph.hold(graph.device().full(&[300, 1], 3, DType::F32)?)?;
    let mut small = column.narrow(0, 0, 2)?;
    let outer = graph.matmul(&column, &column.permute(&[1, 0])?)?;
    let ballast = graph.device().empty(&[800 * KIB], DType::U8)?;
    for _ in 0..300 {
        small = unary(&graph, Unary::Neg, &small)?;
    }
    graph.synchronize()?;
    assert_eq!(host(&graph, &small)?, [3.0; 2]);
    let error = graph.read(&outer).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { op: Some("matmul"), .. }), "{error}");
    drop(ballast);
    assert!(host(&graph, &outer)?.iter().all(|&value| value == 9.0));
    Ok(())
}

#[test]
fn waiting_ops_give_up_their_inputs_when_memory_is_short() -> Result<()> {
    let graph = open(support::options().memory_budget(MIB).allocator(roctane::AllocatorKind::Direct));
    let total = |_| graph.reduce(Fold::Max, &graph.eager(|device| device.full(&[100 * KIB], 1, DType::F32))?, &[0]);
    for total in (0..5).map(total).collect::<Result<Vec<_>>>()? {
        assert_eq!(host(&graph, &total)?, [1.0]);
    }
    Ok(())
}

#[test]
fn a_cache_that_waiting_ops_read_is_written_in_place() -> Result<()> {
    let graph = open(support::options());
    let (mut cache, mut sums) = (graph.full(&[4, 16 * KIB], 0, DType::F32)?, Vec::new());
    for token in 0..4 {
        graph.make_exclusive(&mut cache)?;
        graph.device().copy(&graph.device().full(&[], 1, DType::F32)?, &graph.read(&cache.narrow(0, token, 1)?)?)?;
        sums.push(graph.reduce(Fold::Sum, &cache.narrow(1, 0, 1)?, &[0])?);
        assert!(graph.device().memory().in_use < 300 * KIB);
    }
    assert_eq!(host(&graph, &graph.join(&sums.iter().collect::<Vec<_>>(), 0)?)?, [1.0, 2.0, 3.0, 4.0]);
    Ok(())
}

#[test]
fn a_write_from_outside_reaches_no_op_that_was_recorded_before_it() -> Result<()> {
    let graph = open(support::options());
    let x = graph.full(&[2, 2], 1, DType::F32)?;
    let (early, copy) = (affine(&graph, &x, 2.0, 0.0)?, graph.copy(&x.permute(&[1, 0])?)?);
    let lent = graph.expose(&x)?;
    let late = affine(&graph, &x, 3.0, 0.0)?;
    graph.device().binary_into(Binary::Add, &lent, 10, &lent)?;
    drop(lent);
    let after = binary(&graph, Binary::Add, &late, &x)?;
    assert_eq!([&early, &copy, &late, &after].map(|value| host(&graph, value).unwrap()[0]), [2.0, 1.0, 3.0, 14.0]);
    Ok(())
}

#[test]
fn a_convolution_follows_the_policy_of_where_it_was_recorded() -> Result<()> {
    let (machine, graph) = counted();
    let (x, weight) = (seeded(&graph, 1, &[1, 8, 6, 6], DType::F32), seeded(&graph, 2, &[8, 8, 3, 3], DType::F32));
    let convolve = || graph.conv2d(&x, &weight, None, FilterOptions::default(), [[1; 2]; 2]);
    let (vendor, library_calls) =
        (ConvPolicy::from(ConvAlgorithm::Vendor), || machine.counts().calls_to("miopenCreateWithStream"));
    let builtin = convolve()?;
    let expected = vendor.scope(|| host(&graph, &builtin))?;
    assert_eq!(library_calls(), 0);
    let by_vendor = vendor.scope(convolve)?;
    assert_eq!(library_calls(), 1);
    assert!(support::relative_error(&host(&graph, &by_vendor)?, &expected) < 1e-5);
    Ok(())
}

#[test]
fn so_does_a_product() -> Result<()> {
    let (machine, graph) = counted();
    let x = seeded(&graph, 1, &[40, 40], DType::F32);
    let by_vendor = MatmulPolicy::Vendor.scope(|| graph.matmul(&x, &x))?;
    let builtin = MatmulPolicy::Builtin.scope(|| graph.matmul(&x, &x))?;
    let own_launches = || machine.counts().kernel("dense").launches;
    let expected = MatmulPolicy::Vendor.scope(|| host(&graph, &builtin))?;
    assert_eq!(own_launches(), 1);
    let actual = MatmulPolicy::Builtin.scope(|| host(&graph, &by_vendor))?;
    assert!(own_launches() == 1 && support::relative_error(&actual, &expected) < 1e-5);
    Ok(())
}

#[test]
fn a_convolutions_weight_is_packed_once_held_once_and_read_back_exactly() -> Result<()> {
    let (machine, graph) = counted();
    let mut taps = support::Seeded::new(2).values(32 * 32 * 9);
    taps[5] = -0.0;
    let weight = {
        let _scope = WeightScope::enter();
        graph.eager(|device| device.tensor_from_slice(&taps, &[32, 32, 3, 3]))?
    };
    let (x, plain) = (seeded(&graph, 1, &[1, 32, 4, 4], DType::F32), graph.device().memory().weights);
    let convolve = || host(&graph, &graph.conv2d(&x, &weight, None, FilterOptions::default(), [[1; 2]; 2])?);
    let (first, packs) = (convolve()?, machine.counts().kernel("pack_right").launches);
    let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    assert!(bits(&host(&graph, &weight)?) == bits(&taps) && convolve()? == first);
    assert_eq!((machine.counts().kernel("pack_right").launches, graph.device().memory().weights), (packs, plain));
    Ok(())
}
