//! Between RGB and Y'CbCr. A Y4M cannot name its matrix, so it is BT.601's, as ffmpeg assumes.

use super::header::{Header, Siting};

/// The shares of red, green and blue in luma.
const RED: f32 = 0.299;
const BLUE: f32 = 0.114;
const GREEN: f32 = 1.0 - RED - BLUE;

/// In 8 bits of limited range: black, and the distances from it to white and between the extremes of a colour.
const BLACK: f32 = 16.0;
const LUMA_SPAN: f32 = 219.0;
const CHROMA_SPAN: f32 = 224.0;

/// Fills `bytes` with the planes that [`Header::line`] describes.
pub(super) fn from_planes(planes: &[f32], channels: usize, bytes: &mut [u8]) {
    let pixels = planes.len() / channels;
    let unit = |at: usize| (planes[at] * 0.5 + 0.5).clamp(0.0, 1.0);
    let coloured = if channels == 1 { 0 } else { pixels };
    for at in 0..coloured {
        let [red, green, blue] = [at, pixels + at, 2 * pixels + at].map(unit);
        let luma = RED * red + GREEN * green + BLUE * blue;
        bytes[at] = (BLACK + LUMA_SPAN * luma + 0.5) as u8;
        bytes[pixels + at] = (128.5 + CHROMA_SPAN * (blue - luma) / (2.0 - 2.0 * BLUE)) as u8;
        bytes[2 * pixels + at] = (128.5 + CHROMA_SPAN * (red - luma) / (2.0 - 2.0 * RED)) as u8;
    }
    // Grey and alpha use all of a byte.
    for (at, byte) in bytes.iter_mut().enumerate().skip(3 * coloured) {
        *byte = (255.0 * unit(at) + 0.5) as u8;
    }
}

/// Appends a frame's `channels` planes. The colours between samples are interpolated.
pub(super) fn to_planes(header: &Header, bytes: &[u8], channels: usize, values: &mut Vec<f32>) {
    let &Header { height, width, bits, .. } = header;
    let sample = |at: usize| match bits {
        8 => f32::from(bytes[at]),
        _ => f32::from(u16::from_le_bytes([bytes[2 * at], bytes[2 * at + 1]])),
    };
    let (step, white) = ((1 << (bits - 8)) as f32, ((1 << bits) - 1) as f32);
    let (black, luma_span, chroma_span) =
        if header.full_range { (0.0, white, white) } else { (BLACK * step, LUMA_SPAN * step, CHROMA_SPAN * step) };
    let (pixels, start) = (height * width, values.len());
    values.resize(start + channels * pixels, 0.0);
    for at in 0..pixels {
        let luma = (sample(at) - black) / luma_span;
        let [blue, red] = header.chroma.map_or([0.0; 2], |[down, across]| {
            let (rows, columns) = (neighbours(down, at / width, height), neighbours(across, at % width, width));
            [pixels, pixels + header.chroma_samples()].map(|plane| {
                let row = |row: usize| mix(columns, |column| sample(plane + row * across.samples(width) + column));
                (mix(rows, row) - 128.0 * step) / chroma_span
            })
        });
        let (red, blue) = (luma + (2.0 - 2.0 * RED) * red, luma + (2.0 - 2.0 * BLUE) * blue);
        let green = (luma - RED * red - BLUE * blue) / GREEN;
        let alpha = if header.has_alpha { sample(3 * pixels + at) / white } else { 1.0 };
        for (channel, value) in [red, green, blue, alpha].into_iter().take(channels).enumerate() {
            values[start + channel * pixels + at] = value.clamp(0.0, 1.0) * 2.0 - 1.0;
        }
    }
}

/// The samples on either side of `pixel`, and the share of the second.
fn neighbours(siting: Siting, pixel: usize, pixels: usize) -> (usize, usize, f32) {
    let quarters = match siting {
        Siting::Full => 4 * pixel,
        Siting::Between => (2 * pixel).saturating_sub(1),
        Siting::First => 2 * pixel,
    };
    (quarters / 4, (quarters / 4 + 1).min(siting.samples(pixels) - 1), (quarters % 4) as f32 / 4.0)
}

fn mix((first, second, share): (usize, usize, f32), sample: impl Fn(usize) -> f32) -> f32 {
    if share == 0.0 { sample(first) } else { sample(first) * (1.0 - share) + sample(second) * share }
}
