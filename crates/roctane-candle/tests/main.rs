//! The tests of Candle's `rocm` device: one binary, one module a topic.

// candle-nn's tests know the core by this name.
extern crate candle_core as candle;

mod device;
mod flash;
mod fusion;
mod groups;
mod layouts;
mod manifests;
mod models;
mod offload;
mod ops;
mod pipelines;
mod pretrained;
mod quantized;
mod support;
mod vae;
mod weights;

/// The published tests, as `build.rs` leaves them.
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod upstream {
    macro_rules! test_rocm {
        ($test:ident, $($other_devices:ident),*) => {
            mod $test {
                #[test]
                fn rocm() {
                    super::$test(&crate::support::device()).unwrap();
                }
            }
        };
    }

    include!(concat!(env!("OUT_DIR"), "/modules.rs"));
}
