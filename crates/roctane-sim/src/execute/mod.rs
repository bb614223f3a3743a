//! Runs kernels: workgroups on a pool of threads, and the lanes of each as fibers.

mod abi;
mod module;
mod pool;
mod workgroup;

use std::sync::Arc;

pub(crate) use self::module::{Kernel, Module};
pub(crate) use self::workgroup::MAX_FRAME_BYTES;

pub(crate) const MAX_THREADS: u32 = 1024;
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub arguments: Arguments,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub wave_size: u32,
    pub foreign_matrix_layout: bool,
}

impl Launch {
    /// Runs every workgroup, and returns the number of matrix builtins executed, or what the kernel did wrong.
    pub fn run(self) -> Result<u64, String> {
        pool::run(self)
    }
}

/// A kernel's arguments, laid out and aligned as its parameters.
pub(crate) struct Arguments(Vec<Line>);

#[derive(Clone)]
#[repr(C, align(64))]
struct Line([usize; 64 / size_of::<usize>()]);

impl Arguments {
    pub fn zeroed(bytes: usize) -> Self {
        Self(vec![Line(Default::default()); bytes.div_ceil(size_of::<Line>())])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: lines are integers with no padding.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), size_of_val(&*self.0)) }
    }

    pub fn words(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|line| line.0)
    }
}

/// HIP's limits on a launch, including those that some releases enforce by silently truncating.
pub(crate) fn check_geometry(grid: [u32; 3], block: [u32; 3], launch_bound: u32) -> Result<(), String> {
    let threads: u128 = block.iter().map(|&size| u128::from(size)).product();
    let problem = if grid.contains(&0) || threads == 0 {
        "has an empty dimension".to_owned()
    } else if threads > MAX_THREADS.into() {
        format!("passes the limit of {MAX_THREADS} threads a block")
    } else if threads > launch_bound.into() {
        format!("passes its __launch_bounds__ of {launch_bound}")
    } else if (0..3).any(|axis| grid[axis] > MAX_GRID[axis]) {
        format!("passes the limit of {MAX_GRID:?} blocks")
    } else if (0..3).any(|axis| grid[axis].checked_mul(block[axis]).is_none()) {
        "has 2^32 threads or more in one dimension".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("a grid of {grid:?} blocks of {block:?} threads {problem}"))
}
