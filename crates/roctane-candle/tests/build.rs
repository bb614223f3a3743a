//! Puts upstream's tests, turned to the `rocm` device, in `OUT_DIR`.

use roctane_candle_graft::Change::ReplaceAll;
use roctane_candle_graft::{CANDLE_CORE, CANDLE_NN, Change, Edit};

const ON_EACH_DEVICE: Change = ReplaceAll("test_device!(", "test_rocm!(");
const ON_THE_CPU: Change = ReplaceAll("Device::Cpu", "Device::clone(&crate::support::device())");
const QUANTIZED: &[&str] = &["tests/quantized_tests.rs"];

const CORE: &[Edit] = &[
    Edit {
        name: "device tests run on ROCm",
        files: &[
            "tests/bilinear_tests.rs",
            "tests/conv_tests.rs",
            "tests/grad_tests.rs",
            "tests/layout_tests.rs",
            "tests/matmul_tests.rs",
            "tests/pool_tests.rs",
            "tests/quantized_tests.rs",
            "tests/tensor_tests.rs",
        ],
        change: ON_EACH_DEVICE,
    },
    Edit { name: "indexing runs on ROCm", files: &["tests/indexing_tests.rs"], change: ON_THE_CPU },
    Edit { name: "the file is a module, not a crate", files: QUANTIZED, change: ReplaceAll("crate::", "self::") },
    Edit {
        name: "where each device has a product of its own, ROCm's is the exact one",
        files: QUANTIZED,
        change: ReplaceAll(
            "match device {",
            "match device { Device::Rocm(_) => crate::quantized::assert_exact_q4_0(&res, &lhs, &tensor_rhs)?,",
        ),
    },
    Edit {
        name: "the CPU's own quantized tests take minutes unoptimised",
        files: QUANTIZED,
        change: ReplaceAll("#[test]", "#[cfg(any())]"),
    },
];

const NN: &[Edit] = &[
    Edit { name: "device tests run on ROCm", files: &["tests/ops.rs"], change: ON_EACH_DEVICE },
    Edit {
        name: "the layers' tests run on ROCm",
        files: &[
            "tests/batch_norm.rs",
            "tests/group_norm.rs",
            "tests/kv_cache.rs",
            "tests/layer_norm.rs",
            "tests/loss.rs",
            "tests/one_hot.rs",
            "tests/optim.rs",
            "tests/rnn.rs",
        ],
        change: ON_THE_CPU,
    },
    Edit {
        name: "one test of the CPU expects its very bits",
        files: &["tests/optim.rs"],
        change: ReplaceAll(
            "fn sgd_linear_regression",
            r#"#[ignore = "it expects the CPU's last bit"] fn sgd_linear_regression"#,
        ),
    },
    Edit {
        name: "Metal's attention tests are built",
        files: &["tests/sdpa.rs"],
        change: ReplaceAll(r#"#[cfg(feature = "metal")]"#, ""),
    },
    Edit {
        name: "Metal's attention tests run on ROCm",
        files: &["tests/sdpa.rs"],
        change: ReplaceAll("Device::new_metal(0)?", "crate::support::device()"),
    },
];

fn main() -> std::io::Result<std::process::ExitCode> {
    let out = std::env::var("OUT_DIR").map_err(std::io::Error::other)?;
    let mut modules = std::collections::BTreeSet::new();
    for (name, edits) in [("candle-core", CORE), ("candle-nn", NN)] {
        for file in edits.iter().flat_map(|edit| edit.files) {
            let module = file.trim_start_matches("tests/").trim_end_matches(".rs");
            modules.insert(format!("#[path = {:?}] mod {module};\n", format!("{out}/{name}/{file}")));
        }
    }
    std::fs::write(format!("{out}/modules.rs"), String::from_iter(modules))?;
    Ok(roctane_candle_graft::graft(&[(&CANDLE_CORE, CORE), (&CANDLE_NN, NN)]))
}
