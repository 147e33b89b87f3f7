//! Pictures for checks that have no files.

use fastrand::Rng;

/// Packed RGB pixels: three bands of colour, like head, shirt and trousers, under noise.
pub fn picture(seed: u64, width: usize, height: usize) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    let bands = [(); 3].map(|()| [(); 3].map(|()| random.u8(..216)));
    let pixels = (0..height * width).flat_map(|pixel| bands[3 * (pixel / width) / height]);
    pixels.map(|level| level + random.u8(..40)).collect()
}
