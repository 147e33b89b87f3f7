//! Opening an engine, and the calls that block.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::time::Duration;

use reid_engine::{Counters, EngineOptions, Model, Policy, Result, Service, ServiceOptions};

use crate::arguments::{free, handle_output, output, path, required, text};
use crate::frame::{ReidBoxStatus, ReidFrame, Results, views};
use crate::setting::{ReidSetting, Setting, settings};
use crate::status::{ReidStatus, c_string, guard};

/// A model on one device. Any number of threads may call it at once, and their boxes are gathered into batches.
pub struct ReidEngine {
    pub(crate) service: Service,
    description: CString,
}

/// An engine's settings. Start from zeros, which give the defaults.
#[repr(C)]
pub struct ReidOptions {
    /// A model file or an .onnx file, or NULL for the built-in starter model, whose training data is for research only.
    pub model_path: *const c_char,
    /// "cpu", "cuda", "cuda:N", or "auto" or NULL for GPU 0 if it works.
    pub device: *const c_char,
    /// A forget policy's file, or NULL. A model with adapters needs one.
    pub policy_path: *const c_char,
    /// How many boxes run together; 32 by default.
    pub max_batch: usize,
    /// The CPU back end's threads; one for each core by default.
    pub threads: usize,
    /// The queue takes no more calls while this many boxes wait in it; 1,024 by default.
    pub max_queued: usize,
    /// The longest that a free engine waits for a batch to fill; 1,000 by default, and none if negative.
    pub max_wait_microseconds: i64,
}

/// Counts since an engine was opened. The difference between two readings gives those of the time between them.
#[repr(C)]
pub struct ReidCounters {
    /// The frames that were answered, with boxes or without.
    pub frames: u64,
    /// The boxes that got an embedding.
    pub embedded: u64,
    /// The boxes that showed someone whom the policy forgets.
    pub suppressed: u64,
    /// The boxes that got no embedding for another reason.
    pub failed: u64,
    /// The sum, over the frames, of the seconds from handing each in to its answer.
    pub total_delay: f64,
    /// The longest of those times.
    pub longest_delay: f64,
    /// The seconds since the engine was opened.
    pub elapsed: f64,
}

fn load_model(path: Option<&Path>, preset: Option<&str>, output: Option<&str>) -> Result<Model> {
    #[cfg(feature = "starter-model")]
    if path.is_none() && preset.or(output).is_none() {
        return Model::starter();
    }
    Model::load_or_convert(required(path, "model_path")?, preset, output)
}

impl ReidOptions {
    /// Its pointers must be as the header asks.
    unsafe fn start(&self, settings: &[Setting]) -> Result<Service> {
        // SAFETY: the caller's promise.
        let (model, device, policy) =
            unsafe { (path(self.model_path), text(self.device, "device")?, path(self.policy_path)) };
        let set = |value: usize| (value > 0).then_some(value).into_iter();

        let engine = EngineOptions::default().device(device.unwrap_or("auto").parse()?);
        let engine =
            set(self.threads).fold(set(self.max_batch).fold(engine, EngineOptions::max_batch), EngineOptions::threads);
        let engine = policy.map(Policy::load).transpose()?.into_iter().fold(engine, EngineOptions::forget);
        let (mut engine, mut is_centred, mut preset, mut output) = (engine, true, None, None);
        for &setting in settings {
            match setting.name {
                "verify" => engine = engine.verify(setting.flag()?),
                "precision" => engine = engine.precision(setting.value.parse()?),
                "centre" => is_centred = setting.flag()?,
                "preset" => preset = Some(setting.value),
                "onnx_output" => output = Some(setting.value),
                _ => return setting.unknown(),
            }
        }
        let mut service = set(self.max_queued).fold(ServiceOptions::default(), ServiceOptions::max_queued);
        if self.max_wait_microseconds != 0 {
            service = service.max_wait(Duration::from_micros(self.max_wait_microseconds.max(0) as u64));
        }
        Service::start(&load_model(model, preset, output)?.with_centring(is_centred), &engine, &service)
    }
}

/// Loads a model and starts its engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_engine_open(options: Option<&ReidOptions>, engine: *mut *mut ReidEngine) -> ReidStatus {
    // SAFETY: the header's rules.
    unsafe { reid_engine_open_with(options, std::ptr::null(), 0, engine) }
}

/// As `reid_engine_open`, with more settings:
///
/// - "verify": "true", the default, or "false". It says whether an engine on a GPU first checks its kernels against the
///   CPU, and takes slower ones if they differ.
/// - "precision": "auto", the default, "float" or "int8". With "auto", a model from `reid-engine quantize` runs in 8 bits
///   where that is faster.
/// - "centre": if "false", a model's cameras' means are not subtracted. Otherwise, if it has any, every frame's `domain`
///   must name one of them.
/// - "preset": how pictures were prepared for an .onnx model, by the names that `reid-engine convert --preset` takes.
/// - "onnx_output": the embedding, in an .onnx model that has several outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_engine_open_with(
    options: Option<&ReidOptions>,
    settings: *const ReidSetting,
    setting_count: usize,
    engine: *mut *mut ReidEngine,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (engine, settings) =
            unsafe { (handle_output(engine, "engine")?, self::settings(settings, setting_count)?) };
        // SAFETY: the header's rules.
        let service = unsafe { required(options, "options")?.start(&settings) }?;
        *engine = Box::into_raw(Box::new(ReidEngine { description: c_string(service.device_description()), service }));
        Ok(())
    })
}

/// Finishes the queued calls, and frees the engine. Its tickets and galleries stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_engine_free(engine: *mut ReidEngine) {
    // SAFETY: the header's rules.
    unsafe { free(engine) }
}

/// The number of floats in an embedding, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn reid_engine_dimension(engine: Option<&ReidEngine>) -> usize {
    engine.map_or(0, |engine| engine.service.model().dimension())
}

/// The device that it took, such as "cuda:0 (Tesla T4)". It is valid as long as the engine.
#[unsafe(no_mangle)]
pub extern "C" fn reid_engine_device(engine: Option<&ReidEngine>) -> *const c_char {
    engine.map_or(c"", |engine| &engine.description).as_ptr()
}

/// Gives the engine's frames, boxes and delays, which are what `--log json` gives of a live run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_engine_counters(engine: Option<&ReidEngine>, counters: *mut ReidCounters) -> ReidStatus {
    guard(|| {
        let all @ Counters { frames, embedded, suppressed, failed, .. } =
            required(engine, "engine")?.service.counters();
        let [total_delay, longest_delay, elapsed] =
            [all.total_delay, all.longest_delay, all.elapsed].map(|time| time.as_secs_f64());
        // SAFETY: the header's rules.
        unsafe { output(counters, 1, "counters") }?[0].write(ReidCounters {
            frames,
            embedded,
            suppressed,
            failed,
            total_delay,
            longest_delay,
            elapsed,
        });
        Ok(())
    })
}

/// Swaps the forget policy, for the engine's galleries and identities too. Every call that has not finished when this
/// returns runs under the new one. On an error the old policy stays in force.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_engine_set_policy(engine: Option<&ReidEngine>, policy_path: *const c_char) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let policy = Policy::load(required(unsafe { path(policy_path) }, "policy_path")?)?;
        required(engine, "engine")?.service.set_policy(policy)
    })
}

/// Enrols the boxes of `frames` as one person in the policy at `policy_path`, which is made if need be, and puts that policy
/// in force. `threshold` may be NULL if the policy has one, or the model stores one. Nobody else's threshold rises.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_engine_enrol(
    engine: Option<&ReidEngine>,
    policy_path: *const c_char,
    name: *const c_char,
    frames: *const ReidFrame,
    frame_count: usize,
    threshold: Option<&f32>,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (path, name, (frames, _)) =
            unsafe { (path(policy_path), text(name, "name")?, views(frames, frame_count)?) };
        let service = &required(engine, "engine")?.service;
        service.enrol(required(path, "policy_path")?, required(name, "name")?, &frames, threshold.copied()).map(drop)
    })
}

/// Removes a person from the policy at `policy_path`, and puts that policy in force.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_engine_remove_person(
    engine: Option<&ReidEngine>,
    policy_path: *const c_char,
    name: *const c_char,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (path, name) = unsafe { (path(policy_path), text(name, "name")?) };
        required(engine, "engine")?.service.remove_from_policy(required(path, "policy_path")?, required(name, "name")?)
    })
}

/// Embeds every box of every frame, and blocks until it is done. Each box has a status and a unit-length row of
/// `reid_engine_dimension` floats, in order. `capacity` is how many boxes the two arrays have room for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_embed(
    engine: Option<&ReidEngine>,
    frames: *const ReidFrame,
    frame_count: usize,
    embeddings: *mut f32,
    statuses: *mut ReidBoxStatus,
    capacity: usize,
) -> ReidStatus {
    guard(|| {
        let service = &required(engine, "engine")?.service;
        // SAFETY: the header's rules.
        let (frames, boxes) = unsafe { views(frames, frame_count) }?;
        // SAFETY: the header's rules.
        let results = unsafe { Results::new(embeddings, statuses, capacity, boxes, service.model().dimension()) }?;
        service.embed(&frames).map(|found| results.fill(&found))
    })
}
