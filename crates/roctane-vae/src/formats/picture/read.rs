//! Pictures to planes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::formats::{Array, MAX_PIXELS, channels_to_read, failed_download, host, open, read_start};
use crate::{Error, Result};

/// Reads a picture as upright planes from -1 to 1, as many as [`channels_to_read`] gives.
pub(crate) fn read(path: &Path, wanted: Option<usize>) -> Result<Array> {
    let (reader, length) = recognise(path)?;
    let picture = decode(reader, length).map_err(|problem| Error::file(path, problem))?;
    let channels = channels_to_read(wanted, picture.color().has_color(), picture.color().has_alpha());
    let shape = vec![channels, picture.height() as usize, picture.width() as usize];
    let values = match (channels, picture.color().bytes_per_pixel() / picture.color().channel_count()) {
        (1, 1) => planes(&picture.into_luma8(), channels, u8::MAX.into()),
        (1, _) => planes(&picture.into_luma16(), channels, u16::MAX.into()),
        (3, 1) => planes(&picture.into_rgb8(), channels, u8::MAX.into()),
        (3, _) => planes(&picture.into_rgb16(), channels, u16::MAX.into()),
        (_, 1) => planes(&picture.into_rgba8(), channels, u8::MAX.into()),
        _ => planes(&picture.into_rgba16(), channels, u16::MAX.into()),
    };
    Ok(Array { shape, values: values.map_err(|problem| Error::file(path, problem))? })
}

/// The upright height and width, and whether it has alpha, from the header.
pub(crate) fn size(path: &Path) -> Result<([usize; 2], bool)> {
    let mut decoder = recognise(path)?.0.into_decoder().map_err(|error| Error::file(path, damaged(error)))?;
    let (width, height) = decoder.dimensions();
    let sides = match decoder.orientation() {
        Ok(
            Orientation::Rotate90 | Orientation::Rotate270 | Orientation::Rotate90FlipH | Orientation::Rotate270FlipH,
        ) => [width, height],
        _ => [height, width],
    };
    Ok((sides.map(|side| side as usize), decoder.color_type().has_alpha()))
}

/// A reader, and the file's length. Its first bytes, not its name, say which format it is.
fn recognise(path: &Path) -> Result<(ImageReader<BufReader<File>>, u64)> {
    let (file, length) = open(path)?;
    let mut reader = ImageReader::new(BufReader::new(file)).with_guessed_format().map_err(Error::reading(path))?;
    if !reader.format().is_some_and(|format| format.reading_enabled()) {
        let other = "this is not a PNG, JPEG or WebP picture; convert it to one of them";
        return Err(Error::file(path, failed_download(&read_start(path, 64)?).unwrap_or(other)));
    }
    if reader.format() == Some(ImageFormat::Jpeg) && find_jpeg_end(BufReader::new(open(path)?.0)).is_err() {
        return Err(Error::file(path, "the JPEG is damaged or truncated: it has no end marker; copy it again"));
    }
    // Its orientation comes last, and the decoder does without it.
    if reader.format() == Some(ImageFormat::WebP)
        && let [b'R', b'I', b'F', b'F', a, b, c, d] = read_start(path, 8)?[..]
        && length < 8 + u64::from(u32::from_le_bytes([a, b, c, d]))
    {
        return Err(Error::file(path, "the WebP is damaged or truncated: it is shorter than it says; copy it again"));
    }
    let mut limits = Limits::default();
    limits.max_alloc = Some(8 * MAX_PIXELS);
    reader.limits(limits);
    Ok((reader, length))
}

fn damaged(error: ImageError) -> String {
    format!("the picture is damaged or truncated: {}", error.to_string().trim())
}

fn decode(reader: ImageReader<BufReader<File>>, length: u64) -> std::result::Result<DynamicImage, String> {
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(format!("the picture is {width}x{height}, past the limit of {MAX_PIXELS} pixels"));
    }
    // Each block of 8x8 pixels takes at least a bit. The decoder would make up the missing ones.
    if is_jpeg && u64::from(width) * u64::from(height) / (64 * 8) > length {
        return Err(format!("the JPEG is damaged: {length} bytes cannot hold {width}x{height} pixels; copy it again"));
    }
    // The decoder, the rotation and the change to RGB cannot fail cleanly. Each holds at most two pictures, or one and
    // its transform's coefficients. The result alone takes 12 bytes a pixel.
    let pixels = width as usize * height as usize;
    host::check_free((decoder.total_bytes() as usize).saturating_mul(2).saturating_add(12 * pixels))?;
    // Viewers show a picture with damaged EXIF data as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    picture.apply_orientation(orientation);
    Ok(picture)
}

/// Walks the segments to the end marker, because the decoder paints what a truncated JPEG lacks in grey.
fn find_jpeg_end(mut stream: BufReader<File>) -> io::Result<()> {
    let mut bytes = [0; 2];
    loop {
        stream.skip_until(0xff)?;
        stream.read_exact(&mut bytes[..1])?;
        match bytes[0] {
            0xd9 => return Ok(()),
            // Padding before a marker.
            0xff => stream.seek_relative(-1)?,
            // An escaped byte of the scan, and the markers that have no length.
            0 | 1 | 0xd0..=0xd8 => {}
            // A segment may hold a thumbnail, which has an end marker of its own.
            _ => {
                stream.read_exact(&mut bytes)?;
                stream.seek_relative(u16::from_be_bytes(bytes).saturating_sub(2).into())?;
            }
        }
    }
}

fn planes<T: Copy + Into<f32>>(pixels: &[T], channels: usize, white: f32) -> std::result::Result<Vec<f32>, String> {
    let mut values = host::reserve(pixels.len())?;
    for channel in 0..channels {
        values.extend(pixels.chunks_exact(channels).map(|pixel| pixel[channel].into() / white * 2.0 - 1.0));
    }
    Ok(values)
}
