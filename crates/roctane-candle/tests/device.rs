//! Opening, memory, loading and errors.

use std::collections::HashMap;
use std::process::Command;

use candle_core::utils::cuda_is_available;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, safetensors};
use candle_nn::VarBuilder;
use roctane::{ConvAlgorithm, ConvPolicy, MatmulPolicy};

use crate::support::{self, assert_close, counted, device, host, options, runtime, seeded};

/// Runs the calling test again in a process with these variables, and says whether this is that process.
fn is_child_with(variables: &[(&str, &str)]) -> bool {
    stderr_of_child(variables).is_none()
}

/// The same, but the parent is given what the child wrote to its standard error.
fn stderr_of_child(variables: &[(&str, &str)]) -> Option<String> {
    const MARK: &str = "ROCTANE_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(MARK, "1").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(stdout.contains("1 passed"), "{stdout}");
    Some(stderr)
}

#[test]
fn the_log_shows_what_fused_and_why_the_rest_did_not_and_fusion_can_be_turned_off() -> Result<()> {
    let log = |fusion| stderr_of_child(&[("ROCTANE_LOG", "debug"), ("ROCTANE_FUSION", fusion)]);
    if let Some((on, off)) = log("on").zip(log("off")) {
        assert!(on.contains("neg + abs gives [2] of f32: its reader takes it only from memory"), "{on}");
        assert!(off.contains("neg gives [2] of f32") && !off.contains('+'), "{off}");
    } else {
        assert_eq!(Tensor::new(&[1f32, -2.0], &device())?.neg()?.abs()?.sum_all()?.to_scalar::<f32>()?, 3.0);
    }
    Ok(())
}

#[test]
fn variables_steer_new_rocm_and_each_ordinal_is_one_device() -> Result<()> {
    let set = [("ROCTANE_DEVICE", "sim:gfx942"), ("ROCTANE_ALLOCATOR", "direct"), ("ROCTANE_MEMORY_BUDGET", "1MiB")];
    if is_child_with(&set) {
        let [first, again, second] = [0, 0, 1].map(|ordinal| Device::new_rocm(ordinal).unwrap());
        assert!(first.same_device(&again) && !first.same_device(&second) && candle_core::utils::rocm_is_available());
        let steered = runtime(&first);
        assert_eq!((steered.chip().arch(), &*steered.allocator_name()), ("gfx942", "direct"));
        assert_eq!(steered.memory().budget, Some(1 << 20));

        let tensor = Tensor::new(&[1u32, 2], &first)?;
        let moved = tensor.to_device(&second)?;
        assert_eq!(format!("{moved:?}"), "Tensor[1, 2; u32, rocm:1]");
        assert!((tensor + moved).unwrap_err().to_string().starts_with("device mismatch in add"));
    }
    Ok(())
}

#[test]
fn with_no_gpu_opening_says_what_to_do_and_the_fallback_is_the_cpu() -> Result<()> {
    if is_child_with(&[("ROCTANE_DEVICE", ""), ("HIP_VISIBLE_DEVICES", "-1")]) {
        assert!(Device::new_rocm(0).unwrap_err().rocm_cause().is_some_and(roctane::Error::is_no_gpu));
        assert!(!candle_core::utils::rocm_is_available() && Device::rocm_if_available(0)?.is_cpu());
    }
    Ok(())
}

#[test]
fn a_malformed_variable_is_an_error_and_not_a_reason_to_use_the_cpu() {
    if is_child_with(&[("ROCTANE_DEVICE", "sim:gfx1100"), ("ROCTANE_MEMORY_BUDGET", "lots")]) {
        let error = Device::rocm_if_available(0).unwrap_err();
        assert!(error.to_string().contains("ROCTANE_MEMORY_BUDGET"), "{error}");
    }
}

#[test]
fn cuda_is_not_this_device_unless_that_is_asked_for() -> Result<()> {
    if is_child_with(&[("ROCTANE_DEVICE", "sim:gfx1100"), ("ROCTANE_AS_CUDA", "")]) {
        assert!(!cuda_is_available() && Device::cuda_if_available(0)?.is_cpu() && !Device::new_rocm(0)?.is_cuda());
        assert!(Device::new_cuda(0).unwrap_err().to_string().contains("not been built with cuda support"));
    }
    Ok(())
}

#[test]
fn as_cuda_the_device_answers_each_call_and_what_needs_cuda_itself_says_so() -> Result<()> {
    if is_child_with(&[("ROCTANE_DEVICE", "sim:gfx1100"), ("ROCTANE_AS_CUDA", "1")]) {
        let rocm = Device::new_rocm(1)?;
        for opened in [Device::new_cuda(1)?, Device::cuda_if_available(1)?, Device::new_cuda_with_stream(1)?] {
            assert!(opened.same_device(&rocm) && opened.is_cuda() && opened.is_rocm());
        }
        assert!(cuda_is_available() && !Device::Cpu.is_cuda());
        assert!(rocm.as_cuda_device().unwrap_err().to_string().contains("no CUDA streams, libraries or kernels"));
        let x = &Tensor::new(&[1f32], &rocm)?;
        let error = candle_nn::moe::moe_gemm(x, x, &None, x, x, 1, true).unwrap_err();
        assert!(error.to_string().contains("moe_gemm needs Candle's CUDA kernels"), "{error}");
    }
    Ok(())
}

#[test]
fn as_cuda_only_a_missing_gpu_leads_to_the_cpu() -> Result<()> {
    let cases = [
        [("ROCTANE_AS_CUDA", "1"), ("ROCTANE_DEVICE", ""), ("HIP_VISIBLE_DEVICES", "-1"), ("FAULT", "")],
        [
            ("ROCTANE_AS_CUDA", "yes please"),
            ("ROCTANE_DEVICE", "sim:gfx1100"),
            ("ROCTANE_CONV", ""),
            ("FAULT", "ROCTANE_AS_CUDA"),
        ],
        [
            ("ROCTANE_AS_CUDA", "1"),
            ("ROCTANE_DEVICE", "sim:gfx1100"),
            ("ROCTANE_MEMORY_BUDGET", "lots"),
            ("FAULT", "ROCTANE_MEMORY_BUDGET"),
        ],
    ];
    if cases.iter().any(|case| is_child_with(case)) {
        match &*std::env::var("FAULT").unwrap() {
            "" => assert!(!cuda_is_available() && Device::cuda_if_available(0)?.is_cpu()),
            fault => assert!(Device::cuda_if_available(0).unwrap_err().to_string().contains(fault)),
        }
    }
    Ok(())
}

#[test]
fn weights_lie_outside_the_budget_and_passing_it_is_an_error_that_leaves_the_device_usable() -> Result<()> {
    let device = support::open(options().memory_budget(1 << 20));
    let weight = VarBuilder::zeros(DType::F32, &device).get((1 << 10, 1 << 10), "weight")?;
    let error = weight.exp().unwrap_err().context("in a layer");
    assert!(error.rocm_cause().is_some_and(roctane::Error::is_out_of_memory), "{error}");
    assert_eq!(weight.get(3)?.exp()?.sum_all()?.to_scalar::<f32>()?, 1024.0);
    drop(weight);
    assert_eq!(runtime(&device).memory().weights, 0);
    Ok(())
}

#[test]
fn a_scoped_policy_picks_the_algorithm_of_the_layers_inside_it() -> Result<()> {
    let (machine, device) = counted();
    let conv = candle_nn::conv2d(8, 8, 3, Default::default(), support::seeded_weights(DType::F32, &device))?;
    let (x, library_calls) =
        (seeded(1, (1, 8, 6, 6), &device)?, || machine.counts().calls_to("miopenCreateWithStream"));
    let builtin = x.apply(&conv)?;
    assert_eq!(library_calls(), 0);
    assert_close(&ConvPolicy::from(ConvAlgorithm::Vendor).scope(|| x.apply(&conv))?, &builtin, 1e-5);
    assert_eq!(library_calls(), 1);
    Ok(())
}

#[test]
fn a_scoped_policy_gives_the_products_inside_it_to_the_library_wherever_they_are_read() -> Result<()> {
    let (machine, device) = counted();
    let layer = candle_nn::linear(48, 40, support::seeded_weights(DType::F32, &device))?;
    let (x, library_calls) = (seeded(1, (36, 48), &device)?, || machine.counts().calls_to("rocblas_create_handle"));
    let builtin = x.apply(&layer)?.to_device(&Device::Cpu)?;
    assert_eq!(library_calls(), 0);
    assert_close(&MatmulPolicy::Vendor.scope(|| x.apply(&layer))?, &builtin, 1e-5);
    assert_eq!(library_calls(), 1);
    Ok(())
}

#[test]
fn an_index_out_of_range_fails_the_next_read_and_leaves_the_device_usable() -> Result<()> {
    let device = support::open(options());
    let table = Tensor::new(&[1f32, 2.0], &device)?;
    let error = table.index_select(&Tensor::new(&[0u32, 1 << 30], &device)?, 0)?.to_vec1::<f32>().unwrap_err();
    assert!(matches!(error.rocm_cause(), Some(roctane::Error::IndexOutOfRange { extent: 2, .. })), "{error}");
    assert_eq!(table.to_vec1::<f32>()?, [1.0, 2.0]);
    Ok(())
}

#[test]
fn mapped_files_load_as_weights_from_pinned_memory_and_the_last_file_wins() -> Result<()> {
    let ((machine, device), folder) = (counted(), tempfile::tempdir()?);
    let files = [1, 2].map(|seed| folder.path().join(format!("{seed}.safetensors")));
    let value = |seed| seeded(seed, (300, 400), &Device::Cpu);
    safetensors::save(&HashMap::from([("first", value(1)?), ("both", value(1)?)]), &files[0])?;
    safetensors::save(&HashMap::from([("both", value(2)?)]), &files[1])?;
    // SAFETY: the files are this test's own, and stay as they are.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&files, DType::F32, &device) }?;

    let loaded = [weights.get((300, 400), "first")?, weights.get((300, 400), "both")?];
    assert_eq!((runtime(&device).memory().in_use, machine.counts().misuses), (0, vec![]));
    assert_close(&loaded[0], &value(1)?, 0.0);
    assert_close(&loaded[1], &value(2)?, 0.0);
    assert!(weights.get(1, "absent").unwrap_err().to_string().contains("cannot find tensor absent"));
    Ok(())
}

#[test]
fn types_that_candle_only_stores_are_held_and_refuse_ops() -> Result<()> {
    let tensor = Tensor::from_raw_buffer(&[1, 2, 3], DType::F8E8M0, &[3], &device())?;
    assert!(tensor.neg().unwrap_err().to_string().contains("F8E8M0"));
    let back = tensor.to_device(&Device::Cpu)?;
    assert!(
        matches!(&*back.storage_and_layout().0, candle_core::Storage::Cpu(CpuStorage::F8E8M0(raw)) if raw == &[1, 2, 3])
    );
    Ok(())
}

#[test]
fn a_seed_repeats_its_draws_and_no_two_draws_are_alike() -> Result<()> {
    let device = support::open(options());
    let draws = |seed| {
        device.set_seed(seed)?;
        Result::Ok([host(&Tensor::randn(0f32, 1.0, 8, &device)?), host(&Tensor::randn(0f32, 1.0, 8, &device)?)])
    };
    let (first, other) = (draws(7)?, draws(8)?);
    assert_eq!((draws(7)?, device.get_current_seed()?), (first.clone(), 7));
    let mut all = [first, other].concat().concat();
    all.sort_by(f64::total_cmp);
    all.dedup();
    assert_eq!(all.len(), 32);
    Ok(())
}

#[test]
fn a_custom_op_with_no_rocm_form_is_an_error_and_never_runs_on_the_cpu() -> Result<()> {
    struct OnlyCpu;
    impl CustomOp1 for OnlyCpu {
        fn name(&self) -> &'static str {
            "only-cpu"
        }
        fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
            Ok((storage.clone(), layout.shape().clone()))
        }
    }
    let error = seeded(1, 3, &device())?.apply_op1(OnlyCpu).unwrap_err();
    assert!(error.to_string().contains("the custom op `only-cpu` has no `rocm_fwd`; write one"), "{error}");
    Ok(())
}
