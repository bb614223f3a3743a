//! Planes to 8-bit pictures.

use std::io::{self, Write};

use image::codecs::jpeg::JpegEncoder;
use image::codecs::webp::WebPEncoder;
use image::{ExtendedColorType, ImageEncoder, ImageError};

use crate::WriteOptions;
use crate::formats::host;

#[derive(Clone, Copy)]
pub(crate) enum Format {
    Png,
    Jpeg,
    WebP,
}

impl Format {
    /// The format of a picture's `extension`, if it can hold planes of this shape.
    pub fn new(extension: &str, [channels, height, width]: [usize; 3]) -> Result<Self, String> {
        // The sides are the longest that libjpeg and libwebp take.
        let (format, name, counts, side): (_, _, &[usize], usize) = match extension {
            "png" => (Self::Png, "PNG", &[1, 3, 4], i32::MAX as usize),
            "webp" => (Self::WebP, "WebP", &[1, 3, 4], 16_383),
            _ => (Self::Jpeg, "JPEG", &[1, 3], 65_500),
        };
        if !counts.contains(&channels) {
            let remedy = if channels == 4 { ".png or .webp, which keep alpha" } else { ".safetensors" };
            Err(format!("a {name} cannot hold {channels} channels; write {remedy}"))
        } else if height.max(width) > side {
            Err(format!("the image is {width}x{height}, but a {name} has at most {side} pixels a side; write .png"))
        } else {
            Ok(format)
        }
    }

    /// Writes planes from -1 to 1, clamping what lies outside.
    pub fn write(
        self,
        stream: &mut dyn Write,
        [channels, height, width]: [usize; 3],
        planes: &[f32],
        options: &WriteOptions,
    ) -> io::Result<()> {
        let mut pixels = host::zeros(planes.len()).map_err(io::Error::other)?;
        // An encoder gathers its output in a vector that doubles, and may keep a second, uncompressed one.
        host::check_free(3 * planes.len()).map_err(io::Error::other)?;
        for (channel, plane) in planes.chunks_exact(height * width).enumerate() {
            for (pixel, value) in pixels.chunks_exact_mut(channels).zip(plane) {
                pixel[channel] = ((value + 1.0) * 127.5).round() as u8;
            }
        }
        let (colour, png_colour) = match channels {
            1 => (ExtendedColorType::L8, png::ColorType::Grayscale),
            3 => (ExtendedColorType::Rgb8, png::ColorType::Rgb),
            _ => (ExtendedColorType::Rgba8, png::ColorType::Rgba),
        };
        let (width, height) = (width as u32, height as u32);
        let written = match self {
            Self::Png => return write_png(png::Encoder::new(stream, width, height), png_colour, &pixels, options),
            Self::Jpeg => {
                JpegEncoder::new_with_quality(stream, options.quality).write_image(&pixels, width, height, colour)
            }
            Self::WebP => WebPEncoder::new_lossless(stream).write_image(&pixels, width, height, colour),
        };
        written.map_err(|error| if let ImageError::IoError(error) = error { error } else { io::Error::other(error) })
    }
}

fn write_png(
    mut encoder: png::Encoder<&mut dyn Write>,
    colour: png::ColorType,
    pixels: &[u8],
    options: &WriteOptions,
) -> io::Result<()> {
    encoder.set_color(colour);
    // Tighter compression would take longer than the decode.
    encoder.set_compression(png::Compression::Fast);
    for (key, text) in options.text.iter().cloned() {
        // `tEXt` is the chunk that ComfyUI writes, but it is Latin-1, and ComfyUI reads it as UTF-8.
        if text.is_ascii() { encoder.add_text_chunk(key, text)? } else { encoder.add_itxt_chunk(key, text)? }
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(pixels)?;
    Ok(writer.finish()?)
}
