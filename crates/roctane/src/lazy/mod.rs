//! The lazy graph that the framework adapters record into. It is hidden, and outside the promise of stability.
//!
//! An op goes through four stages.
//!
//! 1. `record` checks it, and makes a `node`. The adapter gets a [`Value`], which is a view of that node.
//! 2. `patterns` may put a larger op in its place, there and then. Only these change how a result is rounded.
//! 3. It waits in its thread's `window` until it is old, or until `access` wants it.
//! 4. `group` divides the waiting nodes among kernels, and `run` queues those.
//!
//! A node's value never changes, and a node keeps its op until its result is stored. So grouping can cost time or
//! memory, but cannot make a result wrong: whatever was fused away is computed again if it is read.

mod access;
mod attend;
mod expression;
mod filters;
mod form;
mod graph;
mod group;
mod kept;
mod load;
mod node;
mod op;
mod patterns;
mod record;
mod run;
mod scope;
mod small;
mod value;
mod window;

pub use attend::Scoring;
pub(crate) use expression::sample_programs;
pub use expression::{Expression, Generation, Pointwise, RowKind, RowNorm, Term};
pub use graph::Graph;
pub use record::Input;
pub use scope::WeightScope;
pub use small::{Blocks, Side};
pub use value::Value;

pub use crate::weights::{Asked, Scales, Scaling, explain_safetensors};
