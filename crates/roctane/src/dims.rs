//! A number for each axis of a tensor. An op makes several views, so the usual ranks must cost no allocation.

use std::fmt;
use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

type Numbers = SmallVec<[usize; 5]>;

/// A shape, its strides or an order of its axes.
#[derive(Default, Eq)]
pub(crate) struct Dims(Numbers);

impl Dims {
    pub fn filled(number: usize, rank: usize) -> Self {
        Self(Numbers::from_elem(number, rank))
    }
}

/// The derived one would clone the numbers one by one.
impl Clone for Dims {
    fn clone(&self) -> Self {
        self.0[..].into()
    }
}

impl Deref for Dims {
    type Target = Numbers;

    fn deref(&self) -> &Numbers {
        &self.0
    }
}

impl DerefMut for Dims {
    fn deref_mut(&mut self) -> &mut Numbers {
        &mut self.0
    }
}

impl AsRef<[usize]> for Dims {
    fn as_ref(&self) -> &[usize] {
        &self.0
    }
}

impl From<&[usize]> for Dims {
    fn from(numbers: &[usize]) -> Self {
        Self(Numbers::from_slice(numbers))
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
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Self {
        Self(numbers.into_iter().collect())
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
    fn eq(&self, other: &T) -> bool {
        self.0[..] == *other.as_ref()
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
