//! Tells whether a file has changed, without reading it.

use std::io;
use std::thread;
use std::time::Duration;

use nix::sys::stat::FileStat;
use nix::time::{ClockId, clock_gettime};

/// Nanoseconds since 1970. File systems hold dates that 64 bits do not.
pub type Time = i128;

pub const SECOND: Time = 1_000_000_000;

fn time(seconds: impl Into<Time>, nanoseconds: impl Into<Time>) -> Time {
    seconds.into() * SECOND + nanoseconds.into()
}

pub fn mtime(stat: &FileStat) -> Time {
    time(stat.st_mtime, stat.st_mtime_nsec)
}

pub fn ctime(stat: &FileStat) -> Time {
    time(stat.st_ctime, stat.st_ctime_nsec)
}

/// A file is unchanged while all of these fields are unchanged. They are only ever compared, so the times may wrap.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub inode: u64,
    pub size: i64,
    pub mtime: i64,
    pub ctime: i64,
}

impl Stamp {
    pub fn of(stat: &FileStat) -> Self {
        Self { inode: stat.st_ino, size: stat.st_size, mtime: mtime(stat) as i64, ctime: ctime(stat) as i64 }
    }
}

/// A reading of the clock by which the kernel dates files, which moves only every few milliseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tick(Time);

impl Tick {
    pub fn now() -> io::Result<Self> {
        let now = clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?;
        Ok(Self(time(now.tv_sec(), now.tv_nsec())))
    }

    /// Whether every change from this tick on is dated later than `time`.
    pub fn is_past(self, time: Time) -> bool {
        // A whole number suggests a file system that keeps no fractions, or only even seconds.
        let precision = if time % SECOND == 0 { 2 * SECOND } else { 1 };
        time + precision <= self.0
    }

    /// Waits until new changes are dated later than our own.
    pub fn await_next() -> io::Result<()> {
        let start = Self::now()?;
        while Self::now()? == start {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_past_only_once_no_change_can_share_it() {
        let tick = Tick(10 * SECOND + 500);
        assert!(tick.is_past(10 * SECOND + 499));
        assert!(!tick.is_past(10 * SECOND + 500));
        assert!(!tick.is_past(10 * SECOND + 501));
        assert!(!tick.is_past(9 * SECOND));
        assert!(tick.is_past(8 * SECOND));
    }
}
