//! The objects of the stand-in MIOpen, rocBLAS and hipBLASLt, and the arithmetic that they share.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use half::{bf16, f16};

use super::{Handle, Outcome, State, misuse, new_handle};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Element {
    F32,
    F16,
    BF16,
    /// The standard's, which only factors have.
    E4M3,
}

/// Four axes of elements, with no address yet.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Array {
    pub element: Element,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub padding: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct LtProduct {
    pub transposed: [bool; 2],
    /// The bits of its steps.
    pub epilogue: c_int,
    pub bias: usize,
    pub bias_element: Option<Element>,
    /// The address of each factor's scale.
    pub scales: [usize; 2],
}

/// An address and a length, once they have been set.
pub(crate) type Workspace = Option<(usize, usize)>;

/// What a handle or a descriptor stands for. A descriptor is empty until it is set.
#[derive(Clone, Copy)]
pub(crate) enum Object {
    Miopen {
        device: usize,
        stream: Handle,
    },
    Rocblas {
        device: usize,
        stream: Handle,
        workspace: Workspace,
    },
    Tensor(Option<Array>),
    Convolution(Option<Window>),
    HipblasLt {
        device: usize,
    },
    LtLayout(Array),
    LtProduct(LtProduct),
    /// The most workspace.
    LtLimit(usize),
}

impl State {
    pub fn create_object<T>(&mut self, object: Object) -> *mut T {
        let handle = new_handle();
        self.objects.insert(handle, object);
        std::ptr::without_provenance_mut(handle)
    }

    pub fn object<T>(&self, pointer: *mut T) -> Option<Object> {
        self.objects.get(&pointer.addr()).copied()
    }

    /// Replaces an object with another of its kind, or destroys it. `code` answers a pointer that is not of `kind`.
    pub fn set_object<T>(
        &mut self,
        pointer: *mut T,
        kind: fn(&Object) -> bool,
        to: Option<Object>,
        code: c_int,
    ) -> Outcome {
        if !self.objects.get(&pointer.addr()).is_some_and(kind) {
            return misuse(code, "the object was destroyed, never created, or is of another kind");
        }
        self.objects.remove(&pointer.addr());
        self.objects.extend(to.map(|object| (pointer.addr(), object)));
        Ok(())
    }
}

impl Array {
    fn element_bytes(&self) -> usize {
        match self.element {
            Element::F32 => 4,
            Element::F16 | Element::BF16 => 2,
            Element::E4M3 => 1,
        }
    }

    /// From the first element to the end of the last.
    pub fn bytes(&self) -> usize {
        let last: usize = self.shape.iter().zip(self.strides).map(|(extent, stride)| (extent - 1) * stride).sum();
        (last + 1) * self.element_bytes()
    }

    pub fn permuted(&self, axes: [usize; 4]) -> Self {
        Self { shape: axes.map(|axis| self.shape[axis]), strides: axes.map(|axis| self.strides[axis]), ..*self }
    }

    fn for_each_address(&self, start: usize, mut visit: impl FnMut(usize)) {
        let ([n0, n1, n2, n3], [s0, s1, s2, s3]) = (self.shape, self.strides.map(|s| s * self.element_bytes()));
        for outer in 0..n0 * n1 * n2 {
            let line = start + outer / n2 / n1 * s0 + outer / n2 % n1 * s1 + outer % n2 * s2;
            (0..n3).for_each(|inner| visit(line + inner * s3));
        }
    }

    /// The elements in row-major order.
    ///
    /// # Safety
    /// The array's bytes from `start` on are allocated and aligned, and nothing else uses them now.
    pub unsafe fn read(&self, start: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.shape.iter().product());
        // SAFETY: the caller's promise.
        self.for_each_address(start, |address| unsafe {
            values.push(match self.element {
                Element::F32 => *with_exposed_provenance(address),
                Element::F16 => (*with_exposed_provenance::<f16>(address)).to_f32(),
                Element::BF16 => (*with_exposed_provenance::<bf16>(address)).to_f32(),
                Element::E4M3 => e4m3_value(*with_exposed_provenance(address)),
            });
        });
        values
    }

    /// Stores `value` of each row-major index.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    pub unsafe fn write(&self, start: usize, value: impl Fn(usize) -> f32) {
        let mut index = 0;
        // SAFETY: the caller's promise.
        self.for_each_address(start, |address| unsafe {
            match self.element {
                Element::F32 => *with_exposed_provenance_mut(address) = value(index),
                Element::F16 => *with_exposed_provenance_mut(address) = f16::from_f32(value(index)),
                Element::BF16 => *with_exposed_provenance_mut(address) = bf16::from_f32(value(index)),
                Element::E4M3 => unreachable!("no result has this type"),
            }
            index += 1;
        });
    }
}

fn e4m3_value(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = (f32::from(exponent > 0) + fraction) * 2f32.powi(exponent.max(1) - 7);
    if code & 0x7f == 0x7f { f32::NAN } else { magnitude.copysign(f32::from(code as i8)) }
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum(), 0.0, 0.0, 0.0];
    for (a, b) in a_runs.iter().zip(b_runs) {
        sums = [sums[0] + a[0] * b[0], sums[1] + a[1] * b[1], sums[2] + a[2] * b[2], sums[3] + a[3] * b[3]];
    }
    sums.iter().sum()
}

/// A library's call on its operands. The first is written and the last is workspace, which is left poisoned.
pub(crate) struct Job<'a> {
    pub kernel: &'static str,
    pub device: usize,
    pub stream: Handle,
    pub operands: &'a [(&'static str, Range<usize>)],
}

impl State {
    /// Checks a job's memory, and queues `run`. `code` answers operands that overlap or are misaligned.
    pub fn submit_job(&mut self, job: Job, code: c_int, run: impl FnOnce() + Send + 'static) -> Outcome {
        self.require_current("handle", job.device)?;
        let mut uses = Vec::new();
        for (index, (name, range)) in job.operands.iter().enumerate().filter(|(_, (_, range))| !range.is_empty()) {
            uses.push(self.device_range(name, range.start, range.len(), job.device)?);
            let mut written = [0, job.operands.len() - 1].into_iter().filter(|&other| other != index);
            if let Some(other) = written.find(|&other| meet(&job.operands[other].1, range)) {
                return misuse(code, format!("the {name} overlaps the {}", job.operands[other].0));
            }
            if !range.start.is_multiple_of(16) {
                return misuse(code, format!("the {name} is not aligned to 16 bytes"));
            }
        }
        let workspace = job.operands.last().map_or(0..0, |(_, range)| range.clone());
        let run = Box::new(move || {
            run();
            if !workspace.is_empty() {
                // SAFETY: the range was checked, and the queue checks that it is still allocated.
                unsafe {
                    with_exposed_provenance_mut::<u8>(workspace.start).write_bytes(super::POISON, workspace.len())
                };
            }
        });
        self.submit(std::ptr::without_provenance_mut(job.stream), super::Work::Task { uses, run })?;
        self.counts.kernels.entry(job.kernel.into()).or_default().launches += 1;
        Ok(())
    }

    /// The real rocBLAS aborts the process here.
    pub fn require_tensile(&self, device: usize, code: c_int) -> Outcome {
        let spec = &self.devices[device].spec;
        match spec.has_tensile_file {
            true => Ok(()),
            false => misuse(code, format!("rocBLAS has no Tensile file for {}, and would abort", spec.arch.processor)),
        }
    }
}

fn meet(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
