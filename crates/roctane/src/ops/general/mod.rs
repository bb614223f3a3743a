//! The ops that wait on memory and take any layout.
//!
//! Their kernels find elements through a `walk`, and share out rows in a `team`.

pub(super) mod bundle;
pub(super) mod copy;
pub(super) mod elementwise;
pub(super) mod functions;
pub(super) mod generate;
pub(super) mod index;
pub(super) mod index_faults;
pub(super) mod reduce;
pub(super) mod rotary;
pub(super) mod rows;
pub(super) mod sort;
pub(super) mod sum;
pub(super) mod team;
mod transformer;
pub(super) mod walk;
