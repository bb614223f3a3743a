//! Weights that a framework asks of a file one at a time, and that are read together.
//!
//! A load of one tensor spends most of its time starting its threads and waiting for the last of them. So a tensor
//! only gets its memory when it is asked for, and its values with the rest of its batch, or when it is first read.

use std::sync::{Arc, Mutex, Weak};

use super::node::{Contents, Node};
use super::value::View;
use super::{Graph, Value};
use crate::size::GIB;
use crate::sync::lock;
use crate::weights::Origin;
use crate::{Result, Tensor, WeightFile};

/// A batch is read once it is this long, so that a program's own report of progress stays near the truth.
const BATCH: usize = 2 * GIB;

/// Memory that waits for its values.
pub(super) struct Unread {
    pub tensor: Tensor,
    origin: Origin,
}

/// The nodes that are unread, and their bytes. It is held while they are read.
#[derive(Default)]
pub(super) struct Batch(Mutex<(Vec<Weak<Node>>, usize)>);

impl Graph {
    /// A tensor of a file as a weight, in the type that it has there. Quantized blocks are a row of bytes.
    ///
    /// The file may be read as late as [`finish_loading`](Self::finish_loading), and under `offload` at any use.
    pub fn load(&self, file: &WeightFile, name: &str) -> Result<Value> {
        let origin = Origin::new(file, name)?;
        let (form, len) = (self.form(&origin.shape, origin.dtype), origin.len());
        if let Some(weight) = self.working.leave_in_file(&origin) {
            return Ok(Value::new(View::whole(&Node::new(form, Contents::Kept(weight), true, false))));
        }
        let tensor = self.with_room(|| self.handle(true).empty(&origin.shape, origin.dtype))?;
        let node = Node::new(form, Contents::Unread(Unread { tensor, origin }.into()), true, false);
        let mut batch = lock(&self.batch.0);
        batch.0.push(Arc::downgrade(&node));
        batch.1 += len;
        // What is unread cannot make way for the next.
        let is_full = batch.1 >= BATCH || self.working.could_move(len);
        drop(batch);
        if is_full {
            self.read_batch()?;
        }
        Ok(Value::new(View::whole(&node)))
    }

    /// Reads all that [`load`](Self::load) has put off, as far as the card has room. A weight that cannot be read says
    /// so again when it is used.
    pub fn finish_loading(&self) -> Result<()> {
        self.read_batch().inspect(|()| self.working.bring_in_new_weights())
    }

    pub(super) fn read_batch(&self) -> Result<()> {
        let mut batch = lock(&self.batch.0);
        self.read_files(std::mem::take(&mut *batch).0.iter().filter_map(Weak::upgrade).collect())
    }

    /// Gives an unread node its values. Only its own failure is its reader's concern.
    pub(super) fn read_now(&self, node: &Arc<Node>) -> Result<()> {
        let _ = self.read_batch();
        let _batch = lock(&self.batch.0);
        self.read_files(vec![Arc::clone(node)])
    }

    fn read_files(&self, nodes: Vec<Arc<Node>>) -> Result<()> {
        let unread = |node: Arc<Node>| {
            let Contents::Unread(unread) = node.state().contents.clone() else { return None };
            Some((node, unread))
        };
        let mut nodes: Vec<_> = nodes.into_iter().filter_map(unread).collect();
        if nodes.is_empty() {
            return Ok(());
        }
        nodes.sort_by(|a, b| a.1.origin.position().cmp(&b.1.origin.position()));
        let span = |(_, unread): &(_, Arc<Unread>)| unread.tensor.buffer.span(0, unread.origin.len());
        let spans = nodes.iter().map(span).collect::<Result<Vec<_>>>()?;
        let fill = |index: usize, offset: usize, out: &mut [u8]| nodes[index].1.origin.read(offset, out);
        // SAFETY: `nodes` holds the memory, which is fresh from the driver and has been given to no kernel.
        unsafe { self.working.context.transfers.upload_large(&spans, true, &fill, &mut |_| ()) }?;
        for (node, unread) in nodes {
            self.working.inherit(&unread.tensor, []);
            node.store(unread.tensor.clone());
            drop(unread);
            self.keep(&node);
        }
        Ok(())
    }
}
