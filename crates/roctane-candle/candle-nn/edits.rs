//! Every change that is made to the published candle-nn. What they call is in `src/rocm.rs`.
//!
//! A fused op has no backward pass, so the prologues leave tensors that need gradients to upstream's own code.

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
    Edit { name: "layer norm", files: OPS, change: After("CustomOp3 for LayerNorm {", "rocm_fwd!(3, layer_norm, eps);") },
    Edit {
        name: "attention",
        files: OPS,
        change: After("CustomOp3 for Sdpa {", "rocm_fwd!(3, sdpa, scale, softcapping, mask, do_causal);"),
    },
    Edit { name: "`rope`", files: ROTARY, change: After("CustomOp3 for RotaryEmb {", "rocm_fwd!(3, rope);") },
    Edit { name: "`rope_i`", files: ROTARY, change: After("CustomOp3 for RotaryEmbI {", "rocm_fwd!(3, rope_i);") },
    Edit { name: "`rope_thd`", files: ROTARY, change: After("CustomOp3 for RotaryEmbThd {", "rocm_fwd!(3, rope_thd);") },
    // What upstream builds from several passes.
    Edit {
        name: "softmax of any axis",
        files: OPS,
        change: Prologue(
            "softmax",
            r#"if crate::rocm::applies(&[xs]) { return crate::rocm::softmax(xs, dim.to_index(xs.shape(), "softmax")?); }"#,
        ),
    },
    Edit {
        name: "a softmax between two products is attention",
        files: OPS,
        change: Prologue(
            "softmax_last_dim",
            "if crate::rocm::applies(&[xs]) && xs.rank() > 0 { return crate::rocm::softmax(xs, xs.rank() - 1); }",
        ),
    },
    Edit {
        name: "log-softmax",
        files: OPS,
        change: Prologue(
            "log_softmax",
            r#"if crate::rocm::applies(&[xs]) { return crate::rocm::log_softmax(xs, d.to_index(xs.shape(), "log-softmax")?); }"#,
        ),
    },
    Edit {
        name: "layer norm with no bias, or of a strided tensor",
        files: &["src/layer_norm.rs"],
        change: Prologue(
            "LayerNorm::forward",
            "if crate::rocm::applies_with(x, &self.weight, &self.bias) && x.rank() > 0 && self.weight.dims() == &x.dims()[x.rank() - 1..] {
                 return crate::rocm::norm_layer(x, &self.weight, self.bias.as_ref(), self.remove_mean, self.eps);
             }",
        ),
    },
    Edit {
        name: "GroupNorm",
        files: &["src/group_norm.rs"],
        change: After(
            "let x_dtype = x.dtype();",
            "if crate::rocm::applies(&[x, &self.weight, &self.bias]) {
                 return candle::rocm::fused::group_norm(x, &self.weight, &self.bias, self.num_groups, self.eps);
             }",
        ),
    },
    Edit {
        name: "1-D convolution with its bias",
        files: &["src/conv.rs"],
        change: Prologue("Conv1d::forward", "fused_conv!(1, self, x);"),
    },
    Edit {
        name: "2-D convolution with its bias",
        files: &["src/conv.rs"],
        change: Prologue("Conv2d::forward", "fused_conv!(2, self, x);"),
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
];

const WEIGHT_SCOPE: &str = "let _scope = candle::rocm::WeightScope::enter();";
