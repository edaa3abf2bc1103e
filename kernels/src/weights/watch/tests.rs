//! What may happen to a file while it is mapped.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use tempfile::TempDir;

use super::FileWatcher;
use super::digest::BLOCK_BYTES;
use crate::Blob;

const LEN: u64 = BLOCK_BYTES + 10_000;

struct MappedFile {
    path: PathBuf,
    writer: File,
    blob: Blob,
    _folder: TempDir,
}

/// A file of ones that was written long ago.
fn mapped() -> MappedFile {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("weights");
    fs::write(&path, vec![1; LEN as usize]).unwrap();
    let writer = File::options().write(true).open(&path).unwrap();
    writer.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    // Past the tick of a coarse clock.
    std::thread::sleep(Duration::from_millis(20));
    MappedFile { blob: Blob::map(&path).unwrap(), path, writer, _folder: folder }
}

fn sum(blob: &Blob) -> u64 {
    std::hint::black_box(&blob[..]).iter().map(|&byte| u64::from(byte)).sum()
}

#[test]
fn one_changed_byte_fails_for_good_even_if_the_time_is_set_back() {
    let file = mapped();
    let watch = FileWatcher::start([&file.blob]).unwrap();
    file.writer.write_all_at(&[2], LEN - 1).unwrap();
    file.writer.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert!(watch.quick_check().unwrap_err().to_string().contains("weights was overwritten"));
    file.writer.write_all_at(&[1], LEN - 1).unwrap();
    assert!(watch.read(|| panic!("no work is done")).is_err());
}

#[test]
fn what_leaves_the_bytes_alone_is_no_change() {
    for quick_bytes in [0, LEN] {
        let file = mapped();
        let watch = FileWatcher::start_with([&file.blob], quick_bytes).unwrap();
        let started = Instant::now();
        while !watch.has_digests() {
            assert!(started.elapsed() < Duration::from_secs(120));
            std::thread::sleep(Duration::from_millis(2));
        }
        let other = file.path.with_extension("new");
        let actions: [&dyn Fn() -> std::io::Result<()>; 5] = [
            &|| file.writer.set_modified(SystemTime::now()),
            &|| fs::write(&file.path, vec![1; LEN as usize]),
            &|| fs::set_permissions(&file.path, fs::Permissions::from_mode(0o400)),
            &|| fs::hard_link(&file.path, file.path.with_extension("link")),
            &|| fs::write(&other, "other").and_then(|()| fs::rename(&other, &file.path)),
        ];
        for action in actions {
            action().unwrap();
            watch.quick_check().unwrap();
            assert_eq!(watch.read(|| sum(&file.blob)).unwrap(), LEN);
        }
    }
}

#[test]
fn truncation_in_the_middle_of_a_read_is_an_error_on_any_thread() {
    let file = mapped();
    let other = mapped();
    let watch = FileWatcher::start([&file.blob]).unwrap();
    let read = watch.read(|| {
        file.writer.set_len(0).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| sum(&file.blob));
            assert_eq!(sum(&file.blob), 0);
        });
        // The file is whole again, but the mapping is not.
        file.writer.write_all_at(&vec![1; LEN as usize], 0).unwrap();
    });
    assert!(read.is_err());
    assert_eq!(sum(&other.blob), LEN);
}

#[test]
fn work_that_saw_other_bytes_for_a_moment_is_done_again() {
    let file = mapped();
    let watch = FileWatcher::start([&file.blob]).unwrap();
    let mut is_first_run = true;
    let work = || {
        if !std::mem::take(&mut is_first_run) {
            return sum(&file.blob);
        }
        file.writer.write_all_at(&[9], 0).unwrap();
        let wrong = sum(&file.blob);
        file.writer.write_all_at(&[1], 0).unwrap();
        wrong
    };
    assert_eq!(watch.read(work).unwrap(), LEN);
}

#[test]
fn a_write_during_loading_is_found_and_one_after_unmapping_is_harmless() {
    let file = mapped();
    file.writer.write_all_at(&[2], 0).unwrap();
    assert!(FileWatcher::start([&file.blob]).is_err());

    let file = mapped();
    let watch = FileWatcher::start([&file.blob]).unwrap();
    drop(file.blob);
    file.writer.set_len(0).unwrap();
    watch.read(|| ()).unwrap();
}
