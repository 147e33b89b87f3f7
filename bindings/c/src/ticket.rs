//! Calls that are collected later.

use std::time::Duration;

use reid_engine::Ticket;

use crate::arguments::{free, handle_output, refuse, required};
use crate::engine::ReidEngine;
use crate::frame::{ReidBoxStatus, ReidFrame, Results, views};
use crate::status::{ReidStatus, guard};

/// The claim on a queued call's result. One thread at a time may use it.
pub struct ReidTicket {
    ticket: Option<Ticket>,
    boxes: usize,
    dimension: usize,
}

/// Queues what `reid_embed` would run. If the queue is full it waits for room, or fails with `REID_ERROR_QUEUE_FULL`.
///
/// Frames in host memory can be reused at once. Frames on the GPU, and their streams, must stay as they are until the
/// ticket is collected or freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_submit(
    engine: Option<&ReidEngine>,
    frames: *const ReidFrame,
    frame_count: usize,
    wait_for_room: bool,
    ticket: *mut *mut ReidTicket,
) -> ReidStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (ticket, (frames, boxes)) = unsafe { (handle_output(ticket, "ticket")?, views(frames, frame_count)?) };
        let service = &required(engine, "engine")?.service;
        let queued = if wait_for_room { service.submit(&frames) } else { service.try_submit(&frames) }?;
        *ticket =
            Box::into_raw(Box::new(ReidTicket { ticket: Some(queued), boxes, dimension: service.model().dimension() }));
        Ok(())
    })
}

/// Whether `reid_ticket_collect` would return at once, after waiting up to `microseconds` for that.
#[unsafe(no_mangle)]
pub extern "C" fn reid_ticket_is_ready(ticket: Option<&mut ReidTicket>, microseconds: u64) -> bool {
    let ticket = ticket.and_then(|ticket| ticket.ticket.as_mut());
    ticket.is_none_or(|ticket| ticket.is_ready_within(Duration::from_micros(microseconds)))
}

/// Blocks until the call has run, and gives its results as `reid_embed` does, once. The ticket must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_ticket_collect(
    ticket: Option<&mut ReidTicket>,
    embeddings: *mut f32,
    statuses: *mut ReidBoxStatus,
    capacity: usize,
) -> ReidStatus {
    guard(|| {
        let ReidTicket { ticket, boxes, dimension } = required(ticket, "ticket")?;
        // SAFETY: the header's rules.
        let results = unsafe { Results::new(embeddings, statuses, capacity, *boxes, *dimension) }?;
        let Some(ticket) = ticket.take() else { return refuse("the ticket has been collected already") };
        ticket.wait().map(|found| results.fill(&found))
    })
}

/// Frees a ticket, collected or not. If a frame is on the GPU, it first waits until the frame has been read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_ticket_free(ticket: *mut ReidTicket) {
    // SAFETY: the header's rules.
    unsafe { free(ticket) }
}
