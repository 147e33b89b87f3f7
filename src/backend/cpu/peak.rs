//! The most that the engine's threads can multiply and copy.

use std::convert::Infallible;
use std::hint::black_box;
use std::time::Instant;

use rayon::ThreadPool;

use super::isa::{Isa, Kernel};
use super::vector::{MOST_LANES, Vector};
use crate::backend::measure::{Peak, highest_rate};

/// No tile has more. Its sums are enough to hide a product's latency, and few enough for the registers.
const MOST_SUMS: usize = 24;
/// Over all threads. It is more than a cache holds.
const COPIED_BYTES: usize = 256 << 20;

struct Products {
    rounds: usize,
}

impl Kernel for Products {
    type Output = ();

    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        // SAFETY: the caller vouches for the instruction set, and `kept` has room for a vector.
        unsafe {
            let (factor, mut kept) = (V::splat(black_box(1e-3)), [0.0; MOST_LANES]);
            let sums = &mut [factor; MOST_SUMS][..V::TILE.registers()];
            for sum in &mut *sums {
                *sum = V::splat(black_box(0.0));
            }
            for _ in 0..self.rounds {
                for sum in &mut *sums {
                    *sum = factor.mul_add(factor, *sum);
                }
            }
            for sum in sums {
                sum.store(kept.as_mut_ptr());
                black_box(&kept);
            }
        }
    }
}

pub(super) fn measure(pool: &ThreadPool, isa: Isa) -> Peak {
    let threads = pool.current_num_threads();
    let rate = |amount: usize, work: &(dyn Fn(usize, usize) + Sync)| {
        let Ok(rate) = highest_rate::<Infallible>(threads * amount, |rounds| {
            let start = Instant::now();
            pool.broadcast(|thread| work(thread.index(), rounds));
            Ok(start.elapsed())
        });
        rate
    };
    let half = COPIED_BYTES / threads / 2;
    let buffers = pool.broadcast(|_| std::sync::Mutex::new(vec![1u8; 2 * half]));
    let copy = |thread: usize, rounds: usize| {
        if let Ok(mut buffer) = buffers[thread].lock() {
            (0..rounds).for_each(|_| black_box(&mut *buffer).copy_within(..half, half));
        }
    };
    // SAFETY: the kernel has no conditions of its own.
    let multiply = |_, rounds| unsafe { Products { rounds }.run(isa) };
    Peak {
        flops_per_second: rate(2 * isa.tile().registers() * isa.tile().lanes, &multiply),
        bytes_per_second: rate(2 * half, &copy),
    }
}
