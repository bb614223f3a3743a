//! `--conv`, `tune` and `bench conv`.

use std::fs;

use serde_json::Value;

use crate::{Folder, Run};

const DECODE: &str = "decode --model @sd --latent @one-pixel.latent.safetensors --out a.png --dtype f32 --json";

fn algorithms(report: &Value) -> Vec<&str> {
    report["convolutions"].as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn the_flag_beats_the_variable_and_the_report_gives_the_reason() {
    let folder = Folder::new();
    let report = folder.roctane(DECODE).env("ROCTANE_CONV", "im2col").json(0);
    assert_eq!(algorithms(&report), ["im2col"]);
    let report = folder.roctane(&format!("{DECODE} --conv vendor")).env("ROCTANE_CONV", "im2col").json(0);
    assert_eq!(algorithms(&report), ["vendor"]);
    assert_eq!(report["convolution_reasons"]["vendor"][0], "the policy asks for it (MIOpen 3.4.0)");
    let log = folder.roctane(&format!("{DECODE} --conv vendor")).env("ROCTANE_LOG", "debug").succeeds().err;
    assert!(log.contains("algorithm=vendor reason=the policy asks for it"), "{log}");
}

#[test]
fn a_file_of_rules_mixes_algorithms_and_a_faulty_one_is_refused_by_line() {
    let folder = Folder::new();
    fs::write(folder.path("rules.toml"), "version = 1\n[[rule]]\nkernel = 1\nalgorithm = 'im2col'").unwrap();
    assert_eq!(algorithms(&folder.roctane(&format!("{DECODE} --conv rules.toml")).json(0)), ["builtin", "im2col"]);
    fs::write(folder.path("rules.toml"), "version = 1\n[[rule]]\nalgorithm = 'fft'").unwrap();
    folder.roctane(DECODE).env("ROCTANE_CONV", "rules.toml").fails_with(&["rules.toml", "line 3", "`fft`"]);
    folder.roctane(DECODE).env("ROCTANE_CONV", "fft").fails_with(&["ROCTANE_CONV", "builtin, vendor, im2col"]);
}

#[test]
fn a_decode_of_the_tuned_size_takes_a_stored_winner_for_every_layer() {
    let folder = Folder::new();
    let tuned = |line: &str| folder.roctane(line).env("ROCTANE_TUNING", "winners.json").json(0);
    let tuning = tuned("tune --model @sd --size 4x4 --dtype f32 --json");
    let layers = tuning["convolutions"].as_array().unwrap();
    assert!(layers.iter().all(|layer| layer["seconds"].as_object().unwrap().len() == 3), "{tuning}");

    let report = tuned(DECODE);
    for algorithm in algorithms(&report) {
        assert!(layers.iter().any(|layer| layer["winner"] == algorithm), "{report}");
        let reasons = report["convolution_reasons"][algorithm].as_array().unwrap();
        assert!(reasons.iter().all(|reason| reason.as_str().unwrap().starts_with("tuning found")), "{report}");
    }
    folder.roctane("tune --model @sd --size 5").fails_with(&["multiples of 4"]);
}

#[test]
fn the_benchmark_times_each_algorithm_plain_and_fused() {
    let folder = Folder::new();
    // A deeper layer of so few pixels would divide its sums, which takes workspace.
    let report = folder.roctane("bench conv --size 8 --runs 1 --layer 4-512 --json").json(0);
    let rows = report["layers"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["algorithm"]).collect::<Vec<_>>(), ["builtin", "vendor", "im2col"]);
    for row in rows {
        assert!(["plain", "fused"].iter().all(|form| row[form]["tflops"].as_f64().unwrap() > 0.0), "{row}");
        assert_eq!(row["plain"]["workspace_bytes"] == 0, row["algorithm"] == "builtin", "{row}");
    }
    folder.roctane("bench conv --layer 7x7").fails_with(&["7x7", "3x3 128-128 @1024"]);
}

#[test]
fn a_layer_is_tuned_in_both_layouts_with_no_model() {
    let folder = Folder::new();
    let tuning = folder.roctane("tune --matmul 40x16x24 --dtype f32 --json").env("ROCTANE_TUNING", "t.json").json(0);
    let [candle, burn] = &tuning["products"].as_array().unwrap()[..] else { panic!("{tuning}") };
    for (product, layout) in [(candle, "columns"), (burn, "rows")] {
        assert_eq!(product["product"], format!("f32 product 40x16x24, batch 1, left by rows, right by {layout}"));
        assert_eq!(product["seconds"].as_object().unwrap().len(), 3, "{product}");
        assert!(product["seconds"][product["winner"].as_str().unwrap()].is_f64(), "{product}");
    }
    folder.roctane("tune --matmul 1x1x1").env("ROCTANE_MATMUL", "fast").fails_with(&["ROCTANE_MATMUL", "or vendor"]);
}
