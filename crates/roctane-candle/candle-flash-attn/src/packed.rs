//! Sequences of several lengths. Their bounds are read on the host, and each then attends on its own.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::FlashAttn;

pub(crate) struct Packed {
    rule: FlashAttn,
    queries: Vec<Range<usize>>,
    keys: Vec<Range<usize>>,
    pages: Option<Pages>,
}

pub(crate) struct Pages {
    table: Tensor,
    tokens: usize,
    /// For each sequence, the runs of tokens that all see each other.
    open: Vec<Vec<Range<i64>>>,
}

impl Packed {
    /// Queries and keys each come as their sequences' bounds, and the greatest length that the caller claims.
    pub(crate) fn new(
        rule: FlashAttn,
        queries: (&Tensor, usize),
        keys: (&Tensor, usize),
        pages: Option<Pages>,
    ) -> Result<Self> {
        let (queries, keys) = (sequences("seqlens_q", queries)?, sequences("seqlens_k", keys)?);
        let (count, listed) = (queries.len(), pages.as_ref().map_or(queries.len(), |pages| pages.open.len()));
        if keys.len() != count {
            bail!("flash-attn got {count} sequences of queries, but {} of keys", keys.len())
        } else if listed < count {
            bail!("flash-attn got {count} sequences, but the pages of {listed}")
        }
        Ok(Self { rule, queries, keys, pages })
    }

    pub(crate) fn attend(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let mut parts = Vec::new();
        for (index, (queries, keys)) in self.queries.iter().zip(&self.keys).enumerate() {
            let [k, v] = [k, v].map(|all| match &self.pages {
                Some(pages) => pages.gather(all, index, keys.len()),
                None => slice("seqlens_k", all, keys),
            });
            let open = self.pages.as_ref().map_or(&[][..], |pages| &pages.open[index]);
            parts.push(self.rule.attend_with(&slice("seqlens_q", q, queries)?, &k?, &v?, open)?);
        }
        // Callers pad their batches, so some tokens may belong to no sequence.
        let (start, end) = (self.queries[0].start, self.queries[parts.len() - 1].end);
        Tensor::cat(&parts, 1)?.squeeze(0)?.pad_with_zeros(0, start, q.dim(0)? - end)
    }
}

impl Pages {
    pub(crate) fn new(table: &Tensor, tokens: usize, ranges: Option<&Tensor>) -> Result<Self> {
        let count = table.dims2()?.0;
        let open = match ranges {
            None => vec![Vec::new(); count],
            Some(ranges) if matches!(ranges.dims(), &[rows, _, 2] if rows <= count) => {
                let rows = on_host(ranges)?.to_vec3::<i64>()?;
                rows.iter().map(|row| row.iter().map(|pair| pair[0]..pair[1]).collect()).collect()
            }
            Some(ranges) => {
                bail!("flash-attn takes mm_prefix_ranges of [{count}, ranges, 2], but got {:?}", ranges.dims())
            }
        };
        Ok(Self { table: table.clone(), tokens, open })
    }

    /// The first `length` tokens of a sequence, as a batch of one.
    fn gather(&self, all: &Tensor, sequence: usize, length: usize) -> Result<Tensor> {
        if !matches!(all.dims(), &[_, tokens, _, _] if tokens == self.tokens && tokens > 0) {
            bail!("flash-attn takes pages of [pages, {}, heads, width], but got {:?}", self.tokens, all.dims())
        }
        let (needed, listed) = (length.div_ceil(self.tokens), self.table.dim(1)?);
        if needed > listed {
            bail!("flash-attn needs {needed} pages for a sequence of {length} keys, but block_table lists {listed}")
        }
        let pages = self.table.get(sequence)?.narrow(0, 0, needed)?.to_dtype(DType::U32)?;
        all.index_select(&pages, 0)?.flatten_to(1)?.narrow(0, 0, length)?.unsqueeze(0)
    }
}

fn on_host(integers: &Tensor) -> Result<Tensor> {
    if !integers.dtype().is_int() {
        bail!("flash-attn takes the bounds of sequences as integers, but got {:?}", integers.dtype())
    }
    integers.to_device(&Device::Cpu)?.to_dtype(DType::I64)
}

fn sequences(name: &str, (bounds, longest): (&Tensor, usize)) -> Result<Vec<Range<usize>>> {
    let bounds = on_host(bounds)?.to_vec1::<i64>()?;
    if bounds.len() < 2 || bounds[0] < 0 || !bounds.is_sorted() {
        bail!("flash-attn takes as {name} where each sequence starts and where the last ends, but got {bounds:?}")
    }
    let sequences = Vec::from_iter(bounds.windows(2).map(|pair| pair[0] as usize..pair[1] as usize));
    match sequences.iter().find(|sequence| sequence.len() > longest) {
        Some(sequence) => {
            bail!("{name} has a sequence of {} tokens, over the stated most of {longest}", sequence.len())
        }
        None => Ok(sequences),
    }
}

/// A sequence, as a batch of one.
fn slice(name: &str, all: &Tensor, sequence: &Range<usize>) -> Result<Tensor> {
    match all.dims() {
        &[tokens, _, _] if sequence.end <= tokens => all.narrow(0, sequence.start, sequence.len())?.unsqueeze(0),
        &[tokens, _, _] => bail!("{name} reaches to token {}, but there are {tokens}", sequence.end),
        other => bail!("flash-attn takes sequences end to end as [tokens, heads, width], but got {other:?}"),
    }
}
