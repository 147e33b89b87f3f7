//! One engine for many threads: their calls wait in a queue, and a worker runs them in batches.

mod call;
mod options;
mod queue;
mod shared;
mod ticket;
mod worker;

use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use self::call::{Call, HeldFrame};
pub use self::options::ServiceOptions;
use self::queue::Queue;
pub use self::queue::ServiceStatistics;
pub use self::shared::{Shared, SharedGallery, SharedIdentities};
pub use self::ticket::Ticket;
use crate::archive::{Archive, Traversal};
use crate::counters::Counters;
use crate::engine::{Device, Embeddings, Engine, EngineOptions, Frame};
use crate::error::{Error, Result};
use crate::gallery::{Found, Gallery, Search};
use crate::identities::{Identities, IdentityOptions};
use crate::likeness::Likeness;
use crate::model::Model;
use crate::policy::{Person, Policy};

/// `CU_STREAM_PER_THREAD`, which on the worker would name the worker's stream and not the caller's.
const PER_THREAD_STREAM: usize = 2;

/// A handle to an engine that any number of threads call at once. Clones share it.
///
/// Dropping the last clone finishes the calls that are queued, and then ends the worker thread.
#[derive(Clone)]
pub struct Service(Arc<Running>);

type PolicyInForce = Arc<Mutex<Option<Arc<Policy>>>>;

struct Running {
    model: Model,
    device: Device,
    description: String,
    /// Locked for the whole of a swap, so that swaps take effect in order.
    options: Mutex<EngineOptions>,
    policy: PolicyInForce,
    queue: Arc<Queue>,
    counters: Arc<Mutex<Counters>>,
    started: Instant,
    worker: Option<JoinHandle<()>>,
}

/// Nothing here is left half changed by a panic, and a host's threads must not inherit one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn stopped() -> Error {
    Error::Device("the service's worker thread has stopped".into())
}

impl Service {
    /// Makes an engine, and starts the thread that runs it.
    pub fn start(model: &Model, engine_options: &EngineOptions, options: &ServiceOptions) -> Result<Self> {
        options.check()?;
        if engine_options.follows_a_file() {
            return Err(Error::InvalidInput("a service does not follow a policy's file; call `set_policy`".into()));
        }
        let engine = Engine::new(model, engine_options)?;
        let (device, description) = (engine.device(), engine.device_description().to_owned());
        let queue = Arc::new(Queue::new(options.clone(), engine.max_batch()));
        let worker = std::thread::Builder::new().name("reid-service".into()).spawn({
            let queue = queue.clone();
            move || worker::run(engine, &queue)
        });
        Ok(Self(Arc::new(Running {
            model: model.clone(),
            device,
            description,
            options: Mutex::new(engine_options.clone().device(device)),
            policy: Arc::new(Mutex::new(engine_options.policy())),
            queue,
            counters: Arc::default(),
            started: Instant::now(),
            worker: Some(worker.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?),
        })))
    }

    /// As [`Engine::embed_frames`], in a batch with other threads' calls. It blocks, and copies no pixels to the queue.
    pub fn embed(&self, frames: &[Frame]) -> Result<Embeddings> {
        // SAFETY: the call is either refused, or waited for before `frames` can end.
        let held = frames.iter().map(|&frame| unsafe { HeldFrame::borrowing(frame) });
        self.enqueue(frames, held, true)?.wait()
    }

    /// Queues a call, and returns as soon as there is room for it. The boxes' pixels are copied if they are in host
    /// memory, so the frames can be reused at once.
    pub fn submit(&self, frames: &[Frame]) -> Result<Ticket> {
        self.enqueue(frames, frames.iter().copied().map(HeldFrame::copying), true)
    }

    /// As [`submit`](Self::submit), but fails with [`Error::QueueFull`] in place of waiting for room.
    pub fn try_submit(&self, frames: &[Frame]) -> Result<Ticket> {
        self.enqueue(frames, frames.iter().copied().map(HeldFrame::copying), false)
    }

    fn enqueue(&self, frames: &[Frame], held: impl Iterator<Item = HeldFrame>, waits_for_room: bool) -> Result<Ticket> {
        for frame in frames {
            self.model().domain_row(frame.domain)?;
            self.model().centre(frame.domain)?;
            if frame.image.planes().any(|(plane, _)| plane.stream() == Some(PER_THREAD_STREAM)) {
                return Err(Error::InvalidInput("a service cannot wait on a per-thread default stream".into()));
            }
        }
        let (reply, result) = sync_channel(1);
        let call = Call { made: Instant::now(), frames: held.collect(), reply, counters: self.0.counters.clone() };
        if call.crop_count() == 0 {
            call.finish_empty(self.model().dimension());
        } else {
            self.0.queue.push(call, waits_for_room)?;
        }
        Ok(Ticket::new(result, frames.iter().any(|frame| frame.image.is_on_gpu())))
    }

    /// Swaps the forget policy. Every call that has not finished when this returns runs under the new one, and so does
    /// all that is [`Shared`]. On an error the old policy stays in force.
    ///
    /// Calls go on meanwhile, because a second engine is made before the first is dropped. That needs the memory of
    /// both.
    pub fn set_policy(&self, policy: Policy) -> Result<()> {
        let mut options = lock(&self.0.options);
        let (revision, changed) = (policy.revision(), options.clone().forget(policy));
        self.0.queue.replace_engine(Engine::new(self.model(), &changed)?)?;
        *lock(&self.0.policy) = changed.policy();
        *options = changed;
        drop(options);
        log::info!("revision {revision} of the forget policy is in force");
        Ok(())
    }

    /// Opens a gallery file, or an empty gallery if there is no `path`, on this service's device and
    /// [shared](Self::share).
    pub fn open_gallery(&self, path: Option<&Path>) -> Result<SharedGallery> {
        let mut gallery =
            path.map_or_else(|| Ok(Gallery::new(self.model())), |path| Gallery::load(path, self.model()))?;
        gallery.set_device(self.device())?;
        Ok(self.share(gallery))
    }

    /// Wraps a gallery so that threads can share it, and so that it follows this service's policy.
    pub fn share(&self, gallery: Gallery) -> SharedGallery {
        Shared::new(gallery, self.0.policy.clone(), Gallery::hide)
    }

    /// Opens a file of people, or starts with nobody if there is no `path`. Threads can share the result, and it follows
    /// this service's policy.
    pub fn open_identities(&self, path: Option<&Path>, options: &IdentityOptions) -> Result<SharedIdentities> {
        let identities = match path {
            Some(path) => Identities::load(path, self.model(), options),
            None => Identities::new(self.model(), options),
        };
        Ok(Shared::new(identities?, self.0.policy.clone(), Identities::hide))
    }

    /// As [`Archive::search`], with this service's model, device and policy.
    pub fn search_archive(
        &self,
        archive: &Archive,
        queries: &[f32],
        search: &Search,
    ) -> Result<Traversal<Vec<Vec<Found>>>> {
        let policy = lock(&self.0.policy).clone();
        archive.search(self.model(), policy.as_deref(), self.device(), queries, search)
    }

    /// Enrols the boxes of `frames` as one person in the policy at `path`, which is made if need be, and puts that policy in
    /// force. `threshold` is as in [`Policy::settle_threshold`].
    pub fn enrol(&self, path: &Path, name: &str, frames: &[Frame], threshold: Option<f32>) -> Result<Person> {
        let unusable = |rejection| Error::InvalidInput(format!("nobody was enrolled, because {rejection}"));
        let crops = frames.iter().flat_map(|frame| frame.slots()).collect::<Result<Vec<_>, _>>().map_err(unusable)?;
        let options = lock(&self.0.options).clone();
        let likeness = Likeness::embed(self.model(), &options, &crops, frames.first().and_then(|frame| frame.domain))?;
        let (policy, ()) = Policy::edit(path, Some(self.model()), 0.0, |policy| {
            policy.settle_threshold(self.model(), name, threshold)?;
            policy.enrol(name, &likeness, false)?;
            policy.router(self.model()).map(drop)
        })?;
        let person = policy.people().into_iter().find(|person| person.name == name);
        self.set_policy(policy)?;
        person.ok_or_else(|| Error::Policy(format!("nobody in the policy is called {name:?}")))
    }

    /// Removes a person from the policy at `path`, and puts that policy in force.
    pub fn remove_from_policy(&self, path: &Path, name: &str) -> Result<()> {
        let remove = |policy: &mut Policy| policy.check_model(self.model()).and_then(|()| policy.remove(name));
        self.set_policy(Policy::edit(path, None, 0.0, remove)?.0)
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// The device that it took; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// That device in words, such as `cuda:0 (Tesla T4)`.
    pub fn device_description(&self) -> &str {
        &self.0.description
    }

    /// Its frames, boxes and delays since it started, which are what `--log json` gives of a live run.
    pub fn counters(&self) -> Counters {
        Counters { elapsed: self.0.started.elapsed(), ..*lock(&self.0.counters) }
    }

    /// How much it has done, and how much waits.
    pub fn statistics(&self) -> ServiceStatistics {
        self.0.queue.statistics()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.queue.close();
        // A worker that panicked has already failed its calls.
        let _ = self.worker.take().map(JoinHandle::join);
    }
}

impl std::fmt::Debug for Service {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Service({} on {})", self.model().architecture(), self.device_description())
    }
}
