//! Y4M, against the real ffmpeg and against bytes that are worked out by hand.

use std::fs;

use roctane_vae::ClipReader;
use rstest::rstest;
use tempfile::tempdir;

use super::clips::{frames, furthest, write};
use super::{assert_refused, save};
use crate::support::ffmpeg;

/// Frames of interleaved bytes, as planes from -1 to 1.
fn planes(bytes: &[u8], channels: usize, pixels: usize) -> Vec<f32> {
    let frames = bytes.chunks(channels * pixels);
    let planes = frames.flat_map(|frame| (0..channels).flat_map(move |first| frame[first..].iter().step_by(channels)));
    planes.map(|&byte| f32::from(byte) / 127.5 - 1.0).collect()
}

/// Limited range loses up to 2 levels of a colour, and each conversion rounds.
#[rstest]
#[case::as_it_is(3, "-i a.y4m -pix_fmt rgb24", 2.01)]
#[case::alpha(4, "-i a.y4m -pix_fmt rgba", 2.01)]
#[case::grey(1, "-i a.y4m -pix_fmt gray", 0.01)]
fn ffmpeg_reads_what_is_written(#[case] channels: usize, #[case] flags: &str, #[case] levels: f32) {
    let (folder, shape) = (tempdir().unwrap(), [1, channels, 3, 15, 33]);
    write(&folder.path().join("a.y4m"), shape);
    let Some(bytes) = ffmpeg(folder.path(), &format!("{flags} -f rawvideo -"), &[]) else { return };
    let error = furthest(&planes(&bytes, channels, 15 * 33), frames(shape, 0, 0..3).values());
    assert!(error <= levels, "{error}");
}

/// Two frames of 18x12, whose colours change by at most 4 levels a pixel.
fn gradients() -> Vec<u8> {
    let pixel =
        |at: usize| [170 + at % 18 * 4, 20 + at / 18 * 3, 200 - at / 216 * 150, at % 251].map(|level| level as u8);
    (0..2 * 12 * 18).flat_map(pixel).collect()
}

const FROM_RAW: &str = "-f rawvideo -pix_fmt rgba -s 18x12 -r 30000/1001 -i -";

/// A wrong matrix or range is out by over 15 levels on these colours.
#[rstest]
#[case("yuv444p", 3, 2.0)]
#[case("yuvj444p", 3, 2.0)]
#[case("yuva444p", 4, 2.0)]
#[case("yuv444p16le", 3, 2.0)]
#[case("yuv422p", 3, 4.0)]
#[case("yuv420p", 3, 4.0)]
#[case("yuv420p10le", 3, 4.0)]
fn what_ffmpeg_writes_is_read(#[case] format: &str, #[case] channels: usize, #[case] levels: f32) {
    let (folder, pixels) = (tempdir().unwrap(), gradients());
    let line = format!("{FROM_RAW} -pix_fmt {format} -strict -1 -f yuv4mpegpipe -");
    let Some(bytes) = ffmpeg(folder.path(), &line, &pixels) else { return };
    let piped = ClipReader::from_y4m("a pipe", &bytes[..], None);
    for mut reader in [piped.unwrap(), ClipReader::open(save(folder.path().join("a"), &bytes), None).unwrap()] {
        assert_eq!((reader.shape(), reader.frame_rate().unwrap().ratio()), ([1, channels, 2, 12, 18], (30_000, 1001)));
        let error =
            furthest(reader.read(0, 1..2).unwrap().values(), &planes(&pixels, 4, 216)[4 * 216..][..channels * 216]);
        assert!(error <= levels, "{error}");
    }
}

/// The flags are the manual's.
#[test]
fn colours_survive_a_file_in_bt709() {
    let (folder, pixels) = (tempdir().unwrap(), gradients());
    let run = |line: &str, input: &[u8]| ffmpeg(folder.path(), line, input);
    let Some(clip) = run(&format!("{FROM_RAW} -pix_fmt yuv444p -f yuv4mpegpipe -"), &pixels) else { return };
    run("-i - -vf scale=out_color_matrix=bt709 -colorspace bt709 -pix_fmt yuv420p -qp 0 a.mp4", &clip);
    let [plain, converted] = ["", "-vf scale=out_color_matrix=bt601"].map(|flags| {
        let clip = run(&format!("-i a.mp4 {flags} -f yuv4mpegpipe -"), &[]).unwrap();
        let frame = ClipReader::from_y4m("a pipe", &clip[..], None).unwrap().read(0, 0..1).unwrap();
        furthest(frame.values(), &planes(&pixels, 4, 216)[..3 * 216])
    });
    assert!(converted < 10.0 && plain > 15.0, "{converted} and {plain}");
}

/// Five pixels of mid grey, and three samples of Cr: 0, 40 and 80 above none.
#[rstest]
#[case("C420jpeg", [0.0, 10.0, 30.0, 50.0, 70.0])]
#[case("", [0.0, 10.0, 30.0, 50.0, 70.0])]
#[case("C420mpeg2", [0.0, 20.0, 40.0, 60.0, 80.0])]
#[case("C422", [0.0, 20.0, 40.0, 60.0, 80.0])]
fn colour_is_interpolated_from_where_its_samples_lie(#[case] sampling: &str, #[case] cr: [f32; 5]) {
    let header = format!("YUV4MPEG2 W5 H1 F0:0 {sampling} XCOLORRANGE=FULL\nFRAME Xnote\n");
    let clip = [header.as_bytes(), &[100; 5], &[128; 3], &[128, 168, 208]].concat();
    let mut reader = ClipReader::from_y4m("a pipe", &clip[..], Some(4)).unwrap();
    let frame = reader.read(0, 0..1).unwrap();
    assert!(furthest(&frame.values()[..5], &cr.map(|cr| (100.0 + 1.402 * cr) / 127.5 - 1.0)) < 0.01);
    assert_eq!((&frame.values()[15..], reader.frame_rate()), (&[1.0; 5][..], None));
}

#[test]
fn a_grey_clip_is_in_full_range_and_stays_grey_for_a_model_of_one_channel() {
    let clip = b"YUV4MPEG2 W2 H1 Cmono16\nFRAME\n\x33\x33\xff\xff";
    for channels in [1, 3] {
        let frame = ClipReader::from_y4m("a pipe", &clip[..], Some(channels)).unwrap().read(0, 0..1).unwrap();
        assert!(furthest(frame.values(), &[-0.6, 1.0].repeat(channels)) < 0.01);
    }
}

#[rstest]
#[case("", "empty")]
#[case("<html>", "HTML")]
#[case("\0\0\0 ftypisom", "yuv4mpegpipe")]
#[case("YUV4MPEG2 W2 H1", "truncated")]
#[case("YUV4MPEG2 W2 Cmono\n", "height")]
#[case("YUV4MPEG2 W0 H1\n", "width")]
#[case("YUV4MPEG2 W40000 H40000\n", "40000x40000")]
#[case("YUV4MPEG2 W2 H1 It\n", "interlaced")]
#[case("YUV4MPEG2 W2 H1 C411\n", "\"411\"")]
#[case("YUV4MPEG2 W2 H1 C444p99\n", "\"444p99\"")]
#[case("YUV4MPEG2 W2 H1 Cmono\n", "no frames")]
#[case("YUV4MPEG2 W2 H1 Cmono\nFRAME\nabFRAME\na", "after 1 whole")]
#[case("YUV4MPEG2 W2 H1 Cmono\nFRAME\nabcFRAME\nabc", "after its first 1")]
fn a_bad_clip_is_refused_from_a_file_and_from_a_pipe(#[case] bytes: &str, #[case] cause: &str) {
    let folder = tempdir().unwrap();
    assert_refused(ClipReader::open(save(folder.path().join("a.y4m"), bytes), None), &["a.y4m", cause]);
    assert_refused(ClipReader::from_y4m("a pipe", bytes.as_bytes(), None), &["a pipe", cause]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
