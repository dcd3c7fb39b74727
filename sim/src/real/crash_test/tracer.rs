//! Traces a program's system calls, and tells the [`Disk`] about each sync in the state directory.
//!
//! A traced thread stands still at the start and at the end of each call. The disk copies the synced file right
//! then, so no write has to be understood, in whatever language or through whatever mapping it was made.

use std::fs;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::{Mutex, PoisonError};

use libc::c_int;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};

use super::disk::Disk;

/// The signal with which a thread stops at a system call.
const AT_CALL: c_int = libc::SIGTRAP | 0x80;

enum Request {
    Seize,
    Resume { signal: c_int },
}

#[expect(
    unsafe_code,
    reason = "no safe wrapper can pass on the real-time signals that Java and glibc use"
)]
fn ptrace(thread: Pid, request: &Request) -> io::Result<()> {
    let children = libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK;
    let options =
        children | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
    let (request, data) = match *request {
        Request::Seize => (libc::PTRACE_SEIZE, options),
        Request::Resume { signal } => (libc::PTRACE_SYSCALL, signal),
    };
    // SAFETY: both requests take `data` as a number, and neither reads or writes this process's memory.
    let result =
        unsafe { libc::ptrace(request, thread.as_raw_pid(), 0_usize, libc::c_long::from(data)) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Makes the calling thread the tracer of a child, from the child's next `exec` on.
pub(super) fn attach(child: Pid) -> io::Result<()> {
    ptrace(child, &Request::Seize)?;
    fs::read(format!("/proc/{}/syscall", child.as_raw_pid())).map(drop)
}

/// Follows the group's leader and all that it starts, until they have ended. `on_exit` gets the leader's own status.
pub(super) fn follow(group: Pid, disk: &Mutex<Disk>, on_exit: impl FnOnce(ExitStatus)) {
    // Other threads trace other programs, and must get their stops themselves.
    let own = WaitOptions::from_bits_retain((libc::__WALL | libc::__WNOTHREAD).cast_unsigned());
    let mut on_exit = Some(on_exit);
    while let Ok(Some((thread, status))) = retry_on_intr(|| wait(own)) {
        let signal = match status.stopping_signal() {
            None => {
                if let Some(on_exit) = on_exit.take_if(|_| thread == group) {
                    on_exit(ExitStatus::from_raw(status.as_raw()));
                }
                continue;
            }
            Some(AT_CALL) => {
                let disk = &mut *disk.lock().unwrap_or_else(PoisonError::into_inner);
                // A thread that is killed meanwhile takes its entries in /proc with it.
                let is_alive =
                    || fs::read_link(format!("/proc/{}/cwd", thread.as_raw_pid())).is_ok();
                if let Some(error) = look(thread, group, disk).err().filter(|_| is_alive()) {
                    disk.error.get_or_insert(error);
                }
                0
            }
            // The high bits mark a stop that tracing itself has caused.
            Some(_) if status.as_raw() >> 16 != 0 => 0,
            Some(signal) => signal,
        };
        ptrace(thread, &Request::Resume { signal }).ok();
    }
}

/// Looks at the call at which a thread stands.
fn look(thread: Pid, group: Pid, disk: &mut Disk) -> io::Result<()> {
    let entry = |name: &str| PathBuf::from(format!("/proc/{}/{name}", thread.as_raw_pid()));
    // This has the call's number, and then its arguments in hex.
    let call = fs::read_to_string(entry("syscall"))?;
    let argument = |index: usize| u64::from_str_radix(call.split(" 0x").nth(index + 1)?, 16).ok();
    let descriptor = argument(0).unwrap_or(0);
    let number = call.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(-1);
    let has_flag =
        |index, flags: c_int| argument(index).unwrap_or(0) & u64::from(flags.cast_unsigned()) != 0;
    let file = match number {
        libc::SYS_msync => mapped_file(&fs::read_to_string(entry("maps"))?, descriptor),
        _ => entry(&format!("fd/{descriptor}")),
    };
    let is_state = || disk.follows(&file);
    let syncs_all = match number {
        libc::SYS_fsync | libc::SYS_fdatasync if is_state() => false,
        libc::SYS_msync if has_flag(2, libc::MS_SYNC) && is_state() => false,
        libc::SYS_sync | libc::SYS_syncfs => true,
        libc::SYS_pwritev2 if has_flag(5, libc::RWF_SYNC | libc::RWF_DSYNC) && is_state() => false,
        libc::SYS_write
        | libc::SYS_pwrite64
        | libc::SYS_writev
        | libc::SYS_pwritev
        | libc::SYS_pwritev2
            if is_state() =>
        {
            disk.note_size(&file)?;
            let info = fs::read_to_string(entry(&format!("fdinfo/{descriptor}")))?;
            let flags = info
                .lines()
                .find_map(|it| c_int::from_str_radix(it.strip_prefix("flags:")?.trim(), 8).ok());
            if flags.unwrap_or(0) & libc::O_DSYNC == 0 {
                return Ok(());
            }
            false
        }
        libc::SYS_io_uring_enter | libc::SYS_io_submit => {
            return Err(io::Error::other(
                "the program uses io_uring or AIO, whose syncs no tracing shows",
            ));
        }
        _ => return Ok(()),
    };
    disk.fails_in = disk.fails_in.map(|count| count.saturating_sub(1));
    match disk.fails_in {
        Some(0) => Ok(kill_process_group(group, Signal::KILL)?),
        _ if syncs_all => disk.sync_all(true),
        _ => disk.sync(&file),
    }
}

/// The path that a process's memory map gives for an address. It is empty if no file is mapped there.
fn mapped_file(maps: &str, address: u64) -> PathBuf {
    let path = maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        line.get(line.find('/').filter(|_| range.contains(&address))?..)
    });
    path.unwrap_or_default().into()
}
