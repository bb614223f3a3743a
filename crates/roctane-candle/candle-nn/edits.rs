//! Every change that is made to the published candle-nn. What they call is in `src/rocm.rs`.

use roctane_candle_graft::Change::{After, Prologue, ReplaceAll};
use roctane_candle_graft::Edit;

const OPS: &[&str] = &["src/ops.rs"];
const ROTARY: &[&str] = &["src/rotary_emb.rs"];

pub const EDITS: &[Edit] = &[
    Edit { name: "`include!` takes no inner doc comments", files: &["src/lib.rs"], change: ReplaceAll("//!", "//") },
    // Upstream's custom ops.
    Edit { name: "sigmoid", files: OPS, change: After("CustomOp1 for Sigmoid {", "rocm_fwd!(1, sigmoid);") },
    Edit {
        name: "softmax of the last axis",
        files: OPS,
        change: After("CustomOp1 for SoftmaxLastDim {", "rocm_fwd!(1, softmax_last_dim);"),
    },
    Edit { name: "RMS norm", files: OPS, change: After("CustomOp2 for RmsNorm {", "rocm_fwd!(2, rms_norm, eps);") },
    Edit {
        name: "layer norm",
        files: OPS,
        change: After("CustomOp3 for LayerNorm {", "rocm_fwd!(3, layer_norm, eps);"),
    },
    Edit {
        name: "attention",
        files: OPS,
        change: After("CustomOp3 for Sdpa {", "rocm_fwd!(3, sdpa, scale, softcapping, mask, do_causal);"),
    },
    Edit { name: "`rope`", files: ROTARY, change: After("CustomOp3 for RotaryEmb {", "rocm_fwd!(3, rope);") },
    Edit { name: "`rope_i`", files: ROTARY, change: After("CustomOp3 for RotaryEmbI {", "rocm_fwd!(3, rope_i);") },
    Edit {
        name: "`rope_thd`",
        files: ROTARY,
        change: After("CustomOp3 for RotaryEmbThd {", "rocm_fwd!(3, rope_thd);"),
    },
    Edit {
        name: "the products of mixed experts say that an alias of CUDA has none",
        files: &["src/moe.rs"],
        change: ReplaceAll(
            "is only implemented for the cuda backend",
            "needs Candle's CUDA kernels, which neither the CPU nor the rocm device has; \
             build candle-transformers without its `cuda` feature, or use the model's unfused experts",
        ),
    },
    // Budgets.
    Edit {
        name: "what `VarBuilder` gives counts as weights",
        files: &["src/var_builder.rs"],
        change: Prologue("VarBuilderArgs::get_with_hints_dtype", WEIGHT_SCOPE),
    },
    Edit {
        name: "what `VarBuilder` gives with no shape counts as weights",
        files: &["src/var_builder.rs"],
        change: Prologue("VarBuilderArgs::get_unchecked_dtype", WEIGHT_SCOPE),
    },
    // Small weights, and LoRAs.
    Edit {
        name: "what `VarBuilder` gives takes its fp8 scale and its LoRAs",
        files: &["src/var_builder.rs"],
        change: Prologue("VarBuilder::from_backend", "let backend = crate::rocm_weights::finishing(backend);"),
    },
    Edit {
        name: "a buffer's fp8 has the scales that it lists",
        files: &["src/var_builder.rs"],
        change: Prologue("VarBuilder::from_buffered_safetensors", "crate::rocm_weights::check_scales(&data, dev)?;"),
    },
    Edit {
        name: "a slice's fp8 has the scales that it lists",
        files: &["src/var_builder.rs"],
        change: Prologue("VarBuilder::from_slice_safetensors", "crate::rocm_weights::check_scales(data, dev)?;"),
    },
];

const WEIGHT_SCOPE: &str = "let _scope = candle::rocm::WeightScope::enter();";
