//! LoRA files and the scales of fp8, against what PEFT and diffusers make of the same files.

use roctane::LoraTarget::{Denoiser, SecondTextEncoder, TextEncoder};
use roctane::lazy::{Asked, Blocks, Graph, Scales, Scaling, Value};
use roctane::{DType, Error, Loras, Result, WeightFile};
use rstest::rstest;

use super::small::{Matrix, product, weight};
use super::{cast, host, open, seeded};
use crate::support::{self, Seeded, data, f32_bytes, relative_error, unpadded_file};

fn graph() -> Graph {
    open(support::options())
}

fn file(name: &str) -> WeightFile {
    WeightFile::open(data("weights").join(name)).unwrap()
}

fn loras(files: impl IntoIterator<Item = (WeightFile, f32)>) -> Result<Loras> {
    let mut loras = Loras::new();
    files.into_iter().try_for_each(|(file, strength)| loras.add(file, strength)).map(|()| loras)
}

/// A file of f32 tensors, whose values depend on their sizes alone.
fn made(tensors: &[(&str, &[usize])]) -> WeightFile {
    let bytes: Vec<_> = tensors.iter().map(|(_, shape)| f32_bytes(&values(shape))).collect();
    let stored: Vec<_> =
        tensors.iter().zip(&bytes).map(|(&(name, shape), bytes)| (name, "F32", shape, &bytes[..])).collect();
    WeightFile::from_memory("made.safetensors", unpadded_file(&stored)).unwrap()
}

fn values(shape: &[usize]) -> Vec<f32> {
    let count = shape.iter().product();
    Seeded::new(count as u64).values(count)
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, parts: &[&str]) {
    let error = outcome.err().expect("it is refused");
    assert!(matches!(error, Error::InvalidFile { .. } | Error::InvalidArgument { .. }), "{error:?}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[rstest]
#[case("kohya.safetensors", "kohya-deltas.safetensors")]
#[case("peft/adapter_model.safetensors", "peft-deltas.safetensors")]
fn each_weight_gains_what_peft_would_add_at_the_sum_of_the_strengths(#[case] lora: &str, #[case] deltas: &str) {
    let (graph, deltas) = (graph(), file(deltas));
    let loras = loras([(file(lora), 0.75), (file(lora), -0.25), (file(lora), 0.0)]).unwrap();
    for key in deltas.names() {
        let (model, name) = key.split_once('/').unwrap();
        let target = [("unet", Denoiser), ("te1", TextEncoder), ("te2", SecondTextEncoder)];
        let target = target.iter().find(|row| row.0 == model).unwrap().1;
        let base = weight(&graph, 1, deltas.info(key).unwrap().shape(), DType::F32);
        let merged = loras.apply(target, || graph.adapted(name, &base, false)).unwrap().expect(key);
        let delta: Vec<f32> = bytemuck::pod_collect_to_vec(&deltas.read(key).unwrap());
        let expected: Vec<_> = host(&graph, &base).unwrap().iter().zip(delta).map(|(w, d)| w + 0.5 * d).collect();
        assert!(relative_error(&host(&graph, &merged).unwrap(), &expected) < 1e-6, "{key}");
        assert!(merged.is_weight() && graph.adapted(name, &base, false).unwrap().is_none());
    }
    assert_eq!(loras.unmatched(), [""; 0]);
}

/// A LoRA of rank 3 for `[16, 64]`, and its product.
fn of_matrix() -> (Loras, Vec<f32>) {
    let loras = loras([(made(&[("a.lora_A.weight", &[3, 64]), ("a.lora_B.weight", &[16, 3])]), 1.0)]).unwrap();
    let down = values(&[3, 64]);
    let turned: Vec<_> = (0..3 * 64).map(|at| down[at % 3 * 64 + at / 3]).collect();
    (loras, product(&values(&[16, 3]), &turned, 3))
}

fn sum(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

#[rstest]
fn a_lora_stays_beside_blocks(#[values(2, 40)] rows: usize) -> Result<()> {
    let (graph, (loras, delta)) = (graph(), of_matrix());
    let (matrix, x) = (Matrix::new(&graph, 1, 16, 1.0 / 128.0), seeded(&graph, 2, &[rows, 64], DType::F32));
    let side = loras.apply(Denoiser, || graph.side_of("a.weight", matrix.blocks()))?;
    let (blocks, values) = (Blocks { side: side.as_ref(), ..matrix.blocks() }, sum(&matrix.values, &delta));
    let expected = product(&host(&graph, &x)?, &values, 64);
    assert!(relative_error(&host(&graph, &graph.quantized_matmul(&x, blocks)?)?, &expected) < 1e-2);
    assert!(relative_error(&host(&graph, &graph.dequantize(blocks)?)?, &values) < 1e-2);
    Ok(())
}

#[test]
fn a_lora_stays_beside_scaled_fp8_for_every_reader() -> Result<()> {
    let (graph, (loras, delta)) = (graph(), of_matrix());
    let (codes, scale) = (weight(&graph, 1, &[16, 64], DType::F8E4M3), weight(&graph, 2, &[16, 1], DType::F32));
    let scaled = graph.scaled("a.weight", &cast(&graph, &codes, DType::F16)?, &scale)?;
    let adapted = loras.apply(Denoiser, || graph.adapted("a.weight", &scaled, false))?.unwrap();
    let (codes, scale) = (host(&graph, &codes)?, host(&graph, &scale)?);
    let values = sum(&codes.iter().enumerate().map(|(at, code)| code * scale[at / 64]).collect::<Vec<_>>(), &delta);

    let (x, ids) = (seeded(&graph, 3, &[40, 64], DType::F16), graph.device().tensor_from_slice(&[9u32], &[1])?);
    let last_lines = graph.matmul(&x, &adapted.narrow(0, 8, 8)?.permute(&[1, 0])?)?;
    let readers: [(Value, &[f32]); 3] = [
        (last_lines, &product(&host(&graph, &x)?, &values[8 * 64..], 64)),
        (graph.index_select(&adapted, 0, (&ids).into())?, &values[9 * 64..][..64]),
        (adapted, &values),
    ];
    for (actual, expected) in readers {
        assert!(relative_error(&host(&graph, &actual)?, expected) < 2e-3, "{actual:?}");
    }
    Ok(())
}

#[test]
fn keys_that_reach_no_weight_are_reported_and_no_lines_are_changed_twice() -> Result<()> {
    let (down, fused, part): (&[_], &[_], &[_]) = (&[1, 4], &[12, 1], &[4, 1]);
    let loras = loras([(
        made(&[
            ("bundle_emb.x", &[1]),
            ("double_blocks.0.processor.qkv_lora1.down.weight", down),
            ("double_blocks.0.processor.qkv_lora1.up.weight", fused),
            ("lora_te1_double_blocks_0_img_attn_qkv.lora_down.weight", down),
            ("lora_te1_double_blocks_0_img_attn_qkv.lora_up.weight", fused),
            ("transformer.transformer_blocks.0.attn.to_k.lora_A.weight", down),
            ("transformer.transformer_blocks.0.attn.to_k.lora_B.weight", part),
        ]),
        1.0,
    )])?;
    let (graph, name) = (graph(), "model.diffusion_model.double_blocks.0.img_attn.qkv.weight");
    let base = graph.full(&[12, 4], 0, DType::F32)?;
    let merged = host(&graph, &loras.apply(Denoiser, || graph.adapted(name, &base, false))?.unwrap())?;
    assert_eq!(merged, [vec![0.0; 16], product(&values(part), &values(down), 1), vec![0.0; 16]].concat());
    let left = loras.unmatched();
    assert!(left.len() == 5 && !left.iter().any(|key| key.contains("to_k")), "{left:?}");
    Ok(())
}

#[test]
fn a_weight_from_gguf_gets_no_second_lora_under_another_prefix() -> Result<()> {
    let (graph, (loras, _)) = (graph(), of_matrix());
    let base = weight(&graph, 1, &[16, 64], DType::F32);
    loras.apply(Denoiser, || {
        let once = graph.adapted("model.diffusion_model.a.weight", &base, true)?.unwrap();
        assert!(graph.adapted("a.weight", &once, false)?.is_none());
        Ok(())
    })
}

#[rstest]
#[case(&[("a.dora_scale", &[4][..])], "a DoRA")]
#[case(&[("a.lora_magnitude_vector.default.weight", &[4][..])], "a DoRA")]
#[case(&[("a.hada_w1_a", &[4][..])], "a LoHa")]
#[case(&[("a.lokr_w1", &[4][..])], "a LoKr")]
#[case(&[("a.diff_b", &[4][..])], "full differences")]
#[case(&[("a.lora_up.weight", &[4, 2][..])], "not the other factor")]
#[case(&[("a.lora_down.weight", &[3, 4][..]), ("a.lora_up.weight", &[4, 2][..])], "do not multiply")]
#[case(&[("a.lora_down.weight", &[2, 4][..]), ("a.lora_A.weight", &[2, 4][..])], "for one layer")]
#[case(&[("a.alpha", &[2][..]), ("a.lora_A", &[2, 4][..]), ("a.lora_B", &[4, 2][..])], "not one finite number")]
fn another_kind_of_adapter_or_a_damaged_one_is_refused_by_name(
    #[case] tensors: &[(&str, &[usize])],
    #[case] why: &str,
) {
    assert_refused(loras([(made(tensors), 1.0)]), &["made.safetensors", tensors[0].0, why]);
}

#[test]
fn what_is_no_lora_or_does_not_fit_is_refused() {
    assert_refused(loras([(made(&[("a.weight", &[4, 4])]), 1.0)]), &["is no LoRA"]);
    let alone = std::fs::read(data("weights/peft/adapter_model.safetensors")).unwrap();
    let alone = WeightFile::from_memory("nowhere/adapter_model.safetensors", alone).unwrap();
    assert_refused(loras([(alone, 1.0)]), &["adapter_config.json"]);
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("adapter_model.safetensors");
    std::fs::copy(data("weights/peft/adapter_model.safetensors"), &copy).unwrap();
    std::fs::write(folder.path().join("adapter_config.json"), r#"{"init_lora_weights": "pissa_niter_4"}"#).unwrap();
    assert_refused(loras([(WeightFile::open(copy).unwrap(), 1.0)]), &["`pissa_niter_4` changed"]);
    assert!(matches!(loras([(file("kohya.safetensors"), f32::NAN)]), Err(Error::InvalidOption { .. })));

    let (graph, (loras, _)) = (graph(), of_matrix());
    let adapted = |shape: &[usize], dtype| {
        loras.apply(Denoiser, || graph.adapted("a.weight", &weight(&graph, 1, shape, dtype), false))
    };
    for shape in [&[64, 16][..], &[16, 32], &[32, 64], &[16], &[]] {
        assert_refused(adapted(shape, DType::F16), &["`a.weight`", "`a.lora_A.weight` is [3, 64]"]);
    }
    assert_eq!(loras.unmatched().len(), 2);
    assert_refused(adapted(&[16, 64], DType::F8E4M3), &["`a.weight`", "load it in bf16"]);
    assert!(adapted(&[16, 64, 1, 1], DType::F16).unwrap().is_some());
}

#[test]
fn a_scale_is_applied_once_in_whichever_order_a_model_asks() -> Result<()> {
    let (scales, contains) = (Scales::default(), |name: &str| name.ends_with(".scale_weight"));
    let ask = |name, asked| scales.scaling(name, asked, contains);
    assert_eq!(ask("a.weight", Asked::Widened(2))?, Scaling::By("a.scale_weight".into()));
    assert_eq!(ask("a.scale_weight", Asked::Otherwise)?, Scaling::Ones);
    assert_eq!(ask("b.scale_weight", Asked::Otherwise)?, Scaling::None);
    assert_eq!(ask("b.weight", Asked::Widened(2))?, Scaling::Later);
    assert_eq!(ask("a.weight", Asked::Codes)?, Scaling::None);
    assert_eq!(ask("a.scale_weight", Asked::Otherwise)?, Scaling::None);
    Ok(())
}

#[test]
fn each_square_of_128_takes_its_own_scale() -> Result<()> {
    let graph = graph();
    let (codes, scale) = (weight(&graph, 1, &[130, 136], DType::F8E4M3), weight(&graph, 2, &[2, 2], DType::F32));
    let scaled = graph.scaled("a.weight", &cast(&graph, &codes, DType::F32)?, &scale)?;
    let (codes, scale) = (host(&graph, &codes)?, host(&graph, &scale)?);
    let expected = codes.iter().enumerate().map(|(at, code)| code * scale[at / 136 / 128 * 2 + at % 136 / 128]);
    assert_eq!(host(&graph, &scaled)?, expected.collect::<Vec<_>>());
    Ok(())
}

#[test]
fn a_scale_that_is_missing_or_of_another_shape_is_refused() {
    for sign in ["scaled_fp8", "model.scaled_fp8", "model.a.comfy_quant", "model.a.input_scale"] {
        let outcome = Scales::default().scaling("model.a.weight", Asked::Widened(2), |name| name == sign);
        assert_refused(outcome, &["`model.a.weight`", sign]);
    }
    let other_model = Scales::default().scaling("model.a.weight", Asked::Widened(2), |name| name == "t5.scaled_fp8");
    assert_eq!(other_model.unwrap(), Scaling::None);

    let graph = graph();
    let small = cast(&graph, &weight(&graph, 1, &[4, 8], DType::F8E4M3), DType::BF16).unwrap();
    for shape in [[2, 2], [1, 4], [4, 2]] {
        assert_refused(graph.scaled("a.weight", &small, &weight(&graph, 2, &shape, DType::F32)), &["`a.weight`"]);
    }
}
