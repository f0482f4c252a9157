//! From a screen's pixels to a JPEG.

use std::io;

use jpeg_encoder::{ColorType, Encoder};

const MAX_BYTES: usize = 4 << 20;
/// The first that fits is taken. Only noise needs the later ones.
const QUALITIES: [u8; 3] = [85, 50, 10];
/// Blue, green, red, and one that is unused.
pub(super) const PIXEL_BYTES: usize = 4;

/// A width and a height, neither of them 0.
pub(super) type Size = [u16; 2];

/// The size with the same shape whose longer side is at most `longest`.
pub(super) fn fit(size: Size, longest: u32) -> Size {
    let longer = u32::from(size[0].max(size[1]));
    size.map(|side| {
        let scaled = (u32::from(side) * longest.min(longer) + longer / 2) / longer;
        u16::try_from(scaled).unwrap_or(side).max(1)
    })
}

/// `read` fills a buffer with the pixels that start at an offset.
pub(super) fn jpeg(
    from: Size,
    to: Size,
    read: &dyn Fn(&mut [u8], usize) -> io::Result<()>,
) -> io::Result<Vec<u8>> {
    let (pixels, mut jpeg) = (shrink(from, to, read)?, Vec::new());
    for quality in QUALITIES {
        jpeg.clear();
        let encoder = Encoder::new(&mut jpeg, quality);
        encoder.encode(&pixels, to[0], to[1], ColorType::Bgra).map_err(io::Error::other)?;
        if jpeg.len() <= MAX_BYTES {
            return Ok(jpeg);
        }
    }
    Err(io::ErrorKind::FileTooLarge.into())
}

/// Each new pixel is the mean of the area that it covers, so no thin line is lost.
fn shrink(
    from: Size,
    to: Size,
    read: &dyn Fn(&mut [u8], usize) -> io::Result<()>,
) -> io::Result<Vec<u8>> {
    let mut pixels = vec![0; usize::from(to[0]) * usize::from(to[1]) * PIXEL_BYTES];
    if from == to {
        return read(&mut pixels, 0).map(|()| pixels);
    }
    let (across, down) = (Spans::new(from[0], to[0]), Spans::new(from[1], to[1]));
    let row_bytes = usize::from(from[0]) * PIXEL_BYTES;
    let (mut row, mut sums) = (vec![0_u8; row_bytes], vec![0_u16; row_bytes]);
    for (new_row, (first, weights)) in
        pixels.chunks_exact_mut(usize::from(to[0]) * PIXEL_BYTES).zip(down.iter())
    {
        sums.fill(128);
        for (y, &weight) in (first..).zip(weights).filter(|&(_, &weight)| weight > 0) {
            read(&mut row, y * row_bytes)?;
            sums.iter_mut().zip(&row).for_each(|(sum, &byte)| *sum += u16::from(byte) * weight);
        }
        row.iter_mut().zip(&sums).for_each(|(byte, sum)| *byte = sum.to_be_bytes()[0]);
        let (old, new) = (row.as_chunks().0, new_row.as_chunks_mut().0);
        for (pixel, (first, weights)) in new.iter_mut().zip(across.iter()) {
            *pixel = blend(&old[first..], weights);
        }
    }
    Ok(pixels)
}

/// Blue and red are summed at once, in the two halves of a word.
fn blend(pixels: &[[u8; PIXEL_BYTES]], weights: &[u16]) -> [u8; PIXEL_BYTES] {
    let (mut blue_and_red, mut green) = (0x0080_0080, 0x8000);
    for (&pixel, &weight) in pixels.iter().zip(weights) {
        let pixel = u32::from_le_bytes(pixel);
        blue_and_red += (pixel & 0x00ff_00ff) * u32::from(weight);
        green += (pixel & 0xff00) * u32::from(weight);
    }
    (((blue_and_red & 0xff00_ff00) | (green & 0x00ff_0000)) >> 8).to_le_bytes()
}

/// For each new pixel of a line: the first old one that it covers, and the weights from there on.
struct Spans {
    firsts: Vec<usize>,
    /// As many for each, which add up to 256.
    weights: Vec<u16>,
    width: usize,
}

impl Spans {
    fn new(from: u16, to: u16) -> Self {
        // In these units, an old pixel is `to` long, and a new one `from`.
        let (from, to) = (usize::from(from), usize::from(to));
        let firsts: Vec<_> = (0..to).map(|new| new * from / to).collect();
        let lens = firsts.iter().zip(1..).map(|(first, next)| (next * from).div_ceil(to) - first);
        let width = lens.max().unwrap_or(1);
        let weights = firsts.iter().enumerate().flat_map(|(new, &first)| {
            let before =
                move |old: usize| (old * to).saturating_sub(new * from).min(from) * 256 / from;
            (first..first + width).map(move |old| before(old + 1) - before(old))
        });
        let weights = weights.map(|weight| weight.try_into().unwrap_or(256)).collect();
        Self { firsts, weights, width }
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &[u16])> {
        self.firsts.iter().copied().zip(self.weights.chunks_exact(self.width))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shrunk(pixels: &[u8], from: Size, to: Size) -> Vec<u8> {
        let read = |buffer: &mut [u8], at: usize| {
            buffer.copy_from_slice(&pixels[at..][..buffer.len()]);
            Ok(())
        };
        shrink(from, to, &read).unwrap()
    }

    #[test]
    fn a_picture_keeps_its_shape_and_is_never_enlarged() {
        assert_eq!(fit([1600, 1000], 1280), [1280, 800]);
        assert_eq!(fit([1080, 1920], 256), [144, 256]);
        assert_eq!(fit([800, 600], 2048), [800, 600]);
        assert_eq!(fit([30_000, 1], 256), [256, 1]);
    }

    #[test]
    fn a_pixel_is_the_mean_of_what_it_covers() {
        let pixels = [[0, 40, 255, 0], [100, 0, 255, 0], [0, 0, 255, 0], [100, 0, 255, 0]];
        assert_eq!(shrunk(pixels.as_flattened(), [2, 2], [1, 1]), [50, 10, 255, 0]);
    }

    proptest! {
        #[test]
        fn a_plain_colour_stays_at_any_scale(from in [1..600_u16, 1..20], longest in 1..600_u32, colour: [u8; 3]) {
            let (pixel, to) = ([colour[0], colour[1], colour[2], 0], fit(from, longest));
            let plain = |[width, height]: Size| pixel.repeat(usize::from(width * height));
            prop_assert_eq!(shrunk(&plain(from), from, to), plain(to));
        }
    }
}
