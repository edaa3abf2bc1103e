use super::{Processor, Team, Topology};

/// Two nodes of four cores, whose second hyperthreads are numbered from 8.
fn two_sockets(allowed: impl IntoIterator<Item = usize>) -> Topology {
    let processor = |id| Processor { id, core: id % 8, node: id % 8 / 4, is_efficiency_core: false };
    Topology(allowed.into_iter().map(processor).collect())
}

/// Two performance cores with hyperthreads, and then four efficiency cores.
fn laptop(allowed: impl IntoIterator<Item = usize>) -> Topology {
    let core = |id| if id < 4 { id / 2 * 2 } else { id };
    let processor = |id| Processor { id, core: core(id), node: 0, is_efficiency_core: id >= 4 };
    Topology(allowed.into_iter().map(processor).collect())
}

#[test]
fn each_node_has_a_team_on_all_of_its_allowed_processors() {
    let team = |node, processors: &[usize]| Team { processors: Some(processors.to_vec()), node: Some(node) };
    assert_eq!(two_sockets(0..10).teams(6), [team(0, &[0, 1, 2, 3, 8, 9]), team(1, &[4, 5, 6, 7])]);
}

#[test]
fn nothing_is_pinned_on_one_node_or_where_threads_would_crowd() {
    for (topology, threads) in [
        (two_sockets(0..4), 4),
        (two_sockets(0..5), 5),
        (two_sockets(0..16), 1),
        (two_sockets(0..16), 9),
        (laptop(0..8), 3),
        (laptop(4..8), 4),
        (Topology(Vec::new()), 4),
    ] {
        assert_eq!(topology.teams(threads), [Team::default()]);
    }
}

#[test]
fn efficiency_cores_are_left_out() {
    assert_eq!(laptop(0..8).default_threads(), num_cpus::get().min(2));
    assert_eq!(laptop(0..8).teams(2), [Team { processors: Some(vec![0, 1, 2, 3]), node: None }]);
}

#[cfg(target_os = "linux")]
#[test]
fn linux_files_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    };
    let describe = || super::system::describe(folder.path(), &[1, 2, 5]);
    assert_eq!(describe(), None);
    for (id, siblings, capacity) in [(1, "0-1", "1024"), (2, "2,3", "800"), (5, "5", "400")] {
        write(&format!("system/cpu/cpu{id}/topology/thread_siblings_list"), siblings);
        write(&format!("system/cpu/cpu{id}/cpu_capacity"), capacity);
    }
    assert_eq!(describe(), Some(laptop([1, 2, 5]).0));

    write("cpu_core/cpus", "0-1");
    write("system/node/online", "0,2-3");
    write("system/node/node0/cpulist", "0-1");
    write("system/node/node2/cpulist", "2-3,5");
    write("system/node/node3/cpulist", "");
    let seen: Vec<_> = describe().unwrap().iter().map(|cpu| (cpu.node, cpu.is_efficiency_core)).collect();
    assert_eq!(seen, [(0, false), (2, true), (2, true)]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_pinned_thread_sees_only_its_processors_and_its_memory_works() {
    let Some(&last) = Topology::detect().0.last() else { return };
    let team = Team { processors: Some(vec![last.id]), node: Some(last.node) };
    let mut memory = memmap2::MmapMut::map_anon(1 << 20).unwrap();
    team.prefer_node(&memory);
    memory.fill(1);
    let pinned = std::thread::spawn(move || {
        team.pin_this_thread();
        Topology::detect().0
    });
    let ids: Vec<usize> = pinned.join().unwrap().iter().map(|processor| processor.id).collect();
    assert_eq!(ids, [last.id]);
}
