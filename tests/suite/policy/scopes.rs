//! Where a policy applies.

use std::sync::Barrier;

use roctane::ConvAlgorithm::{Builtin, Im2col, Vendor};
use roctane::{Conv, ConvPolicy, DType, Device, Error};

use super::{Layer, radeon, ran};
use crate::support;

#[test]
fn the_narrowest_setting_wins() {
    let machine = radeon().build();
    let device = Device::open(support::options_on(&machine, 0).conv_policy(Vendor)).unwrap();
    let (layer, handle) = (Layer::new(&device, DType::F32, 4), device.with_conv_policy(Im2col));
    assert_eq!([&handle, &device].map(|device| layer.check(device).algorithm), [Im2col, Vendor]);
    assert_eq!(ran(&machine), [1, 1, 0]);
    ConvPolicy::default().scope(|| {
        assert_eq!(ConvPolicy::from(Vendor).scope(|| layer.check(&handle).algorithm), Vendor);
        assert_eq!(layer.check(&handle).algorithm, Builtin);
        device.conv2d(&layer.input, &layer.filter, Conv::default().algorithm(Im2col)).unwrap();
    });
    assert_eq!(ran(&machine), [2, 2, 1]);
}

#[test]
fn a_scope_ends_with_a_panic_too() {
    let device = support::sim("gfx1100");
    let unwind = || ConvPolicy::from(Vendor).scope(|| std::panic::resume_unwind(Box::new(())));
    assert!(std::panic::catch_unwind(unwind).is_err());
    assert_eq!(Layer::new(&device, DType::F32, 4).check(&device).algorithm, Builtin);
}

#[test]
fn threads_that_share_one_device_value_each_keep_their_own_policy() {
    let machine = radeon().build();
    let device = support::device_on(&machine);
    let (layer, all_inside) = (Layer::new(&device, DType::F32, 6), Barrier::new(4));
    std::thread::scope(|threads| {
        for (algorithm, times) in [(Vendor, 9), (Vendor, 8), (Im2col, 7), (Builtin, 5)] {
            let (device, layer, all_inside) = (&device, &layer, &all_inside);
            threads.spawn(move || {
                ConvPolicy::from(algorithm).scope(|| {
                    all_inside.wait();
                    (0..times).for_each(|_| assert_eq!(layer.check(device).algorithm, algorithm));
                });
            });
        }
    });
    assert_eq!(ran(&machine), [17, 7, 5]);
    drop((layer, device));
    support::assert_clean(&machine);
}

#[test]
fn rules_choose_for_each_convolution_and_name_themselves() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("Rules.TOML");
    let rules = "\u{feff}version = 1\r\n[[rule]]\r\npixels = 9\r\nalgorithm = 'auto'\r\n\
                 [[rule]]\r\narch = 'gfx11*'\r\npixels = { max = 16 }\r\nalgorithm = 'im2col'\r\n";
    std::fs::write(&file, rules).unwrap();
    let device = support::sim("gfx1100").with_conv_policy(file.to_str().unwrap().parse::<ConvPolicy>().unwrap());
    let used = [3, 4, 5].map(|side| Layer::new(&device, DType::F32, side).check(&device));
    assert_eq!(used.each_ref().map(|used| used.algorithm), [Builtin, Im2col, Builtin]);
    assert!(used[1].reason.starts_with(&format!("rule 2 of {}", file.display())), "{used:?}");
}

#[test]
fn what_is_no_policy_is_refused() {
    assert!(matches!("miopen".parse::<ConvPolicy>(), Err(Error::InvalidOption { .. })));
    assert!(matches!("absent.toml".parse::<ConvPolicy>(), Err(Error::Io { .. })));
    let error = ConvPolicy::from_file(support::data("ldm.safetensors")).unwrap_err().to_string();
    assert!(error.contains("ldm.safetensors is no file of convolution rules"), "{error}");
}

#[test]
fn a_plan_is_not_run_under_another_policy_than_its_own() {
    let device = support::sim("gfx1100");
    let (layer, other) = (Layer::new(&device, DType::F32, 4), device.with_conv_policy(Vendor));
    let plan = device.plan(|device| layer.convolve(device)).unwrap();
    assert!(plan.is_current(&device) && !plan.is_current(&other));
    assert!(other.run(&plan, |device| layer.convolve(device)).unwrap_err().to_string().contains("policy"));
}
