//! A gallery file is refused, or is searched, changed and purged.
#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use reid_engine::{Gallery, Policy, Search};
use reid_engine_fuzz::{Codec, SAMPLE_MODEL, container, with_file};

const CODEC: Codec = Codec { decode: container::decode, encode: container::encode, repair: |_| () };

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    with_file(include_bytes!("../../tests/samples/policy-v1.safetensors"), |path| Policy::load(path)).unwrap()
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| { CODEC.mutate(data, size, max_size, seed) });

fuzz_target!(|bytes: &[u8]| with_file(bytes, |path| {
    let Ok(mut gallery) = Gallery::load(path, &SAMPLE_MODEL) else {
        // This needs no model, and so takes galleries that loading does not.
        return drop(Gallery::purge(path, &POLICY, None));
    };
    let query = vec![(gallery.dimension() as f32).sqrt().recip(); gallery.dimension()];
    gallery.add("added", &query).unwrap();
    for count in [1, 3, usize::MAX] {
        assert_eq!(gallery.search(&query, count).len(), count.min(gallery.len()));
    }
    assert!(gallery.find(&query, &Search::top(3)).unwrap()[0].len() <= 3);
    gallery.remove("added");
    gallery.hide(&POLICY).unwrap();
    gallery.save(path).unwrap();
    assert!(Gallery::load(path, &SAMPLE_MODEL).unwrap().iter().eq(gallery.iter()));
}));
