//! The launches of a long batch, which another thread makes.

use std::time::{Duration, Instant};

use roctane::lazy::{Graph, Pointwise, Value};
use roctane::{AllocatorKind, Binary, DType, Error, MatmulPolicy, Result};

use super::{affine, counted, host, launches, open};
use crate::support::{self, MIB};

const LAUNCH: &str = "hipModuleLaunchKernel";

/// Doubles a counter and then adds each step's number, so that its value depends on their order. Integers never fuse.
fn count(graph: &Graph, steps: i64) -> Result<(Value, i64)> {
    let mut x = graph.hold(graph.device().tensor_from_slice(&[0i64], &[1])?)?;
    for step in 0..steps {
        x = graph.pointwise(Pointwise::Binary(Binary::Mul), &[(&x).into(), 2.into()])?;
        x = graph.pointwise(Pointwise::Binary(Binary::Add), &[(&x).into(), step.into()])?;
    }
    Ok((x, (0..steps).fold(0, |x, step| 2 * x + step)))
}

#[test]
fn they_reach_the_driver_with_no_further_call() -> Result<()> {
    let (machine, graph) = counted();
    let (_x, start) = (count(&graph, 21)?, Instant::now());
    graph.flush()?;
    while launches(&machine) < 42 {
        assert!(start.elapsed() < Duration::from_secs(120), "only {} came", launches(&machine));
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

#[test]
fn they_keep_their_place_among_a_librarys_calls_and_large_copies() -> Result<()> {
    let (machine, graph) = counted();
    let turn = graph.hold(graph.device().tensor_from_slice(&[0f32, 1.0, -1.0, 0.0], &[2, 2])?)?;
    let (mut x, mut expected) = (graph.full(&[8, 2], 0, DType::F32)?, [0f32; 2]);
    let mut kept = Vec::new();
    for step in 0..600 {
        if step % 23 == 22 {
            x = MatmulPolicy::Vendor.scope(|| graph.matmul(&x, &turn))?;
            expected = [-expected[1], expected[0]];
        } else {
            x = affine(&graph, &x, -1.0, f64::from(step))?;
            expected = expected.map(|value| step as f32 - value);
        }
        kept.push(affine(&graph, &x, 2.0, 0.0)?);
    }
    let wide = affine(&graph, &x.broadcast_to(&[MIB / 32, 8, 2])?, 1.0, 1.0)?;
    assert_eq!(host(&graph, &wide)?, expected.map(|value| value + 1.0).repeat(MIB / 4));
    assert!(
        machine.counts().calls.keys().any(|call| ["hipblasLtMatmul", "rocblas_gemm_strided_batched_ex"].contains(call))
    );
    Ok(())
}

#[test]
fn one_that_is_refused_once_is_made_again() -> Result<()> {
    let (machine, graph) = counted();
    machine.fail_call_to(LAUNCH, 11);
    let (x, expected) = count(&graph, 20)?;
    graph.flush()?;
    assert_eq!(graph.read(&x)?.to_vec::<i64>()?, [expected]);
    assert_eq!((machine.cancel_failures(), launches(&machine)), (0, 40));
    Ok(())
}

#[test]
fn one_that_is_refused_twice_loses_the_device_and_none_after_it_runs() -> Result<()> {
    let (machine, graph) = counted();
    (11..=12).for_each(|nth| machine.fail_call_to(LAUNCH, nth));
    let (x, _) = count(&graph, 20)?;
    let read = || graph.read(&x)?.to_vec::<i64>();
    for error in [graph.synchronize().unwrap_err(), read().unwrap_err()] {
        assert!(matches!(&error, Error::DeviceLost { cause, .. } if cause.contains(LAUNCH)), "{error}");
    }
    drop((x, graph));
    assert_eq!(launches(&machine), 10);
    support::assert_clean(&machine);
    Ok(())
}

#[test]
fn a_kernels_first_launch_fails_its_own_op() -> Result<()> {
    let (machine, graph) = counted();
    let (x, expected) = count(&graph, 20)?;
    machine.fail_call_to(LAUNCH, 1);
    assert!(matches!(graph.flush(), Err(Error::Driver { call: LAUNCH, .. })));
    assert_eq!(graph.read(&x)?.to_vec::<i64>()?, [expected]);
    Ok(())
}

#[rstest::rstest]
fn a_device_that_is_dropped_behind_them_leaks_nothing(
    #[values(AllocatorKind::Direct, AllocatorKind::Caching)] allocator: AllocatorKind,
) -> Result<()> {
    let machine = support::machine(&["gfx1100"]);
    let graph = open(support::options_on(&machine, 0).allocator(allocator));
    let counter = count(&graph, 50)?;
    graph.flush()?;
    drop((counter, graph));
    support::assert_clean(&machine);
    assert_eq!(launches(&machine), 100);
    Ok(())
}
