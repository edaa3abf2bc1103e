//! What Linux says of its processors, and how it is asked to place threads and memory.

use std::path::Path;

use libc::c_ulong;

use super::processor::Processor;

const WORD: usize = c_ulong::BITS as usize;

/// A bit for each of as many processors as Linux allows.
type Mask = [c_ulong; 8192 / WORD];

fn mask_of(members: &[usize]) -> Mask {
    let mut mask: Mask = [0; _];
    for member in members {
        mask[member / WORD] |= 1 << (member % WORD);
    }
    mask
}

pub fn processors() -> Option<Vec<Processor>> {
    let mut mask = mask_of(&[]);
    // SAFETY: the call writes at most the given number of bytes. If it fails, the mask stays empty.
    unsafe { libc::sched_getaffinity(0, size_of::<Mask>(), mask.as_mut_ptr().cast()) };
    let allowed: Vec<usize> =
        (0..mask.len() * WORD).filter(|id| mask[id / WORD] >> (id % WORD) & 1 == 1).collect();
    describe(Path::new("/sys/devices"), &allowed)
}

pub fn describe(devices: &Path, allowed: &[usize]) -> Option<Vec<Processor>> {
    let list = |path: &str| parse_list(&std::fs::read_to_string(devices.join(path)).ok()?);
    let first = |id: usize, file: &str| list(&format!("system/cpu/cpu{id}/{file}"))?.first().copied();
    let members = |node: usize| Some((node, list(&format!("system/node/node{node}/cpulist"))?));
    let nodes: Vec<_> = list("system/node/online").into_iter().flatten().filter_map(members).collect();
    // Intel lists its performance cores. Arm rates each core, and its little ones have under half of the best.
    let performance_cores = list("cpu_core/cpus");
    let best = allowed.iter().filter_map(|&id| first(id, "cpu_capacity")).max().unwrap_or(0);
    let processor = |&id: &usize| {
        let is_efficiency_core = match &performance_cores {
            Some(listed) => !listed.contains(&id),
            None => first(id, "cpu_capacity").is_some_and(|capacity| 2 * capacity < best),
        };
        let core = first(id, "topology/thread_siblings_list")?;
        let node = nodes.iter().find(|(_, members)| members.contains(&id)).map_or(0, |(node, _)| *node);
        Some(Processor { id, core, node, is_efficiency_core })
    };
    allowed.iter().map(processor).collect()
}

/// Reads the likes of `0-3,8`.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for part in text.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        numbers.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}

/// On Linux the count comes from [`processors`], or is not known at all.
pub fn performance_cores() -> Option<usize> {
    None
}

pub fn pin_this_thread(processors: &[usize]) {
    let mask = mask_of(processors);
    // SAFETY: the call reads the given number of bytes, which the mask has.
    unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) };
}

/// Asks for the mapping's pages on `node`. Where that is refused, as in most containers, a page goes to the
/// node of the thread that first writes it.
pub fn prefer_node(mapping: &[u8], node: usize) {
    const PREFERRED: usize = 1;
    const NO_FLAGS: usize = 0;
    let mask = mask_of(&[node]);
    let bits = mask.len() * WORD;
    // SAFETY: the call reads only the mask. It changes where the mapping's pages go, and not what they hold.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            mapping.as_ptr(),
            mapping.len(),
            PREFERRED,
            mask.as_ptr(),
            bits,
            NO_FLAGS,
        )
    };
}
