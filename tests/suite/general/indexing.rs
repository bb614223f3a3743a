//! Sorting, gathering and scattering.

use roctane::{DType, Device, Error, Indices, Order, Update};

use super::arrays::{Array, Case, INTEGERS, SIGNED, cases, positions, read_integers, upload_integers, with};
use super::casts::edges;
use crate::support;

type Reference = (Update, fn(f64, f64) -> f64);

const UPDATES: [Reference; 5] = [
    (Update::Set, |_, b| b),
    (Update::Add, |a, b| a + b),
    (Update::Mul, |a, b| a * b),
    (Update::Min, f64::min),
    (Update::Max, f64::max),
];

#[test]
fn sorts_of_any_length_are_stable_in_both_directions() {
    cases(50, |case| {
        let shape = if case.below(6) == 0 { vec![case.pick(&[1024, 1025, 4100]), 2] } else { case.shape(2000) };
        let (axis, dtype) = (case.below(shape.len()) * usize::from(shape[0] < 1000), case.pick(&SIGNED));
        let (order, sign) = case.pick(&[(Order::Ascending, 1.0), (Order::Descending, -1.0)]);
        let mut expected = case.whole(&shape, 40);
        let x = case.upload(&expected, dtype);
        for at in positions(&with(&shape, axis, 1)) {
            let (row, mut places) = (expected.row(&at, axis), (0..shape[axis]).collect::<Vec<_>>());
            places.sort_by_key(|&i| (sign * row[i]) as i64);
            for (i, place) in places.into_iter().enumerate() {
                let index = expected.index(&with(&at, axis, i));
                expected.values[index] = place as f64;
            }
        }
        let indices = case.pick(&[DType::U32, DType::I64]);
        expected.assert_is(&case.device.argsort(&x, axis, order, indices).unwrap());
    });
}

#[test]
fn sorting_puts_nan_last_and_tells_all_integers_apart() {
    let device = support::device();
    let x = device.tensor_from_slice(&[-f32::NAN, 0.0, f32::INFINITY, -0.0, f32::NEG_INFINITY], &[5]).unwrap();
    let sorted = |x, order| read_integers(&device.argsort(&x, 0, order, DType::I32).unwrap());
    assert_eq!(sorted(x, Order::Ascending), [4, 1, 3, 2, 0]);
    for dtype in INTEGERS {
        let values = edges(dtype);
        let falling: Vec<i128> = (0..values.len() as i128).rev().collect();
        assert_eq!(sorted(upload_integers(&device, &values, dtype), Order::Descending), falling, "{dtype}");
    }
}

/// Checks a gather and its scatter, where `place` maps a position among what is picked to one in the table.
fn check_both_ways(
    case: &mut Case,
    [shape, picked]: [&[usize]; 2],
    place: impl Fn(&[usize]) -> Vec<usize>,
    gather: impl Fn(&Device, &roctane::Tensor) -> roctane::Result<roctane::Tensor>,
    scatter: impl Fn(&Device, Update, &roctane::Tensor, &roctane::Tensor) -> roctane::Result<()>,
) {
    let (dtype, (update, apply), mut table) = (case.pick(&SIGNED), case.pick(&UPDATES), case.whole(shape, 99));
    let source = if update == Update::Mul { case.whole(picked, 1) } else { case.whole(picked, 99) };
    let (x, updates) = (case.upload(&table, dtype), case.upload(&source, dtype));
    Array::from_fn(picked, |at| table.at(&place(at))).assert_is(&gather(&case.device, &x).unwrap());
    for (at, &value) in positions(picked).zip(&source.values) {
        let index = table.index(&place(&at));
        table.values[index] = apply(table.values[index], value);
    }
    scatter(&case.device, update, &x, &updates).unwrap();
    table.assert_is(&x);
}

fn upload_indices(case: &mut Case, indices: &Array) -> roctane::Tensor {
    let dtype = case.pick(&INTEGERS[if indices.values.iter().all(|&index| index < 128.0) { 0 } else { 2 }..]);
    case.upload(indices, dtype)
}

#[test]
fn a_vector_of_indices_selects_and_updates_entries() {
    cases(70, |case| {
        let shape = case.shape(600);
        let (axis, count) = (case.below(shape.len()), case.pick(&[0, 1, 2, 7, 16]));
        let indices = Array::from_fn(&[count], |_| case.below(shape[axis]) as f64);
        let i = upload_indices(case, &indices);
        check_both_ways(
            case,
            [&shape, &with(&shape, axis, count)],
            |at| with(at, axis, indices.values[at[axis]] as usize),
            |device, x| device.index_select(x, axis, &i),
            |device, update, x, source| device.index_update(update, x, axis, &i, source),
        );
    });
}

#[test]
fn an_index_for_each_element_gathers_and_scatters() {
    cases(70, |case| {
        let shape = case.shape(400);
        let axis = case.below(shape.len());
        let others: Vec<usize> = shape.iter().map(|&extent| case.pick(&[extent, extent.div_ceil(2)])).collect();
        let picked = with(&others, axis, case.pick(&[1, 3, 8, 21]));
        let indices = Array::from_fn(&picked, |_| case.below(shape[axis]) as f64);
        let i = upload_indices(case, &indices);
        check_both_ways(
            case,
            [&shape, &picked],
            |at| with(at, axis, indices.at(at) as usize),
            |device, x| device.gather(x, axis, &i),
            |device, update, x, source| device.scatter(update, x, axis, &i, source),
        );
    });
}

#[test]
fn coordinates_gather_and_scatter_slices() {
    cases(70, |case| {
        let (shape, batch) = (case.shape(400), case.shape(12));
        let depth = case.below(shape.len() + 1);
        let indices = Array::from_fn(&[&batch[..], &[depth]].concat(), |at| case.below(shape[at[batch.len()]]) as f64);
        let i = upload_indices(case, &indices);
        let place = |at: &[usize]| {
            let coordinates = indices.row(&[&at[..batch.len()], &[0]].concat(), batch.len());
            coordinates.into_iter().map(|index| index as usize).chain(at[batch.len()..].iter().copied()).collect()
        };
        check_both_ways(
            case,
            [&shape, &[&batch, &shape[depth..]].concat()],
            place,
            |device, x| device.gather_nd(x, &i),
            |device, update, x, source| device.scatter_nd(update, x, &i, source),
        );
    });
}

#[test]
fn more_updates_than_are_sorted_at_once_keep_their_order() {
    const COUNT: i32 = (1 << 18) + 2;
    let device = support::device();
    let values = device.arange(0, COUNT, 1, DType::I32).unwrap();
    let bins = device.binary(roctane::Binary::Fmod, &values, 4).unwrap();
    let latest = device.zeros(&[4], DType::I32).unwrap();
    device.index_update(Update::Set, &latest, 0, &bins, &values).unwrap();
    assert_eq!(latest.to_vec::<i32>().unwrap(), [COUNT - 2, COUNT - 1, COUNT - 4, COUNT - 3]);
}

#[test]
fn an_index_out_of_range_touches_nothing_and_is_reported_once() {
    let device = support::device();
    let memory = device.arange(1, 10, 1, DType::F32).unwrap();
    let (x, one) = (memory.narrow(0, 3, 3).unwrap(), device.ones(&[], DType::F32).unwrap());
    for bad in [3, -1, i64::MIN, i64::MAX] {
        let indices = device.tensor_from_slice(&[bad, 1], &[2]).unwrap();
        let coordinates = indices.reshape(&[2, 1]).unwrap();
        let reported =
            |result| matches!(result, Err(Error::IndexOutOfRange { index, extent: 3, .. }) if index == bad.into());
        let picked = device.gather(&x, 0, &indices).unwrap();
        assert!(reported(picked.to_vec::<f32>().map(drop)));
        assert_eq!(picked.to_vec::<f32>().unwrap(), [0.0, 5.0]);
        device.scatter(Update::Mul, &x, 0, &indices, &one).unwrap();
        assert!(reported(device.synchronize()));
        device.scatter_nd(Update::Max, &x, &coordinates, &device.full(&[], 5, DType::F32).unwrap()).unwrap();
        assert!(reported(device.synchronize()));
        assert_eq!(memory.to_vec::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0]);
    }
    let gaps = device.tensor_from_slice(&[u32::MAX, 2], &[2]).unwrap();
    assert_eq!(device.index_select(&x, 0, Indices::with_gaps(&gaps)).unwrap().to_vec::<f32>().unwrap(), [0.0, 6.0]);
    let nothing = device.zeros(&[0], DType::F32).unwrap();
    assert!(device.index_select(&nothing, 0, &gaps).unwrap().to_vec::<f32>().is_err());
    assert!(device.gather(&x, 0, &x).is_err() && device.scatter(Update::Set, &x, 0, &gaps, &x).is_err());
}

#[test]
fn indexing_runs_under_a_plan_and_gives_its_record_back() {
    let machine = support::machine(&["gfx1100"]);
    let device = support::device_on(&machine);
    let job = |device: &Device| {
        let x = device.tensor_from_slice(&[3i64, 1, 2], &[3])?;
        device.to_vec::<i64>(&device.gather(&x, 0, &device.argsort(&x, 0, Order::Ascending, DType::U32)?)?)
    };
    assert_eq!(device.run(&device.plan(job).unwrap(), job).unwrap(), [1, 2, 3]);
    drop(device);
    support::assert_clean(&machine);
}
