//! PNG, JPEG and WebP.

mod read;
mod write;

pub(crate) use self::read::{read, size};
pub(crate) use self::write::Format;
