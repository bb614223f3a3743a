//! Quantized tensors.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::quantization::{
    QuantMode, QuantScheme, QuantStore, QuantValue, QuantizationParameters, ScaleDtype, quantized_data_len,
};

use crate::support::{agree, device, error, values};

fn schemes() -> Vec<QuantScheme> {
    use QuantValue::*;
    let of = |value| QuantScheme::default().with_value(value);
    let mut all = [Q8S, Q8F, Q4S, Q4F, Q2S, Q2F].map(of).to_vec();
    let scales = [ScaleDtype::F32, ScaleDtype::F16, ScaleDtype::BF16, ScaleDtype::UE8M0, ScaleDtype::UE4M3];
    all.extend(scales.map(|dtype| of(Q4S).per_block([8], dtype)));
    all.push(of(Q8S).with_store(QuantStore::Native).per_block([2, 4], ScaleDtype::F16));
    all.push(of(Q4F).per_block([16], ScaleDtype::UE4M3).per_tensor(ScaleDtype::F32));
    all
}

#[test]
fn every_integer_scheme_agrees_and_survives_the_host() {
    agree(&[DType::F32], |c| {
        // A value halfway between two codes could go either way, so the greatest is one that halves nothing.
        let x = c.floats([4, 32]).slice_fill(s![.., ..;4], 2.015625);
        for scheme in schemes() {
            c.label = format!("{scheme:?}");
            let q = x.clone().quantize_dynamic(&scheme);
            let data = q.to_data();
            let DType::QFloat(stored) = data.dtype() else { panic!("{:?} is not quantized", data.dtype()) };
            assert_eq!((data.dtype(), data.as_bytes().len()), (q.dtype(), quantized_data_len(&stored, data.shape())));
            let [back, on_cpu] = [c.device.clone(), Device::flex()].map(|on| Tensor::<2>::from_data(data.clone(), &on));
            check!(c: q.clone().dequantize(), back.dequantize(), on_cpu.dequantize());
            // The CPU backend quantizes blocks again when they move, where the device loses nothing.
            let moves: [fn(Tensor<2>) -> Tensor<2>; 2] = [Tensor::transpose, |x| x.flip([0, 1])];
            for op in moves {
                let on_cpu = c.device == Device::flex();
                check!(c: if on_cpu { op(q.clone().dequantize()) } else { op(q.clone()).dequantize() });
            }
            let error = error(&values(q.clone().reshape([2, 64]).dequantize()), &values(q.clone().dequantize()));
            assert!(c.device == Device::flex() || error < 1e-2, "{scheme:?}: {error}");
            check!(c: q.slice(s![2.., 16..]).dequantize());
            check!(c: x.zeros_like().quantize_dynamic(&scheme).dequantize());
        }
    });
}

#[test]
fn ops_on_quantized_tensors_agree() {
    agree(&[DType::F32, DType::F16], |c| {
        let (x, y, rows, scheme) = (c.floats([3, 5]), c.floats([5, 4]), c.indices([4], 3), schemes()[0]);
        let scales = Tensor::from_floats([0.013], &c.device);
        let q = x.quantize(&scheme, QuantizationParameters { scales, global: None });
        check!(c: q.clone().dequantize(), q.clone().matmul(y), q.clone().exp(), q.clone().argmax(1), q.clone().sum());
        check!(c: q.clone().select(0, rows).dequantize(), q.clone().max_dim(1).dequantize(), q.clone() + q.clone());
        check!(c: q.expand([2, 3, 5]).dequantize());
    });
}

#[test]
fn float_codes_round_to_the_nearest_that_there_is() {
    let inputs = [0.2, 0.3, -0.75, 1.3, 2.5, -3.4, 5.1, 70_000.0];
    for (value, expected) in [
        (QuantValue::E2M1, [0.0, 0.5, -1.0, 1.5, 2.0, -3.0, 6.0, 6.0]),
        (QuantValue::E4M3, [0.203125, 0.3125, -0.75, 1.25, 2.5, -3.5, 5.0, 448.0]),
        (QuantValue::E5M2, [0.1875, 0.3125, -0.75, 1.25, 2.5, -3.5, 5.0, 57344.0]),
    ] {
        let parameters = QuantizationParameters { scales: Tensor::ones([1], &device()), global: None };
        let q =
            Tensor::<1>::from_floats(inputs, &device()).quantize(&QuantScheme::default().with_value(value), parameters);
        assert_eq!(values(Tensor::<1>::from_data(q.into_data(), &device()).dequantize()), expected, "{value:?}");
    }
}

#[test]
fn lines_that_were_packed_down_the_columns_and_padded_are_read() {
    let scheme = QuantScheme::default().with_value(QuantValue::Q4S).with_store(QuantStore::PackedU32(1));
    let words = [0x0000_03f1u32, 0x0000_0972, 0.5f32.to_bits()];
    let data = TensorData::from_bytes_vec(words.map(u32::to_le_bytes).concat(), [3, 2], DType::QFloat(scheme));
    assert_eq!(values(Tensor::<2>::from_data(data, &device()).dequantize()), [0.5, 1.0, -0.5, 3.5, 1.5, -3.5]);
}

#[test]
fn a_lookup_gives_the_nearest_normal_float_of_each_block_and_survives_the_host() {
    let table = [
        -1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407,
        0.5626, 0.723, 1.0,
    ];
    let plain: Vec<f64> = (0..128).map(|at| (f64::from(at) * 1.7).sin() * f64::from(1 + at / 16)).collect();
    let nearest = |block: &[f64]| {
        let peak = block.iter().fold(0f64, |peak, value| peak.max(value.abs()));
        let entry = |value: &f64| {
            table.map(|entry| entry * peak).into_iter().min_by(|a, b| (a - value).abs().total_cmp(&(b - value).abs()))
        };
        block.iter().filter_map(entry).collect::<Vec<_>>()
    };
    let expected: Vec<f64> = plain.chunks(16).flat_map(nearest).collect();
    let x = Tensor::<2>::from_data(TensorData::new(plain, [4, 32]), &device());
    let lookup = QuantScheme::default().with_mode(QuantMode::Lookup).with_value(QuantValue::Q4F);
    for scheme in [lookup, lookup.with_store(QuantStore::Native)] {
        let q = x.clone().quantize_dynamic(&scheme.per_block([16], ScaleDtype::F32));
        for q in [Tensor::from_data(q.to_data(), &device()), q.transpose().transpose()] {
            let actual = values::<2>(q.dequantize());
            assert!(error(&actual, &expected) < 2e-4, "{scheme:?}: {actual:?} is not {expected:?}");
        }
    }
}
