//! The mistakes that the stand-in MIOpen catches.

use std::ptr::null_mut;

use roctane_miopen_sys::*;

use crate::{DeviceSpec, Machine};

/// Runs a 3x3 convolution, and returns the misuse if there was one.
fn convolve(spec: DeviceSpec, swapped: bool, solution: u64, workspace_bytes: usize) -> Option<String> {
    let machine = Machine::new([spec]);
    let (hip, miopen) = (machine.hip(), machine.miopen().unwrap());
    let (mut handle, mut conv) = (null_mut(), null_mut());
    // SAFETY: every pointer is a valid place for its answer, or an array of four.
    let status = unsafe {
        miopen.miopenCreateWithStream(&mut handle, null_mut());
        miopen.miopenCreateConvolutionDescriptor(&mut conv);
        miopen.miopenInitConvolutionDescriptor(conv, miopenConvolution, 1, 1, 1, 1, 1, 1);
        let [mut w, mut x, y, workspace] = [[4, 2, 3, 3], [1, 2, 5, 5], [1, 4, 5, 5], [1; 4]].map(|shape| {
            let (mut tensor, mut data) = (null_mut(), null_mut());
            let strides = [shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1];
            miopen.miopenCreateTensorDescriptor(&mut tensor);
            miopen.miopenSetTensorDescriptor(tensor, miopenFloat, 4, shape.as_ptr(), strides.as_ptr());
            hip.hipMalloc(&mut data, 4096);
            (tensor, data)
        });
        if swapped {
            std::mem::swap(&mut w, &mut x);
        }
        miopen.miopenConvolutionForwardImmediate(
            handle,
            w.0,
            w.1,
            x.0,
            x.1,
            conv,
            y.0,
            y.1,
            workspace.1,
            workspace_bytes,
            solution,
        )
    };
    let misuse = machine.counts().misuses.pop();
    assert_eq!(status == miopenStatusSuccess, misuse.is_none());
    misuse
}

#[test]
fn a_swap_a_short_workspace_an_unknown_solution_and_a_missing_tensile_file_are_caught() {
    let radeon = || DeviceSpec::new("gfx1100").unwrap();
    assert_eq!(convolve(radeon(), false, 91, 1800), None);
    assert!(convolve(radeon(), true, 91, 1800).unwrap().contains("the weights come first"));
    assert!(convolve(radeon(), false, 91, 1799).unwrap().contains("needs 1800 bytes"));
    assert!(convolve(radeon(), false, 107, 1800).unwrap().contains("was not offered"));
    assert!(convolve(radeon().without_tensile_file(), false, 91, 1800).unwrap().contains("would abort"));
}
