//! Puts upstream's source, with `edits.rs` applied, in `OUT_DIR`.

mod edits;

fn main() -> std::process::ExitCode {
    roctane_candle_graft::graft(&[(&roctane_candle_graft::CANDLE_CORE, edits::EDITS)])
}
