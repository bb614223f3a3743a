//! The scheduler of one workgroup's lanes.
//!
//! A wave runs alone from one barrier to the next, in passes: each pass takes all its lanes to their next barrier,
//! wave operation or exit (`prelude/lanes.h`). So one wave is always as far ahead of another as barriers allow, and
//! which one leads varies by workgroup and by barrier. The work here is per wave and not per lane, which keeps an
//! unoptimised build of this crate usable.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

use super::Launch;
use super::abi::{BARRIER, Context, DONE, Group, Lane, MATRIX, PARTIAL_WAVE, SHUFFLE};
use crate::state::{POISON, lock};

/// The compiler refuses a function with a larger frame, since the stacks have no guard pages.
pub(crate) const MAX_FRAME_BYTES: usize = 64 << 10;
/// The odd part spreads the stacks over the sets of the cache and of the TLB.
const STACK_BYTES: usize = 2 * MAX_FRAME_BYTES + 4096 + 17 * 64;

/// Stacks are the spare capacity of these vectors. They are kept, because touching a page first is slow.
static SPARE_STACKS: Mutex<Vec<Vec<u128>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
struct Wave {
    first_lane: usize,
    /// All its lanes, as a mask. The last wave of a workgroup may be short.
    present: u64,
    live: u64,
    /// The lanes that its chain passes through.
    chained: u64,
}

/// Runs workgroups of one launch, one after another, on the thread that made it.
pub(super) struct Runner<'a> {
    launch: &'a Launch,
    /// Kernels write to the group and the lanes, so both are reached only through raw pointers.
    group: *mut Group,
    lanes: *mut [Lane],
    waves: Vec<Wave>,
    stacks: Vec<u128>,
    /// This thread's pointer to `group`, in the module's thread-local storage.
    anchor: *mut *mut Group,
    pub matrix_ops: u64,
}

impl<'a> Runner<'a> {
    pub fn new(launch: &'a Launch) -> Result<Self, String> {
        let [width, height, depth] = launch.block;
        let (threads, wave_size) = ((width * height * depth) as usize, launch.wave_size as usize);
        let mut stacks = lock(&SPARE_STACKS).pop().unwrap_or_default();
        let bytes = threads * STACK_BYTES;
        if stacks.capacity() * size_of::<u128>() < bytes {
            stacks = Vec::new();
            stacks
                .try_reserve_exact(bytes / size_of::<u128>())
                .map_err(|_| format!("the host can't spare {bytes} bytes for its lanes' stacks"))?;
        }

        // SAFETY: a group is integers, raw pointers and an optional function.
        let mut group: Box<Group> = Box::new(unsafe { std::mem::zeroed() });
        group.arguments = launch.arguments.0.as_ptr().cast();
        (group.block_size, group.grid_size) = (launch.block, launch.grid);
        (group.wave_size, group.foreign_layout) = (launch.wave_size, launch.foreign_matrix_layout.into());
        let group = Box::into_raw(group);

        // x86-64 enters a function with a return address on the stack.
        let entry_offset = if cfg!(target_arch = "x86_64") { 8 } else { 0 };
        let base = stacks.as_mut_ptr().cast::<u8>();
        let lanes = (0..threads as u32).map(|index| {
            let stack = base.wrapping_add((index as usize + 1) * STACK_BYTES - entry_offset);
            Lane {
                context: Context { pc: launch.kernel.start as *const c_void, sp: stack, fp: null_mut() },
                next: null_mut(),
                group,
                stack,
                thread: [index % width, index / width % height, index / width / height],
                in_wave: index % launch.wave_size,
            }
        });
        let waves = (0..threads).step_by(wave_size).map(|first_lane| {
            let present = u64::MAX >> (64 - wave_size.min(threads - first_lane));
            Wave { first_lane, present, live: present, chained: 0 }
        });
        Ok(Self {
            launch,
            group,
            lanes: Box::into_raw(lanes.collect()),
            waves: waves.collect(),
            stacks,
            // SAFETY: it only takes an address.
            anchor: unsafe { (launch.kernel.module.locate)() },
            matrix_ops: 0,
        })
    }

    /// Runs one workgroup to its end. After an error the lanes are left mid-kernel, and the runner must be dropped.
    pub fn run(&mut self, index: u64) -> Result<(), String> {
        let [width, height, _] = self.launch.grid.map(u64::from);
        let block = [(index % width) as u32, (index / width % height) as u32, (index / width / height) as u32];
        let storage = self.launch.kernel.module.thread_block;
        // SAFETY: no lane is running, and `storage` describes this thread's block, in which the anchor lies.
        unsafe {
            if self.launch.kernel.uses_lds {
                self.anchor.cast::<u8>().sub(storage.anchor).write_bytes(POISON, storage.bytes);
            }
            *self.anchor = self.group;
            (*self.group).block = block;
        }
        self.waves.iter_mut().for_each(|wave| wave.live = wave.present);
        self.run_waves(index).map_err(|why| format!("in workgroup {block:?}, {why}"))
    }

    /// As on the hardware, a barrier waits only for the waves that have not ended.
    fn run_waves(&mut self, index: u64) -> Result<(), String> {
        let count = self.waves.len();
        let mut phase = 0u64;
        loop {
            // The parity of the bits has no period, so no loop of barriers can stay in step with it.
            let backwards = (index.count_ones() + phase.count_ones()) % 2 == 1;
            let mut barrier = None;
            for turn in 0..count {
                let Some(site) = self.run_wave(if backwards { count - 1 - turn } else { turn })? else { continue };
                if let Some(other) = barrier.replace(site).filter(|&other| other != site) {
                    return Err(format!(
                        "waves diverged: one waits at {}, another at {}",
                        describe(other),
                        describe(site)
                    ));
                }
            }
            if barrier.is_none() {
                return Ok(());
            }
            phase += 1;
        }
    }

    /// Runs a wave up to a barrier, whose site it returns, or to its end.
    fn run_wave(&mut self, index: usize) -> Result<Option<u32>, String> {
        let (group, resume) = (self.group, self.launch.kernel.module.resume);
        let wave = &mut self.waves[index];
        let lanes = self.lanes.cast::<Lane>().wrapping_add(wave.first_lane);
        while wave.live != 0 {
            // SAFETY: the masks name only lanes that exist. Each live one is at its start or waits in `meet`, and the
            // chain leads back here. What the kernel does with its arguments is the launcher's responsibility.
            let (site, other_site) = unsafe {
                if wave.chained != wave.live {
                    let mut next = &raw mut (*group).scheduler;
                    for lane in (0..64).rev().filter(|lane| wave.live >> lane & 1 == 1) {
                        (*lanes.add(lane)).next = next;
                        next = lanes.add(lane);
                    }
                    wave.chained = wave.live;
                }
                (*group).current = lanes.add(wave.live.trailing_zeros() as usize);
                ((*group).live, (*group).exited, (*group).site) = (wave.live, 0, 0);
                resume(group);
                wave.live &= !(*group).exited;
                ((*group).site, (*group).other_site)
            };
            if other_site != 0 {
                let (first, second) = (describe(other_site), describe(site));
                return Err(format!("the lanes of wave {index} diverged: some wait at {first}, others at {second}"));
            }
            match site & 3 {
                0 => break,
                BARRIER => return Ok(Some(site)),
                kind => self.matrix_ops += u64::from(kind == MATRIX),
            }
            // SAFETY: every live lane has left its operands in the group, and the operation is theirs.
            let verdict = unsafe {
                (*group).live = wave.live;
                (*group).op.map_or(DONE, |op| op(group))
            };
            let problem = match verdict {
                DONE => continue,
                PARTIAL_WAVE => "without all the lanes that it takes",
                _ => "with operands in lanes 16-31 that differ from those in lanes 0-15",
            };
            return Err(format!("wave {index} reached {} {problem}", describe(site)));
        }
        Ok(None)
    }
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        // SAFETY: both came from `Box::into_raw`, and no lane will run again.
        unsafe { drop((Box::from_raw(self.group), Box::from_raw(self.lanes))) };
        lock(&SPARE_STACKS).push(std::mem::take(&mut self.stacks));
    }
}

fn describe(site: u32) -> String {
    let what = match site & 3 {
        BARRIER => "the barrier",
        SHUFFLE => "the shuffle",
        _ => "the matrix builtin",
    };
    format!("{what} on line {}", site >> 2)
}
