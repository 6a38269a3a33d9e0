//! Writes through a shared memory mapping, which Linux does not always date.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};

use crate::support::*;

/// Maps a file and closes it. It reads the first byte, and then puts there the first byte of each line of its input.
const SERVICE: &str = "
import ctypes, mmap, os, sys
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.POINTER(ctypes.c_char)
file = os.open(sys.argv[1], os.O_RDWR)
data = libc.mmap(None, ctypes.c_size_t(1), mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, ctypes.c_long(0))
os.close(file)
data[0]
for line in sys.stdin.buffer:
    data[0] = line[:1]
    print(flush=True)
";

struct Service(Child);

impl Service {
    fn mapping(file: &Path) -> Self {
        let mut python = program("python3");
        python.env_clear().env("PATH", "/usr/bin:/bin").args(["-c", SERVICE]).arg(file);
        Self(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn write(&mut self, byte: char) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{byte}").unwrap();
        let answered = BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        assert_eq!(answered, 1);
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

fn saved_text(fixture: &mut Fixture, path: &str) -> String {
    let layer = fixture.save();
    fs::read_to_string(fixture.restored(&layer).join(path)).unwrap()
}

#[test]
fn each_write_to_a_page_that_stays_mapped_is_saved() {
    on_disk_and_in_memory(|fixture| {
        let mut service = Service::mapping(&fixture.write("data", "0"));
        for byte in ['1', '2', '3'] {
            service.write(byte);
            assert_eq!(saved_text(fixture, "data"), byte.to_string());
        }
    });
}

#[test]
fn the_last_write_of_a_service_that_has_ended_is_saved_after_a_crash() {
    on_disk_and_in_memory(|fixture| {
        let path = fixture.write("data", "0");
        fs::hard_link(&path, fixture.path("link")).unwrap();
        let mut service = Service::mapping(&path);
        service.write('1');
        let layer = fixture.save();
        service.write('2');
        drop(service);

        fixture.crash_after(&layer);

        assert_eq!(saved_text(fixture, "link"), "2");
        fixture.assert_round_trip();
    });
}

#[test]
fn a_mapping_that_comes_and_goes_between_two_saves_is_noticed() {
    on_disk_and_in_memory(|fixture| {
        fixture.write("data", "0");
        fixture.save();
        Service::mapping(&fixture.path("data")).write('1');
        assert_eq!(saved_text(fixture, "data"), "1");

        let layer = fixture.save();
        fixture.resume_from(&layer);
        Service::mapping(&fixture.path("data")).write('2');
        assert_eq!(saved_text(fixture, "data"), "2");
    });
}

#[test]
fn a_mapped_file_that_its_owner_has_made_unreadable_is_saved() {
    on_disk_and_in_memory(|fixture| {
        let path = fixture.write("data", "0");
        let mut service = Service::mapping(&path);
        service.write('1');
        chmod(&path, 0);
        fixture.save();

        service.write('2');

        let layer = fixture.save();
        let copy = fixture.restored(&layer).join("data");
        chmod(&copy, 0o400);
        assert_eq!(fs::read(copy).unwrap(), b"2");
    });
}

#[test]
fn a_file_that_is_mapped_or_open_but_unchanged_adds_no_layer() {
    on_disk_and_in_memory(|fixture| {
        let sparse = File::options().write(true).open(fixture.write("sparse", "0")).unwrap();
        sparse.set_len(200 << 30).unwrap();
        let mut service = Service::mapping(&fixture.write("data", "0"));
        service.write('1');
        let layer = fixture.save();

        assert_eq!(fixture.save(), layer);
        fixture.crash_after(&layer);
        assert_eq!(fixture.save(), layer);
        fixture.resume_from(&layer);
        assert_eq!(fixture.save(), layer);
    });
}
