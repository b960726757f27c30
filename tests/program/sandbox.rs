//! The server runs under the restrictions of a service manager: a seccomp filter and an address space limit.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use rustix::process::Signal;

use crate::process::{BINARY_PATH, ServerProcess, UNIX_SOCKET_FLAGS, build_command};

/// systemd's `@resources` group, without the calls that only some architectures have.
const RESOURCE_SYSCALLS: [libc::c_long; 10] = [
    libc::SYS_ioprio_set,
    libc::SYS_mbind,
    libc::SYS_migrate_pages,
    libc::SYS_move_pages,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
    libc::SYS_set_mempolicy,
    libc::SYS_setpriority,
];

/// Builds a filter that kills the process on any of `RESOURCE_SYSCALLS`, like that of Debian's redis-server unit.
fn build_filter() -> Vec<sock_filter> {
    let encode_instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    // The syscall number is at offset 0 of `seccomp_data`.
    let mut instructions = vec![encode_instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for syscall_number in RESOURCE_SYSCALLS {
        instructions.push(encode_instruction(BPF_JMP | BPF_JEQ | BPF_K, syscall_number as u32, 1));
        instructions.push(encode_instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_KILL_PROCESS, 0));
    }
    instructions.push(encode_instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    instructions
}

#[test]
fn server_runs_under_seccomp_filter_that_forbids_priority_changes() {
    let directory = tempfile::tempdir().unwrap();
    let mut instructions = build_filter();
    let install_filter = move || {
        rustix::thread::set_no_new_privs(true)?;
        let program = sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: `program` and its instructions outlive the call, which only reads them.
        let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    let mut command = build_command(directory.path(), &format!("{UNIX_SOCKET_FLAGS} --dir snapshots"));
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(install_filter) };
    let mut server = ServerProcess::start_command(&mut command, directory);
    let mut client = server.connect();
    assert_eq!(
        [client.run_command("SET k v"), client.run_command("SAVE"), client.run_command("GET k")],
        ["+OK", "+OK", "v"]
    );
    server.stop_with_signal(Signal::TERM);
}

#[test]
fn server_runs_under_address_space_limit() {
    for (arguments, expected_log) in [("--maxmemory 128mb", "limit is 128 MiB"), ("", "the memory limit is")]
    {
        let directory = tempfile::tempdir().unwrap();
        let script = format!("ulimit -v 524288 && exec \"$0\" {UNIX_SOCKET_FLAGS} {arguments}");
        let mut shell_command = Command::new("sh");
        shell_command.current_dir(&directory).args(["-c", &script, BINARY_PATH]);
        let mut server = ServerProcess::start_command(&mut shell_command, directory);
        server.wait_for_log(expected_log);
        assert_eq!(server.connect().run_command("SETRANGE k 3000000 x"), ":3000001");
    }
}
