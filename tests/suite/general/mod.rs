//! The general ops, against plain references on the host.

mod arrays;
mod casts;
mod layouts;
mod pointwise;
mod reductions;
