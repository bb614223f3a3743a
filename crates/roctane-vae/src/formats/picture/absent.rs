//! What takes the place of pictures in a build without their feature.

use std::io::{self, Write};
use std::path::Path;

use super::Array;
use crate::{Error, Result, WriteOptions};

const ABSENT: &str = "pictures need the `pictures` feature of roctane-vae; without it, use .safetensors";

pub(crate) fn read(path: &Path, _: Option<usize>) -> Result<Array> {
    Err(Error::file(path, ABSENT))
}

pub(crate) fn size(path: &Path) -> Result<([usize; 2], bool)> {
    Err(Error::file(path, ABSENT))
}

#[derive(Clone, Copy)]
pub(crate) enum Format {}

impl Format {
    pub fn new(_: &str, _: [usize; 3]) -> std::result::Result<Self, String> {
        Err(ABSENT.into())
    }

    pub fn write(self, _: &mut dyn Write, _: [usize; 3], _: &[f32], _: &WriteOptions) -> io::Result<()> {
        match self {}
    }
}
