//! What the kernels declare for the host: their argument structs, constants and variants. The build writes it.
//!
//! The planner and the CPU back end know nothing of CUDA, so what they have in common with the kernels is compared here.
#![allow(dead_code, unused_imports, clippy::identity_op, reason = "it is generated, and some of it is for tests")]

use bytemuck::{Pod, Zeroable};

use crate::backend::cuda::context::{Address, Arguments};
use crate::model::graph;
use crate::pixels;
use crate::plan::{self, route, table};

include!(concat!(env!("OUT_DIR"), "/interface.rs"));

const _: () = {
    assert!(SCALE == table::SCALE && SHIFT == table::SHIFT && LINE_ROWS == table::LINE_ROWS);
    assert!(GATE_SCALE == table::GATE_SCALE && GATE_SHIFT == table::GATE_SHIFT);
    assert!(COEFFICIENT_ROWS == table::COEFFICIENT_ROWS && MOMENT_ROWS == table::MOMENT_ROWS);
    assert!(OUTPUT_MEAN == table::OUTPUT_MEAN && OUTPUT_VARIANCE == table::OUTPUT_VARIANCE);
    assert!(INPUT_MEAN == table::INPUT_MEAN && INPUT_VARIANCE == table::INPUT_VARIANCE);
    assert!(BYPASS == table::BYPASS && SPLIT_ROWS == table::SPLIT_ROWS);
    assert!(ROUTE_FIELDS == route::FIELDS && ROUTE_RETAIN == route::RETAIN && ROUTE_FORGET == route::FORGET);
    assert!(ROUTE_SUPPRESS == route::SUPPRESS && ROUTE_OVERFLOW == route::OVERFLOW);
    assert!(NORM_EPSILON == graph::NORM_EPSILON && GEM_FLOOR == graph::GEM_FLOOR && ROUNDER == plan::ROUNDER);
    assert!(
        MASK_KERNEL == graph::SPATIAL_KERNEL
            && ATTENTION_VARIANTS[ATTENTION_VARIANTS.len() - 1].head == graph::MAX_HEAD_SIZE
    );
    assert!(WEIGHT_BITS == pixels::WEIGHT_BITS as usize && COLOUR_FRACTION_BITS == pixels::FRACTION_BITS as usize);
};
