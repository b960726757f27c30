//! State shared by the VM's callbacks: the host, the memory and time limits, and the libraries' state.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use super::functions::FunctionMap;
use super::library::{json, random};
use super::lua::HostSlot;
use super::memory::ScriptMemory;
use crate::memory::MemoryBudget;
use crate::resp::{OwnedArgs, ReplyWriter, RespVersion};
use crate::sys::clock::CoarseTime;

/// The host's time limits start after a script is compiled, so the compiler has its own.
pub const MAX_COMPILE_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AbortReason {
    TimeLimit,
    CompileTimeLimit,
    LoadTimeLimit,
    Killed,
    FunctionKilled,
    MemoryLimit,
    OutOfMemory,
}

/// The limits are checked often, so the timer uses the coarse clock and consults the host only when it has ticked.
#[derive(Clone, Copy)]
struct ScriptTimer {
    started_at: CoarseTime,
    last_check: CoarseTime,
}

pub struct ScriptContext {
    pub host: HostSlot,
    pub(super) memory: ScriptMemory,
    timer: Cell<Option<ScriptTimer>>,
    abort_reason: Cell<Option<AbortReason>>,
    /// Wraps around.
    step_count: Cell<u8>,
    /// The request and reply buffers of `redis.call`, reused across calls.
    pub request: RefCell<OwnedArgs>,
    pub reply: RefCell<ReplyWriter>,
    pub json_settings: RefCell<json::JsonSettings>,
    pub random_generator: Cell<random::Rand48Generator>,
    /// The functions of the library that is loading, if one is.
    pub(super) registered_functions: RefCell<Option<FunctionMap>>,
    /// The source and line of the error that ended the script.
    pub error_location: Cell<Option<(String, i32)>>,
}

impl ScriptContext {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            host: HostSlot::default(),
            memory: ScriptMemory::new(budget),
            timer: Cell::new(None),
            abort_reason: Cell::new(None),
            step_count: Cell::new(0),
            request: RefCell::default(),
            reply: RefCell::new(ReplyWriter::new(budget, RespVersion::Resp2)),
            json_settings: RefCell::default(),
            random_generator: Cell::default(),
            registered_functions: RefCell::default(),
            error_location: Cell::new(None),
        }
    }

    /// Clears the state left by the previous script.
    pub fn reset_for_script(&self) {
        self.memory.reset_for_script();
        self.timer.set(None);
        self.abort_reason.set(None);
        let mut reply = self.reply.borrow_mut();
        reply.clear();
        reply.protocol = RespVersion::Resp2;
        self.json_settings.take();
        self.error_location.set(None);
    }

    pub fn start_timer(&self) {
        let now = CoarseTime::now();
        self.timer.set(Some(ScriptTimer { started_at: now, last_check: now }));
    }

    pub fn abort_reason(&self) -> Option<AbortReason> {
        self.abort_reason.get()
    }

    /// Makes the next check of the limits stop the script. The first reason is kept.
    pub fn abort_script(&self, reason: AbortReason) {
        self.abort_reason.set(self.abort_reason.get().or(Some(reason)));
    }

    /// Like [`Self::should_abort`], but reads the clock only once in 32 calls.
    #[inline]
    pub fn should_abort_after_step(&self) -> bool {
        self.step_count.set(self.step_count.get().wrapping_add(1));
        self.abort_reason.get().is_some() || (self.step_count.get().is_multiple_of(32) && self.should_abort())
    }

    #[inline]
    pub fn should_abort(&self) -> bool {
        if self.abort_reason.get().is_none()
            && let Some(timer) = self.timer.get()
            && let now = CoarseTime::now()
            && now != timer.last_check
        {
            self.timer.set(Some(ScriptTimer { last_check: now, ..timer }));
            let elapsed_time = now.to_duration() - timer.started_at.to_duration();
            self.abort_reason
                .set(self.host.with_host(|host| host.check_elapsed_time(elapsed_time)).flatten());
        }
        self.abort_reason.get().is_some()
    }
}
