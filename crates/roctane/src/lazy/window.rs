//! The nodes that each thread has recorded lately.
//!
//! A denoising loop never reads, so work must start by itself. It starts late, because a shadowed Rust variable lives
//! until its function returns, and so a fresh temporary looks wanted. While the GPU is idle it starts sooner, and the
//! window then grows to its full length.

use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};

use super::node::Node;
use crate::sync::lock;

/// How many of the youngest nodes go on waiting. They are grouped twice, so they are few.
const YOUNG: usize = 64;
/// The nodes that run when a window first fills, which grow by as many each time, and the most that ever do.
const FIRST_OLD: usize = 48;
const MOST_OLD: usize = 192;

struct Window {
    thread: ThreadId,
    nodes: Vec<Weak<Node>>,
    /// How many have come that are not yet old, the dropped ones included.
    count: usize,
    /// How many are old when it is next full, and the id of the last of those.
    old: usize,
    last_old: u64,
    /// The device's count of waits at its last node.
    waits: u64,
}

impl Window {
    /// Starts short again, unless so much still waits that it might then never fill.
    fn restart(&mut self) {
        self.nodes.retain(|node| node.upgrade().is_some_and(|node| node.is_due()));
        if self.nodes.len() < FIRST_OLD {
            (self.count, self.old) = (self.nodes.len(), FIRST_OLD);
        }
    }

    /// Forgets the nodes that need no running, and gives the others that the program holds.
    fn held(&mut self) -> Vec<Arc<Node>> {
        let mut held = Vec::new();
        self.nodes.retain(|node| {
            let node = node.upgrade().filter(|node| node.is_due());
            node.map(|node| held.extend(node.is_held().then_some(node))).is_some()
        });
        held
    }
}

#[derive(Default)]
pub(super) struct Windows(Mutex<Vec<Window>>);

impl Windows {
    /// Adds a node to this thread's window. If that fills it, the result is the nodes that the program holds, and the
    /// last id of its old part. `waits` is how often the host has waited for the device.
    pub fn push(&self, node: &Arc<Node>, waits: u64) -> Option<(Vec<Arc<Node>>, u64)> {
        let (mut windows, thread) = (lock(&self.0), thread::current().id());
        let index = windows.iter().position(|window| window.thread == thread).unwrap_or_else(|| {
            // A thread that has ended leaves its window behind.
            windows.retain(|window| window.nodes.iter().filter_map(Weak::upgrade).any(|node| node.is_due()));
            windows.push(Window { thread, nodes: Vec::new(), count: 0, old: FIRST_OLD, last_old: 0, waits });
            windows.len() - 1
        });
        let window = &mut windows[index];
        if std::mem::replace(&mut window.waits, waits) != waits {
            window.restart();
        }
        window.nodes.push(Arc::downgrade(node));
        window.count += 1;
        if window.count == window.old {
            window.last_old = node.id;
        }
        (window.count == window.old + YOUNG).then(|| {
            (window.count, window.old) = (YOUNG, MOST_OLD.min(window.old + FIRST_OLD));
            (window.held(), window.last_old)
        })
    }

    /// Empties every window. The result is the nodes that the program holds: this thread's, and then the others'.
    pub fn drain(&self) -> [Vec<Arc<Node>>; 2] {
        let (windows, thread) = (std::mem::take(&mut *lock(&self.0)), thread::current().id());
        let mut held = [Vec::new(), Vec::new()];
        for mut window in windows {
            held[usize::from(window.thread != thread)].append(&mut window.held());
        }
        held
    }
}
