//! The steps between a transformer's products.

use proptest::prelude::*;
use roctane::DType;

use super::reference::{Array, assert_close, floats};
use crate::support::{Seeded, device, property_config};

const EPSILON: f32 = 1e-2;

fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / count + f64::from(EPSILON)).sqrt()
}

proptest! {
    #![proptest_config(property_config(16))]

    #[test]
    fn a_branch_joins_its_stream_and_becomes_the_norm(
        dtype in floats(),
        tokens in 1..20usize,
        width in prop::sample::select(&[8, 40, 512, 2048, 2056][..]),
    ) {
        let (device, mut seeded) = (device(), Seeded::new(tokens as u64));
        let [stream, branch] = [DType::F32, dtype].map(|dtype| Array::seeded(&mut seeded, &[tokens, width], dtype));
        let [scale, weight] = [(); 2].map(|()| Array::seeded(&mut seeded, &[width], DType::F32));
        let sum = Array::from_fn([tokens, width], |at @ [_, i]| stream.at(at) + branch.at(at) * scale.at([i]));
        let roots: Vec<_> = sum.values.chunks(width).map(|row| root_mean_square(row.iter().copied())).collect();
        let norm = Array::from_fn([tokens, width], |at @ [t, i]| sum.at(at) / roots[t] * weight.at([i]));

        let [stream, scale, weight] = [stream, scale, weight].map(|array| array.upload(&device, DType::F32));
        let branch = branch.upload(&device, dtype);
        device.add_and_norm(&stream, &branch, [&scale, &weight], EPSILON).unwrap();
        assert_close(&stream, &sum);
        assert_close(&branch, &norm);
    }

    #[test]
    fn heads_are_normed_and_partly_turned_where_they_lie(
        dtype in floats(),
        [images, positions, heads] in [1..3usize, 1..12, 1..4],
        (width, pairs) in prop::sample::select(&[(16, 6), (64, 24), (40, 16), (96, 36), (8, 4)][..]),
    ) {
        let (device, mut seeded) = (device(), Seeded::new(positions as u64));
        let all = Array::seeded(&mut seeded, &[images * positions, heads, 3 * width], dtype);
        let [cos, sin] = [(); 2].map(|()| Array::seeded(&mut seeded, &[positions, pairs], DType::F32));
        let expected = Array::from_fn(all.extents(), |[t, h, column]| {
            let (start, i) = (column / width * width, column % width);
            let (of, angle) = (|i| all.at([t, h, start + i]), [t % positions, i % pairs]);
            let turned = match i / pairs {
                _ if start == 2 * width => return of(i),
                0 => of(i) * cos.at(angle) - of(i + pairs) * sin.at(angle),
                1 => of(i) * cos.at(angle) + of(i - pairs) * sin.at(angle),
                _ => of(i),
            };
            turned / root_mean_square((0..width).map(of))
        });

        let (all, tables) = (all.upload(&device, dtype), [cos, sin].map(|table| table.upload(&device, DType::F32)));
        let operands = [0, width].map(|start| all.narrow(2, start, width).unwrap());
        device.norm_and_turn(operands.each_ref(), tables.each_ref(), EPSILON).unwrap();
        assert_close(&all, &expected);
    }
}

#[test]
fn ragged_rows_and_too_many_pairs_are_refused() {
    let device = device();
    let of = |shape: &[usize]| device.empty(shape, DType::F32).unwrap();
    let ragged = device.add_and_norm(&of(&[2, 12]), &of(&[2, 12]), [&of(&[12]), &of(&[12])], EPSILON);
    assert!(ragged.unwrap_err().to_string().contains("whole runs"));
    let wide = device.norm_and_turn([&of(&[2, 1, 8]), &of(&[2, 1, 8])], [&of(&[2, 5]), &of(&[2, 5])], EPSILON);
    assert!(wide.unwrap_err().to_string().contains("cannot be turned"));
}
