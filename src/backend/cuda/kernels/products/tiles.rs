//! The variants that the tensor-core kernels list, and the rule that ranks them.
//!
//! The variants in one family sum in the same order, so the choice never changes a result.

use crate::backend::cuda::driver::Gpu;
use crate::backend::cuda::kernels::interface::{
    BOTTLENECK_VARIANTS, CIN_CONV_VARIANTS, CONV_VARIANTS, HOPPER_BOTTLENECK_VARIANTS, HOPPER_CIN_CONV_VARIANTS,
    HOPPER_CONV_VARIANTS, INTEGER_BOTTLENECK_VARIANTS, INTEGER_CIN_CONV_VARIANTS, INTEGER_CONV_VARIANTS,
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    pub kernel: &'static str,
    pub rows: usize,
    pub columns: usize,
    pub threads: usize,
    /// Whether a block has its multiprocessor to itself.
    pub is_alone: bool,
    /// How many tiles a block has under way.
    pub teams: usize,
}

/// Each table of variants has a struct of its own, with these fields in common.
macro_rules! tile {
    ($variant:ident $(, $field:ident: $value:expr)*) => {{
        let (kernel, rows, columns, threads) = ($variant.name, $variant.rows, $variant.columns, $variant.threads);
        let plain = Tile { kernel, rows, columns, threads, is_alone: false, teams: 1 };
        Tile { $($field: $value,)* ..plain }
    }};
}

/// The variants that can do one job.
pub(crate) struct Family {
    pub tiles: Vec<Tile>,
    pub is_hopper: bool,
}

impl Family {
    /// `rank` is 0 with no adapters.
    pub fn conv(is_hopper: bool, rank: usize) -> Self {
        let tiles = if is_hopper {
            let variants = HOPPER_CONV_VARIANTS.iter().filter(|it| it.rank == rank);
            variants.map(|it| tile!(it, is_alone: it.blocks == 1, teams: it.teams)).collect()
        } else {
            CONV_VARIANTS.iter().filter(|it| it.rank == rank).map(|it| tile!(it)).collect()
        };
        Self { tiles, is_hopper }
    }

    pub fn bottleneck(is_hopper: bool, narrow: usize, projected: usize) -> Option<Self> {
        let tiles = if is_hopper {
            let variants = HOPPER_BOTTLENECK_VARIANTS.iter().filter(|it| it.projected == projected);
            variants.map(|it| tile!(it, is_alone: it.blocks == 1)).collect()
        } else {
            BOTTLENECK_VARIANTS.iter().filter(|it| it.projected == projected).map(|it| tile!(it)).collect()
        };
        Self { tiles, is_hopper }.spanning(narrow)
    }

    pub fn cin_conv(is_hopper: bool, channels: usize) -> Option<Self> {
        let tiles = if is_hopper {
            HOPPER_CIN_CONV_VARIANTS.iter().map(|it| tile!(it, is_alone: it.blocks == 1)).collect()
        } else {
            CIN_CONV_VARIANTS.iter().map(|it| tile!(it)).collect()
        };
        Self { tiles, is_hopper }.spanning(channels)
    }

    pub fn integer_conv() -> Self {
        Self { tiles: INTEGER_CONV_VARIANTS.iter().map(|it| tile!(it)).collect(), is_hopper: false }
    }

    pub fn integer_bottleneck(narrow: usize, projected: usize) -> Option<Self> {
        let variants = INTEGER_BOTTLENECK_VARIANTS.iter().filter(|it| it.projected == projected);
        Self { tiles: variants.map(|it| tile!(it)).collect(), is_hopper: false }.spanning(narrow)
    }

    pub fn integer_cin_conv(channels: usize) -> Option<Self> {
        let tiles = INTEGER_CIN_CONV_VARIANTS.iter().map(|it| tile!(it)).collect();
        Self { tiles, is_hopper: false }.spanning(channels)
    }

    /// A chain's tile has every column.
    fn spanning(mut self, columns: usize) -> Option<Self> {
        self.tiles.retain(|tile| tile.columns == columns);
        (!self.tiles.is_empty()).then_some(self)
    }
}

/// The most columns that a convolution's tile reads weights for.
pub(crate) fn widest(is_hopper: bool) -> usize {
    let (hopper, mma) = (HOPPER_CONV_VARIANTS.iter().map(|it| it.columns), CONV_VARIANTS.iter().map(|it| it.columns));
    if is_hopper { hopper.max() } else { mma.max() }.unwrap_or(0)
}

/// The sides of a matrix product.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl Tile {
    pub fn count(self, product: Product) -> usize {
        product.rows.div_ceil(self.rows) * product.columns.div_ceil(self.columns)
    }

    /// Its grid, and how many tiles lie across one band of that.
    pub fn grid(self, product: Product, input_len: usize, gpu: &Gpu) -> ([usize; 3], i32) {
        let across = product.columns.div_ceil(self.columns);
        let in_band = across.div_ceil(self.bands(product, input_len, gpu));
        ([product.rows.div_ceil(self.rows) * in_band, across.div_ceil(in_band), 1], in_band as i32)
    }

    /// Into how many bands of columns to cut a product whose inputs have `input_len` halves.
    ///
    /// Weights that overflow L2 come from DRAM again for each wave of blocks. With bands that fit, the inputs do instead.
    fn bands(self, product: Product, input_len: usize, gpu: &Gpu) -> usize {
        let weights = product.columns * product.depth;
        let bands = (weights * size_of::<half::f16>()).div_ceil(gpu.cache.max(2) / 2);
        let waves = self.count(product).div_ceil(2 * gpu.multiprocessors);
        if (bands - 1) * input_len < (waves - 1) * weights { bands } else { 1 }
    }
}

/// With fewer blocks than this, `mma.sync` kernels leave multiprocessors idle, or waiting on memory with nothing to do.
pub(crate) fn least_blocks(multiprocessors: usize) -> usize {
    (3 * multiprocessors).min(48)
}

impl Family {
    /// Best first, by the work of the busiest multiprocessor: large tiles load least, and small ones spread best.
    pub fn ranked(&self, product: Product, multiprocessors: usize) -> Vec<Tile> {
        // With no other tile to overlap it, an epilogue costs about this much more depth.
        const EPILOGUE_DEPTH: usize = 128;
        // How many multiplications take as long as loading one operand.
        let load_cost = if self.is_hopper { 96 } else { 32 };
        let least = if self.is_hopper { 0 } else { least_blocks(multiprocessors) };
        let mut tiles = self.tiles.clone();
        tiles.sort_by_key(|&tile| {
            let (count, area) = (tile.count(product), tile.rows * tile.columns);
            let depth = product.depth + if tile.is_alone && tile.teams == 1 { EPILOGUE_DEPTH } else { 0 };
            let of_tile = depth * (area + load_cost * (tile.rows + tile.columns));
            (least.saturating_sub(count), count.div_ceil(multiprocessors) * of_tile, count * area)
        });
        tiles
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rule_takes_large_tiles_for_large_products_and_spreads_small_ones() {
        let best = |is_hopper, rows, columns, depth, multiprocessors| {
            Family::conv(is_hopper, 0).ranked(Product { rows, columns, depth }, multiprocessors)[0].kernel
        };
        assert_eq!(best(false, 64 * 192, 512, 4608, 40), "conv_128x128");
        assert_eq!(best(false, 64 * 3072, 64, 64, 40), "conv_128x64");
        assert_eq!(best(false, 192, 2048, 512, 16), "conv_64x128");
        assert_eq!(best(false, 192, 256, 2304, 58), "conv_32x32");
        assert_eq!(best(false, 192, 256, 2304, 16), "conv_32x32");
        assert_eq!(best(false, 8 * 8192, 16, 224, 8), "conv_128x32");
        assert_eq!(best(true, 192, 512, 4608, 132), "conv_hopper_64x32_1x1");
        assert_eq!(best(true, 256 * 192, 512, 4608, 132), "conv_hopper_128x256_2x1");
        assert_eq!(best(true, 64 * 192, 1024, 256, 132), "conv_hopper_192x128_1x2");
        assert_eq!(best(true, 64 * 129, 3072, 768, 132), "conv_hopper_192x128_1x2");
    }

    #[test]
    fn weights_that_overflow_the_cache_are_cut_into_bands_if_that_reads_less() {
        let tile = Family::conv(false, 0).tiles[0];
        let bands = |rows: usize, columns, depth, gpu| tile.bands(Product { rows, columns, depth }, rows * depth, gpu);
        let (orin, l4) = (Gpu::described(16, 4), Gpu::described(58, 48));
        assert_eq!(bands(32 * 129, 3072, 768, &orin), 3);
        assert_eq!(bands(32 * 129, 3072, 768, &l4), 1);
        assert_eq!(bands(129, 2048, 768, &orin), 1, "one wave");
        assert_eq!(bands(32 * 129, 768, 6144, &orin), 1, "the inputs are the larger");
    }
}
