//! Process resources: resident size, limits, CPU time and thread priority, and facts about the host.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{SecureComputingMode, secure_computing_mode};

/// The signal for a write that exceeds `ulimit -f`.
pub const FILE_SIZE_SIGNAL: i32 = libc::SIGXFSZ;

/// `/proc/self/statm`, kept open so that the RSS can be measured when file descriptors are exhausted.
static STATM_FILE: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/statm").ok());

/// Returns the resident set size of this process, or `None` if `/proc` is unavailable.
pub fn read_resident_bytes() -> Option<usize> {
    let mut line = [0; 128];
    let read_len = STATM_FILE.as_ref()?.read_at(&mut line, 0).ok()?;
    let page_count: usize = str::from_utf8(&line[..read_len]).ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(page_count * rustix::param::page_size())
}

/// Returns the size of physical memory, from sysinfo(2), which needs no `/proc`.
pub fn get_physical_memory_bytes() -> usize {
    let system_info = rustix::system::sysinfo();
    (system_info.totalram as usize).saturating_mul(system_info.mem_unit as usize)
}

/// Returns the limit on the process's virtual memory (`ulimit -v`) in bytes, if there is one.
pub fn get_address_space_limit() -> Option<usize> {
    getrlimit(Resource::As).current?.try_into().ok()
}

/// Makes the spare capacity of `buffer` resident. Charged but non-resident memory would mask untracked memory.
pub fn prefault_buffer(buffer: &mut Vec<u8>) {
    for byte in buffer.spare_capacity_mut().iter_mut().step_by(rustix::param::page_size()) {
        byte.write(0);
    }
}

/// Returns the user and system CPU time of all threads.
pub fn read_cpu_time() -> (Duration, Duration) {
    // SAFETY: all zeros are a valid `rusage`, and the call only writes to it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let to_duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (to_duration(usage.ru_utime), to_duration(usage.ru_stime))
}

/// Lowers the calling thread's priority by `niceness`, and lengthens its time slice: since Linux 6.12, a waking
/// worker with a shorter slice preempts it immediately. If either call fails, the thread keeps that setting.
///
/// Under a seccomp filter it does nothing. A filter cannot be inspected, and may kill the process on either
/// call, as systemd's `SystemCallFilter=~@resources` does.
pub fn lower_thread_priority(niceness: i32) {
    const TIME_SLICE: Duration = Duration::from_millis(4);
    if matches!(secure_computing_mode(), Ok(SecureComputingMode::Filter)) {
        return;
    }
    let Ok(niceness) = rustix::process::nice(niceness) else { return };
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: niceness,
        sched_priority: 0,
        sched_runtime: TIME_SLICE.as_nanos() as u64,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call only reads `attributes`, whose `size` field is correct.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

/// Raises the soft limit on open files to the hard limit, or to `required_count` if there is no hard limit.
/// Returns the resulting limit, or `None` if it is unlimited.
pub fn raise_open_file_limit(required_count: u64) -> Option<u64> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // The system rejects an unlimited soft limit even if the hard limit is unlimited.
    let raised_limit = maximum.or(current.map(|current| current.max(required_count)));
    setrlimit(Resource::Nofile, Rlimit { current: raised_limit, maximum }).map_or(current, |()| raised_limit)
}

/// Returns the arguments of process 1, each terminated by a NUL byte.
pub fn read_init_command_line() -> Option<Vec<u8>> {
    std::fs::read("/proc/1/cmdline").ok()
}

pub fn get_hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns the kernel's name, release and architecture, separated by spaces.
pub fn get_os_description() -> String {
    let system = rustix::system::uname();
    [system.sysname(), system.release(), system.machine()].map(|part| part.to_string_lossy()).join(" ")
}
