//! A number for each axis of a tensor. An op makes several views, so the usual ranks must cost no allocation.

use std::fmt;
use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

const INLINE: usize = 5;

type Numbers = SmallVec<[usize; INLINE]>;

/// A shape, its strides or an order of its axes.
#[derive(Default, Eq)]
pub(crate) struct Dims(Numbers);

impl Dims {
    #[inline]
    pub fn filled(number: usize, rank: usize) -> Self {
        Self(if rank <= INLINE { Numbers::from_buf_and_len([number; INLINE], rank) } else { vec![number; rank].into() })
    }
}

impl Clone for Dims {
    #[inline]
    fn clone(&self) -> Self {
        self.0[..].into()
    }
}

impl Deref for Dims {
    type Target = Numbers;

    #[inline]
    fn deref(&self) -> &Numbers {
        &self.0
    }
}

impl DerefMut for Dims {
    #[inline]
    fn deref_mut(&mut self) -> &mut Numbers {
        &mut self.0
    }
}

impl AsRef<[usize]> for Dims {
    #[inline]
    fn as_ref(&self) -> &[usize] {
        &self.0
    }
}

impl From<&[usize]> for Dims {
    /// A copy of a fixed length needs no call of `memcpy`, which would cost more than the copy.
    #[inline]
    fn from(numbers: &[usize]) -> Self {
        if numbers.len() > INLINE {
            return Self(numbers.to_vec().into());
        }
        let inline = std::array::from_fn(|axis| numbers.get(axis).copied().unwrap_or(0));
        Self(Numbers::from_buf_and_len(inline, numbers.len()))
    }
}

impl From<Vec<usize>> for Dims {
    fn from(numbers: Vec<usize>) -> Self {
        numbers[..].into()
    }
}

impl<const N: usize> From<[usize; N]> for Dims {
    fn from(numbers: [usize; N]) -> Self {
        numbers[..].into()
    }
}

impl FromIterator<usize> for Dims {
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Self {
        let (mut numbers, mut inline) = (numbers.into_iter(), [0; INLINE]);
        for rank in 0..INLINE {
            let Some(number) = numbers.next() else { return Self(Numbers::from_buf_and_len(inline, rank)) };
            inline[rank] = number;
        }
        let mut all = Numbers::from_buf(inline);
        all.extend(numbers);
        Self(all)
    }
}

impl IntoIterator for Dims {
    type Item = usize;
    type IntoIter = <Numbers as IntoIterator>::IntoIter;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Dims {
    type Item = &'a usize;
    type IntoIter = std::slice::Iter<'a, usize>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl<T: AsRef<[usize]> + ?Sized> PartialEq<T> for Dims {
    #[inline]
    fn eq(&self, other: &T) -> bool {
        self.0.iter().eq(other.as_ref())
    }
}

impl PartialEq<Dims> for [usize] {
    fn eq(&self, other: &Dims) -> bool {
        other == self
    }
}

impl PartialEq<Dims> for &[usize] {
    fn eq(&self, other: &Dims) -> bool {
        other == self
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[..].fmt(f)
    }
}
