//! Concurrent reads from one thread, through Linux native asynchronous I/O.
//!
//! A thread per read costs several times the CPU time, and containers often forbid io_uring.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::DerefMut;
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// Enough concurrent reads to saturate an SSD.
const QUEUE_DEPTH: usize = 128;
/// The longest time that newly queued reads wait behind a slow one.
const POLL_TIMEOUT: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 500_000 };

/// The kernel's `struct iocb`. Zeros in the unused fields select a plain read.
#[derive(Default)]
#[repr(C)]
struct AioRequest {
    slot_index: u64,
    _key_and_flags: u64,
    _operation_and_priority: u32,
    file_descriptor: u32,
    buffer_address: u64,
    length_bytes: u64,
    offset: u64,
    _reserved: [u64; 2],
}

/// The kernel's `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct AioEvent {
    slot_index: u64,
    _request: u64,
    result: i64,
    _second_result: i64,
}

/// The resources that the kernel uses until a read completes.
struct InFlightRead<T, B> {
    owner: T,
    buffer: B,
    _file: Arc<File>,
}

/// Reads into heap buffers of type `B`, which it owns while the kernel may write to them. `T` identifies each read.
pub struct AioReader<T, B> {
    context: libc::c_ulong,
    slots: Vec<Option<InFlightRead<T, B>>>,
    free_slots: Vec<usize>,
    pending_requests: Vec<AioRequest>,
}

impl<T, B: DerefMut<Target = [u8]>> AioReader<T, B> {
    pub fn new() -> io::Result<Self> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes one word, to `context`.
        check_syscall_result(unsafe { libc::syscall(libc::SYS_io_setup, QUEUE_DEPTH, &raw mut context) })
            .map_err(|error| {
                let requirement =
                    format!("Linux AIO must be allowed, with {QUEUE_DEPTH} free events in fs.aio-max-nr");
                io::Error::new(error.kind(), format!("io_setup failed: {error}; {requirement}"))
            })?;
        Ok(Self {
            context,
            slots: (0..QUEUE_DEPTH).map(|_| None).collect(),
            free_slots: (0..QUEUE_DEPTH).collect(),
            pending_requests: Vec::new(),
        })
    }

    pub fn count_free_slots(&self) -> usize {
        self.free_slots.len()
    }

    pub fn is_idle(&self) -> bool {
        self.count_free_slots() == QUEUE_DEPTH
    }

    /// Queues a read that fills `buffer`, for the next [`Self::submit_and_poll`]. Panics if no slot is free.
    pub fn enqueue_read(&mut self, owner: T, file: &Arc<File>, offset: u64, buffer: B) {
        let slot_index = self.free_slots.pop().expect("the caller checks `count_free_slots`");
        let read = InFlightRead { owner, buffer, _file: Arc::clone(file) };
        let buffer: &mut [u8] = &mut self.slots[slot_index].insert(read).buffer;
        self.pending_requests.push(AioRequest {
            slot_index: slot_index as u64,
            file_descriptor: file.as_raw_fd() as u32,
            length_bytes: buffer.len() as u64,
            buffer_address: buffer.as_mut_ptr().expose_provenance() as u64,
            offset,
            ..AioRequest::default()
        });
    }

    /// Submits the queued reads, waits up to `POLL_TIMEOUT`, and passes each finished read to `on_complete`.
    pub fn submit_and_poll(&mut self, mut on_complete: impl FnMut(T, io::Result<B>)) {
        let mut requests = std::mem::take(&mut self.pending_requests);
        let request_pointers: Vec<*mut AioRequest> = requests.iter_mut().map(std::ptr::from_mut).collect();
        let mut submitted_count = 0;
        while let unsubmitted_pointers @ [_, ..] = &request_pointers[submitted_count..] {
            // SAFETY: the requests outlive the call. The buffer and file of each stay in its slot, unaccessed,
            // until its event arrives or the context is destroyed.
            match check_syscall_result(unsafe {
                libc::syscall(
                    libc::SYS_io_submit,
                    self.context,
                    unsubmitted_pointers.len(),
                    unsubmitted_pointers.as_ptr(),
                )
            }) {
                Ok(accepted_count) => submitted_count += accepted_count,
                Err(error) => {
                    self.complete_read(requests[submitted_count].slot_index, Err(error), &mut on_complete);
                    submitted_count += 1;
                }
            }
        }
        let mut events = [AioEvent::default(); QUEUE_DEPTH];
        let mut timeout = POLL_TIMEOUT;
        let min_event_count = usize::from(!self.is_idle());
        // SAFETY: `events` has capacity for the `QUEUE_DEPTH` events requested.
        let poll_result = unsafe {
            libc::syscall(
                libc::SYS_io_getevents,
                self.context,
                min_event_count,
                QUEUE_DEPTH,
                events.as_mut_ptr(),
                &raw mut timeout,
            )
        };
        // `io_getevents` fails only when a signal interrupts it.
        for event in &events[..check_syscall_result(poll_result).unwrap_or(0)] {
            let result =
                usize::try_from(event.result).map_err(|_| io::Error::from_raw_os_error(-event.result as i32));
            self.complete_read(event.slot_index, result, &mut on_complete);
        }
    }

    fn complete_read(
        &mut self,
        slot_index: u64,
        result: io::Result<usize>,
        on_complete: &mut impl FnMut(T, io::Result<B>),
    ) {
        let InFlightRead { owner, buffer, .. } =
            self.slots[slot_index as usize].take().expect("each read completes once");
        self.free_slots.push(slot_index as usize);
        on_complete(
            owner,
            result.and_then(|read_bytes| {
                if read_bytes == buffer.len() { Ok(buffer) } else { Err(ErrorKind::UnexpectedEof.into()) }
            }),
        );
    }
}

impl<T, B> Drop for AioReader<T, B> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the context. The call returns when no read is in flight, before the buffers are dropped.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}

fn check_syscall_result(result: libc::c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
