//! Burn's ops traits. One primitive serves floats, integers and truth values, so each op is written once, as a method of
//! [`Primitive`](crate::Primitive), and `float`, `int` and `bool` are tables of names.

/// Writes trait methods that return a `Primitive`, one to a line.
macro_rules! methods {
    ($($name:ident($($argument:tt: $type:ty),*) => $body:expr;)*) => {$(
        fn $name($($argument: $type),*) -> Primitive {
            $body
        }
    )*};
}

mod activation;
mod attention;
mod bool;
mod convolution;
mod create;
mod float;
mod grid_sample;
mod index;
mod int;
mod layout;
mod module;
mod pointwise;
mod reduce;
mod resample;

pub(crate) use layout::swapped;
